"""Orin's hardware decoder, which only GStreamer's nvv4l2decoder exposes.

`decode` returns frames that have a size and timestamps, but no pixels. Those stay in the decoder's
surfaces until `convert_frame` copies them to host memory, so an unsampled frame is not converted.
"""

import errno
from typing import Any, NamedTuple

import av

from edgevid.video.annex_b import AnnexBConverter
from edgevid.video.convert import get_color_matrix
from edgevid.video.decoder import LIMITS, lacks_stamps
from edgevid.video.gstreamer_decoder_child import MAX_HELD_SURFACES
from edgevid.video.gstreamer_decoder_process import DecoderProcess, FrameHandle
from edgevid.video.hardware_decoder import HardwareDecoderError
from edgevid.video.picture import Picture

DECODER_ELEMENTS = {"h264": "nvv4l2decoder", "hevc": "nvv4l2decoder"}
CONVERTER_ELEMENT = "nvvidconv"
APT_PACKAGES = {  # by the element that each provides
    "appsrc": "gstreamer1.0-plugins-base",
    "appsink": "gstreamer1.0-plugins-base",
    "h264parse": "gstreamer1.0-plugins-bad",
    "h265parse": "gstreamer1.0-plugins-bad",
    "nvv4l2decoder": "nvidia-l4t-gstreamer",
    "nvvidconv": "nvidia-l4t-gstreamer",
}
# How long `decode` waits for a frame that is due. A later frame is returned by the next call.
FRAME_TIMEOUT_S = 0.04
# Above the 16 frames that a decoder may hold for reordering, and below MAX_UNVERIFIED_FRAMES.
MAX_PENDING_PACKETS = 20
# The caller still references one call's frames during the next call.
_MAX_FRAMES_PER_CALL = MAX_HELD_SURFACES // 2
_GSTREAMER_CODECS = {"h264": "h264", "hevc": "h265"}
_PIXEL_FORMATS = {"h264": ("yuv420p", "yuvj420p"), "hevc": ("yuv420p", "yuvj420p", "yuv420p10le")}
# nvvidconv's NV12 is always limited-range BT.601, and the decoder tags its surfaces from the SPS.
# With the SPS relabelled as the same, samples are copied unchanged, and the true matrix applies.
_BT601_FILTER_OPTIONS = "matrix_coefficients=6:video_full_range_flag=0"
_STREAM_SETTINGS = ("colorspace", "color_range", "reorder_depth")
_TIMESTAMP_STEP_NS = 1000  # V4L2 keeps microseconds
_DEFAULT_INTERVAL_NS = 40_000_000  # between the timestamps that do not come from a PTS
_LEADING_FRAMES_NS = 100 * 10**9  # more than any frame precedes the keyframe that it follows


class _SequenceFormat(NamedTuple):
    """What a stream's SPS states."""

    width: int
    height: int
    colorspace: int
    color_range: int
    pixel_aspect: float
    reorder_depth: int


class _PendingPacket(NamedTuple):
    """A packet whose frame the decoder has not output yet."""

    timestamp_ns: int | None  # as given to GStreamer
    pts: int | None
    dts: int | None
    is_keyframe: bool
    is_discard: bool  # outside an edit list: decoded only as a reference


