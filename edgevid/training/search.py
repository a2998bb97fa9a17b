"""`--features auto`: the cheapest features that cross-validation cannot tell from the best.

Picture sizes and taps are tried with a ridge probe, on one window of each training clip. Clips
of one scene are not independent, so differences are judged scene by scene.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from edgevid.bundle import HeadSpec
from edgevid.models.backbone import POOLED, Tap, TimmBackbone
from edgevid.training.features import Features, candidate_taps
from edgevid.training.fit import Fit, Task, epochs_for
from edgevid.training.probe import EVERYTHING, LOOKS, MOTION, ORDERLESS, Judge, Probe, Trial
from edgevid.training.split import Indices

SIDES = (96, 128)  # tried beside the backbone's own
_NEGLIGIBLE = 0.03  # a difference in the mean loss
_TOO_MUCH = 0.08  # to give up for speed, however unsure a few large scenes leave it
_STANDARD_ERRORS = 2.0
_MAX_DIRECT = 2048  # channels; the kernels' weights for them grow with the square
_NARROW = HeadSpec("trn", 64, 64, centred=32)
_TRIAL_STEPS, _TRIAL_EPOCHS = 100, 5


def sizes_of(backbone: TimmBackbone) -> list[TimmBackbone]:
    """The backbone at each size to try, smallest first."""
    smaller = (side for side in SIDES if side < min(backbone.preprocess().size))
    return [*filter(None, map(backbone.resized, smaller)), backbone]


def survey(backbone: TimmBackbone, frames: int) -> Features:
    stages = backbone.inner_stages()
    taps = candidate_taps(stages, backbone.stripes(stages[0])) if stages else [POOLED]
    return Features(backbone, taps, frames)


@dataclass(frozen=True)
class Candidate:
    survey: Features
    tap: Tap
    trial: Trial

    @property
    def cost(self) -> float:
        """Pixels, times the share of the backbone that they pass through."""
        depth = 1 if self.tap == POOLED else (1 + len(self.tap.stages)) / 4
        return math.prod(self.survey.backbone.preprocess().size) * depth

    def dense(self) -> Features:
        """For training. It keeps the taps that cost no more, which another seed may choose."""
        taps = self.survey.taps
        if self.tap != POOLED:
            taps = [tap for tap in taps if 0 < len(tap.stages) <= len(self.tap.stages)]
        return Features(self.survey.backbone, taps, self.survey.frames, dense=True)


class Choice(NamedTuple):
    """Two uses of one picture size and depth."""

    for_head: Candidate
    orderless: Candidate | None  # unless order clearly helps


class Search:
    def __init__(self, judge: Judge, scenes: Indices) -> None:
        """`scenes` numbers the scene of each of the judge's clips."""
        self._judge = judge
        self._scenes = np.unique(scenes[judge.held], return_inverse=True)[1]
        self._guessing = float(judge.losses(judge.logits(judge.targets[judge.held], 0)).mean())

    def choose(self, sizes: Sequence[TimmBackbone], frames: int, sees_order: bool) -> Choice:
        if not self._judge.folds:  # too few clips to judge on, so nothing is given up
            features = survey(sizes[min(1, len(sizes) - 1)], frames)
            tap = next((tap for tap in features.taps if tap.stripes and sees_order), POOLED)
            mix = EVERYTHING if sees_order else LOOKS
            return Choice(Candidate(features, tap, Trial(mix, 1.0, 1.0, torch.zeros(0))), None)
        found: list[Candidate] = []
        lowest = math.inf
        for backbone in sizes:
            features = survey(backbone, frames)
            features.compute(self._judge.clips)
            for tap in features.taps:
                probe = Probe(features, tap, self._judge)
                mixes = [MOTION, EVERYTHING] if sees_order else [LOOKS]
                if sees_order and not tap.stripes and features.widths[tap] <= _MAX_DIRECT:
                    mixes.append(ORDERLESS)
                found += [Candidate(features, tap, probe.trial(mix)) for mix in mixes]
            best = min(found, key=lambda candidate: candidate.trial.loss)
            gained, lowest = lowest - best.trial.loss, best.trial.loss
            # Nothing could be clearly better; or the action is seen, and more pixels added nothing.
            if lowest <= _NEGLIGIBLE or (gained <= _NEGLIGIBLE and lowest < self._guessing / 2):
                break
        good = [c for c in found if not self._beats(best.trial.losses, c.trial.losses)]
        cheapest = min(candidate.cost for candidate in good)
        good = [candidate for candidate in good if candidate.cost == cheapest]
        probes = [candidate for candidate in good if candidate.trial.mix == ORDERLESS]
        # Stripes show pace, by which a stream tells a gesture from the way back. Clips cannot
        # show the need for that, nor the harm that appearance does in another room.
        head = min(
            good,
            key=lambda c: (
                not (sees_order and c.tap.stripes),
                c.trial.loss - _NEGLIGIBLE * (c.trial.mix == MOTION),
            ),
        )
        return Choice(head, min(probes, key=lambda c: c.trial.loss, default=None))

    def probe_beats_a_head(self, trial: Trial, task: Task, seed: int) -> bool:
        """Against a narrow TRN, which stands for the real one at a fraction of the cost.

        The probe varies less, so it wins a draw, unless it has learnt next to nothing or the task
        is easy for both: a head has seen windows as a stream cuts them.
        """
        judge, logits = self._judge, []
        if not 3 * _NEGLIGIBLE < trial.loss < self._guessing - _NEGLIGIBLE:
            return False
        for fold in judge.folds:
            rest = [clip for index, clip in enumerate(judge.clips) if index not in fold]
            head = Fit(task, _NARROW, rest, seed).run(epochs_for(rest, _TRIAL_STEPS, _TRIAL_EPOCHS))
            logits.append(task.logits(head, [judge.clips[index] for index in fold]))
        # Its confidence is tuned on the held-out clips, as the probe's was.
        loss = min(judge.losses(torch.cat(logits) * 2 ** (n / 2)).mean() for n in range(-4, 5))
        return trial.loss < float(loss) + _NEGLIGIBLE

    def _beats(self, better: Tensor, worse: Tensor) -> bool:
        gains = (worse - better).numpy()
        by_scene = np.bincount(self._scenes, gains - gains.mean())
        count = len(by_scene)
        error = math.sqrt(by_scene @ by_scene * count / max(count - 1, 1)) / len(gains)
        return bool(gains.mean() > np.clip(_STANDARD_ERRORS * error, _NEGLIGIBLE, _TOO_MUCH))
