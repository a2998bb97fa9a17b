"""Small models, generated frames and the command line, for any test."""

import contextlib
import dataclasses
import io
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest

from edgevid.bundle import BackboneSpec, Branch, ModelSpec, Output, Preprocess
from edgevid.datasets.synthetic import crossing, draw_scene
from edgevid.video.write import write_video

__all__ = ["write_video"]

HEADS = ("trn", "trn-single", "ret", "lstm", "avg")
LABELS = ("clap", "point", "wave")


class Files(NamedTuple):
    checkpoint: Path
    bundle: Path


def missing(reason):
    """Skip a test for want of something that CI always has."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def small_network(head="trn", frames=None, window=2.0, **shape):
    """A tiny ResNet under a full-size head, with random weights that react to their input."""
    import torch

    from edgevid.models.network import Network, head_class

    torch.manual_seed(0)
    kind = head_class(head)
    spec = kind.default_spec(head, len(LABELS))
    spec = dataclasses.replace(spec, **{"centred": spec.width // 2 * kind.sees_order, **shape})
    preprocess = Preprocess((64, 64), (124.0, 116.0, 104.0), (58.0, 57.0, 57.5))
    branch = Branch(preprocess, BackboneSpec("test_resnet", 48 * 4, stages=(2,), grid=(2, 2)), spec)
    outputs = (Output("action", LABELS),)
    network = Network(ModelSpec((branch,), outputs, frames or kind.default_frames, window))
    with torch.no_grad():
        network.head.embed.weight *= 10
    return network


def save_and_export(network, stem, **options):
    from edgevid.export import export
    from edgevid.models.checkpoint import save_checkpoint

    save_checkpoint(network, checkpoint := stem.with_suffix(".pt"))
    return Files(checkpoint, export(checkpoint, **{"precision": "fp32", **options}))


def moving_frames(count, height=90, width=160, seed=0):
    """uint8 RGB [count, height, width, 3], no two alike."""
    rng = np.random.default_rng(seed)
    frames = np.stack([*crossing(draw_scene(rng, height, width), "right", rng, count)])
    return frames // 2 + rng.integers(0, 128, (count, 1, 1, 3), np.uint8)


def run_cli(*arguments, **options):
    command = [sys.executable, "-m", "edgevid", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, **options)


def run_cli_in_process(*arguments):
    """Like `run_cli`, without the seconds that a new process spends importing torch."""
    from edgevid.cli import main

    command, stdout, stderr = ["edgevid", *map(str, arguments)], io.StringIO(), io.StringIO()
    with (
        mock.patch.object(sys, "argv", command),
        contextlib.redirect_stdout(stdout),
        contextlib.redirect_stderr(stderr),
        pytest.raises(SystemExit) as raised,
    ):
        main()
    exit_status = raised.value.code or 0
    return subprocess.CompletedProcess(command, exit_status, stdout.getvalue(), stderr.getvalue())


def json_lines(result):
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def assert_refused(result, *words):
    """One message with all of `words`, no traceback, and nothing on standard output."""
    assert result.returncode != 0
    assert not result.stdout
    assert "Traceback" not in result.stderr
    assert result.stderr.count("edgevid: ") == 1, result.stderr
    for word in words:
        assert str(word) in result.stderr


def assert_close(actual, expected, tolerance=1e-3):
    """Relative to the largest expected value, as the accuracy contract has it."""
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())
