"""Draw windows from a clip as a stream would meet them.

A stream shows an action shifted, cut short and at another pace, between whatever comes before and
after it. So a trimmed clip is set in a made-up stream, on a clock that runs from 0 to 1 during the
action. On either side its first or last frame is held, or the scene is empty, or it plays slowly
backwards as a hand does on its way back. A window shows the action if it holds most of its motion,
and nothing if it holds little.

Everything here is about frames' places, so it serves pixels as well as features.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from edgevid.training.examples import SHOWN, UNSHOWN
from edgevid.training.split import Indices

_PACE = 1.25  # an action may be this much faster or slower
_RETURN_PACE = (0.2, 0.55)
_TRIES = 6
Times = NDArray[np.float64]


@dataclass(frozen=True)
class Take:
    """The frames that there are of one clip. Each method gives a window, as indices into them."""

    positions: Times  # rising, as shares of the clip's length
    progress: Times  # the share of the clip's motion that is over at each; `positions` if unknown
    slack: float | None = None  # of a cut, whose positions reach into the video around it
    empty: int | None = None  # the index of a picture of the scene with nothing in it
    ordered: bool = True  # or else any part of the action shows it, and so does its way back

    def window(
        self, frames: int, acting: bool, in_streams: bool, rng: np.random.Generator
    ) -> Indices:
        """One for training. A model that is not trained `in_streams` sees whole clips."""
        if not acting:
            return self.nothing(frames, rng)
        return (self.action if in_streams or self.slack is not None else self.segments)(frames, rng)

    def action(self, frames: int, rng: np.random.Generator) -> Indices:
        """A window that shows the clip's labels."""
        if self.slack is not None:
            return self._nearest(_clock(frames, rng.uniform(-1, 1) * self.slack, rng))
        for _ in range(_TRIES if rng.random() < 0.7 else 0):
            if self._share(clock := _clock(frames, rng.uniform(-0.5, 0.5), rng)) >= SHOWN:
                return self._in_stream(clock, rng)
        return self.segments(frames, rng)

    def segments(self, frames: int, rng: np.random.Generator) -> Indices:
        """One frame from each of `frames` equal parts of the clip, as in the papers."""
        edges = self.positions.searchsorted(np.arange(frames + 1) / frames)
        return rng.integers(edges[:-1], edges[1:])

    def nothing(self, frames: int, rng: np.random.Generator) -> Indices:
        """A window that must make no event: a still, a part of the action, or the way back."""
        has_parts = self.ordered and self.slack is None
        for _ in range(_TRIES if has_parts and rng.random() < 0.75 else 0):
            shift = (0.4 + 2.2 * rng.random() ** 2) * (1 if rng.random() < 0.6 else -1)
            if self._share(clock := _clock(frames, shift, rng)) <= UNSHOWN:
                return self._in_stream(clock, rng)
        if self.empty is not None and rng.random() < 0.4:
            return np.full(frames, self.empty)
        return np.full(frames, rng.integers(len(self.positions)))

    def _share(self, clock: Times) -> float:
        half = (clock[-1] - clock[0]) / max(len(clock) - 1, 1) / 2 or 0.5
        ends = np.interp([clock[0] - half, clock[-1] + half], self.positions, self.progress)
        return float(ends[1] - ends[0])

    def _in_stream(self, clock: Times, rng: np.random.Generator) -> Indices:
        kind = rng.random()
        pace = rng.uniform(*_RETURN_PACE) if self.ordered and kind < 0.6 else 0.0
        outside = np.maximum(clock - 1, -clock)
        back = ((outside - rng.uniform(0, 0.6)) * pace).clip(0, 1)
        places = self._nearest(np.where(clock > 1, 1 - back, np.where(clock < 0, back, clock)))
        if self.empty is not None and kind > 0.8:
            places[outside > 0] = self.empty
        return places

    def _nearest(self, moments: Times) -> Indices:
        return ((self.positions[1:] + self.positions[:-1]) / 2).searchsorted(moments)


def _clock(frames: int, shift: float, rng: np.random.Generator) -> Times:
    """The times of a window's frames, at some pace, with its middle `shift` from the clip's."""
    pace = math.exp(rng.uniform(-1, 1) * math.log(_PACE))
    return 0.5 + shift + pace * ((np.arange(frames) + 0.5) / frames - 0.5)
