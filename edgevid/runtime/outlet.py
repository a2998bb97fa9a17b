"""Where a watch sends what it sees, beside the loop that iterates it."""

import contextlib
import logging
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from edgevid.bundle import ModelSpec
from edgevid.errors import Error, UsageError
from edgevid.runtime.events import Event
from edgevid.runtime.prediction import Prediction

if TYPE_CHECKING:
    from edgevid.runtime.feeds import Feed

log = logging.getLogger(__name__)


class Outlet:
    """Hears everything that one watch sees. Override what you need, and return quickly.

    A `feed` is one source: it has a `name` that no other has, its `camera`, and `stats()`.
    """

    def open(self, spec: ModelSpec, feeds: Sequence["Feed"]) -> None:
        """Called before any source is read. An error stops the watch from starting."""

    def on_prediction(self, feed: "Feed", prediction: Prediction) -> None:
        """Called before `on_event` for the prediction's events."""

    def on_event(self, feed: "Feed", event: Event) -> None:
        """Called when an event is confirmed and when it ends, however the watch ends."""

    def on_state(self, feed: "Feed", state: str) -> None:
        """Called when a source's state changes, on any thread."""

    def on_end(self, feed: "Feed") -> None:
        """Called when a recording has been read, or a source has failed for good."""

    def close(self) -> None:
        """Finish. An `edgevid.Error` from here reports what could not be delivered."""


class Outlets:
    """Several outlets, of which each is closed whatever the others raise."""

    def __init__(self, outlets: Iterable[Outlet]) -> None:
        self._waiting = list(outlets)
        if not all(isinstance(outlet, Outlet) for outlet in self._waiting):
            raise UsageError('`outlets` is a list of outlets, such as [delivery.Clips("clips")].')
        self._open: list[Outlet] = []
        self.errors: list[Error] = []

    def __bool__(self) -> bool:
        return bool(self._open)

    def open(self, spec: ModelSpec, feeds: Sequence["Feed"]) -> None:
        while self._waiting:
            (outlet := self._waiting.pop(0)).open(spec, feeds)
            self._open.append(outlet)

    def prediction(self, feed: "Feed", prediction: Prediction) -> None:
        for outlet in self._open:
            outlet.on_prediction(feed, prediction)
        self.events(feed, prediction.events)

    def events(self, feed: "Feed", events: Iterable[Event]) -> None:
        for event in events:
            for outlet in self._open:
                outlet.on_event(feed, event)

    def state(self, feed: "Feed", state: str) -> None:
        for outlet in self._open:
            try:
                outlet.on_state(feed, state)
            except Exception:  # which would end a camera's thread
                log.exception("An outlet failed on the state of %s.", feed.name)

    def end(self, feed: "Feed") -> None:
        for outlet in self._open:
            outlet.on_end(feed)

    def close(self) -> None:
        outlets, self._open = self._open, []
        with contextlib.ExitStack() as stack:
            for outlet in reversed(outlets):
                stack.callback(self._close, outlet)

    def _close(self, outlet: Outlet) -> None:
        try:
            outlet.close()
        except Error as error:
            self.errors.append(error)
