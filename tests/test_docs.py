"""The Python in the README and the device side's pages runs, and the docs' links lead somewhere."""

import dataclasses
import re
from pathlib import Path

import pytest

import edgevid
from edgevid.video.sources import cameras_in
from tests.support import moving_frames

ROOT = Path(__file__).resolve().parents[1]
LAST = r"^3\.8 (clap|point|wave) 0\.\d+$"
PRINTS = {
    "README.md": LAST,
    "docs/runtime.md": LAST,
    "docs/cameras.md": r"^desk \w+ ok$",
    "docs/delivery.md": r"^3\.8 \(",
    "docs/embedding.md": r"^3\.8 \w+\n(clap|point|wave)$",
    "docs/events.md": r"^alert: \w+$",
    "docs/tutorial.md": r"^alert: \w+$",
}


def blocks(page, language):
    return "\n".join(re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL))


@pytest.mark.parametrize("page", PRINTS)
def test_the_examples_run(page, bundle, clip, tmp_path, monkeypatch, capsys):
    def load(path, load=edgevid.load):
        assert path.endswith(".edgevid")
        model = load(bundle)  # whose weights are random, so that it needs low thresholds
        model.spec = model.spec.with_thresholds(dict.fromkeys(model.labels, 0.2))
        return model

    def playing_the_clip(sources):
        return [dataclasses.replace(camera, url=clip) for camera in cameras_in(sources)]

    monkeypatch.setattr(edgevid, "load", load)
    monkeypatch.setattr("edgevid.runtime.model.cameras_in", playing_the_clip)
    monkeypatch.chdir(tmp_path)
    Path("clip.mp4").symlink_to(clip)
    Path("cameras.toml").write_text(blocks(page, "toml"))
    exec(blocks(page, "python"), {"frames": zip(moving_frames(2), (0, 1), strict=True)})
    assert re.search(PRINTS[page], capsys.readouterr().out, re.MULTILINE)


def test_links_lead_to_files_and_headings():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("export/*.md")]:
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), f"{page.name}: {name}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
                assert anchor in slugs, f"{page.name}: {name}#{anchor}"
