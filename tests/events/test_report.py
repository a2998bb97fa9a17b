"""The page that `eval --report` writes, in a browser."""

import numpy as np
import pytest

from edgevid.analysis import evaluate, evaluate_recordings, write_report
from edgevid.bundle import Output
from edgevid.datasets import Clip, Dataset, Event, Recording
from tests.browser import browser_page
from tests.events.scripted import FALL, IDLE, film, scripted_model, spec_of

pytestmark = pytest.mark.slow
HOSTILE = '</text></svg><img src="x"><script>document.title="run"</script>&amp; ü'


@pytest.fixture(scope="module")
def page():
    with browser_page() as page:
        yield page
        assert not page.faults


def opened(page, path):
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    page.goto(path.as_uri())
    assert [url for url in asked if not url.startswith("data:")] == [path.as_uri()]


@pytest.mark.parametrize("classes", [3, 400])
def test_the_page_shows_the_matrix_and_the_mistakes(page, tmp_path, classes):
    labels = (HOSTILE, *(f"class {index}" for index in range(1, classes)))
    video = film(tmp_path / "<b>.mp4", [0, 1, 2, 3] * 2)
    answers = iter([(2, 9), (0, 3), *((index, 9) for index in range(2, classes))])

    def logits(_):
        index, logit = next(answers)
        return np.eye(classes)[index] * logit

    model = scripted_model(logits, spec_of(Output("action", labels)))
    result = evaluate(model, Dataset(tmp_path, [Clip(video, (x,)) for x in labels], []))
    write_report(tmp_path / "report.html", result, title=HOSTILE)
    assert (tmp_path / "report.html").stat().st_size < 300_000

    opened(page, tmp_path / "report.html")
    assert page.title() == page.inner_text("h1") == HOSTILE
    assert page.locator("script").count() == 0
    assert page.locator("#matrix rect").count() == classes
    assert f"{HOSTILE} → class 2: 1 of 1" in page.locator("#matrix title").all_text_contents()
    worst, second = page.locator("figcaption").all_inner_texts()
    assert worst.startswith(f"{HOSTILE} taken for class 2") and worst.endswith("<b>.mp4")
    assert second.startswith(f"class 1 taken for {HOSTILE}")
    assert page.evaluate("[...document.images].map(i => i.naturalWidth)") == [8 * 128 + 7 * 4] * 2
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    if classes == 400:
        page.check("#large")
        assert page.locator("#matrix").bounding_box()["width"] > 400 * 12


def test_the_page_shows_false_alarms_and_misses(page, tmp_path):
    video = film(tmp_path / "day.mp4", [IDLE] * 16 + [FALL] * 8 + [IDLE] * 40)
    recording = Recording(video, 16, (Event(HOSTILE, 12, 14),), "")
    model = scripted_model(spec=spec_of(Output("action", (HOSTILE, "idle", "wave"))))
    alarms = evaluate_recordings(model, Dataset(tmp_path, [], [], [recording]))
    write_report(tmp_path / "report.html", alarms=alarms)

    opened(page, tmp_path / "report.html")
    false, missed = page.locator("figcaption").all_inner_texts()
    assert false.startswith(f"{HOSTILE}, 90%") and false.endswith("from 2.5 to 4.5 s")
    assert missed.endswith("day.mp4 from 12 to 14 s")
    assert page.locator("img").count() == 2 and page.locator("svg polyline").count() == 1
