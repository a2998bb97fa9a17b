"""One video stream's decoder, for files and cameras alike."""

import contextlib
import os
import warnings
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import av

from edgevid.errors import VideoError
from edgevid.video.convert import Orientation, orientation, to_picture
from edgevid.video.picture import MAX_SIDE, Picture

# Given to every decoder, the one that probes a file too, so that a huge picture is never allocated.
LIMITS: dict[str, Any] = {"max_pixels": str(MAX_SIDE * MAX_SIDE)}
# PyAV 17 is the last for Python 3.10. Before 19, a title that is not UTF-8 stops a file opening.
ANY_TAGS: dict[str, Any] = {"metadata_errors": "replace"} if int(av.__version__[:2]) < 19 else {}
# Options are given before the format is known, so most formats leave some unused.
warnings.filterwarnings("ignore", "The .* did not use these options", module=r"edgevid\.")
_MAX_THREADS = 4  # each holds frames of its own
_MAX_SINGLE_THREAD_PIXELS = 2_100_000  # above 1080p, one core may not decode in real time
_PROBE_PACKET_COUNT = 16  # enough to include the parameter sets that precede the first slice
# These pass over broken data in silence unless told not to. The others mark the frame.
_SILENT = ("hevc", "mjpeg")
# With threads, H.264 and its elders hand a frame over before they have marked it as damaged.
_THREADED = ("hevc", "vp9", "av1", "prores")
_NO_STAMPS = 0x80  # AVFMT_NOTIMESTAMPS
_TEXT = ("ansi", "bintext", "xbin", "idf")  # FFmpeg would draw a text file as video


def video_stream(container: av.container.InputContainer, name: object) -> av.VideoStream:
    """The first stream of moving pictures, which an album's cover is not."""
    for stream in container.streams.video:
        if av.stream.Disposition.attached_pic in av.stream.Disposition(stream.disposition):
            continue
        if not stream.codec_context:
            raise VideoError(f"{name} has video that FFmpeg cannot decode. Save it as H.264.")
        if stream.codec_context.name not in _TEXT:
            check_size(name, stream.codec_context.width, stream.codec_context.height)
            return stream
    raise VideoError(f"{name} has no video stream. Give a video.")


def lacks_stamps(container: av.container.InputContainer) -> bool:
    """Whether any times that FFmpeg gives for this format are made up."""
    raw = container.format.flags & _NO_STAMPS
    return bool(raw) or container.format.name.endswith(("_pipe", "mpjpeg"))


def check_size(name: object, width: int, height: int) -> None:
    if width > MAX_SIDE or height > MAX_SIDE:
        raise VideoError(
            f"{name} is {width}×{height}, past the limit of {MAX_SIDE} pixels a side. "
            "Scale it down."
        )


class _SizeProbe:
    """A temporary decoder that finds the frame size of a stream with in-band parameter sets."""

    def __init__(self, stream_context: av.VideoCodecContext) -> None:
        context = av.CodecContext.create(stream_context.name, "r")
        assert isinstance(context, av.VideoCodecContext)
        if stream_context.extradata:
            context.extradata = stream_context.extradata
        context.thread_count, context.options = 1, dict(LIMITS)
        self._context = context
        self.packets: deque[av.Packet[Any] | None] = deque(maxlen=_PROBE_PACKET_COUNT)

    def read_pixel_count(self, packet: "av.Packet[Any] | None") -> int:
        """Decode `packet` and return width × height, or 0 while the size is still unknown."""
        self.packets.append(packet)
        with contextlib.suppress(av.FFmpegError):  # slices that precede the parameter sets
            self._context.decode(packet)
        return self._context.width * self._context.height


