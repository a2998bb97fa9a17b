"""What a window should score, and how far a model's logits are from that.

A target is a row with a 1 for each of a clip's labels. A row of zeros means that nothing happens,
and blends of rows are allowed.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from edgevid.analysis.accuracy import average_precision
from edgevid.bundle import Output
from edgevid.datasets import Clip

SMOOTHING = 0.1


def targets_of(clips: Sequence[Clip], output: Output) -> Tensor:
    """[clips, classes]"""
    number = {label: index for index, label in enumerate(output.labels)}
    targets = np.zeros((len(clips), len(number)), np.float32)
    for row, clip in zip(targets, clips, strict=True):
        names = clip.labels if output.activation == "sigmoid" else (clip.label,)
        row[[number[name] for name in names]] = 1
    return torch.from_numpy(targets)


def clip_weights(clips: Sequence[Clip], output: Output) -> Tensor:
    """[clips], with a mean of 1. Classes count the same, and unlabelled time as all of them."""
    if output.activation == "sigmoid":
        return torch.ones(len(clips))
    _, classes, counts = np.unique([c.label for c in clips], False, True, True)
    weights = 1 / counts[classes]
    weights[[not clip.labels for clip in clips]] *= max(len(counts) - 1, 1)
    return torch.from_numpy(weights / weights.mean()).float()


def losses(logits: Tensor, targets: Tensor, output: Output, smoothing: float = SMOOTHING) -> Tensor:
    """[windows]

    A gated output has two losses that leave each other alone: which label, from the differences
    between its logits, and whether anything happens, from their common level.
    """
    quiet = [output.labels.index(label) for label in output.background_labels]
    nothing = (1 - targets.sum(dim=1)).clamp(min=0)
    acts = 1 - nothing - targets[:, quiet].sum(dim=1)
    # Beside a gate, this would silence faint actions twice over, and make scores follow noise.
    if quiet and not output.gated:
        targets = targets.clone()
        targets[:, quiet[0]] += nothing
    if output.activation == "sigmoid":
        return functional.binary_cross_entropy_with_logits(logits, targets, reduction="none").sum(1)
    smoothed = targets.lerp(targets.mean(dim=1, keepdim=True), smoothing)
    loss = -(smoothed * logits.log_softmax(dim=1)).sum(dim=1)
    if not output.gated:
        return loss
    odds = logits.logsumexp(dim=1)
    return loss + acts * functional.softplus(-odds) + nothing * functional.softplus(odds)


def score(logits: Tensor, targets: Tensor, output: Output) -> float:
    """Top-1 accuracy; for a sigmoid output, the mean average precision of the labels present."""
    if output.activation == "softmax":
        return float(targets.gather(1, logits.argmax(dim=1, keepdim=True)).mean())
    columns = zip(logits.T.numpy(), targets.T.bool().numpy(), strict=True)
    found = [average_precision(scores, present) for scores, present in columns if present.any()]
    return float(np.mean(found)) if found else 0.0


def chance(targets: Tensor, output: Output) -> float:
    """The score of a model that knows only how common each label is."""
    shares = targets.mean(dim=0)
    if output.activation == "softmax" or not shares.any():
        return float(shares.max())
    return float(shares[shares > 0].mean())
