"""Accuracy from a table of scores."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Accuracy:
    """Fractions from 0 to 1. A clip with several labels is right if any of them comes first."""

    clips: int
    top1: float
    top5: float
    per_class: dict[str, float]  # for labels that have clips: top-1, or else average precision
    map: float | None  # the mean of those average precisions, where clips have several labels


def accuracy(
    scores: Floats, truths: Sequence[Sequence[int]], labels: Sequence[str], multi_label: bool
) -> Accuracy:
    """`scores` is [clips, trials, labels]; `truths` holds each clip's labels, its own first."""
    ranks = defaultdict[int, list[int]](list)
    for trials, truth in zip(scores, truths, strict=True):
        if truth:
            order = np.argsort(-trials, axis=1, kind="stable")
            ranks[truth[0]] += np.isin(order, truth).argmax(axis=1).tolist()
    every = [rank for own in ranks.values() for rank in own]
    per_class = {labels[index]: _within(ranks[index], 1) for index in sorted(ranks)}
    if multi_label:
        present = np.zeros(scores.shape, bool)
        for row, truth in zip(present, truths, strict=True):
            row[:, list(truth)] = True
        per_class = {
            label: average_precision(scores[..., index].ravel(), present[..., index].ravel())
            for index, label in enumerate(labels)
            if present[..., index].any()
        }
    mean = float(np.mean(list(per_class.values()))) if multi_label else None
    return Accuracy(len(truths), _within(every, 1), _within(every, 5), per_class, mean)


def average_precision(scores: Floats, present: NDArray[np.bool_]) -> float:
    """The mean, over the positives, of the precision among all that score at least as high."""
    positives = np.sort(scores[present])
    above = len(scores) - np.sort(scores).searchsorted(positives)
    return float(np.mean((len(positives) - positives.searchsorted(positives)) / above))


def _within(ranks: Sequence[int], top: int) -> float:
    return sum(rank < top for rank in ranks) / len(ranks)
