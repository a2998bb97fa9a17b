"""What training costs beyond the backbone: python bench/training_cost.py WORK_DIR

Feature extraction is timed against decoding and the backbone alone, on the same frames. Peak memory
is measured in a process of its own, at one and ten times the clips, with a tiny backbone so that
the backbone's own memory hides nothing.
"""

import argparse
import multiprocessing
import os
import resource
import shutil
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from accuracy import dataset
from harness import SHARED, Targets, race

from edgevid.datasets import read_dataset
from edgevid.models.backbone import POOLED, TimmBackbone, create_timm
from edgevid.training import train
from edgevid.training.features import EMPTY, Features
from edgevid.video.clip import sample_clip

BATCHES = (1, 4, 8, 16, 32)


@torch.inference_mode()
def extraction(side: int, count: int) -> float:
    """As a multiple of decoding plus the backbone at its best batch size."""
    clips = read_dataset(SHARED / "data/fight").train[:count]
    backbone = TimmBackbone(create_timm("resnet18", True)).resized(side)
    positions = Features(backbone, [POOLED], 8, dense=True).positions(clips[0])

    def decode() -> int:
        return sum(len(sample_clip(clip, positions, lambda p: p).items) - EMPTY for clip in clips)

    def extract() -> None:
        with tempfile.TemporaryDirectory() as os.environ["EDGEVID_CACHE"]:
            features = Features(backbone, [POOLED], 8, dense=True)
            started = time.process_time()
            features.compute(clips)
            spent.append(time.process_time() - started)

    frames, spent, ratios = decode(), [], []
    x = torch.randn(max(BATCHES), 3, side, side).contiguous(memory_format=torch.channels_last)
    runners = {n: lambda n=n: [backbone(batch) for batch in x.split(n)] for n in BATCHES}
    best = min(times := race(runners, 1), key=times.get)
    for _ in range(3):
        extract()
        alone = race({"decode": decode, "backbone": runners[best]}, 1)
        ratios.append(spent[-1] / (alone["decode"] + alone["backbone"] * frames / len(x)))
    del os.environ["EDGEVID_CACHE"]
    print(f"{side} pixels: {1000 * min(spent) / frames:.1f} ms a frame; best batch {best}")
    return sorted(ratios)[1]


def peak_mb(data: Path) -> float:
    options = {"backbone": "test_resnet", "weights": "random", "size": 64}
    train(data, data.with_suffix(".pt"), force=True, **options)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def memory(folder: Path, times: int) -> float:
    data, clips = folder / f"times-{times}", read_dataset(dataset("directions", folder)).train
    for clip in clips:
        (data / clip.label).mkdir(parents=True, exist_ok=True)
        for copy in range(times):
            if not (path := data / clip.label / f"{copy}-{clip.path.name}").exists():
                shutil.copy(clip.path, path)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        peak = child.submit(peak_mb, data).result()
    print(f"{times * len(clips)} clips: {peak:.0f} MB", flush=True)
    return peak


def second_head(folder: Path) -> float:
    train(data := dataset("directions", folder), folder / "first.pt", force=True)
    started = time.process_time()
    train(data, folder / "second.pt", head="trn-single", force=True)
    return time.process_time() - started


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="WORK_DIR")
    folder, targets = parser.parse_args().folder, Targets()
    torch.set_num_threads(1)
    small = memory(folder, 1)
    targets.at_most("peak memory at ten times the clips", memory(folder, 10) / small, 1.1)
    for side, count in ((96, 6), (224, 2)):
        targets.at_most(f"extraction at {side} pixels", extraction(side, count), 1.2)
    print(f"a second head on cached features: {second_head(folder):.0f} s")
    targets.exit()
