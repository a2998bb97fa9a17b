"""Select a source's frames on a time grid, and prepare each branch's input for them.

Every frame of a source goes through one FrameSampler: on the caller's thread for `push`, and on
the decoding thread for `watch`.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from edgevid.bundle import ModelSpec
from edgevid.errors import require_range
from edgevid.inputs import BranchInput, InputModality, create_modalities
from edgevid.runtime.health import Health
from edgevid.runtime.stats import Meter, Stats
from edgevid.video.picture import Picture
from edgevid.video.sampling import Grid

MAX_GRID_POINTS = 4096  # in one window, which bounds `rate`


class SampledFrame(NamedTuple):
    image: Picture  # the region that the model sees
    inputs: tuple[BranchInput, ...]  # one for each branch
    time: float
    point_count: int  # of the grid points that it fills
    restarts: bool  # whether the feature queue is emptied first
    arrival: float  # a `perf_counter` reading
    utc: float | None = None  # the Unix time of a live source's frame
    is_last: bool = False  # of a recording, so that its prediction ends the open events
    full_image: Picture | None = None  # before the region is cropped, if a sink draws it


def get_interleave_count(spec: ModelSpec, rate: float | None) -> int:
    """Return how many interleaved queues give at least `rate` predictions per second."""
    if rate is None:
        return 1
    require_range("rate", rate, 0.001, MAX_GRID_POINTS / spec.window)
    return max(math.ceil(rate * spec.window / spec.frames - 1e-6), 1)


def create_grid(spec: ModelSpec, rate: float | None) -> Grid:
    return Grid(spec.window / spec.frames / get_interleave_count(spec, rate), spec.window)


class FrameSampler:
    """Call `sample_frame` and then `commit_frame` for each frame.

    It owns the source's health and counters. A frame that is not committed may be given again, as
    after a step that failed.
    """

    def __init__(self, grid: Grid, modalities: Sequence[InputModality], name: str) -> None:
        self.grid = grid
        self.meter = Meter()
        self.health = Health(name)
        self.needs_every_frame = any(modality.needs_every_frame for modality in modalities)
        self._histories = [modality.create_history() for modality in modalities]
        self._has_new_i_frame = False  # since the previous sampled frame

    @classmethod
    def for_model(cls, spec: ModelSpec, rate: float | None, name: str) -> "FrameSampler":
        return cls(create_grid(spec, rate), create_modalities(spec), name)

    def sample_frame(
        self, get_image: Callable[[], Picture], time: float, arrival: float
    ) -> SampledFrame | None:
        """Return the frame if it is due. `get_image` is called only if its pixels are needed."""
        self.meter.frames += 1
        restarts = self.grid.restarts(time)
        if self.needs_every_frame:
            get_image = functools.cache(get_image)
        for history in self._histories:
            history.append(get_image, time, restarts)
        if not (point_count := self.grid.due(time)):
            return None
        image = get_image()
        inputs = tuple(history.get_input(image) for history in self._histories)
        return SampledFrame(image, inputs, time, point_count, restarts, arrival)

    def commit_frame(
        self, time: float, sampled: SampledFrame | None, is_i_frame: bool = True
    ) -> None:
        """Advance the grid past the frame at `time`. `sampled` is from `sample_frame`."""
        self._has_new_i_frame |= is_i_frame
        if sampled:
            self.health.see(sampled.image, time, self._has_new_i_frame)
            self._has_new_i_frame = False
        self.grid.advance(time)

    def get_stats(self) -> Stats:
        return self.meter.stats(self.health.state)