class _DecoderSession:
    """One decoder instance, from a keyframe until the sequence header changes or a restart."""

    def __init__(
        self, process: DecoderProcess, codec: str, sequence: _SequenceFormat, pts_unit_s: float
    ) -> None:
        """`pts_unit_s` is 0 if the packets' PTS do not give the display order."""
        self._process, self.sequence, self._pts_unit_s = process, sequence, pts_unit_s
        self._pending_packets: list[_PendingPacket] = []
        self._delay = sequence.reorder_depth  # how many packets the output is expected to lag
        self._max_timestamp_ns = 0
        self._timestamp_offset_ns: int | None = None
        name = _GSTREAMER_CODECS[codec]
        properties = {
            # Each of the two appsinks and the converter may reference one more surface.
            "num-extra-surfaces": str(MAX_HELD_SURFACES + 3),
            "enable-max-performance": "true",
            # Output in decoding order. Otherwise frames may wait until the picture buffer is full.
            "disable-dpb": "false" if sequence.reorder_depth else "true",
        }
        process.open_pipelines(
            f"video/x-{name},stream-format=byte-stream,alignment=au",
            f"{name}parse ! {DECODER_ELEMENTS[codec]}",
            properties,
            f"{CONVERTER_ELEMENT} ! video/x-raw,format=NV12",
        )

    def decode(self, access_unit: bytes, packet: "av.Packet[Any]") -> list[av.VideoFrame]:
        """Wait for the frame that `packet` completes, since the next call is a frame later.

        The decoder is asynchronous, and its delay is not stated. A timeout raises the expected
        delay, and frames that are found ready lower it again.
        """
        frames: list[av.VideoFrame] = []
        while self._pending_packets and len(frames) < _MAX_FRAMES_PER_CALL - 1:
            if not (handle := self._process.pull_frame(0.0)):
                break
            frames += self._create_frames(handle)
        self._delay = max(min(self._delay, len(self._pending_packets)), self.sequence.reorder_depth)
        timestamp_ns = self._assign_timestamp(packet)
        self._process.push_access_unit(access_unit, timestamp_ns)
        self._pending_packets.append(
            _PendingPacket(
                timestamp_ns, packet.pts, packet.dts, packet.is_keyframe, packet.is_discard
            )
        )
        while (pending_count := len(self._pending_packets)) > self._delay:
            timeout_s = None if pending_count > MAX_PENDING_PACKETS else FRAME_TIMEOUT_S
            if handle := self._process.pull_frame(timeout_s):
                frames += self._create_frames(handle)
            else:
                self._delay = pending_count
        return frames

    def drain(self) -> list[av.VideoFrame]:
        self._process.end_stream()
        frames = []
        while handle := self._process.pull_frame(None):
            frames += self._create_frames(handle)
        return frames

    def _assign_timestamp(self, packet: "av.Packet[Any]") -> int | None:
        """Return a positive timestamp that increases in display order, or None if that is unknown.

        When nvv4l2decoder outputs a frame, it discards those with earlier timestamps. A packet's
        PTS may be absent or negative, and may restart.
        """
        timestamp_ns = self._max_timestamp_ns + _DEFAULT_INTERVAL_NS
        if self.sequence.reorder_depth and not self._pts_unit_s:
            return None
        if self.sequence.reorder_depth and packet.pts is not None:
            pts_ns = round(packet.pts * self._pts_unit_s * 1e6) * _TIMESTAMP_STEP_NS
            min_timestamp_ns = self._max_timestamp_ns if packet.is_keyframe else 0
            offset_ns = self._timestamp_offset_ns
            if offset_ns is None or pts_ns + offset_ns <= min_timestamp_ns:
                offset_ns = self._timestamp_offset_ns = timestamp_ns + _LEADING_FRAMES_NS - pts_ns
            timestamp_ns = pts_ns + offset_ns
        while any(pending.timestamp_ns == timestamp_ns for pending in self._pending_packets):
            timestamp_ns += _TIMESTAMP_STEP_NS
        self._max_timestamp_ns = max(self._max_timestamp_ns, timestamp_ns)
        return timestamp_ns

    def _create_frames(self, handle: FrameHandle) -> list[av.VideoFrame]:
        """Return the frame for `handle`, or none if its packet is unknown or to be discarded."""
        if not self._pending_packets:
            return []
        # The packet with the nearest timestamp, or the oldest if packets have none.
        output_ns = handle.timestamp_ns
        packet = min(
            self._pending_packets, key=lambda p: abs((p.timestamp_ns or output_ns) - output_ns)
        )
        self._pending_packets.remove(packet)
        if (timestamp_ns := packet.timestamp_ns) is not None:  # earlier packets gave no frame
            self._pending_packets = [
                p for p in self._pending_packets if (p.timestamp_ns or 0) > timestamp_ns
            ]
        if packet.is_discard:
            return []
        # The frame's buffer is never written, so its pages are never mapped.
        frame = av.VideoFrame(self.sequence.width, self.sequence.height, "nv12")
        frame.colorspace, frame.color_range = self.sequence.colorspace, self.sequence.color_range
        frame.pts, frame.dts, frame.key_frame = packet.pts, packet.dts, packet.is_keyframe
        frame.opaque = handle
        return [frame]


