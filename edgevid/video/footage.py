"""Every frame of a stretch of a source, at full size, for saving it.

The model's decoder skips and shrinks what it can, so footage has a decoder of its own and changes
nothing that the model is given. A camera's last seconds are kept as it sent them, and are decoded
only when someone reads them.
"""

import contextlib
import itertools
import logging
import math
import threading
import time as clock
import weakref
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple, Protocol

import av

from edgevid.video.clock import LiveClock
from edgevid.video.convert import orientation, to_picture
from edgevid.video.decoder import LIMITS
from edgevid.video.frame import Frame
from edgevid.video.source import open_source
from edgevid.video.sources import Camera

log = logging.getLogger(__name__)

MAX_BYTES = 200_000_000  # of a camera's past, and of what one reader has yet to read
LATE_S = 1.0  # no frame arrives later than this after its time
_PASSES = 4
_POLL_S = 0.1
_SLACK_S = 1e-4


class Stretch:
    """A stretch of a source's time whose end is learnt while another thread reads it."""

    def __init__(self, start: float) -> None:
        self.start = start
        self.reached = -math.inf
        self.over = False
        self._changed = threading.Condition()

    def reach(self, time: float, over: bool = False) -> None:
        """The stretch goes on at least to `time`; with `over`, no further."""
        with self._changed:
            self.reached, self.over = max(self.reached, time), self.over or over
            self._changed.notify_all()

    def end(self) -> None:
        self.reach(self.reached, over=True)

    def cut(self, frames: Iterable[Frame]) -> Iterator[Frame]:
        for frame in frames:
            with self._changed:
                while frame.time > self.reached + _SLACK_S:
                    if self.over:
                        return
                    self._changed.wait()
            if frame.time >= self.start - _SLACK_S:
                yield frame


class Footage(Protocol):
    def frames(self, stretch: Stretch) -> Iterator[Frame]:
        """The stretch's frames, whole and upright. Any one thread may read them, and may wait."""

    def close(self) -> None:
        """Let go of any file that is kept open for the next stretch."""


class _Pass:
    """One reading of a recording, which can go on from the last frame that it gave."""

    def __init__(self, frames: Generator[Frame, None, None]) -> None:
        self.frames = frames
        self.passed = -math.inf  # the time of the newest frame that it cannot give again
        self._held: Frame | None = None

    def __iter__(self) -> Iterator[Frame]:
        if self._held:
            yield self._held
        for frame in self.frames:
            if self._held:
                self.passed = self._held.time
            self._held = frame
            yield frame


class Recording:
    """A file or a folder of frames, which is read again.

    Stretches come in about the order of their starts and may overlap, so a few readings are kept
    open, and each stretch takes the one that is nearest before it.
    """

    def __init__(self, camera: Camera) -> None:
        self._camera = camera
        self._passes: list[_Pass] = []

    def frames(self, stretch: Stretch) -> Iterator[Frame]:
        usable = [one for one in self._passes if one.passed < stretch.start - _SLACK_S]
        if usable:
            self._passes.remove(reading := usable[-1])
        else:
            reading = _Pass(self._read())
        yield from stretch.cut(reading)
        self._passes = sorted([*self._passes, reading], key=lambda one: one.passed)[-_PASSES:]

    def close(self) -> None:
        while self._passes:
            self._passes.pop().frames.close()

    def _read(self) -> Generator[Frame, None, None]:
        with open_source(str(self._camera.url), fps=self._camera.fps) as source:
            yield from source.frames(past_damage=True)


class _Coding:
    """What it takes to decode one connection's packets once the connection is gone."""

    def __init__(self, stream: av.VideoStream, tick: float) -> None:
        context = stream.codec_context
        self.name, self.intra_only, self.tick = context.name, context.codec.intra_only, tick
        self.aspect = stream.sample_aspect_ratio
        # Before the first parameter sets arrive, `format` is None, and PyAV 17 segfaults on
        # reading `pix_fmt`.
        names = ["extradata", "width", "height", "format", "colorspace", "color_range"]
        self._settings = {name: getattr(context, name) for name in names}
        if self.name == "rawvideo":  # whose tag tells the order of U and V
            with contextlib.suppress(ValueError):
                self._settings["codec_tag"] = context.codec_tag

    def decoder(self) -> av.VideoCodecContext:
        context = av.CodecContext.create(self.name, "r")
        assert isinstance(context, av.VideoCodecContext)
        for name, value in self._settings.items():
            if value:
                setattr(context, name, value)
        context.thread_count, context.options = 1, dict(LIMITS)
        return context


