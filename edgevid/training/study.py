"""The frozen recipe: split the clips, choose features, fit a head, and score it.

The held-out clips only ever report. Every choice is made on folds of the others.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from edgevid.bundle import Branch, HeadSpec, ModelSpec, Output
from edgevid.datasets import Clip
from edgevid.models.backbone import POOLED, TimmBackbone
from edgevid.models.head import Head
from edgevid.models.network import Network, head_class
from edgevid.progress import track
from edgevid.training.examples import Examples, busy_cuts, require_classes
from edgevid.training.features import Features, Floats
from edgevid.training.fit import Fit, Task, epochs_for
from edgevid.training.loss import chance, score, targets_of
from edgevid.training.probe import LOOKS, MOTION, Judge, Probe, Shortcut
from edgevid.training.search import Search, sizes_of, survey
from edgevid.training.split import split_clips

_STEPS, _EPOCHS = 400, 30  # training takes whichever is longer
_PACE_STEPS = 2000  # with stripes: pace takes longer to learn than labels do
_PROBED = 1000  # clips that choices are made on
_LOOKS = 512  # values that tell one scene from another
_FEW = 1000  # clips, from which a narrow TRN learns all that a wide one does


@dataclass(frozen=True)
class Scores:
    """On the held-out clips, from 0 to 1: top-1 accuracy, or mAP for several labels a clip."""

    accuracy: float
    single_frame: float | None  # of a classifier that sees the middle frame alone
    chance: float  # of knowing only how common each class is
    per_label: dict[str, tuple[int, int]]  # of a softmax: right answers, and clips

    @staticmethod
    def of(logits: Tensor, targets: Tensor, output: Output, single_frame: float | None) -> "Scores":
        per_label = {}
        if output.activation == "softmax":
            right = targets * functional.one_hot(logits.argmax(dim=1), len(output.labels))
            counts = torch.stack([right.sum(dim=0), targets.sum(dim=0)], dim=1).int().tolist()
            per_label = {x: (a, b) for x, (a, b) in zip(output.labels, counts, strict=True) if b}
        accuracy = score(logits, targets, output)
        return Scores(accuracy, single_frame, chance(targets, output), per_label)

    @property
    def scene_suffices(self) -> bool:
        """Whether one frame gets most of the way from guessing to the model's accuracy."""
        lead = (self.single_frame or 0) - self.chance
        return lead > max(0.8 * (self.accuracy - self.chance), 0.1)


@dataclass(frozen=True)
class Recipe:
    backbone: str
    head: HeadSpec
    frames: int
    auto: bool  # whether the features are chosen; else they are the last stage, pooled
    fixed_size: bool = False  # the backbone's picture size is not up for choice
    fixed_shape: bool = False  # nor are the head's widths
    shuffle: bool = False
    seed: int = 0


@dataclass(frozen=True)
class Trained:
    network: Network
    epochs: int
    fitted: list[Clip]
    reserved: list[Clip]  # set aside on request, for a later training to stop on
    held_out: list[Clip]
    idle: list[Clip]  # those from which windows that show nothing were made
    skipped: int  # clips that would not decode
    scores: Scores | None


