"""Train several models on one split, export and time them, to choose one for a device.

Needs the `train` extra.
"""

import dataclasses
import itertools
import json
import logging
import math
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from edgevid import export, training
from edgevid.analysis.chart import Chart, Point, Series, svg
from edgevid.bundle.manifest import require_export_options
from edgevid.datasets import Clip, Dataset, read_dataset
from edgevid.datasets.origin import recall_clips
from edgevid.errors import DataError, ModelError, UsageError, require_range
from edgevid.files import PathLike, atomic
from edgevid.models.backbone import create_timm
from edgevid.models.checkpoint import fingerprint
from edgevid.models.network import head_class
from edgevid.runtime.devices import require_device

BACKBONES = ("resnet18", "mobilenetv3_large_100", "vit_tiny_patch16_224")
HEADS = ("trn", "ret")
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Candidate:
    backbone: str
    head: str
    bundle: Path
    frames: int  # key frames a window
    accuracy: float  # top-1 on the held-out clips, or mAP where a clip has several labels
    clips: int  # held out
    train_s: float  # with the time for any features that were not yet cached
    precision: str
    fps: float  # key frames per second
    realtime: float  # seconds of video per second: about how many cameras it can follow
    latency_ms: float  # the median
    memory_mb: float  # the peak of a process that runs it

    def beats(self, other: "Candidate") -> bool:
        """Whether it is as good in accuracy, speed and memory, and better in one."""
        own, theirs = ((c.accuracy, c.realtime, -c.memory_mb) for c in (self, other))
        return own != theirs and all(a >= b for a, b in zip(own, theirs, strict=True))


@dataclass(frozen=True)
class Comparison:
    candidates: list[Candidate]  # most accurate first
    failures: dict[str, str]  # why each other model could not be made
    metric: str  # "top-1" or "mAP"
    machine: str
    plot: Path

    @property
    def front(self) -> list[Candidate]:
        """The candidates that no other beats."""
        return [c for c in self.candidates if not any(o.beats(c) for o in self.candidates)]

    @property
    def margin(self) -> float:
        """Half the width of Wilson's 95% interval, for the accuracy that has the widest."""
        clips, z = self.candidates[0].clips, 1.96
        variance = max(c.accuracy * (1 - c.accuracy) for c in self.candidates) / clips
        return z * math.sqrt(variance + (z / 2 / clips) ** 2) / (1 + z * z / clips)


