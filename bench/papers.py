"""The two papers' claims, tested on the skate clips: python bench/papers.py WORK_DIR

Prints the tables of docs/papers.md. Features, trained heads' scores and bundles are kept in
WORK_DIR, so a run that is stopped goes on where it was. Empty it after changing the code.
"""

import argparse
import json
import statistics
import subprocess
import sys
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from harness import SHARED, race
from papers_features import extract
from papers_heads import both_ways, trial

import edgevid
from edgevid.bench.machine import describe_machine
from edgevid.datasets import read_dataset
from edgevid.export.papers import random_network
from edgevid.export.pipeline import export_network
from edgevid.files import atomic, digest

BACKBONES = {
    "ResNet-50": "resnet50",
    "ViT-Ti/16": "vit_tiny_patch16_224",
    "ViT-S/16": "vit_small_patch16_224",
    "ViT-B/16": "vit_base_patch16_224",
}
RESNET = "ResNet-50"
TRAINED = (RESNET, "ViT-Ti/16", "ViT-S/16")  # ViT-B is only timed, which needs no weights
VIDEO_FRAMES = 20
# The ViT-ReT paper's best settings.
MODELS = [
    (title, head, shape)
    for title in BACKBONES
    for head, shape in (
        ("lstm", {"layers": 2 if title == RESNET else 1}),
        ("ret", {"heads": 16 if title == RESNET else 8}),
    )
    if (title, head) != ("ViT-B/16", "lstm")
]
HEAD_NAMES = {"lstm": "LSTM", "ret": "ReT", "avg": "average", "trn": "TRN"}


class Experiments:
    def __init__(self, data, folder, seeds=3, steps=300, backbones=BACKBONES, pretrained=True):
        self.trained = set(TRAINED)
        self.dataset, self.folder = read_dataset(data), folder
        self._seeds, self._steps = seeds, steps
        self._backbones, self._pretrained = backbones, pretrained
        self._features = cache(self._extract)

    def _extract(self, title):
        """ResNet-50 serves both papers, so it sees every frame."""
        clips, frames = (
            self.dataset.train + self.dataset.val,
            None if title == RESNET else VIDEO_FRAMES,
        )
        return extract(self._backbones[title], clips, frames, self.folder, self._pretrained)

    def trials(self, title, head, frames, reverse=False, **options) -> list[dict]:
        features, _ = self._features(title)
        data, sides = self.dataset, []
        for clips in (data.train, data.val):
            rows = [features[clip] for clip in clips]
            if frames == VIDEO_FRAMES:  # that paper picks a video's frames once, before training
                rows = [r[((np.arange(frames) + 0.5) * len(r) / frames).astype(int)] for r in rows]
            side = rows, [data.labels.index(clip.label) for clip in clips]
            sides.append(both_ways(side) if reverse else side)
        found = []
        for seed in range(self._seeds):
            key = digest(title, head, frames, reverse, options, seed, self._steps)
            if not (path := self.folder / "trials" / f"{key}.json").exists():
                scores = trial(*sides, head, frames, seed, self._steps, **options)
                with atomic(path) as scratch:
                    scratch.write_text(json.dumps(scores))
            found.append(json.loads(path.read_text()))
        return found

    def trn(self):
        def both(head, frames, *conditions, **options):
            runs = (self.trials(RESNET, head, frames, way, **options) for way in (False, True))
            return [spread(run, name) for run in runs for name in conditions or ["whole"]]

        sets = ("skate", "forward or reversed")
        table(
            ["frames", *(f"{name}: {head}" for name in sets for head in ("average", "TRN"))],
            (
                [n, *(x for pair in zip(both("avg", n), both("trn", n), strict=True) for x in pair)]
                for n in (2, 4, 8)
            ),
        )
        table(
            ["TRN, 8 frames", *sets],
            [
                ["in order", *both("trn", 8)],
                ["trained in order, tested shuffled", *both("trn", 8, "shuffled")],
                ["trained and tested shuffled", *both("trn", 8, "shuffled", shuffle=True)],
            ],
        )
        seen = {"quarter": "25%", "half": "50%", "whole": "all"}
        table(
            ["8 frames", *(f"{name}: {share}" for name in sets for share in seen.values())],
            ([HEAD_NAMES[head], *both(head, 8, *seen)] for head in ("avg", "trn")),
        )

    def accuracy(self):
        def row(title, head, shape):
            runs, (_, frame_s) = (
                self.trials(title, head, VIDEO_FRAMES, **shape),
                self._features(title),
            )
            return [
                f"{title} + {HEAD_NAMES[head]}",
                spread(runs, "whole"),
                f"{frame_s * VIDEO_FRAMES * len(self.dataset.train):.0f} s",
                f"{statistics.median(run['seconds'] for run in runs):.0f} s",
            ]

        models = (model for model in MODELS if model[0] in self._backbones.keys() & self.trained)
        table(["model", "accuracy", "training: features", "head"], (row(*m) for m in models))

    def speed(self, rounds=3):
        """Whole videos of 20 frames, as the paper times them, in fp32 on one thread."""
        video = np.random.default_rng(0).integers(0, 256, (VIDEO_FRAMES, 240, 320, 3), np.uint8)
        runners, memory = {}, {}
        for title, head, shape in (model for model in MODELS if model[0] in self._backbones):
            backbone, name = self._backbones[title], f"{title} + {HEAD_NAMES[head]}"
            if not (bundle := self.folder / f"{backbone}-{head}.edgevid").exists():
                network = random_network(backbone, head, 4.0, 101, **shape)
                export_network(network, bundle, precision="fp32")
            command = [sys.executable, Path(__file__).with_name("papers_memory.py"), bundle]
            memory[name] = json.loads(subprocess.check_output(command))
            model = edgevid.load(bundle, "cpu", threads=1, exact=True)
            runners[name] = partial(model.predict, video, "rgb")
        turns = [race(runners, 1) for _ in range(rounds)]
        base = next(iter(runners))

        def row(name):
            ratios = [turn[base] / turn[name] for turn in turns]
            return [
                name,
                f"{VIDEO_FRAMES / statistics.median(turn[name] for turn in turns):.1f}",
                f"{statistics.median(ratios):.2f}× ({min(ratios):.2f}–{max(ratios):.2f})",
                f"{memory[name]['grown']:.0f} MB",
                f"{memory[base]['grown'] / memory[name]['grown']:.2f}×",
                f"{memory[name]['peak']:.0f} MB",
            ]

        table(["model", "frames/s", "speed", "growth", "less memory", "peak"], map(row, runners))


def spread(runs: list[dict], condition: str) -> str:
    """The mean over the seeds, with the lowest and the highest."""
    found = [100 * run[condition] for run in runs]
    return f"{statistics.mean(found):.0f}% ({min(found):.0f}–{max(found):.0f})"


def table(header, rows) -> None:
    print(f"\n| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)


if __name__ == "__main__":
    parts = ("trn", "accuracy", "speed")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="WORK_DIR")
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--train", choices=BACKBONES, action="append", help="another backbone")
    options = parser.parse_args()

    torch.set_num_threads(1)
    experiments = Experiments(SHARED / "data/skate", options.folder)
    experiments.trained.update(options.train or ())
    data = experiments.dataset
    print(f"{describe_machine()}\n{len(data.train)} clips to train on, {len(data.val)} to score")
    for part in [options.only] if options.only else parts:
        getattr(experiments, part)()
