"""Any number of cameras and files through one model.

Inference runs while a thread iterates, on the newest sampled frame of each camera in turn. So a
prediction is fresh however slow the model or the loop around it is, and none waits in a queue.
"""

import contextlib
import dataclasses
import logging
import queue
import threading
import time as clock
import weakref
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

from edgevid.bundle import ModelSpec
from edgevid.errors import UsageError, VideoError
from edgevid.runtime.engines.base import Engine
from edgevid.runtime.events import Event
from edgevid.runtime.feature_queue import FeatureQueue, step_feature_queues
from edgevid.runtime.feeds import CameraFeed, Feed, FileFeed
from edgevid.runtime.frame_sampler import FrameSampler, SampledFrame
from edgevid.runtime.outlet import Outlet, Outlets
from edgevid.runtime.prediction import Prediction
from edgevid.runtime.stats import Stats
from edgevid.video.sources import Camera, require_file

log = logging.getLogger(__name__)

MAX_CAMERAS = 256
MAX_OPEN_RECORDINGS = 16  # each holds a decoder and several frames, on a GPU too
_MAX_ROUNDS = 8  # frames per core in one batch
_BATCH_S = 0.15


class Watch:
    """What `Model.watch` returns: an iterator of predictions, which owns the cameras' threads.

    It ends when every source has: a camera never does. Close it, use it in `with`, or let go of
    it. `close` and `stats` may be called from any thread.
    """

    def __init__(
        self,
        spec: ModelSpec,
        engine: Engine,
        cameras: Sequence[Camera],
        rate: float | None,
        threads: int | None,
        outlets: Iterable[Outlet] = (),
    ) -> None:
        if sum(not camera.is_recording for camera in cameras) > MAX_CAMERAS:
            raise UsageError(f"One watch follows at most {MAX_CAMERAS} cameras. Start several.")
        for camera in cameras:
            if camera.kind == "file":
                require_file(str(camera.url))
        self._create_queue: partial[FeatureQueue] | None = partial(FeatureQueue, spec, engine, rate)
        self._cores = engine.cores
        is_batched = engine.batches and engine.cores == 1
        self._batch_size = engine.max_batch_size if is_batched else engine.cores
        self._signals: queue.SimpleQueue[None] = queue.SimpleQueue()  # safe in a signal handler
        self._lock = threading.RLock()
        self._closed = self._stepping = False
        self._feeds: list[Feed] = []
        connections: dict[object, CameraFeed] = {}
        wake, must_exist = partial(self._signals.put, None), len(cameras) == 1
        for camera, name in _named_apart(cameras):
            sampler = FrameSampler.for_model(spec, rate, camera.name)
            if camera.is_recording:
                self._feeds.append(FileFeed(camera, sampler, threads, engine))
            else:
                shared_with = connections.get(camera.connection_settings)
                feed = CameraFeed(camera, sampler, wake, must_exist, engine, shared_with)
                connections[camera.connection_settings] = feed
                self._feeds.append(feed)
            self._feeds[-1].name = name
        self._queues: dict[Feed, FeatureQueue] = {}
        self._results: deque[Prediction] = deque()
        self._errors: list[str] = []
        self._outlets = Outlets(outlets)
        self._start(spec)
        self._turns = deque[Feed](feed for feed in self._feeds if isinstance(feed, CameraFeed))
        self._waiting = deque(feed for feed in self._feeds if isinstance(feed, FileFeed))
        for _ in range(min(engine.max_batch_size, MAX_OPEN_RECORDINGS)):
            self._admit()

    def __iter__(self) -> "Watch":
        return self

    def __next__(self) -> Prediction:
        try:
            while not self._closed and (self._results or self._turns):
                if self._results:
                    return self._results.popleft()
                if not self._step():
                    # Without a limit, Ctrl-C would not end the wait on Windows.
                    with contextlib.suppress(queue.Empty):
                        self._signals.get(timeout=1)
        except BaseException:
            self.close()
            raise
        self._close()
        with contextlib.suppress(IndexError):
            return self._results.popleft()  # the ends of the events that were open at `close`
        errors, self._errors = self._errors, []
        undelivered, self._outlets.errors = self._outlets.errors, []
        if errors or undelivered:
            kind = VideoError if errors else type(undelivered[0])
            raise kind("\n".join(map(str, [*errors, *undelivered])))
        raise StopIteration

    def stats(self) -> dict[str, Stats]:
        """Each source's statistics and state, by name. A repeated name gains " #2", " #3", …"""
        return {feed.name: feed.stats() for feed in self._feeds}

    def close(self) -> None:
        """End the open events and the iteration, and free the threads, connections and queues."""
        self._close()
        with contextlib.suppress(IndexError):
            while True:
                log.error("%s", self._outlets.errors.pop(0))

    def flush(self) -> tuple[Event, ...]:
        """Close, and return the events that the loop has not been given, after leaving it early."""
        self.close()
        with self._lock:
            events = tuple(event for result in self._results for event in result.events)
            self._results.clear()
        return events

    def __enter__(self) -> "Watch":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(self, spec: ModelSpec) -> None:
        try:
            self._outlets.open(spec, self._feeds)
        except BaseException:
            self._outlets.close()
            raise
        parts = self._feeds, self._queues, self._results, self._outlets
        self._release = weakref.finalize(self, _release, *parts)
        for feed in self._feeds if self._outlets else ():
            feed.health.changed = partial(self._outlets.state, feed)
        for feed in self._feeds:  # only now, because one feed can start another's connection
            feed.start()

    def _close(self) -> None:
        self._closed = True
        self._signals.put(None)
        with self._lock:
            if not self._stepping:  # else a signal handler has cut into a step, which will close
                self._create_queue = None
                self._release()

    def _step(self) -> bool:
        """Run the sampled frames that are there. False if there is nothing to do but wait."""
        with self._lock:
            self._stepping = True
            try:
                while not self._signals.empty():
                    self._signals.get()
                batch, changed = self._collect()
                if batch:
                    work = [(self._queues[feed], sampled) for feed, sampled in batch]
                    started = clock.perf_counter()
                    self._results.extend(predictions := step_feature_queues(work, started))
                    self._fit_batch((clock.perf_counter() - started) / len(batch))
                    for (feed, _), prediction in zip(batch, predictions, strict=True):
                        self._outlets.prediction(feed, prediction)
            finally:
                self._stepping = False
        return changed or self._closed or bool(self._results)

    def _fit_batch(self, each_s: float) -> None:
        """Cores wait for each other at a batch's end, so it is as long as latency allows."""
        if self._cores > 1:
            rounds = int(_BATCH_S / max(each_s * self._cores, _BATCH_S / _MAX_ROUNDS))
            self._batch_size = self._cores * max(rounds, 1)

    def _collect(self) -> tuple[list[tuple[Feed, SampledFrame]], bool]:
        batch: list[tuple[Feed, SampledFrame]] = []
        changed = False
        for _ in range(len(self._turns)):
            if len(batch) == self._batch_size or self._closed or self._create_queue is None:
                break
            feed = self._turns.popleft()
            sampled = self._take(feed)
            changed = changed or sampled is not None or feed.ended
            if sampled is None and (feed.ended or feed.away) and feed in self._queues:
                _end_events(feed, self._queues[feed], self._results, self._outlets)
            if feed.ended:
                self._queues.pop(feed, None)
                self._outlets.end(feed)
                self._admit()
                continue
            self._turns.append(feed)
            if sampled is not None:
                if feed not in self._queues:
                    self._queues[feed] = self._create_queue(feed.camera.name, feed.meter, feed.live)
                batch.append((feed, sampled))
        return batch, changed

    def _take(self, feed: Feed) -> SampledFrame | None:
        """A source that fails ends alone. Its error is raised when the others have ended."""
        try:
            return feed.take()
        except VideoError as error:
            feed.ended = True
            self._errors.append(str(error))
            if any(isinstance(other, CameraFeed) for other in self._turns):
                log.error("%s", error)
            return None

    def _admit(self) -> None:
        if self._waiting:
            self._turns.append(self._waiting.popleft())


