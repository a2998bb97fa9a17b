"""Follow a live source for as long as the app runs, through every loss of it.

Two threads serve a camera. One only receives, so that nothing waits unseen in a socket and every
packet's true arrival time is known. The other decodes, and when it is late it jumps to the newest
place where decoding can start. With one thread, a slow decoder would look like a slow camera
clock, and the picture would fall ever further behind.
"""

import contextlib
import ctypes
import queue
import sys
import threading
import time
from collections.abc import Callable
from functools import cache, partial
from typing import Any, Protocol

import av

from edgevid.errors import DeviceError, Error
from edgevid.video.clock import LiveClock
from edgevid.video.connect import START_S, Lost, connect, explain, video_packets
from edgevid.video.decoder import lacks_stamps, video_stream
from edgevid.video.hardware_decoder import DecoderSelector
from edgevid.video.picture import Picture
from edgevid.video.sources import Camera

RETRY_S = (0.1, 0.25, 0.5, 1.0, 1.5)  # from the start of one attempt to the next
RETRY_REFUSED_S = 30.0  # cameras lock an account after a few wrong logins in a row
LATE_S = 0.3  # a packet that has waited this long gives way to a newer starting place
HOPELESS_S = 10.0  # and after this long, to one that is still to come
UNDECODABLE_S = 30.0  # longer than any camera's interval between whole pictures
_LIBC: Any = ctypes.CDLL(None) if sys.platform == "linux" else None


class FrameListener(Protocol):
    """Receives a camera's frames on its decoding thread. Times are `perf_counter` readings."""

    def frame(
        self, picture: Callable[[], Picture], time: float, arrival: float, is_i_frame: bool
    ) -> None: ...
    def skipped(self) -> None:
        """Frames before the next one were not decoded, for lack of time."""

    def lost(self, cause: str, advice: str) -> None: ...
    def report_device_error(self, message: str) -> None:
        """On either thread: the GPU failed, which reconnecting cannot repair."""

    def connected(self, stream: av.VideoStream, tick: float) -> None:
        """On the receiving thread, as is `packet`. `tick` is 0 where stamps mean nothing."""

    def packet(self, packet: "av.Packet[Any]", arrival: float) -> None: ...


class _Link:
    """One connection: what the two threads know of it."""

    def __init__(self, container: av.container.InputContainer, decoders: DecoderSelector) -> None:
        self.stream = stream = video_stream(container, "It")
        self.decoder = decoders.open_decoder(stream, "It", threads=None, live=True)
        self.tick = 0.0 if lacks_stamps(container) else float(stream.time_base or 0)
        self.clock = LiveClock()
        self.newest_start = 0.0  # the arrival of the newest packet that decoding can start at
        self.skipping = False
        self.failing_since: float | None = None
        self.failure: Lost | None = None
        self.worked = False

    def time(self, stamp: int | None, arrival: float) -> float:
        return self.clock.time(
            stamp * self.tick if self.tick and stamp is not None else None, arrival
        )


