"""Comparing models on one dataset."""

import json
import re
import xml.etree.ElementTree as ET
from pathlib import Path

import numpy as np
import pytest

import edgevid
from edgevid import comparison
from edgevid.cli import compare as command
from edgevid.comparison import Candidate, Comparison
from edgevid.datasets.origin import recall_clips
from edgevid.datasets.synthetic import draw_scene, write_clips
from edgevid.export import import_checkpoint
from edgevid.models.checkpoint import fingerprint

QUICK = {"features": "pooled", "weights": "random", "frames": 2, "precision": "fp32", "seconds": 0}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    write_clips(root, 4, np.random.default_rng(0), lambda rng: draw_scene(rng, 48, 48), fps=2)
    return root


@pytest.mark.slow
def test_every_model_is_scored_on_the_same_clips_and_timed_without_torch(
    data, tmp_path, monkeypatch
):
    train = comparison.training.train

    def without_weights(*given, backbone, **options):
        if backbone == "resnet10t":
            raise edgevid.ModelError("Cannot download resnet10t.")
        return train(*given, backbone=backbone, **options)

    monkeypatch.setattr(comparison.training, "train", without_weights)
    backbones = ["test_resnet", "resnet10t", "test_efficientnet"]
    result = comparison.compare(
        data, tmp_path, backbones=backbones, heads=["avg"], threads=1, **QUICK
    )
    assert result.failures == {"resnet10t-avg": "Cannot download resnet10t."}

    held_out = []
    for candidate in result.candidates:
        _, clips = recall_clips(fingerprint(import_checkpoint(candidate.bundle.with_suffix(".pt"))))
        held_out.append({clip.path for clip in clips})
        with edgevid.load(candidate.bundle) as model:
            right = [model.predict(clip).label == clip.label for clip in clips]
        assert (candidate.accuracy, candidate.clips) == (pytest.approx(np.mean(right)), len(right))
        assert candidate.fps > 0
        assert 20 < candidate.memory_mb < 200  # importing torch takes more
    assert held_out[0] == held_out[1]
    notes = [text.text for text in ET.parse(result.plot).iterfind(".//{*}text")]
    assert (notes.count("test_resnet"), notes.count("test_efficientnet")) == (3, 3)

    with pytest.raises(edgevid.UsageError, match=r"plot\.svg exists.*--force"):
        comparison.compare(data, tmp_path, backbones=["test_resnet"], heads=["trn"], **QUICK)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"backbones": ["test_resnet", "resnett"]}, "resnett"),
        ({"heads": ["avg", "gru"]}, "gru"),
        ({"heads": []}, "nothing to compare"),
        ({"precision": "int4"}, "int4"),
        ({"threads": 0}, "threads"),
    ],
)
def test_a_bad_option_is_refused_before_any_training(data, tmp_path, options, words):
    with pytest.raises(edgevid.Error, match=words):
        comparison.compare(
            data, tmp_path / "out", **QUICK | {"backbones": ["test_resnet"]} | options
        )
    assert not (tmp_path / "out").exists()


def test_the_table_marks_the_models_that_no_other_beats(capsys):
    def model(name, accuracy, realtime, memory):
        bundle = Path(f"{name}-trn.edgevid")
        return Candidate(name, "trn", bundle, 8, accuracy, 50, 9, "int8", 30, realtime, 5, memory)

    models = [model("big", 0.9, 2, 300), model("quick", 0.8, 9, 100), model("poor", 0.8, 8, 100)]
    result = Comparison(models, {}, "top-1", "a laptop", Path("out/plot.svg"))
    assert result.margin == pytest.approx((0.8876 - 0.6696) / 2, abs=1e-3)  # Wilson's, 40 of 50
    command.report(result)
    assert re.findall(r"^(\S+) \*", capsys.readouterr().out, re.MULTILINE) == [
        "big-trn",
        "quick-trn",
    ]
    command.report(result, as_json=True)
    records = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [record["unbeaten"] for record in records] == [True, True, False]
