"""A source's sampled frames, one at a time. A file waits for the model, and a camera does not."""

import contextlib
import copy
import functools
import threading
import time as clock
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any

from edgevid.errors import DeviceError, VideoError
from edgevid.runtime.engines.base import Engine
from edgevid.runtime.frame_sampler import FrameSampler, SampledFrame
from edgevid.runtime.stats import Stats
from edgevid.runtime.threads import ahead, usable_cores
from edgevid.video.frame import Part
from edgevid.video.picture import Picture
from edgevid.video.source import open_source
from edgevid.video.sources import Camera

if TYPE_CHECKING:
    import av

    from edgevid.video.footage import Footage, Tape
    from edgevid.video.hardware_decoder import DecoderSelector

MAX_WAIT_S = 0.7  # from a camera's frame arriving to its inference starting
SampledFrames = Generator[SampledFrame, None, None]


class Feed(ABC):
    """With an `engine`, frames are decoded on its device or uploaded to it, ahead of the step."""

    live: bool

    def __init__(
        self,
        camera: Camera,
        sampler: FrameSampler,
        engine: Engine | None,
        decoders: "DecoderSelector | None" = None,
    ) -> None:
        from edgevid.runtime.decoders import create_decoder_selector  # imports PyAV

        self.camera = camera
        self.name = camera.name  # a watch makes it unique
        self.sampler = sampler
        self.meter, self.health = sampler.meter, sampler.health
        self.ended = False
        self.away = False  # lost since its last frame
        self.keeps_picture = False
        self.picture: Picture | None = None  # the newest sampled frame, uncropped, if that is kept
        self._engine = engine
        self._decoders: DecoderSelector = decoders or create_decoder_selector(camera, engine)
        self.meter.decoder = self._decoders.active_decoder

    @abstractmethod
    def footage(self, past_s: float) -> "Footage":
        """Every frame, as far back as `past_s` before the newest. Call it before `start`."""

    def start(self) -> None:  # noqa: B027
        """Begin to read, where that happens in the background."""

    @abstractmethod
    def take(self) -> SampledFrame | None:
        """Return the next sampled frame, if there is one. Raises VideoError for a failed source."""

    @abstractmethod
    def stop(self) -> None: ...

    def join(self) -> None:
        """Wait until what `stop` began is done, and release the engine."""
        self._engine = None

    def stats(self) -> Stats:
        return self.sampler.get_stats()

    def _sample_frame(
        self, get_image: Callable[[], Picture], time: float, arrival: float, is_i_frame: bool
    ) -> SampledFrame | None:
        self.meter.decoder = self._decoders.active_decoder
        if self.keeps_picture:
            get_image = functools.cache(get_image)
        sampled = self.sampler.sample_frame(lambda: self.camera.view(get_image()), time, arrival)
        self.sampler.commit_frame(time, sampled, is_i_frame)
        if sampled and self.keeps_picture:
            sampled = sampled._replace(full_image=get_image())
        if sampled and (engine := self._engine):
            inputs = (i if callable(i) else engine.prefetch_image(i) for i in sampled.inputs)
            sampled = sampled._replace(inputs=tuple(inputs))
        return sampled


class FileFeed(Feed):
    """A file or an image sequence, decoded just ahead of the model. No sampled frame is lost.

    With a `part` of a file, the sampler's grid must have advanced past the frames before it.
    """

    live = False

    def __init__(
        self,
        camera: Camera,
        sampler: FrameSampler,
        threads: int | None,
        engine: Engine | None = None,
        part: Part | None = None,
    ) -> None:
        super().__init__(camera, sampler, engine)
        self._part = part
        self._frames = _mark_last_frame(self._read_ahead(threads))

    def footage(self, past_s: float) -> "Footage":
        from edgevid.video.footage import Recording

        return Recording(self.camera)

    def take(self) -> SampledFrame | None:
        sampled = next(self._frames, None)
        self.ended = sampled is None
        if sampled is None:
            return None
        self.picture = sampled.full_image
        return sampled._replace(arrival=clock.perf_counter())

    def stop(self) -> None:
        self._frames.close()

    def _read_ahead(self, threads: int | None) -> SampledFrames:
        frames = self._read(threads)
        has_spare_core = (threads or usable_cores()) > 1
        yield from ahead(frames, f"edgevid decode {self.name}") if has_spare_core else frames

    def _read(self, threads: int | None) -> SampledFrames:
        from edgevid.video.file import VideoFile

        # The decoder asks about frames ahead of the sampler, so it has a grid of its own.
        is_needed = None if self.sampler.needs_every_frame else copy.copy(self.sampler.grid).advance
        with open_source(str(self.camera.url), threads, self.camera.fps, self._decoders) as source:
            if self._part:
                assert isinstance(source, VideoFile)
                frames = source.part(self._part, is_needed)
            else:
                frames = source.frames(is_needed, past_damage=True)
            for frame in frames:
                arrival = clock.perf_counter()
                sampled = self._sample_frame(frame.picture, frame.time, arrival, frame.is_i_frame)
                if sampled:
                    yield sampled


