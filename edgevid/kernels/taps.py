"""Turn a `Preprocess` and a picture's size into one resampling filter an axis.

The crop, the pixel aspect and chroma subsampling all end up in the filter's weights, so a kernel
needs to know none of them.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgevid.bundle import Preprocess


class Taps(NamedTuple):
    """Output i is weights[i] @ source[first[i] : first[i] + weights.shape[1]]."""

    first: NDArray[np.int32]
    weights: NDArray[np.float32]


def plane_taps(
    spec: Preprocess, picture: tuple[int, int], plane: tuple[int, int], pixel_aspect: float = 1.0
) -> tuple[Taps, Taps]:
    """The filters down and across one plane of a picture. Sizes are (height, width)."""
    resized = _resized(spec, picture[0], max(round(picture[1] * pixel_aspect), 1))
    down, across = (
        _axis(spec, picture[axis], plane[axis], resized[axis], spec.size[axis]) for axis in (0, 1)
    )
    return down, across


def _resized(spec: Preprocess, height: int, width: int) -> tuple[int, int]:
    if (target := spec.short_side) is None:
        return spec.size
    short, long = sorted((height, width))
    if spec.rounding == "torchvision":
        long = int(long * target / short)
    else:
        long = int(long * (target / short) + 0.5)
    return (target, long) if height <= width else (long, target)


def _axis(spec: Preprocess, source: int, stored: int, resized: int, count: int) -> Taps:
    margin = resized - count
    corner = round(margin / 2) if spec.rounding == "torchvision" else margin // 2
    scale = source / resized
    radius = max(scale, 1) if spec.filter == "antialias" else 1
    centre = (np.arange(corner, corner + count)[:, None] + 0.5) * scale - 0.5
    index = np.floor(centre - radius).astype(np.int64) + np.arange(math.ceil(2 * radius) + 2)
    weight = np.maximum(1 - np.abs(index - centre) / radius, 0)
    weight[(index < 0) | (index >= source) | (weight < 1e-9)] = 0
    weight /= weight.sum(axis=1, keepdims=True)

    # A subsampled plane repeats each value, so the weights of the pixels that share one add up.
    index = index // math.ceil(source / stored)
    used = weight > 0
    first = np.where(used, index, stored).min(axis=1)
    width = int((np.where(used, index, 0).max(axis=1) - first).max()) + 1
    first = np.minimum(first, stored - width)
    weights = np.zeros((count, width))
    np.add.at(weights, (np.nonzero(used)[0], (index - first[:, None])[used]), weight[used])
    return Taps(first.astype(np.int32), weights.astype(np.float32))
