"""The script that tests the papers' claims, and the recipes for their models."""

import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
import typer

from edgevid.cli import app
from edgevid.datasets.synthetic import draw_scene, write_clips

ROOT = Path(__file__).resolve().parents[1]


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "bench")


def test_only_a_head_that_sees_order_tells_forward_from_reversed(bench):
    from papers_heads import both_ways, trial

    rng = np.random.default_rng(0)
    ramp = np.linspace(-1, 1, 12)[:, None]
    clips = [(ramp + rng.normal(0, 0.2, (12, 6))).astype(np.float16) for _ in range(64)]
    sides = both_ways((clips[:24], [])), both_ways((clips[24:], []))
    small = {"width": 8, "hidden": 8, "steps": 150}
    ordered, shuffled = (trial(*sides, "trn", 4, 0, shuffle=s, **small) for s in (False, True))
    assert ordered["whole"] > 0.95
    assert max(ordered["shuffled"], shuffled["shuffled"]) < 0.65
    assert 0.35 < trial(*sides, "avg", 4, 0, steps=50)["whole"] < 0.65


@pytest.mark.slow
def test_the_script_prints_every_table(bench, tmp_path, capsys):
    from papers import RESNET, Experiments

    rng = np.random.default_rng(0)
    for side in ("train", "val"):
        write_clips(tmp_path / side, 1, rng, lambda rng: draw_scene(rng, 48, 48), fps=1)
    experiments = Experiments(tmp_path, tmp_path / "work", 1, 1, {RESNET: "test_resnet"}, False)
    experiments.trn()
    experiments.accuracy()
    experiments.speed(rounds=1)
    headers = re.findall(r"(.*)\n\|---", capsys.readouterr().out)
    assert headers == re.findall(r"(.*)\n\|---", (ROOT / "docs/papers.md").read_text())[-5:]


def commands(folder, *arguments):
    """What a recipe would run, as the real commands parse it."""
    (stub := folder / "edgevid").write_text('#!/bin/sh\nprintf "%s|" "$@"; echo')
    stub.chmod(0o755)
    environment = {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}"}
    lines = subprocess.check_output(
        [ROOT / "export/papers.sh", *arguments], env=environment, text=True
    )
    known = typer.main.get_command(app).commands
    calls = (line.split("|")[:-1] for line in lines.splitlines())
    return [known[name].make_context(name, rest).params for name, *rest in calls]


@pytest.mark.parametrize(
    ("recipe", "expected"),
    [
        ("trn", {"head": "trn", "frames": 8, "epochs": 100, "features": "pooled"}),
        ("trn-single", {"head": "trn-single", "frames": 8, "epochs": 100}),
        ("tsn", {"head": "avg", "frames": 8, "epochs": 100}),
        ("single-frame", {"head": "avg", "frames": 1, "epochs": 100}),
        ("resnet-lstm", {"backbone": "resnet50", "head": "lstm", "layers": 2, "hidden": 256}),
        ("resnet-ret", {"head": "ret", "attention_heads": 16, "width": 128, "frames": 20}),
        ("vit-lstm", {"backbone": "vit_small_patch16_224", "layers": 1, "epochs": None}),
        ("vit-ret", {"head": "ret", "attention_heads": 8, "hidden": 256, "features": "pooled"}),
    ],
)
def test_a_recipe_has_its_papers_settings(tmp_path, recipe, expected):
    train, _ = commands(tmp_path, recipe, "my clips")
    assert {name: train[name] for name in expected} == expected
    assert str(train["data"]) == "my clips"


def test_two_streams_are_trained_apart_and_exported_together(tmp_path):
    rgb, flow, export = commands(tmp_path, "two-stream", "clips", "--epochs", "2")
    assert [(c["head"], c["flow"], c["epochs"]) for c in (rgb, flow)] == [
        ("trn", False, 2),
        ("avg", True, 2),
    ]
    assert export["flow"] == flow["output"] != rgb["output"]
