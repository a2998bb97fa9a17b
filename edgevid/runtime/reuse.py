"""Find the parts of a picture that have changed, so that the backbone can skip the rest.

A cell is compared with what it held when it was last *computed*, not last seen, so slow drift adds
up until it is caught. Limits are shares of the picture's contrast: a dim scene gets tighter ones,
and where noise then passes them the cell is simply computed.
"""

import numpy as np
from numpy.typing import NDArray

from edgevid.kernels import _native
from edgevid.runtime.engines.base import Floats

PIXEL_LIMIT = 0.25  # catches a small, sharp movement
CELL_LIMIT = 0.06  # for the mean of a cell, in which noise cancels: catches a broad, faint one
FEATURE_LIMIT = 0.06  # inside a convolutional backbone, of the length of a pixel's features
Cells = NDArray[np.uint8]


def contrast_of(frame: Floats) -> float:
    return max(float(frame[:, :: _native.CELL, :: _native.CELL].std(axis=(1, 2)).mean()), 1e-6)


def against_limits(frame: Floats, before: Floats, contrast: float) -> Floats:
    """Each cell's change between two frames [C, H, W], as a multiple of what is allowed."""
    peaks, means = _native.compare(frame, before)
    return np.maximum(peaks / (PIXEL_LIMIT * contrast), means / (CELL_LIMIT * contrast))


class Computed:
    """What one stream's backbone has seen of each cell. `slack` multiplies the limits."""

    def __init__(self, frame: Floats, slack: float) -> None:
        self._frame, self._slack = frame, slack
        self.tolerance = 0.0  # for the features of the frame last compared

    def changes(self, frame: Floats) -> Cells:
        contrast = contrast_of(frame)
        self.tolerance = FEATURE_LIMIT * self._slack * min(contrast, 1)
        return (against_limits(frame, self._frame, contrast) > self._slack).view(np.uint8)

    def update(self, frame: Floats, cells: Cells) -> None:
        _native.copy_cells(frame, self._frame, cells)
