"""What `run` prints for a program or a log: a line a prediction, or a line an event."""

import logging
from collections.abc import Sequence

from edgevid.bundle import ModelSpec
from edgevid.cli import console
from edgevid.runtime import Event, Prediction
from edgevid.runtime.feeds import Feed
from edgevid.runtime.outlet import Outlet

log = logging.getLogger(__name__)


def one_line(text: str) -> str:
    return console.plain(text).replace("\n", r"\n")


def announcement(feed: Feed, event: Event, named: bool) -> str:
    """Such as "    3.25 s  wave  ended after 1.4 s, 97%". The time is its start."""
    when = f"{event.start:8.2f} s"
    if event.start_utc:
        when = f"{event.start_utc.astimezone():%Y-%m-%d %H:%M:%S}"
    what = "began" if event.end is None else f"ended after {event.end - event.start:.1f} s"
    name = f"{feed.name}  " if named else ""
    return one_line(f"{name}{when}  {event.label}  {what}, {event.confidence:.0%}")


class Lines(Outlet):
    def __init__(self, events: bool, as_json: bool) -> None:
        self._events, self._as_json = events, as_json

    def open(self, spec: ModelSpec, feeds: Sequence[Feed]) -> None:
        self._named, self._spec = len(feeds) > 1, spec
        self._ready = self._announced = False

    def close(self) -> None:
        if self._events and not self._announced:
            short = f" An event needs over {self._spec.window:g} s of video: predict labels clips."
            log.info("There were no events.%s", "" if self._ready else short)

    def on_prediction(self, feed: Feed, prediction: Prediction) -> None:
        self._ready |= prediction.ready
        if self._events:
            return
        source = prediction.source or ""
        if self._as_json:
            timing = {"time": prediction.time, "ready": prediction.ready}
            console.emit(console.record(source, prediction) | timing)
        else:
            name = f"{source}  " if self._named else ""
            filling = "" if prediction.ready else "  (queue filling)"
            console.say(f"{name}{prediction.time:8.2f} s  {console.verdict(prediction)}{filling}")

    def on_event(self, feed: Feed, event: Event) -> None:
        self._announced = True
        if self._events and self._as_json:
            console.emit(event.as_dict())
        elif self._events:
            console.say(announcement(feed, event, self._named))
