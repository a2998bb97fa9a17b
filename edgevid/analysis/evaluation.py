"""Accuracy on labelled clips, through the same path as `predict`."""

import dataclasses
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

import numpy as np

from edgevid.analysis.accuracy import Accuracy, Floats, accuracy
from edgevid.analysis.naming import Renames, held_out
from edgevid.bundle import ModelSpec, Output
from edgevid.datasets import Clip, Dataset, readable
from edgevid.errors import DataError, UsageError
from edgevid.files import PathLike
from edgevid.progress import track
from edgevid.runtime import Model, Prediction
from edgevid.runtime.prediction import to_scores
from edgevid.video.sampling import segment_centres

log = logging.getLogger(__name__)
SHUFFLES = 5  # orders drawn for each clip


@dataclass(frozen=True, slots=True)
class Outcome:
    clip: Clip
    truth: tuple[str, ...]  # the labels that are right, its own first
    label: str  # the model's
    confidence: float

    @property
    def wrong(self) -> bool:
        return bool(self.truth) and self.label not in self.truth


@dataclass(frozen=True)
class Evaluation(Accuracy):
    skipped: int  # clips that would not decode
    shuffled: Accuracy | None  # with each clip's key frames in random orders
    early: dict[float, Accuracy]  # from the first part of each clip, by its share
    labels: tuple[str, ...] = field(repr=False)  # of the output that was scored
    outcomes: list[Outcome] = field(repr=False)

    def as_dict(self) -> dict[str, Any]:
        """The figures, as values that JSON can hold."""
        record = _figures(self) | {"skipped": self.skipped}
        if self.shuffled:
            record["shuffled"] = _figures(self.shuffled)
        if self.early:
            record["early"] = {f"{share:g}": _figures(part) for share, part in self.early.items()}
        return record


def _figures(result: Accuracy) -> dict[str, Any]:
    values = {item.name: getattr(result, item.name) for item in dataclasses.fields(Accuracy)}
    return {name: value for name, value in values.items() if value is not None}


def evaluate(
    model: Model,
    data: PathLike | Dataset,
    *,
    shuffle: bool = False,
    fractions: Sequence[float] = (),
    renames: Renames | None = None,
) -> Evaluation:
    """Score `data`'s validation clips, or all of them where it sets none aside.

    `shuffle` also scores each clip with its key frames out of order, and `fractions` from only
    that share of its start. Of several outputs, the one whose labels the data names is scored.
    """
    if shuffle and model.frames == 1:
        raise UsageError("This model sees one frame, so there is no order to shuffle.")
    if bad := [share for share in fractions if not 0 < share <= 1]:
        raise UsageError(f"A fraction is above 0 and at most 1, such as 0.25; got {bad[0]:g}.")
    dataset = held_out(model.spec, data, renames)
    output, truths = scored_clips(model.spec, dataset.val)
    if not any(truths.values()):
        raise DataError(f"No clip in {dataset.root} has one of the model's labels.")
    if unasked := sum(clip not in truths and not clip.span for clip in dataset.val):
        log.warning("Left out %d background clips, since the model has no such label.", unasked)
    shares, rng = sorted(set(fractions)), np.random.default_rng(0)
    several = len(model.spec.outputs) > 1

    def logits(clip: Clip) -> Floats:
        """[1 + shuffles + shares, labels]"""
        orders = [_disorder(model.frames, rng) for _ in range(SHUFFLES * shuffle)]
        predictions = model.predict_orders(clip, [range(model.frames), *orders])
        predictions += [_from_start(model, clip, share) for share in shares]
        return np.stack([p.logits[output.name] if several else p.logits for p in predictions])

    read = dict(readable(track(truths, "Evaluating", len(truths)), logits))
    if not any(truths[clip] for clip in read):
        raise DataError(
            f"None of the {len(truths)} clips in {dataset.root} decodes. Check the files."
        )
    table = np.stack(list(read.values()))
    sigmoid = output.activation == "sigmoid"
    multi_label = sigmoid or any(len(clip.labels) > 1 for clip in read)
    place = {label: index for index, label in enumerate(output.labels)}
    indices = [[place[label] for label in truths[clip]] for clip in read]
    # Scores round to 0 and 1, and would tie; only a softmax's must be compared between clips.
    ranked = to_scores(output, table) if multi_label and not sigmoid else table

    def trials(first: int, count: int = 1) -> Accuracy:
        return accuracy(ranked[:, first : first + count], indices, output.labels, multi_label)

    return Evaluation(
        **vars(trials(0)),
        skipped=len(truths) - len(read),
        shuffled=trials(1, SHUFFLES) if shuffle else None,
        early={share: trials(1 + SHUFFLES * shuffle + i) for i, share in enumerate(shares)},
        labels=output.labels,
        outcomes=[
            Outcome(
                clip, truths[clip], output.labels[row.argmax()], float(to_scores(output, row).max())
            )
            for clip, row in zip(read, table[:, 0], strict=True)
        ],
    )


def scored_clips(
    spec: ModelSpec, clips: Sequence[Clip]
) -> tuple[Output, dict[Clip, tuple[str, ...]]]:
    """The output to score, and each clip's right answers in it.

    Any background label is right for unlabelled time. A softmax that has none cannot be asked.
    """
    names = {label for clip in clips for label in clip.labels}
    output = max(spec.outputs, key=lambda output: len(names.intersection(output.labels)))
    labels, background = set(output.labels), output.background_labels
    truths = {}
    for clip in clips:
        own = tuple(label for label in clip.labels if label in labels)
        if clip.labels and not own and not clip.span:
            raise DataError(
                f"The class of {clip} is {clip.label!r}, which is not in the model's output "
                f"{output.name!r}, as most of the others are. Evaluate one output at a time."
            )
        if own or background or output.activation == "sigmoid":
            truths[clip] = own or background
    return output, truths


def _disorder(frames: int, rng: np.random.Generator) -> list[int]:
    while (order := rng.permutation(frames).tolist()) == sorted(order):
        pass
    return order


def _from_start(model: Model, clip: Clip, share: float) -> Prediction:
    part = Fraction(share).limit_denominator(1_000_000)
    return model.predict(clip, positions=[part * c for c in segment_centres(model.frames)])
