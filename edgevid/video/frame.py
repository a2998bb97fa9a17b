"""A frame with its time, and the times of a recording's frames."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from edgevid.video.picture import Picture

DEFAULT_FPS = 25.0  # of what states no rate: raw streams and folders of frames
_JUMP_S = 1.0


@dataclass(frozen=True, slots=True)
class Frame:
    time: float  # seconds since the source's first frame
    picture: Callable[[], Picture]  # only key frames need to pay for this
    is_i_frame: bool = True  # coded without reference to another frame


class Part(NamedTuple):
    """The frames of a file from `start` to `stop`, with the times that a whole pass gives them."""

    start: float
    stop: float
    origin: int  # the stamp of the file's first frame
    entry: tuple[int, int] | None  # where to seek, and the stamp of the packet to decode first


class Timeline:
    """Turns the stamps of frames, in display order, into seconds that start at 0 and only rise.

    A frame with no stamp, or one that does not advance, comes one `interval` after the last.
    Where stamps start again, as in joined recordings, time carries on.
    """

    def __init__(self, tick: float, interval: float) -> None:
        self._tick = tick
        self._interval = interval
        self._shift = 0.0
        self._origin: int | None = None
        self.time: float | None = None

    def start_at(self, stamp: int) -> None:
        """Make `stamp` that of the next frame, unless a frame with a stamp came before."""
        if self._origin is None:
            self._origin, self._shift = stamp, self._following()

    def seconds(self, stamp: int) -> float:
        return round((stamp - (self._origin or 0)) * self._tick + self._shift, 6)

    def advance(self, stamp: int | None) -> float:
        time = self._following()
        if stamp is not None:
            self.start_at(stamp)
            stated = self.seconds(stamp)
            if self.time is None or stated > self.time:
                time = stated
            elif stated < self.time - _JUMP_S:
                self._shift += time - stated
        self.time = time
        return time

    def _following(self) -> float:
        return 0.0 if self.time is None else round(self.time + self._interval, 6)
