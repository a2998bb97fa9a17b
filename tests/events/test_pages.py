"""The Python on the pages about data, events and looking at a model runs."""

import re
import shutil
from pathlib import Path

import pytest

DOCS = Path(__file__).resolve().parents[2] / "docs"


@pytest.mark.parametrize(
    ("page", "made"),
    [
        ("events", set()),
        ("evaluation", {"report.html", "trade-off.svg"}),
        ("datasets", set()),
        ("explaining", {"why.png", "aligned.mp4"}),
    ],
)
def test_the_examples_run(page, made, bundle, clip, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, source in {"ckpt.edgevid": bundle, "clip.mp4": clip, "other.mp4": clip}.items():
        shutil.copy(source, name)
    Path("events.csv").write_text("file,start,end,label\nclip.mp4,1,3,wave\n")
    before = set(Path().iterdir())
    text = (DOCS / f"{page}.md").read_text(encoding="utf-8")
    examples = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    exec("\n".join(examples), {})
    assert capsys.readouterr().out  # every page prints, so this fails if no example was found
    assert {path.name for path in set(Path().iterdir()) - before} == made
