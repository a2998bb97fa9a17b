"""What fine-tuning gains, and the memory that it takes: python bench/finetuning.py WORK_DIR

Skate and fight get the defaults. Forward against reversed gets the paper's pooled features, with a
small picture and few frames so that a CPU can do it. Each is compared with its frozen start.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

import numpy as np
from accuracy import dataset
from harness import Targets

from edgevid.datasets.synthetic import write_clips
from edgevid.training import Finetune, train

SMALL = {"size": 64, "frames": 4, "width": 64, "hidden": 64, "features": "pooled"}
SETS = {
    # Chosen on a quarter of the training clips. With none reserved, both sides are fitted on all.
    "reversed": SMALL | {"finetune": Finetune(epochs=6, patience=0)},
    "skate": {"finetune": True},
    "fight": {"finetune": True},
}
MEMORY_CLIPS = 24
MEMORY_OPTIONS = "--finetune --epochs 1 --workers 0 --backbone test_resnet --weights random"
MEMORY_OPTIONS += " --size 96 --frames 4 --width 32 --hidden 32 --features pooled"


def gain(name: str, folder: Path, seeds: int) -> float:
    """Top-1 on val, less the frozen starting model's."""
    data = dataset(name, folder)
    found = []
    for seed in range(seeds):
        report = train(data, folder / "tuned.pt", **SETS[name], seed=seed, force=True)
        found.append((report.tuning.frozen_score, report.scores.accuracy))
        print(
            f"{name}, seed {seed}: frozen "
            f"{found[-1][0]:.1%}, fine-tuned {found[-1][1]:.1%} of {report.held_out_clips} clips",
            flush=True,
        )
    return statistics.mean(tuned - frozen for frozen, tuned in found)


def peak_mb(folder: Path, times: int) -> float:
    """Of the whole command, with no workers, so that the one process holds all that is loaded."""
    if not (source := folder / "generated").exists():
        write_clips(source, MEMORY_CLIPS // 4, np.random.default_rng(0))
    data = folder / f"generated-{times}"
    for clip in source.glob("*/*"):
        for copy in range(times):
            (place := data / clip.parent.name / clip.stem).mkdir(parents=True, exist_ok=True)
            shutil.copy(clip, place / f"{copy}.mp4")
    command = [
        sys.executable,
        "-m",
        "edgevid",
        "train",
        data,
        "-o",
        folder / "memory.pt",
        "--force",
    ]
    child = subprocess.Popen([*command, *MEMORY_OPTIONS.split()], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit("Training failed.")
    print(f"{times * MEMORY_CLIPS} clips: {usage.ru_maxrss / 1024:.0f} MB", flush=True)
    return usage.ru_maxrss / 1024


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="WORK_DIR")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=["memory", *SETS], default=["memory", *SETS])
    options = parser.parse_args()

    targets = Targets()
    if "memory" in options.only:
        growth = peak_mb(options.folder, 10) / peak_mb(options.folder, 1)
        targets.at_most("peak memory at ten times the clips", growth, 1.05)
    if gains := [
        gain(name, options.folder, options.seeds) for name in options.only if name in SETS
    ]:
        targets.at_least("fine-tuned less frozen, on the best set", max(gains), 0.01)
    targets.exit()