class Decoder:
    """Outlives its container, so that one thread may read packets while another decodes them.

    With `threads=None`, a `live` stream gets one thread up to 1080p and several above that.
    """

    def __init__(
        self, stream: av.VideoStream, name: object, threads: int | None = 1, live: bool = False
    ) -> None:
        self._name = name
        self._context = context = stream.codec_context
        self.codec = context.codec.canonical_name
        self.intra_only = context.codec.intra_only
        self.reorders = bool(context.has_b_frames)
        self._size_probe: _SizeProbe | None = None
        if not live or threads is not None:
            self._set_thread_count(threads if live or self.codec in _THREADED else 1)
        elif pixel_count := context.width * context.height:
            self._set_thread_count_for_size(pixel_count)
        else:
            # An RTSP camera may omit the parameter sets from its SDP. FFmpeg fixes `thread_count`
            # at the first packet, so `context` receives none until the size is known.
            self._set_thread_count(1)
            self._size_probe = _SizeProbe(context)
        # Threads that work on different frames hand each one back a few packets later.
        context.thread_type = "SLICE" if live and self.intra_only else "FRAME"
        strict = self.codec in _SILENT and not live
        context.options = LIMITS | ({"err_detect": "explode"} if strict else {})
        self.can_skip = self.intra_only or self.codec == "h264" or self._has_one_layer()
        self._skipping = False
        self._aspect = float(stream.sample_aspect_ratio or 1)
        self._size = context.width, context.height
        self._turn: Orientation | None = None

    def decode(
        self, packet: "av.Packet[Any] | None", is_sampled: bool = True
    ) -> list[av.VideoFrame]:
        """The frames that are now complete; None drains them all.

        Without `is_sampled`, a packet is decoded only if other frames may refer to it, so their
        pixels are the same either way.
        """
        if not is_sampled and self.intra_only:
            return []
        if self._size_probe:
            return self._decode_with_size_probe(self._size_probe, packet)
        if is_sampled == self._skipping:
            self._skipping = not is_sampled
            self._context.skip_frame = "DEFAULT" if is_sampled else "NONREF"
        return self._context.decode(packet)

    def restart(self) -> None:
        """Forget past frames, before packets from another place in the stream."""
        self._context.flush_buffers()

    def picture(self, frame: av.VideoFrame) -> Callable[[], Picture]:
        return partial(to_picture, frame, self._track_geometry(frame), self._aspect)

    def close(self) -> None:
        """Release what the garbage collector might hold for long, such as a decoder session."""

    def _track_geometry(self, frame: av.VideoFrame) -> Orientation:
        """Follow a change of frame size, and return the orientation of the first frame."""
        if self._turn is None:
            self._turn = orientation(frame)
        if (size := (frame.width, frame.height)) != self._size:
            check_size(self._name, *size)
            self._size, self._aspect = size, self._read_pixel_aspect()
        return self._turn

    def _read_pixel_aspect(self) -> float:
        return float(self._context.sample_aspect_ratio or 1)

    def _set_thread_count(self, thread_count: int | None) -> None:
        """`thread_count=None` selects one thread per core, up to `_MAX_THREADS`."""
        self.threaded = thread_count != 1
        self._context.thread_count = min(thread_count or os.cpu_count() or 1, _MAX_THREADS)

    def _set_thread_count_for_size(self, pixel_count: int) -> None:
        self._set_thread_count(None if pixel_count > _MAX_SINGLE_THREAD_PIXELS else 1)

    def _decode_with_size_probe(
        self, probe: _SizeProbe, packet: "av.Packet[Any] | None"
    ) -> list[av.VideoFrame]:
        if not (pixel_count := probe.read_pixel_count(packet)):
            return []
        self._size_probe = None
        self._set_thread_count_for_size(pixel_count)
        frames = []
        for probed_packet in probe.packets:
            with contextlib.suppress(av.FFmpegError):
                frames += self._context.decode(probed_packet)
        return frames

    def _has_one_layer(self) -> bool:
        # In H.265 a higher temporal layer may refer to a "non-reference" frame.
        header = self._context.extradata or b""
        is_hvcc = self.codec == "hevc" and len(header) > 21 and header[0] == 1
        return is_hvcc and header[21] >> 3 & 7 == 1
