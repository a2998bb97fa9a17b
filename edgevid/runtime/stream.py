"""The pipeline on the caller's thread, for an app that has its own frames."""

import logging
import math
import threading
import time as clock
from typing import Any

from edgevid.bundle import ModelSpec
from edgevid.errors import FrameError, require_choice
from edgevid.runtime.engines.base import Engine
from edgevid.runtime.events import Event
from edgevid.runtime.feature_queue import FeatureQueue, step_feature_queues
from edgevid.runtime.frame_sampler import FrameSampler
from edgevid.runtime.prediction import Prediction
from edgevid.runtime.stats import Stats
from edgevid.video.passwords import redact
from edgevid.video.picture import LAYOUTS

IDLE_S = 5.0  # a stream that has had no frame for this long, and for a window, is lost
_MAX_SECONDS = 1e11  # the year 5138; in milliseconds, 1973
_UNIX_S = 1e9  # a time beyond this, in 2001, is a date and not an uptime
_MIN_GAP_S = 4.0  # one frame at 240 fps, in milliseconds
_WARNING_GAP_COUNT = 5  # consecutive gaps, while the real clock hardly moves
log = logging.getLogger(__name__)


class Stream:
    """Turns frames into predictions. Streams of one model share nothing that changes."""

    def __init__(
        self,
        spec: ModelSpec,
        engine: Engine,
        layout: str,
        rate: float | None,
        name: str | None = None,
    ) -> None:
        require_choice("The pixel layout", layout, LAYOUTS)
        self.name = name and redact(name)
        self._layout = layout
        self._sampler = FrameSampler.for_model(spec, rate, self.name or "The stream")
        self.queue = FeatureQueue(spec, engine, rate, self.name, self._sampler.meter, is_live=True)
        self._gap_count = 0
        self._pushed: tuple[float, float] | None = None  # the last push's time, and the clock then
        self._is_closed = False
        self._lock = threading.RLock()

    def push(self, frame: Any, time: float | None = None) -> Prediction | None:
        """Take the next frame, and return a prediction if it is sampled, else None.

        `frame` is a uint8 array in the stream's layout. Its memory may be reused once this returns.
        `time` is in seconds. Without it the monotonic clock is read, which suits live cameras only.
        Raises FrameError for an invalid frame or time, and UsageError if the stream is closed.
        """
        now = clock.monotonic()
        image = self.queue.engine.picture(frame, self._layout)
        with self._lock:
            utc = clock.time() if time is None else None
            time = clock.monotonic() if time is None else self._validate_time_unit(time, now)
            self._pushed = time, now
            prediction = None
            if sampled := self._sampler.sample_frame(lambda: image, time, clock.perf_counter()):
                sampled = sampled._replace(utc=time if time > _UNIX_S else utc)
                (prediction,) = step_feature_queues([(self.queue, sampled)], sampled.arrival)
            self._sampler.commit_frame(time, sampled)
        return prediction

    def wants(self, time: float) -> bool:
        """Return whether a frame at `time`, in seconds, is needed. Others may be left undecoded."""
        time, grid = _parse_time(time), self._sampler.grid
        if self._sampler.needs_every_frame or grid.due(time):
            return True
        grid.decline(time)
        return False

    def reset(self) -> None:
        """Empty the queue. The next frame restarts the grid, and ends the open events."""
        with self._lock:
            self._sampler.grid.reset()
            self._gap_count = 0

    def flush(self) -> tuple[Event, ...]:
        """End the open events now and return them, when no prediction will come to do it.

        Call it after the last frame, before or after `close`. No end is ever returned twice.
        """
        with self._lock:
            return self.queue.flush()

    def stats(self) -> Stats:
        """Return the stream's speed, counters and state."""
        idle_s = clock.monotonic() - self._pushed[1] if self._pushed and not self._is_closed else 0
        if idle_s > max(IDLE_S, self._sampler.grid.window):
            self._sampler.health.lost(f"no frame has been pushed for {idle_s:.0f} s")
        return self._sampler.get_stats()

    def close(self) -> None:
        """Free the queue's memory, once any push in another thread has returned."""
        with self._lock:
            self._is_closed = True
            self.queue.close()

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _validate_time_unit(self, time: Any, now: float) -> float:
        """In a smaller unit than seconds, every frame would look like a gap and empty the queue."""
        seconds = _parse_time(time)
        if abs(seconds) > _MAX_SECONDS:
            raise FrameError(
                f"A frame's time must be in seconds, but got {time!r}, which looks like "
                "milliseconds or nanoseconds. Divide it by 1e3 or 1e9."
            )
        previous_seconds, previous_now = self._pushed or (seconds, now)
        interval = seconds - previous_seconds
        is_gap = interval > max(self._sampler.grid.window, _MIN_GAP_S, 20 * (now - previous_now))
        self._gap_count = self._gap_count + 1 if is_gap else 0
        if self._gap_count == _WARNING_GAP_COUNT:
            log.warning(
                "%s has frames %g s apart, so each one empties the queue. If its times are in "
                "milliseconds or nanoseconds, divide them by 1e3 or 1e9.",
                self.name or "The stream",
                interval,
            )
        return seconds


def _parse_time(time: Any) -> float:
    try:
        if math.isfinite(time):
            return float(time)
    except (TypeError, OverflowError):
        pass
    raise FrameError(f"A frame's time must be a finite number of seconds; got {time!r}.")
