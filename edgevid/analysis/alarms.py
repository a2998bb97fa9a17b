"""Judge alerts against the events that really happened.

An alert is an event's announcement. It finds a true event of its label if it comes while that is
going on, or within a window after. Only announcements count, since only they reach anyone: an
event that never ends finds nothing more.
"""

import bisect
import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from edgevid.datasets import Span

CONFIDENCE = 0.95  # of the upper bound on false alarms
_EARLY = 0.25  # of a window: how far an alert may precede a start, which no one marks exactly


@dataclass
class Tally:
    """What became of some true events and some alerts, over `hours` of watching."""

    hours: float = 0.0
    events: int = 0
    delays: list[float] = field(default_factory=list)  # from start to alert, of each one found
    repeats: int = 0  # further alerts for an event already found
    false_alarms: int = 0

    @property
    def found(self) -> int:
        return len(self.delays)

    @property
    def recall(self) -> float | None:
        return self.found / self.events if self.events else None

    @property
    def per_day(self) -> float:
        return self.false_alarms * 24 / self.hours

    @property
    def per_day_at_most(self) -> float:
        return poisson_bound(self.false_alarms) * 24 / self.hours

    @property
    def delay_s(self) -> float | None:
        return statistics.median(self.delays) if self.delays else None

    @property
    def f1(self) -> float:
        return 2 * self.found / (self.events + self.found + self.repeats + self.false_alarms or 1)

    def add(self, other: "Tally") -> None:
        """Count `other`'s events and alerts too. The hours stay."""
        self.events += other.events
        self.delays += other.delays
        self.repeats += other.repeats
        self.false_alarms += other.false_alarms

    def as_dict(self) -> dict[str, Any]:
        return {
            "events": self.events,
            "found": self.found,
            "recall": self.recall,
            "delay_s": self.delay_s,
            "max_delay_s": max(self.delays, default=None),
            "repeats": self.repeats,
            "false_alarms": self.false_alarms,
            "false_alarms_per_day": self.per_day,
            "false_alarms_per_day_upper": self.per_day_at_most,
        }


@dataclass(frozen=True)
class Verdict:
    tally: Tally
    missed: list[Span]
    false: list[float]  # the times of the false alarms


def judge(truths: Iterable[Span], alerts: Sequence[float], window: float) -> Verdict:
    """Match one label's alerts, in time order, with its true events in one recording."""
    spans = _merged(truths)
    starts, ends = [span.start for span in spans], [span.end for span in spans]
    tally, false = Tally(events=len(spans)), []
    waiting = set(range(len(spans)))
    for time in alerts:
        first = bisect.bisect_left(ends, time - window)
        near = range(first, bisect.bisect_right(starts, time + _EARLY * window))
        # The event that fills most of the window which raised the alert.
        shown = {
            i: min(ends[i], time) - max(starts[i], time - window) for i in near if i in waiting
        }
        if shown:
            waiting.remove(index := max(shown, key=shown.__getitem__))
            tally.delays.append(round(time - starts[index], 6))
        elif near:
            tally.repeats += 1
        else:
            false.append(time)
    tally.false_alarms = len(false)
    return Verdict(tally, [spans[index] for index in sorted(waiting)], false)


def _merged(spans: Iterable[Span]) -> list[Span]:
    """Spans of one label that overlap are one event: no stream can announce both."""
    merged: list[Span] = []
    for span in sorted(spans):
        if merged and span.start < merged[-1].end:
            merged[-1] = Span(merged[-1].start, max(merged[-1].end, span.end))
        else:
            merged.append(span)
    return merged


def poisson_bound(count: int) -> float:
    """The mean at which so few would be seen only one time in twenty: 3.0 for none, 4.7 for one."""

    def chance(mean: float) -> float:
        lowest = max(count - 10 * math.isqrt(count) - 10, 0)  # the terms below add nothing
        terms = (k * math.log(mean) - mean - math.lgamma(k + 1) for k in range(lowest, count + 1))
        return sum(map(math.exp, terms))

    low, high = float(count), count + 3 * math.sqrt(count) + 4
    for _ in range(30):
        middle = (low + high) / 2
        low, high = (middle, high) if chance(middle) > 1 - CONFIDENCE else (low, middle)
    return high