class Study:
    def __init__(
        self, examples: Examples, backbone: TimmBackbone, recipe: Recipe, reserve: bool = False
    ) -> None:
        self._examples, self._recipe = examples, recipe
        sees_order = head_class(recipe.head.kind).sees_order
        self._ordered = sees_order and recipe.frames > 1 and not recipe.shuffle
        self._sizes = sizes_of(backbone) if recipe.auto and not recipe.fixed_size else [backbone]
        if recipe.auto:
            self._first = survey(self._sizes[0], recipe.frames)
        else:
            self._first = Features(backbone, [POOLED], recipe.frames, dense=True)
        clips = self._first.compute(examples.train)
        require_classes(examples.output.labels, clips)
        self._skipped = examples.unreadable + len(examples.train) - len(clips)

        split = split_clips(clips, self._looks(clips), recipe.seed, not examples.val, reserve)
        self._fitted, self._reserved, held_out = (
            [clips[index] for index in side]
            for side in (split.fitted, split.reserved, split.held_out)
        )
        self._held_out = examples.val or held_out
        rng = np.random.default_rng(recipe.seed)
        probed = np.sort(rng.permutation(split.fitted)[:_PROBED])
        folds = [probed.searchsorted(f) for f in split.folds(clips, probed, recipe.seed)]
        self._judge = Judge([clips[index] for index in probed], examples.output, folds)
        # A few scenes give no measure of how scenes differ.
        few = len(set(split.scenes[probed])) < 5
        self._search = Search(self._judge, probed if few else split.scenes[probed])

    def run(self) -> Trained:
        recipe, output = self._recipe, self._examples.output
        spec, shortcut = recipe.head, None
        task = Task(self._first, POOLED, output, recipe.shuffle)
        if recipe.auto:
            task, spec, shortcut = self._choose()
        clips = [*self._fitted, *self._long_cuts(task)]
        # A head that cannot see order cannot tell a still from a clip.
        idle = task.moving(clips) if self._ordered else []
        output = dataclasses.replace(output, gated=bool(idle) and output.activation == "softmax")
        task = dataclasses.replace(task, output=output)

        epochs = epochs_for(clips, _PACE_STEPS if task.tap.stripes else _STEPS, _EPOCHS)
        fit = Fit(task, spec, clips, recipe.seed, idle, shortcut)
        head = fit.run(epochs, lambda items: track(items, "Training", epochs))
        head = shortcut.joined(head) if shortcut else head

        backbone = task.features.backbone
        backbone.tap = task.tap
        backbone_spec = backbone.spec(recipe.backbone, task.features.widths[task.tap])
        branch = Branch(backbone.preprocess(), backbone_spec, head.spec)
        model = ModelSpec((branch,), (output,), recipe.frames, self._examples.window)
        held_out, scores = self._score(task, head)
        skipped = self._skipped + len(self._held_out) - len(held_out)
        network = Network(model, backbone, head)
        sides = self._fitted, self._reserved, held_out
        return Trained(network, epochs, *sides, idle, skipped, scores)

    def _looks(self, clips: Sequence[Clip]) -> Floats:
        first, tap = self._first, self._first.taps[0]
        looks = np.zeros((len(clips), min(first.widths[tap], _LOOKS)), np.float32)
        for row, clip in zip(looks, clips, strict=True):
            if clip.scene is None:
                row[:] = first.window(clip, tap).mean(axis=0)[:_LOOKS]
        return looks

    def _choose(self) -> tuple[Task, HeadSpec, Shortcut | None]:
        recipe, output, spec = self._recipe, self._examples.output, self._recipe.head
        choice, probe = self._search.choose(self._sizes, recipe.frames, self._ordered)
        features = choice.dense()
        fitted = features.compute(self._fitted)
        self._skipped += len(self._fitted) - len(fitted)
        self._fitted = fitted
        task, shortcut = Task(features, choice.tap, output, recipe.shuffle), None
        if (
            probe
            and len(fitted) <= _PROBED  # or else the probe has seen only some of the clips
            and (spec.kind, output.activation) == ("trn", "softmax")
            and self._search.probe_beats_a_head(probe.trial, task, recipe.seed)
        ):
            task = dataclasses.replace(task, tap=probe.tap)
            shortcut = Probe(probe.survey, probe.tap, self._judge).direct(probe.trial)
        if spec.kind == "trn" and not recipe.fixed_shape and (shortcut or len(fitted) <= _FEW):
            spec = dataclasses.replace(spec, width=64 if shortcut else 128, hidden=64)
        mix = choice.trial.mix
        centred = 0 if mix == LOOKS else 1 if mix == MOTION or shortcut else 0.5
        return task, dataclasses.replace(spec, centred=int(centred * spec.width)), shortcut

    def _long_cuts(self, task: Task) -> list[Clip]:
        families = [cuts for clip in self._fitted if (cuts := self._examples.cuts_of(clip))]
        decoded = set(task.features.compute([cut for cuts in families for cut in cuts]))
        kept = []
        for cuts in families:
            motion = {
                cut: float(np.linalg.norm(task.features.window(cut, task.tap).std(axis=0)))
                for cut in cuts
                if cut in decoded
            }
            kept += busy_cuts(motion)
        return kept

    def _score(self, task: Task, head: Head) -> tuple[list[Clip], Scores | None]:
        dense, output = task.features, task.output
        features = Features(dense.backbone, dense.taps, dense.frames)
        if dense is self._first and not self._examples.val:
            features = dense
        if not (clips := features.compute(self._held_out)):
            return [], None
        targets = targets_of(clips, output)
        logits = dataclasses.replace(task, features=features).logits(head, clips)
        probe = Probe(dense, task.tap, self._judge, middle=True)
        from_one = probe.logits(probe.trial(LOOKS), features, clips)
        return clips, Scores.of(logits, targets, output, score(from_one, targets, output))