class GStreamerBackend:
    def __init__(self, stream: av.VideoStream) -> None:
        self._codec = codec = stream.codec_context.codec.canonical_name
        if codec not in _PIXEL_FORMATS:
            raise HardwareDecoderError(f"its codec is {codec}, not {' or '.join(_PIXEL_FORMATS)}")
        try:
            self._annex_b = AnnexBConverter(stream, f"{codec}_metadata={_BT601_FILTER_OPTIONS}")
        except av.FFmpegError as error:
            raise HardwareDecoderError(f"its extradata is invalid ({error.strerror})") from error
        self._settings = {name: getattr(stream.codec_context, name) for name in _STREAM_SETTINGS}
        container = stream.container
        assert isinstance(container, av.container.InputContainer)
        has_pts = not lacks_stamps(container) and container.format.name != "avi"
        self._pts_unit_s = float(stream.time_base or 0) if has_pts else 0.0
        self._sequence: _SequenceFormat | None = None
        self._header = self._relabelled_header = b""  # those that `_sequence` describes
        self._session: _DecoderSession | None = None
        self._process = DecoderProcess()

    def decode(self, packet: "av.Packet[Any] | None", is_sampled: bool) -> list[av.VideoFrame]:
        """`is_sampled` is ignored: nvv4l2decoder cannot skip individual frames."""
        if packet is None:
            return self._drain_session()
        if not (access_unit := self._annex_b.convert_packet(packet)):
            return []
        frames = []
        if packet.is_keyframe:
            frames = self._prepare_session(access_unit)
            access_unit = self._relabelled_header + access_unit
        elif self._session and self._has_unexpected_b_frames(self._session.sequence):
            frames = (
                self._drain_session()
            )  # it cannot reorder; the next keyframe opens one that can
        return frames + self._session.decode(access_unit, packet) if self._session else frames

    def find_fallback_cause(self, frame: av.VideoFrame) -> str | None:
        return None  # nvv4l2decoder has no software fallback

    def convert_frame(self, frame: av.VideoFrame) -> Picture:
        assert isinstance(frame.opaque, FrameHandle)
        image = Picture(self._process.read_planes(frame.opaque), get_color_matrix(frame))
        if (image.width, image.height) != (frame.width, frame.height):
            raise HardwareDecoderError(
                f"GStreamer gave a frame of {image.width}×{image.height}, "
                f"not {frame.width}×{frame.height}"
            )
        return image

    def read_pixel_aspect(self) -> float:
        return self._sequence.pixel_aspect if self._sequence else 1.0

    def restart(self) -> None:
        self._session = None

    def close(self) -> None:
        self._process.close()

    def _has_unexpected_b_frames(self, sequence: _SequenceFormat) -> bool:
        return self._annex_b.has_h264_b_frames and not sequence.reorder_depth

    def _prepare_session(self, keyframe: bytes) -> list[av.VideoFrame]:
        """Open a new session if `keyframe` needs one. Return the last frames of the previous one.

        nvv4l2decoder can follow a new SPS itself, but first needs all of its surfaces back.
        """
        if (header := self._annex_b.get_sequence_header()) != self._header:
            self._sequence = self._probe_sequence(header + keyframe)
            self._relabelled_header = self._annex_b.filter_sequence_header()
        if (sequence := self._sequence) is None:
            return []
        if self._has_unexpected_b_frames(sequence):
            sequence = sequence._replace(reorder_depth=1)
        if self._session and header == self._header:
            return []
        frames, self._header = self._drain_session(), header
        self._session = _DecoderSession(self._process, self._codec, sequence, self._pts_unit_s)
        return frames

    def _drain_session(self) -> list[av.VideoFrame]:
        session, self._session = self._session, None
        return session.drain() if session else []

    def _probe_sequence(self, access_unit: bytes) -> _SequenceFormat:
        """Decode one keyframe in software, so that FFmpeg interprets its parameter sets."""
        context = av.CodecContext.create(self._codec, "r")
        assert isinstance(context, av.VideoCodecContext)
        for name, value in self._settings.items():
            setattr(context, name, value)
        context.thread_count, context.options = 1, dict(LIMITS)
        context.decode(av.Packet(access_unit))
        if context.format is None:  # and not HardwareDecoderError: the next SPS may be intact
            raise av.InvalidDataError(errno.EINVAL, "The keyframe's parameter sets are corrupt")
        pixel_format = context.format.name
        if pixel_format not in (supported_formats := _PIXEL_FORMATS[self._codec]):
            raise HardwareDecoderError(
                f"its pixel format is {pixel_format}, not {' or '.join(supported_formats)}"
            )
        return _SequenceFormat(
            context.width,
            context.height,
            context.colorspace,
            context.color_range,
            float(context.sample_aspect_ratio or 1),
            context.reorder_depth,
        )