class LiveSource:
    def __init__(
        self, camera: Camera, listener: FrameListener, decoders: DecoderSelector | None = None
    ) -> None:
        self._camera, self._listeners = camera, [listener]
        self._decoders = decoders or DecoderSelector()
        # A pipeline outputs raw video, which hides the GOP of any stream that it decodes.
        self._exposes_i_frames = camera.kind != "pipeline" or camera.address.startswith("csi:")
        self._stop = threading.Event()
        self._queue: queue.SimpleQueue[tuple[_Link, av.Packet[Any], float] | Lost | None]
        self._queue = queue.SimpleQueue()
        self._threads = [
            threading.Thread(target=job, name=f"edgevid {role} {camera.name}", daemon=True)
            for role, job in (("receive", self._keep_receiving), ("decode", self._keep_decoding))
        ]

    def add_listener(self, listener: FrameListener) -> None:
        """Give the same packets and decoded frames to `listener` too. Call it before `start`."""
        self._listeners.append(listener)

    def start(self) -> None:
        """Start the threads, unless another listener has."""
        for thread in self._threads:
            if thread.ident is None:
                thread.start()

    def stop(self) -> None:
        self._stop.set()
        self._queue.put(None)

    def join(self) -> None:
        """Wait for the threads, which a silent camera holds until its timeout."""
        if threading.current_thread() not in self._threads:
            for thread in self._threads:
                thread.join(START_S + 2 * self._camera.timeout)
        self._queue = queue.SimpleQueue()  # packets left in it hold their decoder
        self._queue.put(None)

    def _keep_receiving(self) -> None:
        failures = 0
        while not self._stop.is_set():
            started = time.monotonic()
            lost, worked = self._receive()
            self._queue.put(lost)
            failures = 0 if worked and time.monotonic() - started > RETRY_S[-1] else failures + 1
            pause = RETRY_REFUSED_S if lost.refused else RETRY_S[min(failures, len(RETRY_S) - 1)]
            self._stop.wait(max(started + pause - time.monotonic(), RETRY_S[0]))

    def _receive(self) -> tuple[Lost, bool]:
        """Serve one connection. Return why it ended, and whether it gave pictures."""
        camera, link = self._camera, None
        lost = Lost("was closed", "")
        try:
            with connect(camera, self._stop) as container:
                link = _Link(container, self._decoders)
                for listener in self._listeners:
                    listener.connected(link.stream, link.tick)
                with contextlib.closing(video_packets(container, link.stream, camera)) as packets:
                    for packet in packets:
                        if self._stop.is_set() or link.failure:
                            break
                        if packet is not None:
                            self._enqueue_packet(link, packet)
        except Exception as error:  # whatever went wrong, the next connection may work
            lost = self._explain(error)
        return (link.failure or lost, link.worked) if link else (lost, False)

    def _enqueue_packet(self, link: _Link, packet: "av.Packet[Any]") -> None:
        arrival = time.perf_counter()
        if packet.is_keyframe or link.decoder.intra_only:
            link.newest_start = arrival
        for listener in self._listeners:
            listener.packet(packet, arrival)
        self._queue.put((link, packet, arrival))

    def _keep_decoding(self) -> None:
        used_memory = False
        while (item := self._queue.get()) is not None and not self._stop.is_set():
            if isinstance(item, Lost):
                for listener in self._listeners:
                    listener.lost(item.cause, item.advice)
                if used_memory:
                    _return_free_memory()
                used_memory = False
            elif not item[0].failure:
                used_memory = True
                try:
                    self._decode(*item)
                except Exception as error:
                    item[0].failure = self._explain(error)
            del item  # or the last packet would keep a dead connection's decoder alive

    def _decode(self, link: _Link, packet: "av.Packet[Any]", arrival: float) -> None:
        decoder, waited = link.decoder, time.perf_counter() - arrival
        can_start = packet.is_keyframe or decoder.intra_only
        if waited > (LATE_S if arrival < link.newest_start else HOPELESS_S):
            link.skipping = True
        elif link.skipping and can_start:
            link.skipping = False
            decoder.restart()
            for listener in self._listeners:
                listener.skipped()
        if link.skipping:
            return
        # A lost packet spoils frames until the next whole picture; it does not end the stream.
        with contextlib.suppress(av.FFmpegError, _NoPicture):
            if decoder.intra_only:
                picture = partial(_decode_alone, link, packet, arrival)
                frame_time = link.time(packet.pts, arrival)
                self._deliver_frame(picture, frame_time, arrival, self._exposes_i_frames)
            else:
                for frame in _frames(link, packet, arrival):
                    frame_time = link.time(frame.pts, arrival)
                    self._deliver_frame(
                        decoder.picture(frame), frame_time, arrival, frame.key_frame
                    )

    def _deliver_frame(
        self, get_image: Callable[[], Picture], time: float, arrival: float, is_i_frame: bool
    ) -> None:
        if len(self._listeners) > 1:
            get_image = cache(get_image)
        for listener in self._listeners:
            listener.frame(get_image, time, arrival, is_i_frame)

    def _explain(self, error: Exception) -> Lost:
        """A fresh Lost, whose traceback holds neither the connection nor its address."""
        if isinstance(error, av.FFmpegError):
            return explain(error, self._camera)
        if isinstance(error, Lost):
            return Lost(error.cause, error.advice, error.refused)
        if isinstance(error, DeviceError):
            self.stop()
            for listener in self._listeners:
                listener.report_device_error(str(error))
        if isinstance(error, Error):
            return Lost("cannot be used", str(error))
        return Lost(f"failed with {type(error).__name__}", "This may be a fault in edgevid.")


def _return_free_memory() -> None:
    """glibc keeps a dead decoder's scattered pages, so reconnects would grow the process."""
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(0)


class _NoPicture(Exception):
    pass


def _frames(link: _Link, packet: "av.Packet[Any]", arrival: float) -> list[av.VideoFrame]:
    if link.failing_since is None:
        link.failing_since = arrival
    elif arrival - link.failing_since > UNDECODABLE_S:
        raise Lost("sends video that does not decode", "Set it to H.264, of at most 8K.")
    if frames := link.decoder.decode(packet):
        if not link.worked:
            _return_free_memory()  # that of the decoder which probed the stream
        link.failing_since, link.worked = None, True
    return frames


def _decode_alone(link: _Link, packet: "av.Packet[Any]", arrival: float) -> Picture:
    for frame in _frames(link, packet, arrival):
        return link.decoder.picture(frame)()
    raise _NoPicture
