"""Decode a video file into timed frames.

Damage that the demuxer or the decoder flags, and a missing end, always become a VideoError.
"""

import contextlib
import itertools
import logging
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import av

from edgevid.errors import VideoError
from edgevid.files import PathLike
from edgevid.video.decoder import ANY_TAGS, LIMITS, lacks_stamps, video_stream
from edgevid.video.extent import stated_bytes
from edgevid.video.frame import DEFAULT_FPS, Frame, Part, Timeline
from edgevid.video.groups import without_unused_ends
from edgevid.video.hardware_decoder import DecoderSelector
from edgevid.video.picture import MAX_SIDE
from edgevid.video.skipping import REORDER_DEPTH, Skipper
from edgevid.video.sources import require_file

__all__ = ["Frame", "VideoFile"]

log = logging.getLogger(__name__)
# A playlist under a video's name must not reach the network, nor "%d" in a name other files.
_LOCAL = {"protocol_whitelist": "file", "pattern_type": "none"}
SHORT_S = 10  # a file this short is always decoded in full, so that any damage in it is seen
_JOIN_PACKETS = 3
_ROUNDING_S = 2e-6
_NOT_VIDEO = "is not a video, or is cut short"


class VideoFile(contextlib.AbstractContextManager["VideoFile"]):
    """One pass over the first video stream of a local file.

    `fps` is the rate of a raw stream, which has no timestamps. `decoders` defaults to software.
    """

    def __init__(
        self,
        path: PathLike,
        threads: int | None = 1,
        fps: float | None = None,
        decoders: DecoderSelector | None = None,
    ) -> None:
        self.path = require_file(path)
        with contextlib.ExitStack() as on_failure:
            try:
                self.container = on_failure.enter_context(
                    av.open(f"file:{path}", options=LIMITS, container_options=_LOCAL, **ANY_TAGS)
                )
            except av.FFmpegError as error:
                cause = "cannot be read" if isinstance(error, PermissionError) else _NOT_VIDEO
                raise VideoError(
                    f"{path} {cause} ({error.strerror}). Check that a video player opens it."
                ) from error
            self.stream = stream = video_stream(self.container, path)
            needed = stated_bytes(self.path, stream)
            seconds = (self.container.duration or 0) / av.time_base
            self.is_short = 0 < seconds <= SHORT_S
            decoders = decoders or DecoderSelector()
            self.decoder = decoders.open_decoder(stream, path, threads, is_short=self.is_short)
            on_failure.pop_all()
        self._whole = None if needed is None else needed <= self.path.stat().st_size
        self._raw = lacks_stamps(self.container)
        rate = stream.guessed_rate or stream.average_rate or DEFAULT_FPS
        self.interval = 1 / float(fps if fps and self._raw else rate)
        self.tick = float(stream.time_base or 0)
        # AVI stores only the order of decoding, and FFmpeg's guess at the other is often wrong.
        self._by_storage = self.container.format.name == "avi" and self.decoder.reorders
        self.has_stamps = bool(self.tick) and not self._raw and not self._by_storage
        self.skips = self.decoder.can_skip and not self.is_short
        self._first_stamp: int | None = None  # after a seek, which may land early
        self._fault: str | None = None
        self._damaged_at: float | None = None
        self._warned: set[str] = set()

    def __iter__(self) -> Iterator[Frame]:
        return self.frames()

    def frames(
        self, wanted: Callable[[float], object] | None = None, past_damage: bool = False
    ) -> Iterator[Frame]:
        """Every frame, in display order.

        `wanted` is asked about each frame's time, in order but ahead of the frames yielded. Those
        that it declines may come with no picture. With `past_damage`, what follows a damaged part
        is still read, and the error comes at the end.
        """
        return self._frames(Timeline(self.tick, self.interval), wanted, past_damage)

    def part(self, part: Part, wanted: Callable[[float], object] | None = None) -> Iterator[Frame]:
        """As `frames`, for a part that `Index.part` has found."""
        timeline = Timeline(self.tick, self.interval)
        timeline.start_at(part.origin)
        if part.entry:
            self.container.seek(part.entry[0], stream=self.stream)
            self._first_stamp = part.entry[1]
        asked, start = wanted or (lambda _: True), part.start - _ROUNDING_S
        for frame in self._frames(timeline, lambda time: time > start and asked(time), False):
            if frame.time > part.stop + _ROUNDING_S:
                return
            if frame.time > start:
                yield frame

    def _frames(
        self, timeline: Timeline, wanted: Callable[[float], object] | None, past_damage: bool
    ) -> Iterator[Frame]:
        decoder = self.decoder
        skipper = Skipper(
            timeline,
            wanted if wanted and self.skips else lambda _: True,
            REORDER_DEPTH if decoder.reorders else 0,
        )
        started = False
        planned = skipper.plan(self.packets())
        for packet, is_wanted in without_unused_ends(planned, self.stream, skipper.is_planning):
            # A recording may begin in the middle of a group of frames, which cannot be decoded.
            started = started or packet.is_keyframe
            try:
                frames = decoder.decode(packet if packet.size else None, is_wanted)
                damaged = any(frame.is_corrupt for frame in frames)
            except av.FFmpegError:
                frames, damaged = [], True
            if damaged and started:
                self._damaged(timeline.time or 0.0)
            if self._damaged_at is not None and not past_damage:
                self.check(decoded=timeline.time is not None or bool(frames))
            for frame in frames:
                if self.has_stamps:
                    for stamp in skipper.skipped_before(frame.pts):
                        yield Frame(timeline.advance(stamp), _not_decoded, False)
                    time = timeline.advance(frame.pts)
                else:
                    time = timeline.advance(frame.dts if self._by_storage else None)
                yield Frame(time, decoder.picture(frame), decoder.intra_only or frame.key_frame)
                if self._damaged_at is not None and time > self._damaged_at + 1:
                    self._warn(f"is damaged at {self._damaged_at:.1f} s. Reading on")
        if (rest := skipper.rest()) is None and decoder.threaded:
            self._damaged(timeline.time or 0.0)  # decoding threads lose the last frames' errors
        yield from (Frame(timeline.advance(stamp), _not_decoded, False) for stamp in rest or ())
        self.check(decoded=timeline.time is not None)

    def packets(self) -> Iterator["av.Packet[Any]"]:
        """The stream's packets, then an empty one. `check` tells whether they were all sound."""
        # Where two transport streams were joined, the demuxer flags the end of the first. That
        # and a real loss before a whole picture look alike, so the decoder's word decides.
        grace = _JOIN_PACKETS if self.container.format.name == "mpegts" else 0
        started, flagged = False, None
        first = self._first_stamp
        packets = itertools.dropwhile(lambda p: first not in (None, p.pts), self._demux())
        for index, packet in enumerate(packets):
            if packet.is_corrupt and flagged is None and (started or packet.is_keyframe):
                flagged = index
            if not index and not packet.is_keyframe:
                self._note_late_start()
            started = started or packet.is_keyframe
            if flagged is not None and grace and packet.is_keyframe and index:
                self._warn("has a break, where recordings were joined or data was lost")
                flagged = None
            elif flagged is not None and index >= flagged + grace:
                self._damaged(flagged * self.interval)
            yield packet
        if flagged is not None:
            self._damaged(flagged * self.interval)
        yield av.Packet()

    def _demux(self) -> Iterator["av.Packet[Any]"]:
        stream, container = self.stream, self.container
        # Without a duration of its own, the video may end before the sound does.
        others = [] if stream.duration else [s for s in container.streams if s is not stream]
        ends = dict.fromkeys([stream, *others], 0)
        try:
            for packet in container.demux(list(ends)):
                if (stamp := packet.dts if packet.pts is None else packet.pts) is not None:
                    ends[packet.stream] = max(ends[packet.stream], stamp + (packet.duration or 0))
                if packet.size and packet.stream is stream:
                    yield packet
        except (av.FFmpegError, IndexError):  # PyAV's answer to a stream that appears midway
            self._fault = "is damaged"
        if stream.duration:
            stated = ((stream.start_time or 0) + stream.duration) * self.tick
        else:
            stated = (container.duration or 0) / av.time_base
        end = max(float(ticks * (s.time_base or 0)) for s, ticks in ends.items())
        if self._raw or end >= stated - max(3 * self.interval, 0.2) or self._fault:
            return
        if self._whole:
            self._warn(f"is whole, but ends at {end:.1f} s of a stated {stated:.1f} s")
        else:
            self._fault = f"is cut short: it ends at {end:.1f} s of {stated:.1f} s"

    def check(self, decoded: bool = True) -> None:
        """Raise for whatever was found wrong with the file."""
        fault = self._fault
        if self._whole is False and "cut short" not in (fault or ""):
            fault = "is cut short"
        elif not fault and not decoded:
            fault = f"has no frame that decodes: it is damaged, or past {MAX_SIDE} pixels a side"
        elif not fault and self._damaged_at is not None:
            fault = f"is damaged or cut short near {self._damaged_at:.1f} s"
        if fault:
            raise VideoError(
                f"{self.path} {fault}. Copy it again, or save what is left of it with ffmpeg."
            )

    def _note_late_start(self) -> None:
        entries = self.stream.index_entries
        if "mp4" in self.container.format.name and len(entries) and entries[0].is_keyframe:
            self._damaged(0.0)
        else:
            self._warn("does not start with a whole picture, so its first frames are left out")

    def _warn(self, what: str) -> None:
        if what not in self._warned:
            self._warned.add(what)
            log.warning("%s %s.", self.path, what)

    def _damaged(self, seconds: float) -> None:
        if self._damaged_at is None:
            self._damaged_at = seconds

    def __exit__(self, *_: object) -> None:
        self.decoder.close()
        self.container.close()


def _not_decoded() -> NoReturn:
    raise RuntimeError("The picture of a frame that was declined has been asked for.")
