"""The Python on the pages about training runs, with a tiny backbone and few steps."""

import dataclasses
import re
from functools import partial
from pathlib import Path

import pytest

import edgevid
from edgevid import comparison, export, training
from edgevid.datasets import read_dataset

DOCS = Path(__file__).resolve().parents[2] / "docs"
TINY = {"backbone": "test_resnet", "weights": "random", "size": 32, "frames": 2}


def brief(*given, train=training.train, finetune=False, **options):
    finetune = finetune and dataclasses.replace(finetune, epochs=1, workers=0)
    return train(*given, finetune=finetune, features="pooled", **options | TINY)


@pytest.mark.parametrize(
    ("page", "made"),
    [
        ("training", "ckpt.pt"),
        ("finetuning", "ckpt.pt"),
        pytest.param("flow", "both.edgevid", marks=pytest.mark.slow),
        pytest.param("compare", "comparison/resnet18-lstm.edgevid", marks=pytest.mark.slow),
        pytest.param("importing", "gestures.edgevid", marks=pytest.mark.slow),
    ],
)
def test_the_examples_run(page, made, swipes, tmp_path, monkeypatch):
    monkeypatch.setattr("edgevid.training.study._STEPS", 1)
    monkeypatch.setattr("edgevid.training.study._EPOCHS", 1)
    monkeypatch.setattr(training, "train", brief)
    monkeypatch.setattr(export, "export", partial(export.export, precision="fp32"))
    quick = partial(comparison.compare, precision="fp32", seconds=0)
    monkeypatch.setattr(comparison, "compare", quick)
    monkeypatch.chdir(tmp_path)
    Path("my-clips").symlink_to(swipes)
    text = (DOCS / f"{page}.md").read_text(encoding="utf-8")
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), {})
    dataset = read_dataset(swipes)
    with edgevid.load(made, "cpu", 1) as model:
        expected_labels = {"wave", "clap", "point"} if page == "importing" else set(dataset.labels)
        assert set(model.labels) == expected_labels
        assert model.predict(dataset.train[0]).scores.sum() == pytest.approx(1, abs=1e-5)
