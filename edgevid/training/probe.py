"""Ridge regression on summaries of a window: quick to cross-validate, and hard to overfit.

It ranks features for `--features auto`. Where order plays no part in a task it usually beats a
fitted head too, and then it goes into the model, as a TRN's direct channels.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from edgevid.bundle import Output
from edgevid.datasets import Clip
from edgevid.models.backbone import Tap
from edgevid.models.head import Head
from edgevid.models.trn import Direct, RelationHead
from edgevid.training.features import Features, Floats
from edgevid.training.fit import standardiser
from edgevid.training.loss import clip_weights, losses, targets_of
from edgevid.training.split import Indices

_PENALTIES = (0.1, 0.3, 1.0, 3.0)  # against a Gram matrix whose diagonal averages 1
_GAINS = torch.logspace(-2, 4.5, 27, base=2)  # from a regression's outputs to logits
_INTERCEPT = 10.0


class Mix(NamedTuple):
    """How much each summary of a window counts."""

    mean: float  # what it looks like
    change: float  # how much each channel changes between frames, anywhere in the picture
    course: float  # the way that it changes: the two slowest cosines over time


LOOKS, ORDERLESS = Mix(1, 0, 0), Mix(0.25, 0.75, 0)
MOTION, EVERYTHING = Mix(0, 0.25, 0.75), Mix(0.25, 0.25, 0.5)


class Judge:
    """Turns the outputs of a cross-validation into a loss for each clip that it held out."""

    def __init__(self, clips: Sequence[Clip], output: Output, folds: Sequence[Indices]) -> None:
        self.clips, self.folds = clips, folds
        self.output = dataclasses.replace(output, gated=False)
        self.targets, self.weights = targets_of(clips, output), clip_weights(clips, output)
        self.held = np.concatenate([np.empty(0, np.intp), *folds])
        self.prior = (self.weights @ self.targets / len(clips)).clamp(1e-3, 1 - 1e-3)

    def logits(self, outputs: Tensor, gain: float) -> Tensor:
        """`outputs` estimate the targets less the prior."""
        return gain * outputs + (self.prior.logit() if self.output.activation == "sigmoid" else 0)

    def losses(self, logits: Tensor) -> Tensor:
        return self.weights[self.held] * losses(logits, self.targets[self.held], self.output, 0)


class Trial(NamedTuple):
    mix: Mix
    penalty: float
    gain: float
    losses: Tensor  # [held-out clips]

    @property
    def loss(self) -> float:
        return float(self.losses.sum()) / max(len(self.losses), 1)


class Probe:
    def __init__(self, features: Features, tap: Tap, judge: Judge, middle: bool = False) -> None:
        """With `middle`, it sees only the middle frame of each window."""
        self._tap, self._judge, self._middle = tap, judge, middle
        self._cells, self._lowest = tap.cells, 0.0
        self._parts = self._summaries(features, judge.clips)
        self._standards = []
        for part in self._parts:
            mean, scale = standardiser(part)
            part -= mean
            part *= scale
            length = np.float32(np.linalg.norm(part) / math.sqrt(len(part)) + 1e-6)
            part /= length
            self._standards.append((mean, scale / length))
        self._grams = [torch.from_numpy(part @ part.T) for part in self._parts]

    def trial(self, mix: Mix) -> Trial:
        """Cross-validate, with the best penalty."""
        judge, trials = self._judge, []
        for penalty in _PENALTIES if judge.folds else ():
            inverse, duals = self._solve(mix, penalty)
            # What a fit without a fold would get wrong on it follows from the fit with it.
            errors = [torch.linalg.solve(inverse[f][:, f], duals[f]) for f in judge.folds]
            outputs = (judge.targets - judge.prior)[judge.held] - torch.cat(errors).float()
            found = (
                Trial(mix, penalty, gain, judge.losses(judge.logits(outputs, gain)))
                for gain in _GAINS.tolist()
            )
            trials.append(min(found, key=lambda trial: trial.loss))
        return min(trials, key=lambda t: t.loss, default=Trial(mix, 1.0, 1.0, torch.zeros(0)))

    def logits(self, trial: Trial, features: Features, clips: Sequence[Clip]) -> Tensor:
        weights, bias = self._linear(trial)
        rows = (zip(self._summaries(features, [clip]), weights, strict=True) for clip in clips)
        return torch.cat([sum((torch.from_numpy(x) @ w for x, w in row), bias) for row in rows])

    def direct(self, trial: Trial) -> "Shortcut":
        """The probe of a mix that has no order, in the form that a TRN holds."""
        (mean, change, _), bias = self._linear(trial)
        direct, lift = Direct(*mean.shape).requires_grad_(False), -2 * self._lowest
        direct.mean.weight.copy_(mean.T)
        direct.mean.bias.copy_(bias - lift * mean.sum(dim=0))
        direct.change.weight.copy_(change.repeat_interleave(self._cells, 0).T / self._cells)
        return Shortcut(direct, lift)

    def _solve(self, mix: Mix, penalty: float) -> tuple[Tensor, Tensor]:
        judge = self._judge
        gram = sum((share * gram for share, gram in zip(mix, self._grams, strict=True)), _INTERCEPT)
        inverse = torch.linalg.inv((gram + torch.diag(penalty / judge.weights)).double())
        return inverse, inverse @ (judge.targets - judge.prior).double()

    def _linear(self, trial: Trial) -> tuple[list[Tensor], Tensor]:
        """The logits' weights [values, classes] for each raw summary, and their bias."""
        duals = self._solve(trial.mix, trial.penalty)[1].float()
        weights, offset = [], _INTERCEPT * duals.sum(dim=0)
        for share, part, (mean, scale) in zip(trial.mix, self._parts, self._standards, strict=True):
            weight = share * torch.from_numpy(scale)[:, None] * (torch.from_numpy(part).T @ duals)
            offset -= torch.from_numpy(mean) @ weight
            weights.append(trial.gain * weight)
        return weights, self._judge.logits(offset, trial.gain)

    def _summaries(self, features: Features, clips: Sequence[Clip]) -> list[Floats]:
        """[clips, values] for each field of `Mix`."""
        width = features.widths[self._tap]
        parts = [np.empty((len(clips), n), "f") for n in (width, width // self._cells, 2 * width)]
        for index, clip in enumerate(clips):
            x = features.window(clip, self._tap)
            x = x[len(x) // 2][None] if self._middle else x
            self._lowest = min(self._lowest, float(x.min()))
            change = np.abs(np.diff(x, axis=0)).sum(axis=0) / max(len(x) - 1, 1)
            cosines = np.cos(np.outer([1, 2], np.arange(len(x)) + 0.5) * np.pi / len(x))
            parts[0][index] = mean = x.mean(axis=0)
            parts[1][index] = change.reshape(-1, self._cells).mean(axis=1)
            parts[2][index] = (cosines @ (x - mean)).ravel()
        return parts


@dataclasses.dataclass(frozen=True)
class Shortcut:
    """A fitted `Direct`, which reads features that are lifted clear of the embedding's ReLU."""

    direct: Direct
    lift: float

    def __call__(self, features: Tensor) -> Tensor:
        return self.direct((features + self.lift).relu())

    @torch.no_grad()
    def joined(self, gate: Head) -> RelationHead:
        """One TRN, from this and one with a single output that is added to every logit."""
        classes, count = self.direct.mean.weight.shape
        spec = dataclasses.replace(gate.spec, width=gate.spec.width + count, direct=count)
        head = RelationHead(spec, count, gate.frames, classes).eval().requires_grad_(False)
        head.direct = self.direct
        assert isinstance(gate, RelationHead)
        assert isinstance(head.embed, nn.Linear) and isinstance(gate.embed, nn.Linear)
        head.embed.weight.copy_(torch.cat([gate.embed.weight, torch.eye(count)]))
        head.embed.bias.copy_(torch.cat([gate.embed.bias, torch.full((count,), self.lift)]))
        for joined, own in zip(head.scales.parameters(), gate.scales.parameters(), strict=True):
            joined.copy_(own)  # the last layers' one row goes to every class
        return head