def compare(
    data: PathLike,
    output: PathLike = "comparison",
    *,
    backbones: Sequence[str] = BACKBONES,
    heads: Sequence[str] = HEADS,
    precision: str = "auto",
    target: str = "cpu",
    device: str = "auto",
    threads: int | None = None,
    seconds: float = 5.0,
    force: bool = False,
    **options: Any,
) -> Comparison:
    """Write each model's checkpoint and bundle, and plot.svg, into the folder `output`.

    `options` go to `train`. Each bundle is timed for `seconds` on this machine's `device`.
    """
    models = list(dict.fromkeys(itertools.product(backbones, heads)))
    if not models:
        raise UsageError("There is nothing to compare. Give a backbone and a head, or more.")
    require_export_options(precision, target)
    require_range("seconds", seconds, 0, 86400)
    require_range("threads", 1 if threads is None else threads, 1, 1024)
    require_device(device)
    for head in heads:
        head_class(head)
    for backbone in backbones:
        create_timm(backbone)
    plot = Path(output, "plot.svg")
    checkpoints = {model: Path(output, "{}-{}.pt".format(*model)) for model in models}
    bundles = (checkpoint.with_suffix(".edgevid") for checkpoint in checkpoints.values())
    taken = next(filter(os.path.lexists, (plot, *checkpoints.values(), *bundles)), None)
    if taken and not force:
        raise UsageError(
            f"{taken} exists. Choose another folder with -o, or replace it with --force."
        )

    dataset, candidates, failures, machine = read_dataset(data), [], {}, ""
    for number, ((backbone, head), checkpoint) in enumerate(checkpoints.items(), 1):
        log.info("Model %d of %d: %s + %s.", number, len(models), backbone, head)
        try:
            started = time.monotonic()
            report = training.train(
                dataset,
                checkpoint,
                backbone=backbone,
                head=head,
                force=True,
                **options,
            )
            spent = time.monotonic() - started
            if report.scores is None:
                raise DataError(f"{data} has too few clips to hold any out. Add some, or a val/.")
            dataset = _with_split_of(checkpoint, dataset)
            bundle = export.export(checkpoint, precision=precision, target=target)
            timed = _time_apart(bundle, device, threads, seconds)
        except ModelError as error:  # the others are still worth having
            log.warning("Left out: %s", error)
            failures[checkpoint.stem] = str(error)
            continue
        machine = timed["gpu"] or timed["machine"]
        candidates.append(
            Candidate(
                backbone=backbone,
                head=head,
                bundle=bundle,
                frames=report.spec.frames,
                accuracy=report.scores.accuracy,
                clips=report.held_out_clips,
                train_s=spent,
                latency_ms=timed["latency_ms"]["p50"],
                **{key: timed[key] for key in ("precision", "fps", "realtime", "memory_mb")},
            )
        )
    if not candidates:
        raise ModelError(f"No model could be made. {next(iter(failures.values()))}")
    candidates.sort(key=lambda candidate: (-candidate.accuracy, -candidate.realtime))
    result = Comparison(
        candidates, failures, "mAP" if dataset.multi_label else "top-1", machine, plot
    )
    with atomic(plot) as scratch:
        scratch.write_text(draw(result), encoding="utf-8")
    return result


def _with_split_of(checkpoint: Path, dataset: Dataset) -> Dataset:
    """Hold out what the checkpoint did. Left to itself, each backbone would find other scenes."""
    if dataset.val or dataset.train_recordings:  # recordings are split by name
        return dataset
    _, held_out = recall_clips(fingerprint(export.import_checkpoint(checkpoint)))
    held = {(clip.path, clip.span) for clip in held_out}
    sides: tuple[list[Clip], list[Clip]] = [], []
    for clip in dataset.train:
        sides[(clip.path.resolve(), clip.span) in held].append(clip)
    return dataclasses.replace(dataset, train=sides[0], val=sides[1])


def _time_apart(bundle: Path, device: str, threads: int | None, seconds: float) -> dict[str, Any]:
    """In a new process, whose memory has neither torch nor another model in it."""
    command = [sys.executable, "-m", "edgevid", "bench", str(bundle.absolute()), "--json"]
    command += ["--device", device, "--seconds", str(seconds)]
    command += ["--threads", str(threads)] if threads else []
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise ModelError(f"{bundle} could not be timed. {done.stderr.strip()[-400:]}")
    return json.loads(done.stdout)


def draw(comparison: Comparison) -> str:
    """Accuracy against speed and against memory, as SVG: a colour a head, a note a backbone."""
    candidates = comparison.candidates
    accuracies = [candidate.accuracy for candidate in candidates]
    # An axis fitted to the points alone would make noise look like a difference.
    low, high = min(accuracies) - comparison.margin, max(accuracies) + comparison.margin

    def chart(title: str, x_title: str, field: str) -> Chart:
        series = [
            Series(
                head,
                [
                    Point(getattr(c, field), c.accuracy, c.backbone.removesuffix("_patch16_224"))
                    for c in candidates
                    if c.head == head
                ],
            )
            for head in sorted({candidate.head for candidate in candidates})
        ]
        y_title = f"{comparison.metric} on {candidates[0].clips} held-out clips"
        return Chart(title, x_title, y_title, series, y_range=(max(low, 0), min(high, 1)))

    return svg(
        [
            chart("Speed", "key frames a second", "fps"),
            chart("Video followed", "times real time", "realtime"),
            chart("Memory", "MB at the peak", "memory_mb"),
        ]
    )
