"""Two gloo ranks under torchrun, in a network namespace that has only loopback."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import edgevid
from edgevid.training import Finetune, study, train
from tests.finetune.rank import STEPS
from tests.support import assert_close, missing

ISOLATED = [
    "unshare",
    "--map-root-user",
    "--net",
    "sh",
    "-c",
    'ip link set lo up && exec "$@"',
    "-",
]


@pytest.mark.slow
def test_two_ranks_follow_one_ranks_loss_curve(swipes, tmp_path, monkeypatch):
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"]).returncode:
        missing("a network namespace cannot be made here, or `ip` is not installed")
    options = {"backbone": "test_resnet", "weights": "random", "features": "pooled"}
    options |= {"size": 32, "frames": 4, "width": 16, "hidden": 16}
    tuning = {"epochs": 4, "batch": 5, "workers": 0, "device": "cpu"}  # three windows and two
    command = [
        *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"),
        *("--master-addr=127.0.0.1", "-m", "tests.finetune.rank"),
        *("train", swipes, "-o", tmp_path / "two.pt", "--finetune"),
        *(f"--{name}={value}" for name, value in (options | tuning).items()),
    ]
    settings = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "EDGEVID_CACHE": str(tmp_path)}
    result = subprocess.run(
        [*ISOLATED, *command],
        env=os.environ | settings,
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("Wrote") == 1
    assert sorted(re.findall(r"rank (\d) computed (\d+)", result.stderr)) == [
        ("0", "14"),
        ("1", "14"),
    ]

    monkeypatch.setattr(study, "_STEPS", STEPS)
    one = train(swipes, tmp_path / "one.pt", finetune=Finetune(**tuning), **options).tuning
    two = re.findall(r"Epoch \d: loss ([\d.]+);.* loss ([\d.]+)", result.stderr)
    expected = [epoch[:2] for epoch in one.epochs[1:]]
    np.testing.assert_allclose(np.array(two, float), expected, atol=2e-3)
    clip = swipes / "val/left/0.mp4"
    assert_close(
        *(edgevid.load(tmp_path / n).predict(clip).logits for n in ("two.pt", "one.pt")), 0.01
    )
