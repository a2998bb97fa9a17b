"""The windows of each step: which clips, which of their frames, and what is done to them."""

import dataclasses
import math
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from edgevid.datasets import Clip
from edgevid.errors import VideoError
from edgevid.models.network import head_class
from edgevid.training.examples import Cut
from edgevid.training.finetune.augment import calmed, cropped, mirrored, restless
from edgevid.training.finetune.frames import Frames, Motion
from edgevid.training.finetune.job import Job
from edgevid.training.loss import clip_weights, targets_of
from edgevid.training.split import Indices
from edgevid.training.windows import Take
from edgevid.video.picture import Pixels

IDLE_SHARE = 1 / 3  # windows that show nothing, for each that shows its clip's labels
IDLE_WEIGHT = 2.0
_EMPTY = -1  # in place of a frame's index: the scene without whatever moves through it
_MEDIAN_OF = 7
_SUDDEN = 0.1  # of the windows that show nothing: a light goes on, or the camera turns


class Batch(NamedTuple):
    clips: Tensor  # uint8 [windows, frames, C, H, W]
    targets: Tensor  # [windows, classes]
    weights: Tensor  # [windows]; 0 for one that would not decode
    keep: Tensor  # [windows, features]: dropout's mask
    faults: list[str]


class Batches(torch.utils.data.Dataset[Batch]):
    """Item i is this rank's part of step i, counted from the start of the run.

    An epoch has one window of each clip, and some that show nothing, drawn as the frozen recipe
    draws them: so the model stays quiet on an idle scene.
    """

    def __init__(self, job: Job, frames: Frames, motions: Mapping[Clip, Motion]) -> None:
        self._job, self._frames, self._motions = job, frames, motions
        self._branch, self._clips = job.plan.spec.branch, list(motions)
        self._is_flow = self._branch.input == "flow"
        self._weights = clip_weights(self._clips, job.output)
        self._mirror = job.settings.mirrored_labels(job.output.labels)
        quiet = set(job.plan.idle_labels)
        self._idle = [clip for clip in self._clips if clip.label in quiet]
        stills = math.ceil(len(self._clips) * IDLE_SHARE) if self._idle else 0
        self._windows = len(self._clips) + stills
        self.steps_an_epoch = math.ceil(self._windows / job.settings.batch)
        self._order = -1, np.arange(0)

    def __getitem__(self, step: int) -> Batch:
        job, size = self._job, self._job.settings.batch
        epoch, within = divmod(step, self.steps_an_epoch)
        if self._order[0] != epoch:
            self._order = epoch, job.generator("order", epoch).permutation(self._windows)
        # The last step of an epoch is filled from the first, so that every rank has windows.
        drawn = (
            self._draw(
                int(self._order[1][place % self._windows]), job.generator("window", epoch, place)
            )
            for place in job.ranks.share(range(within * size, (within + 1) * size))
        )
        *parts, faults = zip(*drawn, strict=True)
        clips, targets, weights, keep = map(torch.stack, parts)
        return Batch(clips, targets, weights, keep, [fault for fault in faults if fault])

    def _draw(
        self, index: int, rng: np.random.Generator
    ) -> tuple[Tensor, Tensor, Tensor, Tensor, str]:
        settings, preprocess = self._job.settings, self._branch.preprocess
        if acting := index < len(self._clips):
            clip, weight = self._clips[index], float(self._weights[index])
        else:
            clip, weight = self._idle[rng.integers(len(self._idle))], IDLE_WEIGHT
        try:
            window, fault = self._window(clip, acting, rng), ""
        except VideoError as error:  # the file has changed since the run began
            window = torch.zeros(self._job.plan.spec.frames, len(preprocess.mean), *preprocess.size)
            weight, fault = 0.0, str(error)
        if self._mirror and rng.random() < 0.5:
            window = mirrored(window, self._is_flow)
            clip = dataclasses.replace(clip, labels=tuple(self._mirror[x] for x in clip.labels))
        if self._is_flow and not acting:
            window = calmed(window, rng)
        elif self._idle and not self._is_flow:
            window = restless(window, rng)
        kept = rng.random(self._branch.backbone.features) >= settings.dropout
        return (
            window.round().clamp(0, 255).byte(),
            targets_of([clip], self._job.output)[0] * acting,
            torch.tensor(weight),
            torch.from_numpy(kept / (1 - settings.dropout)).float(),
            fault,
        )

    def _window(self, clip: Clip, acting: bool, rng: np.random.Generator) -> Tensor:
        crop = partial(cropped, preprocess=self._branch.preprocess, least=self._job.settings.crop)
        window = crop(self._pictures(clip, self._places(clip, acting, rng)), rng=rng)
        if not (acting or self._is_flow) and len(window) > 1 and rng.random() < _SUDDEN:
            other = self._clips[rng.integers(len(self._clips))]
            window[rng.integers(1, len(window)) :] = crop(
                self._frames.uncropped(other, [0]), rng=rng
            )
        return window

    def _places(self, clip: Clip, acting: bool, rng: np.random.Generator) -> Indices:
        job, head = self._job, self._branch.head
        positions = np.array(self._frames.positions(clip), np.float64)
        slack = clip.slack if isinstance(clip, Cut) else None
        progress = self._motions[clip].progress.astype(np.float64)
        take = Take(positions, progress, slack, _EMPTY, ordered=not head.direct)
        in_streams = head_class(head.kind).sees_order and not (job.shuffle or self._is_flow)
        places = take.window(job.plan.spec.frames, acting or self._is_flow, in_streams, rng)
        return rng.permutation(places) if job.shuffle else places

    def _pictures(self, clip: Clip, places: Indices) -> Pixels:
        if not (empty := places == _EMPTY).any():
            return self._frames.uncropped(clip, places.tolist())
        spread = np.linspace(0, len(self._frames.positions(clip)) - 1, _MEDIAN_OF).astype(int)
        pictures = self._frames.uncropped(clip, [*spread, *places.clip(0)])
        pictures[_MEDIAN_OF:][empty] = torch.from_numpy(pictures[:_MEDIAN_OF]).median(0).values
        return pictures[_MEDIAN_OF:]