def _named_apart(cameras: Iterable[Camera]) -> Iterator[tuple[Camera, str]]:
    """Each camera with a name that no other has. Only an exact repeat keeps its `source`."""
    taken: dict[str, Camera] = {}
    counts = Counter[str]()
    for camera in cameras:
        name = camera.name
        while name in taken:
            counts[camera.name] += 1
            name = f"{camera.name} #{counts[camera.name] + 1}"
        repeats = taken.get(camera.name, camera) == camera
        taken[name] = camera
        yield camera if repeats else dataclasses.replace(camera, name=name), name


def _end_events(
    feed: Feed, feature_queue: FeatureQueue, results: deque[Prediction], outlets: Outlets
) -> None:
    if closing := feature_queue.flush_as_prediction():
        results.append(closing)
        outlets.events(feed, closing.events)


def _release(
    feeds: Sequence[Feed],
    queues: dict[Feed, FeatureQueue],
    results: deque[Prediction],
    outlets: Outlets,
) -> None:
    for feed in feeds:
        feed.health.changed = None
        feed.stop()
    try:
        owed = [result for result in list(results) if result.events]
        results.clear()
        results.extend(owed)
        for feed, feature_queue in queues.items():
            _end_events(feed, feature_queue, results, outlets)
    finally:
        queues.clear()
        outlets.close()
        for feed in feeds:
            feed.join()
