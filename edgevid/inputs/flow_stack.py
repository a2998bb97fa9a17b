"""Compute stacks of optical flow from consecutive frames. Needs the `flow` extra.

A stack is the few steps of time that end at a key frame. Each step is measured between the frames
nearest to its ends and scaled to the step's length, so that it holds a speed whatever the camera's
rate. The coding is that of the tools behind published flow models: ±20 pixels, of a picture 256 on
its short side, become 0 to 255.
"""

import bisect
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from edgevid.errors import require_extra
from edgevid.video.picture import Picture, Pixels
from edgevid.video.sampling import Times

BOUND = 20.0  # pixels a step
UNIT_SIDE = 256  # of the picture whose pixels those are
STILL = 128  # the code of no motion
_PATCH = (15, 15)
_NOISE_LEVELS = 6.0  # the most that noise changes a patch by, as a root mean square
_EXPLAINS = 3.0  # flow that leaves under a third of a change's energy is no accident


@dataclass(frozen=True, eq=False)
class GrayFrame:
    """A small copy of a frame, and the flow that leads to it from earlier ones, by their time."""

    time: float
    pixels: Pixels
    flows: dict[float, tuple[Pixels, ...]] = field(default_factory=dict)


def require_opencv() -> None:
    require_extra("Computing optical flow", "flow", ["cv2"])


def frame_pairs(times: Times, last: int, steps: int, fps: float) -> list[tuple[int, int]]:
    """For each step up to the frame `last`, the two frames to measure it between.

    A step that lies between two frames, or before the first, takes the nearest neighbours.
    """
    if not last:
        return [(0, 0)] * steps
    ends = times[last] - np.arange(steps, -1, -1) / fps
    first = max(bisect.bisect_right(times, ends[0], hi=last) - 1, 0)
    seen = np.asarray(times[first : last + 1], np.float64)
    # Midway between two frames, rounded times must not decide: the later one is taken.
    nearest = ((seen[:-1] + seen[1:]) / 2).searchsorted(ends + 0.05 / fps).tolist()
    around = seen.searchsorted(ends[1:] - 0.45 / fps).clip(1, last - first).tolist()
    return [
        (first + a, first + b) if a < b else (first + after - 1, first + after)
        for a, b, after in zip(nearest[:-1], nearest[1:], around, strict=True)
    ]


def flow_stack(pairs: Sequence[tuple[GrayFrame, GrayFrame]], fps: float) -> Picture:
    """The planes x, y, x, y, … of the steps. A pair that stacks share is computed once."""
    for earlier, later in pairs:
        if earlier.time not in later.flows:
            later.flows[earlier.time] = _planes(earlier, later, fps)
    planes = [plane for earlier, later in pairs for plane in later.flows[earlier.time]]
    # Where a recording changes its shape, what came before counts as still.
    shape = planes[-1].shape
    return Picture(
        tuple(p if p.shape == shape else np.full(shape, STILL, np.uint8) for p in planes)
    )


def _planes(earlier: GrayFrame, later: GrayFrame, fps: float) -> tuple[Pixels, ...]:
    shape = later.pixels.shape
    if earlier is later or earlier.pixels.shape != shape:
        return (np.full(shape, STILL, np.uint8),) * 2
    # Frames that arrive in a burst carry times closer than they were taken.
    steps = max((later.time - earlier.time) * fps, 0.5)
    levels = np.float32(UNIT_SIDE / min(shape) / steps * 127.5 / BOUND)
    coded = _pixels_moved(earlier.pixels, later.pixels) * levels + np.float32(STILL)
    return tuple(coded.clip(0, 255).astype(np.uint8).transpose(2, 0, 1))


def _pixels_moved(earlier: Pixels, later: Pixels) -> NDArray[np.float32]:
    """[H, W, 2], by Dense Inverse Search (Kroeger et al., 2016)."""
    require_opencv()
    import cv2

    # A new one each time: it keeps buffers, which threads cannot share, and is cheap to make.
    search = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_FAST)
    search.setFinestScale(2 if min(later.shape) >= UNIT_SIDE else 1)
    flow: NDArray[np.float32] = search.calc(earlier, later, None)  # type: ignore[call-overload]

    # On a blank wall the search follows sensor noise. There the picture changes little, and moving
    # it back by the flow does not undo the change.
    places = flow + _places(*later.shape)
    back = cv2.remap(later, places, None, cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE)
    change, left = (
        cv2.blur(np.square(picture - earlier.astype(np.float32)), _PATCH)
        for picture in (later, back)
    )
    flow[(change <= _EXPLAINS * left) & (change < _NOISE_LEVELS**2)] = 0
    return flow


@functools.lru_cache(maxsize=8)
def _places(height: int, width: int) -> NDArray[np.float32]:
    return np.dstack(np.meshgrid(np.arange(width), np.arange(height))).astype(np.float32)
