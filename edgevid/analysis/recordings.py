"""A model's alerts on long recordings, at its own thresholds and at others.

The recordings go through `Model.watch` once, as `run` would take them. Further trackers listen to
the same scores, one for each threshold tried, so that no scores need be kept.
"""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from operator import itemgetter
from typing import Any

from edgevid.analysis.alarms import Tally, judge
from edgevid.analysis.naming import Renames, held_out
from edgevid.bundle import ModelSpec
from edgevid.datasets import Clip, Dataset, Recording, Span
from edgevid.errors import DataError, UsageError, VideoError, require_range
from edgevid.files import PathLike
from edgevid.progress import track
from edgevid.runtime import Camera, Event, Model, Prediction
from edgevid.runtime.events import Tracker
from edgevid.runtime.frame_sampler import create_grid

log = logging.getLogger(__name__)
SWEEP = (*(step / 20 for step in range(1, 20)), 0.98, 0.99)
Alerts = defaultdict[str, list[float]]  # each label's, in one recording


@dataclass(frozen=True, slots=True)
class Mistake:
    clip: Clip  # the event that was missed, or the window that raised a false alarm
    label: str
    confidence: float | None  # None for a miss
    seconds: float = 0.0  # for which a false alarm went on


@dataclass(frozen=True)
class Alarms:
    recordings: int
    skipped: int  # recordings that would not decode
    hours: float  # in which the model was ready
    thresholds: dict[str, float]  # the model's own
    sweep: dict[str, dict[float, Tally]]  # for each label, by threshold; its own is among them
    mistakes: list[Mistake] = field(repr=False)

    @property
    def per_label(self) -> dict[str, Tally]:
        return {label: self.sweep[label][own] for label, own in self.thresholds.items()}

    @property
    def total(self) -> Tally:
        total = Tally(self.hours)
        for tally in self.per_label.values():
            total.add(tally)
        return total

    @property
    def false_s(self) -> float:
        """How long the false alarms lasted, since one that never ends counts only once."""
        return sum(mistake.seconds for mistake in self.mistakes)

    def choose(self, per_day: float | None = None) -> dict[str, float]:
        """For each label, the threshold that finds most with at most `per_day` false alarms.

        With no limit, it is the one that best balances misses and false alarms (the highest F1).
        A label keeps its threshold if none does better, or if none of its events was found. One
        that has no events is raised just enough to keep to the limit.
        """
        if per_day is not None:
            require_range("The limit on false alarms a day", per_day, 0, 1e6)

        def merit(tally: Tally) -> tuple[float, ...]:
            if per_day is None:
                return (tally.f1,)
            return -max(tally.per_day - per_day, 0), tally.found, tally.f1

        chosen = dict(self.thresholds)
        for label, tallies in self.sweep.items():
            merits = {value: merit(tally) for value, tally in tallies.items() if tally.found}
            top = max(merits.values(), default=None)
            best = sorted(value for value in merits if merits[value] == top)
            if best and chosen[label] not in best:
                chosen[label] = best[len(best) // 2]  # the one with most room on either side
            if per_day is not None and not tallies[chosen[label]].events:
                within = (
                    v for v, t in tallies.items() if v >= chosen[label] and t.per_day <= per_day
                )
                chosen[label] = min(within, default=chosen[label])
        return chosen

    def as_dict(self, chosen: Mapping[str, float] | None = None) -> dict[str, Any]:
        """The figures, as values that JSON can hold."""
        chosen = chosen or self.choose()
        labels = {
            label: {
                "threshold": self.thresholds[label],
                **tally.as_dict(),
                "chosen_threshold": chosen[label],
                "sweep": [{"threshold": v, **t.as_dict()} for v, t in self.sweep[label].items()],
            }
            for label, tally in self.per_label.items()
        }
        counts = {"recordings": self.recordings, "skipped_recordings": self.skipped}
        total = self.total.as_dict() | {"false_alarms_s": self.false_s}
        return {**counts, "hours": self.hours, **total, "per_label": labels}


def evaluate_recordings(
    model: Model,
    data: PathLike | Dataset,
    *,
    rate: float | None = None,
    renames: Renames | None = None,
) -> Alarms:
    """Watch the recordings of a table of events: its validation ones, if it sets any aside."""
    dataset = held_out(model.spec, data, renames)
    if not (recordings := dataset.val_recordings):
        raise DataError(
            f"{dataset.root} holds clips. Alerts are measured on long recordings: give a CSV with "
            "the header file,start,end,label."
        )
    own = {k: v for output in model.spec.outputs for k, v in output.event_thresholds().items()}
    if not own:
        raise UsageError("None of this model's labels makes events, so it raises no alerts.")
    idle = {label: output.idle_score for output in model.spec.outputs for label in output.labels}
    sweep = {
        label: {v: Tally() for v in sorted({own[label], *(v for v in SWEEP if v > idle[label])})}
        for label in own
    }
    specs = [model.spec.with_thresholds(dict.fromkeys(own, value)) for value in SWEEP]

    seconds, watched, mistakes = 0.0, 0, []
    failed: set[int] = set()
    expected = sum(r.seconds for r in recordings) / create_grid(model.spec, rate).spacing
    played = track(_play(model, recordings, rate, failed), "Watching key frames", round(expected))
    for index, group in groupby(played, itemgetter(0)):
        length, events, tried = _listen(map(itemgetter(1), group), specs)
        if index in failed:
            continue
        recording, seconds, watched = recordings[index], seconds + length, watched + 1
        for label, tallies in sweep.items():
            truths = [Span(e.start, e.end) for e in recording.events if e.label == label]
            tally, wrong = _judge_own(recording, label, truths, events, model.window)
            tallies[own[label]].add(tally)
            mistakes += wrong
            for value, alerts in zip(SWEEP, tried, strict=True):
                if value in tallies and value != own[label] and (truths or label in alerts):
                    tallies[value].add(judge(truths, alerts[label], model.window).tally)
    if not seconds:
        cause = f"is longer than the model's window of {model.window:g} s" if watched else "decodes"
        raise DataError(f"None of the recordings in {dataset.root} {cause}. Check the files.")
    for tallies in sweep.values():
        for tally in tallies.values():
            tally.hours = seconds / 3600
    return Alarms(watched, len(recordings) - watched, seconds / 3600, own, sweep, mistakes)


def _play(
    model: Model, recordings: Sequence[Recording], rate: float | None, failed: set[int]
) -> Iterator[tuple[int, Prediction]]:
    """Each recording's predictions, with its index, which goes into `failed` if it breaks off."""
    for index, recording in enumerate(recordings):
        try:
            camera = Camera(recording.path, fps=recording.fps, decoder="software")
            with model.watch(camera, rate=rate) as watch:
                yield from ((index, prediction) for prediction in watch)
        except VideoError as error:
            log.warning("Skipped: %s", error)
            failed.add(index)


def _listen(
    predictions: Iterable[Prediction], specs: Sequence[ModelSpec]
) -> tuple[float, list[Event], list[Alerts]]:
    """The seconds watched, the events that `run` gives, and the alerts under each of `specs`."""
    trackers = [Tracker(spec) for spec in specs]
    tried: list[Alerts] = [defaultdict(list) for _ in specs]
    seconds, before, events = 0.0, None, list[Event]()
    for prediction in predictions:
        time, scores = prediction.time or 0.0, prediction.event_scores
        events += prediction.events
        for tracker, alerts in zip(trackers, tried, strict=True):
            for event in tracker.update(time, scores, prediction.ready):
                if event.end is None:
                    alerts[event.label].append(time)
        if prediction.ready and before is not None:
            seconds += time - before
        before = time if prediction.ready else None
    return seconds, events, tried


def _judge_own(
    recording: Recording, label: str, truths: list[Span], events: Iterable[Event], window: float
) -> tuple[Tally, list[Mistake]]:
    events = [event for event in events if event.label == label]
    ended = {event.id: event for event in events}
    alerts = {event.time: ended[event.id] for event in events if event.end is None}
    verdict = judge(truths, list(alerts), window)
    mistakes = [Mistake(recording.clip(span, [label]), label, None) for span in verdict.missed]
    for time in verdict.false:
        seen = Span(round(max(time - window, 0), 3), round(max(time, window), 3))
        event = alerts[time]
        mistakes.append(Mistake(recording.clip(seen), label, event.confidence, event.time - time))
    return verdict.tally, mistakes
