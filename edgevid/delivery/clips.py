"""Save each event as a clip, so that mistakes can be refiled and trained on.

A clip shows what the model saw, with the camera's region and mirroring and nothing drawn on it.
It is encoded while its event goes on, so a long event takes no more memory than a short one.
"""

import logging
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from edgevid.bundle import ModelSpec
from edgevid.delivery.saving import folder_name, scratch_in, slug, writing
from edgevid.delivery.shelf import Shelf
from edgevid.errors import DeliveryError, Error, VideoError, require_range
from edgevid.files import PathLike
from edgevid.runtime.events import Event
from edgevid.runtime.feeds import Feed
from edgevid.runtime.outlet import Outlet
from edgevid.runtime.prediction import Prediction
from edgevid.video.footage import Stretch
from edgevid.video.frame import Frame
from edgevid.video.write import VideoWriter

log = logging.getLogger(__name__)

PART_S = 60.0  # a longer event is saved in parts, which the cap can delete one by one
_PART_SHARE = 0.1  # of the cap
_SPARE_S = 2.0  # for a key frame's wait and its inference


class Clips(Outlet):
    """Writes folder/label/sitting/*.mp4, and deletes its oldest to stay within `max_mb`.

    A clip starts `lead_in` seconds before its event, by default half a window, and ends with the
    prediction that ended the event.
    """

    def __init__(
        self, folder: PathLike, max_mb: float = 1000, lead_in: float | None = None
    ) -> None:
        require_range("The cap on clips, in MB,", max_mb, 0.01, 1e8)
        require_range("The lead-in", lead_in or 0, 0, 600)
        self._folder, self._max_mb, self._asked_lead_in = Path(folder), max_mb, lead_in

    def open(self, spec: ModelSpec, feeds: Sequence[Feed]) -> None:
        self._shelf = Shelf(self._folder, round(self._max_mb * 1e6))
        self._lead_in = spec.window / 2 if self._asked_lead_in is None else self._asked_lead_in
        confirming = (1.5 + max(o.min_length for o in spec.outputs)) * spec.window + _SPARE_S
        self._footage = {feed: feed.footage(self._lead_in + confirming) for feed in feeds}
        self._open: dict[Feed, dict[str, Stretch]] = {feed: {} for feed in feeds}
        self._failures = 0
        self._threads: list[threading.Thread] = []
        # A file can wait, and brings events faster than real time: its clips take turns.
        self._waiting: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        if not all(feed.live for feed in feeds):
            self._spawn(self._take_turns)

    def on_prediction(self, feed: Feed, prediction: Prediction) -> None:
        if prediction.ready:  # else it follows a gap, and ends the events at an earlier time
            for stretch in self._open[feed].values():
                stretch.reach(prediction.time or 0.0)

    def on_event(self, feed: Feed, event: Event) -> None:
        if event.end is not None:
            if ending := self._open[feed].pop(event.id, None):
                ending.reach(event.time, over=True)
            return
        self._open[feed][event.id] = stretch = Stretch(event.start - self._lead_in)
        stretch.reach(event.time)
        job = partial(self._save, feed, event, self._footage[feed].frames(stretch))
        (self._spawn if feed.live else self._waiting.put)(job)

    def on_end(self, feed: Feed) -> None:
        self._waiting.put(self._footage[feed].close)

    def close(self) -> None:
        for stretches in self._open.values():
            for stretch in stretches.values():
                stretch.end()
        if self._waiting.qsize() > 5:
            log.info("Saving the rest of the clips.")
        self._waiting.put(None)
        for thread in self._threads:
            thread.join()
        self._footage.clear()
        if self._failures:
            raise DeliveryError(f"{self._failures} of the clips for {self._folder} were not saved.")

    def _spawn(self, job: Callable[[], None]) -> None:
        thread = threading.Thread(target=job, name="edgevid clip", daemon=True)
        thread.start()
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]

    def _take_turns(self) -> None:
        for job in iter(self._waiting.get, None):
            job()

    def _save(self, feed: Feed, event: Event, frames: Iterator[Frame]) -> None:
        sitting, stem = _names(feed, event)
        try:
            frame, part = next(frames, None), 1
            while frame:
                with writing(self._folder), scratch_in(self._shelf.folder) as scratch:
                    frame = self._write_part(feed, scratch, frame, frames)
                    name = f"{stem}_part{part:03}" if frame or part > 1 else stem
                    self._shelf.add(scratch, folder_name(event.label), sitting, name)
                part += 1
        except Exception as error:
            self._failures += 1
            words = "The clip of %s from %s was not saved. %s"
            log.error(words, event.label, feed.name, error, exc_info=not isinstance(error, Error))

    def _write_part(
        self, feed: Feed, path: Path, first: Frame, frames: Iterator[Frame]
    ) -> Frame | None:
        """Returns the first frame of the next part."""
        frame: Frame | None = first
        with VideoWriter(path) as writer:
            limit = _PART_SHARE * self._shelf.max_bytes
            while frame and frame.time - first.time < PART_S and writer.bytes < limit:
                writer.write(feed.camera.view(frame.picture()), frame.time)
                try:
                    frame = next(frames, None)
                except VideoError:  # a damaged file, which the watch reports
                    return None
        return frame


def _names(feed: Feed, event: Event) -> tuple[str, str]:
    """A camera's day is a sitting, and so is a file."""
    if utc := event.start_utc:
        return f"{slug(feed.name)}_{utc:%Y-%m-%d}", f"{utc:%Y-%m-%d_%H-%M-%S}Z_{event.id}"
    return slug(feed.name), f"{event.start:08.1f}s_{event.id}"
