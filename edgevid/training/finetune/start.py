"""The model that fine-tuning starts from, and the split of the clips."""

import copy
import dataclasses
import logging
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from edgevid.bundle import Branch, ModelSpec, Preprocess, is_bundle
from edgevid.datasets import Clip
from edgevid.datasets.origin import recall_clips
from edgevid.errors import UsageError
from edgevid.importers.checkpoint import import_checkpoint
from edgevid.inputs.flow_stack import STILL
from edgevid.kernels import Preprocessor
from edgevid.models.backbone import TimmBackbone
from edgevid.models.checkpoint import fingerprint
from edgevid.models.classes import kept_classes, with_outputs
from edgevid.models.network import Network, head_class, widen_input
from edgevid.training.examples import Examples
from edgevid.training.finetune.frames import Frames, motion_of
from edgevid.training.finetune.job import Plan
from edgevid.training.finetune.settings import Finetune
from edgevid.training.finetune.workers import for_each
from edgevid.training.split import split_clips
from edgevid.training.study import Recipe, Study, Trained
from edgevid.video.clip import sample_clip
from edgevid.video.sampling import segment_centres

FLOW_STEPS = 5  # in a stack, as in TSN
_FLOW_DEVIATION = 16.0  # grey levels: 2.5 pixels a step
_FROZEN_CLIPS = 2000  # that the first head is fitted on; the frozen recipe uses no GPU
_CLASS_SAMPLE = 8  # clips that show whether a class moves
_THUMBNAIL = Preprocess((8, 8), (0.0,) * 3, (1.0,) * 3)
log = logging.getLogger(__name__)


def read_initial(settings: Finetune | None, backbone_is_given: bool) -> Network | None:
    """The model of `--init`."""
    if settings is None or settings.init is None:
        return None
    if backbone_is_given:
        raise UsageError(
            "The checkpoint of --init brings its backbone and picture size. Leave out --backbone, "
            "--weights and --size."
        )
    if isinstance(settings.init, Network):
        network = copy.deepcopy(settings.init)
    elif is_bundle(Path(settings.init)):
        raise UsageError(f"{settings.init} is a bundle. Give --init the checkpoint it came from.")
    else:
        network = import_checkpoint(settings.init, labels=settings.init_labels, to_train=True)
    if (head := network.head.spec).kind == "max":  # the same layer, which trains as an average
        branch = dataclasses.replace(
            network.spec.branch, head=dataclasses.replace(head, kind="avg")
        )
        weights = network.head.state_dict()
        network = Network(dataclasses.replace(network.spec, branches=(branch,)), network.backbone)
        network.head.load_state_dict(weights)
    return network


def default_head(settings: Finetune | None, initial: Network | None) -> str:
    to_flow = settings is not None and settings.flow
    if initial and (initial.spec.branch.input == "flow" or not to_flow):
        return initial.head.spec.kind
    return "avg" if to_flow else "trn"