class _Chunk(NamedTuple):
    data: bytes
    stamp: int | None
    arrival: float
    starts: bool  # whether decoding can start here
    coding: _Coding


class _Backlog:
    def __init__(self, chunks: Iterable[_Chunk] = ()) -> None:
        self.chunks = deque(chunks)
        self.bytes = sum(len(chunk.data) for chunk in self.chunks)
        self.broken = False  # a chunk was left out, so the next ones cannot be decoded

    def add(self, chunk: _Chunk) -> None:
        self.broken = self.bytes > MAX_BYTES or (self.broken and not chunk.starts)
        if not self.broken:
            self.chunks.append(chunk)
            self.bytes += len(chunk.data)

    def pop(self) -> _Chunk:
        chunk = self.chunks.popleft()
        self.bytes -= len(chunk.data)
        return chunk


class Tape:
    """A camera's last `seconds`, from the whole picture before them."""

    def __init__(self, name: str) -> None:
        self.seconds = 0.0
        self.origin = 0.0  # the `perf_counter` reading at the source's time 0
        self._name = name
        self._changed = threading.Condition()
        self._past = _Backlog()
        self._starts: deque[_Chunk] = deque()
        self._readers: weakref.WeakSet[_Backlog] = weakref.WeakSet()
        self._room_at = 0.0
        self._warned = False

    def now(self) -> float:
        return clock.perf_counter() - self.origin

    def connected(self, stream: av.VideoStream, tick: float) -> None:
        self._coding = _Coding(stream, tick)

    def packet(self, packet: "av.Packet[Any]", arrival: float) -> None:
        coding = self._coding
        starts = packet.is_keyframe or coding.intra_only
        chunk = _Chunk(bytes(packet), packet.pts, arrival, starts, coding)
        with self._changed:
            self._keep(chunk)
            for reader in self._readers:
                reader.add(chunk)
                if reader.broken and not self._warned:
                    self._warned = True
                    log.warning("Saving cannot keep up with %s: frames are left out.", self._name)
            self._changed.notify_all()

    def frames(self, stretch: Stretch) -> Iterator[Frame]:
        with self._changed:
            self._readers.add(reader := _Backlog(self._past.chunks))
        return stretch.cut(self._decode(reader, stretch))

    def close(self) -> None:
        pass

    def _keep(self, chunk: _Chunk) -> None:
        past, starts = self._past, self._starts
        if chunk.coding.intra_only:
            # Raw video may not fit. A lower frame rate then serves better than a shorter past.
            if chunk.arrival < self._room_at:
                return
            cost = len(chunk.data) * (self.seconds + 1) / MAX_BYTES
            self._room_at = max(self._room_at, chunk.arrival - 0.5) + cost
        past.add(chunk)
        if chunk.starts:
            starts.append(chunk)
        while len(starts) > 1 and starts[1].arrival <= chunk.arrival - self.seconds:
            starts.popleft()
        while past.chunks and (
            past.bytes > MAX_BYTES or not starts or past.chunks[0] is not starts[0]
        ):
            if past.pop() is (starts[0] if starts else None):
                starts.popleft()

    def _chunks(self, reader: _Backlog, stretch: Stretch) -> Iterator[_Chunk]:
        while True:
            with self._changed:
                while not reader.chunks:
                    if stretch.over and self.now() > stretch.reached + LATE_S:
                        return
                    self._changed.wait(_POLL_S)
                chunk = reader.pop()
            yield chunk

    def _decode(self, reader: _Backlog, stretch: Stretch) -> Iterator[Frame]:
        for coding, chunks in itertools.groupby(self._chunks(reader, stretch), lambda c: c.coding):
            decoder, times, arrival = coding.decoder(), LiveClock(), 0.0
            tick = coding.tick
            for chunk in itertools.chain(chunks, [None]):
                packet = None
                if chunk:
                    packet, arrival = av.Packet(chunk.data), chunk.arrival
                    packet.pts = chunk.stamp
                try:
                    frames = decoder.decode(packet)
                except av.FFmpegError:  # a lost packet spoils frames until the next whole picture
                    continue
                for frame in frames:
                    stamp = None if frame.pts is None or not tick else frame.pts * tick
                    aspect = float(coding.aspect or decoder.sample_aspect_ratio or 1)
                    picture = partial(to_picture, frame, orientation(frame), aspect)
                    yield Frame(times.time(stamp, arrival) - self.origin, picture)
