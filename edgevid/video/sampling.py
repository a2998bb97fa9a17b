"""Choose which frames a model sees, in a whole clip and in a stream.

A model learns motion at the pace it was trained on, so streams are sampled by time and not by
count: the same window comes from a 15 fps webcam and a 60 fps phone.
"""

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

Times = Sequence[float] | NDArray[np.float64]

# Containers and apps round times to the millisecond, the first frame's too.
_ROUNDING_S = 0.0015
PERIOD_S = 30.0  # no shortcut carries anything across a multiple of this in a stream's time


def period_of(time: float) -> int:
    return math.floor((time + _ROUNDING_S) / PERIOD_S)


def segment_centres(count: int) -> list[Fraction]:
    """The middle of each of `count` equal parts of a clip, as a share of its length."""
    return [Fraction(2 * i + 1, 2 * count) for i in range(count)]


def clip_length(times: Times) -> float:
    """Seconds from the first frame to the end of the last, which lasts an average interval."""
    return float(times[-1] - times[0]) * len(times) / max(len(times) - 1, 1)


def frames_at(times: Times, positions: Sequence[Fraction]) -> list[int]:
    """The index of the frame on show at each position, given all the frames' times."""
    times = np.asarray(times, np.float64)
    if len(times) < 2 or np.ptp(np.diff(times)) <= 2 * _ROUNDING_S:
        return [math.floor(position * len(times)) for position in positions]
    return frames_shown(times, times[0] + np.array(positions, np.float64) * clip_length(times))


def frames_shown(times: Times, moments: NDArray[np.float64]) -> list[int]:
    """The index of the frame on show at each moment, or of the nearest where none is."""
    return (np.searchsorted(times, moments + _ROUNDING_S, "right") - 1).clip(0).tolist()


class Grid:
    """Points at multiples of `spacing` from a stream's first frame.

    A gap longer than `window`, or time running backwards, starts the grid again.
    """

    def __init__(self, spacing: float, window: float) -> None:
        self.spacing = spacing
        self.window = window
        self._slack = min(_ROUNDING_S, spacing / 4)
        self._origin = self._last = self._declined = 0.0
        self.filled = 0  # points that frames have reached since the start

    def restarts(self, time: float) -> bool:
        previous = self._declined if self._last < self._declined <= time else self._last
        return not self.filled or not 0 <= time - previous <= self.window + self._slack

    def due(self, time: float) -> int:
        """How many points a frame at `time` would be the first to reach."""
        if self.restarts(time):
            return 1
        return math.floor((time - self._origin + self._slack) / self.spacing) + 1 - self.filled

    def advance(self, time: float) -> int:
        """Take a frame at `time`, and return how many points it fills."""
        due = self.due(time)
        if due and self.restarts(time):
            self._origin, self.filled = time, 0
        self._last = self._declined = time
        self.filled += due
        return due

    def decline(self, time: float) -> None:
        """Note a frame that is not due and may never be given, so that its absence is no gap."""
        self._declined = time

    def reset(self) -> None:
        self.filled = 0