@dataclasses.dataclass(frozen=True)
class Start:
    examples: Examples
    recipe: Recipe
    backbone: partial[TimmBackbone]
    initial: Network | None
    settings: Finetune

    def prepare(self, workers: int) -> tuple[Plan, Network]:
        """An image backbone first gets the frozen recipe's head: a random one would spoil it."""
        examples, reserve = self.examples, self.settings.patience > 0
        from_images = self.initial is None and not self.settings.flow
        if from_images and len(examples.train) <= _FROZEN_CLIPS:
            trained = Study(examples, self.backbone(), self.recipe, reserve).run()
            held_out = [] if examples.val else trained.held_out
            plan = self._frozen_plan(trained, trained.fitted, trained.reserved, held_out)
            if scores := trained.scores:
                plan = dataclasses.replace(
                    plan, frozen_score=scores.accuracy, single_frame_score=scores.single_frame
                )
            return plan, trained.network
        if from_images:
            fitted, reserved, held_out = self._split(examples.train, workers)
            some = _some_of_each(fitted, -(-_FROZEN_CLIPS // len(examples.output.labels)))
            fewer = dataclasses.replace(examples, train=some, val=some[:1])
            trained = Study(fewer, self.backbone(), self.recipe).run()
            return self._frozen_plan(trained, fitted, reserved, held_out), trained.network

        learnt, kept_out, fresh = self._history()
        network, new_parts = self._adapted()
        fitted, reserved, held_out = self._split(fresh, workers)
        fitted, held_out = learnt + fitted, kept_out + held_out
        idle = self._idle_labels(network, fitted, workers)
        gated = bool(idle) and examples.output.activation == "softmax"
        if idle and not (self.initial and self.initial.spec.outputs[0].gated):
            new_parts.add("head")  # it has yet to learn what nothing looks like
        outputs = (dataclasses.replace(examples.output, gated=gated),)
        network.spec = dataclasses.replace(network.spec, outputs=outputs, window=examples.window)
        plan = self._plan(network, (fitted, reserved, held_out), idle)
        return dataclasses.replace(plan, new_parts=tuple(sorted(new_parts))), network

    def _frozen_plan(self, trained: Trained, *sides: Sequence[Clip]) -> Plan:
        idle = tuple(sorted({clip.label for clip in trained.idle}))
        return self._plan(trained.network, sides, idle)

    def _plan(
        self, network: Network, sides: Sequence[Sequence[Clip]], idle: tuple[str, ...]
    ) -> Plan:
        place = {clip: index for index, clip in enumerate(self.examples.train)}
        fitted, reserved, held_out = (tuple(place[clip] for clip in side) for side in sides)
        return Plan(network.spec, fitted, reserved, held_out, idle)

    def _history(self) -> tuple[list[Clip], list[Clip], list[Clip]]:
        """The clips that `--init` was fitted on, with their scenes; its held-out ones; the rest.

        On the first it would beat every epoch, and flatter the result.
        """
        clips = self.examples.train
        if self.initial is None:
            return [], [], clips
        seen, unseen = ({c.path for c in side} for side in recall_clips(fingerprint(self.initial)))
        files = {path: path.resolve() for path in {clip.path for clip in clips}}
        scenes = {clip.scene for clip in clips if files[clip.path] in seen} - {None}
        learnt, held_out, fresh = [], [], []
        for clip in clips:
            if files[clip.path] in unseen and not self.examples.val:
                held_out.append(clip)
            elif files[clip.path] in seen or clip.scene in scenes:
                learnt.append(clip)
            else:
                fresh.append(clip)
        if learnt:
            log.info(
                "The checkpoint knows %d of the clips, so none of those is scored.", len(learnt)
            )
        return learnt, held_out, fresh

    def _split(self, clips: Sequence[Clip], workers: int) -> list[list[Clip]]:
        examples, reserve = self.examples, self.settings.patience > 0
        looks = dict(for_each(_looks, clips, workers, "Reading clips"))
        if not (clips := list(looks)):
            return [[], [], []]
        scenes = np.stack(list(looks.values()))
        split = split_clips(clips, scenes, self.recipe.seed, not examples.val, reserve)
        return [[clips[i] for i in side] for side in (split.fitted, split.reserved, split.held_out)]

    def _adapted(self) -> tuple[Network, set[str]]:
        """The network with this job's input, head and classes, and which of its parts are new."""
        recipe, output, network = self.recipe, self.examples.output, self.initial
        new_parts = {"head"}
        if network is None:
            module = self.backbone()
            spec = module.spec(recipe.backbone, _features(module))
            network = self._new_head(Branch(module.preprocess(), spec, recipe.head), module)
        elif _keeps_head(network, recipe):
            kept = len(kept_classes(network.spec.outputs, [output]))
            log.info("%d of the %d classes are the checkpoint's own.", kept, len(output.labels))
            new_parts -= {"head"} if kept == len(output.labels) else set()
            network = with_outputs(network, [output])
            network.spec = dataclasses.replace(network.spec, frames=recipe.frames)
        else:
            log.info("The checkpoint's backbone gets a new %s head.", recipe.head.kind)
            network = self._new_head(network.spec.branch, network.backbone)
        if self.settings.flow and network.spec.branch.input != "flow":
            _read_flow(network)
            new_parts |= {"input", "head"}
        return network, new_parts

    def _new_head(self, branch: Branch, backbone: nn.Module) -> Network:
        examples, head = self.examples, self.recipe.head
        if self.recipe.auto and head_class(head.kind).sees_order:
            head = dataclasses.replace(head, centred=head.width // 2)
        branch = dataclasses.replace(branch, head=head)
        spec = ModelSpec((branch,), (examples.output,), self.recipe.frames, examples.window)
        return Network(spec, backbone)

    def _idle_labels(
        self, network: Network, clips: Sequence[Clip], workers: int
    ) -> tuple[str, ...]:
        """The classes that move. A pose or a place is as much there in a still."""
        spec = network.spec
        is_flow = spec.branch.input == "flow"
        if not is_flow and (self.recipe.shuffle or not network.head.sees_order):
            return ()  # such a head cannot tell a still from a clip
        amounts = defaultdict(list)
        measure = partial(_amount, Frames(spec, None), is_flow)
        for clip, amount in for_each(measure, _some_of_each(clips, _CLASS_SAMPLE), workers):
            silent = not clip.labels or clip.label in self.examples.output.background_labels
            amounts[clip.label].append(2.0 if silent else amount)
        return tuple(sorted(x for x, own in amounts.items() if statistics.median(own) > 1))


def _keeps_head(network: Network, recipe: Recipe) -> bool:
    same_frames = network.spec.frames == recipe.frames or not network.head.sees_order
    asked = recipe.head
    unshaped = (
        asked == network.head.default_spec(asked.kind, asked.width) and not recipe.fixed_shape
    )
    return network.head.spec.kind == asked.kind and same_frames and unshaped


def _read_flow(network: Network) -> None:
    branch, channels = network.spec.branch, 2 * FLOW_STEPS
    widen_input(network.backbone, channels)
    mean, std = (float(STILL),) * channels, (_FLOW_DEVIATION,) * channels
    preprocess = dataclasses.replace(branch.preprocess, mean=mean, std=std, channels="rgb")
    options = {k: channels if k == "channels" else v for k, v in branch.backbone.options.items()}
    backbone = dataclasses.replace(branch.backbone, options=options)
    branch = dataclasses.replace(branch, preprocess=preprocess, backbone=backbone, input="flow")
    network.spec = dataclasses.replace(network.spec, branches=(branch,))


@torch.no_grad()
def _features(backbone: TimmBackbone) -> int:
    return backbone(torch.zeros(1, 3, *backbone.preprocess().size)).shape[1]


def _looks(clip: Clip) -> NDArray[np.float32]:
    """A thumbnail, which tells one scene from another."""
    return sample_clip(clip, segment_centres(1), Preprocessor(_THUMBNAIL)).items[0].ravel()


def _amount(frames: Frames, is_flow: bool, clip: Clip) -> float:
    return motion_of(frames.as_predicted(clip), is_flow).amount


def _some_of_each(clips: Sequence[Clip], most: int) -> list[Clip]:
    """About `most` clips of each label, from all over the list."""
    counts: Counter[str] = Counter()
    taken = []
    for index in np.random.default_rng(0).permutation(len(clips)).tolist():
        labels = clips[index].labels or (clips[index].label,)
        if any(counts[label] < most for label in labels):
            counts.update(labels)
            taken.append(index)
    return [clips[index] for index in sorted(taken)]
