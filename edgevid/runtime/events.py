"""From a stream's scores to events: one announcement when an action is confirmed, one when over.

Each label is followed alone. Its score is smoothed; a run begins when that reaches the label's
threshold and lasts until it falls well below; a run that has lasted long enough is an event. All
of it is reckoned in seconds, with crossings placed between predictions, so asking for more
predictions a second sharpens the times and changes nothing else.

Nothing here needs a picture or a clock: the same scores give the same events.
"""

import dataclasses
import hashlib
import itertools
import math
import secrets
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Any

import numpy as np

from edgevid.bundle import ModelSpec, Output

_REST = 0.9  # windows: sooner after a label last rose, a window still shows the same action
_RELEASE = 2 / 3  # an event ends below this share of the way from the idle score to its threshold


@dataclass(frozen=True, slots=True)
class Event:
    """An action in a stream. It is given twice under one `id`: with `end` None, then with an end.

    A window shows the action only once much of it has happened, so `start` and `end` are those of
    the middle of the windows that showed it, and `time` is later than both.
    """

    id: str
    label: str
    start: float  # seconds, on the clock of `Prediction.time`
    end: float | None
    confidence: float  # the label's highest score so far
    time: float  # of the prediction that confirmed or ended it
    source: str | None = None
    output: str = ""  # which of the model's outputs has the label
    start_utc: datetime | None = None  # for live sources
    end_utc: datetime | None = None

    def as_dict(self) -> dict[str, Any]:
        """Values that JSON can hold. UTC times are ISO 8601, such as 2026-03-01T09:30:00.250Z."""
        values = {"source": self.source, **dataclasses.asdict(self)}
        for key in ("start_utc", "end_utc"):
            if values[key]:
                values[key] = values[key].isoformat(timespec="milliseconds").replace("+00:00", "Z")
        return values


class Tracker:
    """Forms the events of one source.

    A recording's ids depend only on its name and the order of its events, so they are the same
    each time. With `unique`, as for cameras, no other tracker gives the same ids.
    """

    def __init__(self, spec: ModelSpec, source: str | None = None, unique: bool = False) -> None:
        self._source = source
        self._window = spec.window
        self._lag = spec.window * (spec.frames - 1) / spec.frames / 2  # to a window's middle
        self._outputs = [_Levels(output, spec.window) for output in spec.outputs]
        name = ascii(source).encode()
        self._prefix = secrets.token_hex(6) if unique else hashlib.sha256(name).hexdigest()[:12]
        self._numbers = itertools.count(1)
        self._since: float | None = None  # the first of the present run of ready predictions
        self._time = 0.0
        self._utc_offset: float | None = None

    def update(
        self, time: float, scores: Any, ready: bool = True, utc: float | None = None
    ) -> tuple[Event, ...]:
        """Take the next prediction's fields, and return the events that it ends or confirms.

        `scores` are its `event_scores`. `utc` is the Unix time of a live source's frame.
        """
        step = time - self._time
        events = () if ready and 0 <= step <= 2 * self._window else self.flush()
        if not ready:
            return events
        if self._since is None:
            self._since, step = time, 0.0
        self._time, self._utc_offset = time, None if utc is None else utc - time
        for levels in self._outputs:
            own = scores[levels.output.name] if len(self._outputs) > 1 else scores
            for run in levels.update(time, step, own):
                events += (self._confirm(run) if run.event is None else self._end(run.event, run),)
        return events

    def flush(self) -> tuple[Event, ...]:
        """End the open events at the last prediction, and forget the scores so far."""
        runs = [run for levels in self._outputs for run in levels.clear()]
        self._since = None
        return tuple(self._end(run.event, run) for run in runs if run.event)

    def _confirm(self, run: "_Run") -> Event:
        start = round(max(run.rose - self._lag, self._since or 0.0), 6)
        run.event = Event(
            id=f"{self._prefix}-{next(self._numbers)}",
            label=run.label,
            start=start,
            end=None,
            confidence=run.peak,
            time=self._time,
            source=self._source,
            output=run.output,
            start_utc=self._utc(start),
        )
        return run.event

    def _end(self, event: Event, run: "_Run") -> Event:
        end = self._time if run.fell is None else round(run.fell - self._lag, 6)
        end = max(end, event.start)
        return dataclasses.replace(
            event, end=end, confidence=run.peak, time=self._time, end_utc=self._utc(end)
        )

    def _utc(self, time: float) -> datetime | None:
        if self._utc_offset is None:
            return None
        return datetime.fromtimestamp(time + self._utc_offset, timezone.utc)


@dataclass(slots=True)
class _Run:
    """A label's stay above its threshold."""

    output: str
    label: str
    rose: float
    peak: float = 0.0
    fell: float | None = None
    event: Event | None = None  # once confirmed


class _Levels:
    """The smoothed scores of one output."""

    def __init__(self, output: Output, window: float) -> None:
        self.output = output
        self._smoothing = output.smoothing * window
        self._min_length = output.min_length * window
        thresholds = output.event_thresholds()
        self._on = np.array([thresholds.get(label, np.inf) for label in output.labels], np.float32)
        self._off = [_release(float(on), output.idle_score) for on in self._on]
        self._level: Any = None
        self._runs: dict[int, _Run] = {}
        self._rest = _REST * window
        self._resting: dict[int, float] = {}  # until when a label cannot be confirmed again

    def update(self, time: float, step: float, scores: Any) -> list[_Run]:
        """The confirmed runs that are now over, and then those that have become long enough."""
        before = scores if self._level is None else self._level
        kept = math.exp(-step / self._smoothing) if self._smoothing else 0.0
        level = scores + (before - scores) * kept
        quiet = np.count_nonzero(level < self._on) == len(level)
        if not quiet and math.isnan(level @ level):  # which would stay in the level for good
            return []
        self._level = level
        if quiet and not self._runs:
            return []
        above = (level >= self._on).nonzero()[0].tolist()

        def crossed(index: int, line: float) -> float:
            rise = float(level[index] - before[index])
            share = float(level[index] - line) / rise if rise else 0.0
            return time - step * min(max(share, 0.0), 1.0)

        for index in above:
            if index not in self._runs:
                rose = crossed(index, self._on[index])
                self._runs[index] = _Run(self.output.name, self.output.labels[index], rose)
        over, confirmed = [], []
        for index, run in list(self._runs.items()):
            run.peak = max(run.peak, float(scores[index]))
            if level[index] < self._off[index]:
                run.fell = crossed(index, self._off[index])
                del self._runs[index]
                if run.event:
                    over.append(run)
                    self._resting[index] = run.rose + self._rest
            elif not run.event and index in above and self._is_due(index, run, time):
                confirmed.append(run)
        return over + confirmed

    def _is_due(self, index: int, run: _Run, time: float) -> bool:
        return time - run.rose >= self._min_length and time >= self._resting.get(index, time)

    def clear(self) -> list[_Run]:
        runs, self._runs, self._level = self._runs, {}, None
        self._resting.clear()
        return list(runs.values())


def _release(threshold: float, idle: float) -> float:
    floor = idle if threshold > idle else 0.0
    return floor + _RELEASE * (threshold - floor)