def _mark_last_frame(frames: SampledFrames) -> SampledFrames:
    """Read one frame ahead, so that a recording's last prediction can end its events."""
    previous = None
    with contextlib.closing(frames):
        try:
            for frame in frames:
                if previous:
                    yield previous
                previous = frame
        except VideoError:
            if previous:
                yield previous._replace(is_last=True)
            raise
    if previous:
        yield previous._replace(is_last=True)


class CameraFeed(Feed):
    """Holds only a camera's newest sampled frame, which fills the grid points of those it replaces.

    With `must_exist`, a camera that fails before its first frame is an error, and is not retried.
    `shared_with` is a feed of another view of the camera, whose connection and decoder this uses.
    """

    live = True

    def __init__(
        self,
        camera: Camera,
        sampler: FrameSampler,
        wake: Callable[[], None],
        must_exist: bool,
        engine: Engine | None = None,
        shared_with: "CameraFeed | None" = None,
    ) -> None:
        from edgevid.video.live import LiveSource

        super().__init__(camera, sampler, engine, shared_with._decoders if shared_with else None)
        self.health.await_connection()
        self._wake = wake
        self._must_exist = must_exist
        self._lock = threading.Lock()
        self._newest: SampledFrame | None = None
        self._pending_point_count, self._pending_restart = 0, False  # since the last `take`
        self._origin: float | None = None
        self._time = self._taken_at = 0.0
        self._skipped = False
        self._tape: Tape | None = None
        self._failure: str | None = None
        self._device_failure: str | None = None
        self._source: LiveSource
        if shared_with:
            self._source = shared_with._source
            self._source.add_listener(self)
        else:
            self._source = LiveSource(camera, self, self._decoders)

    def footage(self, past_s: float) -> "Tape":
        from edgevid.video.footage import Tape

        self._tape = self._tape or Tape(self.name)
        self._tape.seconds = max(self._tape.seconds, past_s)
        return self._tape

    def start(self) -> None:
        self._source.start()

    def take(self) -> SampledFrame | None:
        if self._device_failure:
            raise DeviceError(self._device_failure)
        if self._failure:
            raise VideoError(self._failure)
        with self._lock:
            sampled, self._newest = self._newest, None
            if sampled is None:
                return None
            if clock.perf_counter() - sampled.arrival > MAX_WAIT_S:
                self._count_dropped(1)
                return None
            has_dropped = self._pending_point_count > sampled.point_count
            is_gap = has_dropped and sampled.time - self._taken_at > self.sampler.grid.window
            sampled = sampled._replace(
                point_count=self._pending_point_count, restarts=self._pending_restart or is_gap
            )
            self._pending_point_count, self._pending_restart = 0, False
            self._taken_at = sampled.time
        return sampled._replace(utc=clock.time() - (clock.perf_counter() - sampled.arrival))

    def stop(self) -> None:
        self._source.stop()

    def join(self) -> None:
        self._source.join()
        super().join()
        self._newest = self._tape = None

    def connected(self, stream: "av.VideoStream", tick: float) -> None:
        if tape := self._tape:
            tape.connected(stream, tick)

    def packet(self, packet: "av.Packet[Any]", arrival: float) -> None:
        if tape := self._tape:
            tape.packet(packet, arrival)

    def frame(
        self, picture: Callable[[], Picture], time: float, arrival: float, is_i_frame: bool
    ) -> None:
        origin = time if self._origin is None else self._origin
        if tape := self._tape:
            tape.origin = origin
        time = round(time - origin, 6)
        sampled = self._sample_frame(picture, time, arrival, is_i_frame)
        with self._lock:
            if self._skipped:
                self._count_dropped(int((time - self._time) / self.sampler.grid.spacing))
            self.meter.reconnects += self.away
            self._origin, self._time, self._skipped, self.away = origin, time, False, False
            if sampled is None:
                return
            self.picture = sampled.full_image
            replaced, self._newest = self._newest, sampled
            self._pending_point_count += sampled.point_count
            self._pending_restart |= sampled.restarts
            if replaced is not None:
                self._count_dropped(1)
        if replaced is None:
            self._wake()

    def skipped(self) -> None:
        self._skipped = self.sampler.grid.filled > 0

    def lost(self, cause: str, advice: str) -> None:
        self.sampler.grid.reset()
        self._skipped, self.away = False, self._origin is not None
        if self._must_exist and self._origin is None:
            self._failure = f"{self.camera.name} {cause}. {advice}"
            self.stop()
        else:
            self.health.lost(f"it {cause}. {advice} Trying again")
        self._wake()

    def report_device_error(self, message: str) -> None:
        self._device_failure = message
        self._wake()

    def _count_dropped(self, count: int) -> None:
        self.meter.dropped += count
        self.health.dropped(count)
