"""Headless Chromium, for tests of pages."""

import contextlib
import shutil

from tests.support import missing

_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextlib.contextmanager
def browser_page():
    """A Playwright page. Its `faults` gathers script errors, dialogues and blocked content."""
    if not (chromium := shutil.which("chromium")):
        missing("chromium is not installed; see .ci/install-for-delivery")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=_FLAGS)
        with contextlib.closing(browser):
            page = browser.new_page()
            page.faults = faults = []
            page.on("pageerror", lambda error: faults.append(str(error)))
            page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
            page.on("console", lambda m: "Security Policy" in m.text and faults.append(m.text))
            yield page
