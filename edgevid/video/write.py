"""Encode frames as a video file."""

import contextlib
import itertools
from collections.abc import Callable, Iterable
from fractions import Fraction
from pathlib import Path

import av
import numpy as np

from edgevid.files import atomic
from edgevid.video.convert import to_picture
from edgevid.video.decoder import ANY_TAGS
from edgevid.video.picture import BT601, BT709, BT2020, Picture, Pixels, yuv_to_rgb

_TICK = Fraction(1, 90000)
_CHROMA = {(2, 2): "yuv420p", (1, 2): "yuv422p", (2, 1): "yuv440p", (1, 1): "yuv444p"}
_SPACES = {BT601: 6, BT709: 1, BT2020: 9}  # AVColorSpace
_LIMITED, _FULL = 1, 2  # AVColorRange


def write_video(path: Path, frames: Iterable[Pixels], fps: float, comment: str = "") -> None:
    """Write RGB frames [H, W, 3] with even sides as H.264. Equal frames give equal bytes."""
    frames = iter(frames)
    first = next(frames)
    with atomic(path) as scratch, av.open(f"file:{scratch}", "w") as container:
        if comment:
            container.metadata["comment"] = comment
        rate = Fraction(fps).limit_denominator(1001)
        stream = container.add_stream("libx264", rate, {"crf": "20", "preset": "veryfast"})
        assert isinstance(stream, av.VideoStream)
        codec = stream.codec_context
        codec.height, codec.width = first.shape[:2]
        codec.pix_fmt, codec.thread_count = "yuv420p", 1
        for frame in itertools.chain([first], frames):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(stream.encode())


def bears_comment(path: Path, comment: str) -> bool:
    """Whether a file was written here with that comment."""
    with contextlib.suppress(av.FFmpegError, OSError):
        if path.is_file():
            with av.open(f"file:{path}", format="mp4", **ANY_TAGS) as video:
                return video.metadata.get("comment") == comment
    return False


class VideoWriter(contextlib.AbstractContextManager["VideoWriter"]):
    """An MP4 of pictures at any times, all at the size of the first. Raises OSError.

    With `survives`, the file plays up to its last two seconds or so if the process is killed.
    """

    def __init__(self, path: Path, survives: bool = False, comment: str = "") -> None:
        flags = {"movflags": "hybrid_fragmented", "frag_duration": "2000000", "flush_packets": "1"}
        self._container = av.open(f"file:{path}", "w", "mp4", flags if survives else {})
        if comment:
            self._container.metadata["comment"] = comment
        self._stream: av.VideoStream | None = None
        self._first = 0.0
        self._stamp = -1
        self.frames = self.bytes = 0

    def write(
        self, picture: Picture, time: float, paint: Callable[[Picture], None] | None = None
    ) -> None:
        """`paint` may draw on the copy that is encoded, which is YUV 4:2:0 in square pixels."""
        if self._stream is None:
            self._stream, self._first = self._start(picture), time
        stream = self._stream
        codec = stream.codec_context
        frame = _copy(picture).reformat(codec.width, codec.height, "yuv420p", threads=1)
        frame.colorspace, frame.color_range = codec.colorspace, codec.color_range
        if paint:
            paint(to_picture(frame, (False, 1, 1), 1.0))
        stamp = max(round((time - self._first) / _TICK), self._stamp + 1)
        frame.pts, frame.time_base = stamp, _TICK
        for packet in stream.encode(frame):  # one, at once: the encoder holds no frames back
            packet.duration = stamp - self._stamp  # counts for the last frame only
            self.bytes += packet.size
            self._container.mux(packet)
        self._stamp = stamp
        self.frames += 1

    def _start(self, picture: Picture) -> av.VideoStream:
        options = {"crf": "20", "preset": "superfast", "tune": "zerolatency", "g": "60"}
        stream = self._container.add_stream("libx264", 30, options)
        assert isinstance(stream, av.VideoStream)
        sides = max(round(picture.width * picture.pixel_aspect), 1), picture.height
        codec = stream.codec_context
        codec.width, codec.height = (side + side % 2 for side in sides)
        codec.pix_fmt, codec.thread_count = "yuv420p", 1
        stream.time_base = codec.time_base = _TICK
        codec.colorspace, codec.color_range = _colours(picture)
        return stream

    def __exit__(self, *_: object) -> None:
        self._container.close()


def _colours(picture: Picture) -> tuple[int, int]:
    """YUV keeps its values, and the file says what they mean. RGB becomes limited BT.601."""
    for (luma, space), full in itertools.product(_SPACES.items(), (False, True)):
        if picture.to_rgb is not None and np.array_equal(yuv_to_rgb(luma, full), picture.to_rgb):
            return space, _FULL if full else _LIMITED
    return _SPACES[BT601], _LIMITED


def _copy(picture: Picture) -> av.VideoFrame:
    if picture.to_rgb is None:
        return av.VideoFrame.from_ndarray(np.stack(picture.planes, axis=-1), "rgb24")
    rows, columns = picture.planes[1].shape
    layout = _CHROMA[1 + (rows < picture.height), 1 + (columns < picture.width)]
    frame = av.VideoFrame(picture.width, picture.height, layout)
    planes = to_picture(frame, (False, 1, 1), 1.0).planes
    for target, pixels in zip(planes, picture.planes, strict=True):
        target[:] = pixels
    return frame
