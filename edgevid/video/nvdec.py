"""NVDEC through FFmpeg's `cuda` hwaccel. Frames stay in GPU memory, in the engine's context."""

import contextlib
import sys
from typing import Any, Protocol

import av
import numpy as np
from av.codec.hwaccel import HWAccel

from edgevid.video.convert import get_color_matrix, to_picture
from edgevid.video.decoder import LIMITS
from edgevid.video.device_image import DeviceImage, DeviceMemory, DevicePlane
from edgevid.video.hardware_decoder import HardwareDecoderError
from edgevid.video.picture import Picture

# MJPEG is absent because software decodes only its sampled frames, which costs less.
CODECS = ("h264", "hevc", "vp9", "av1")
LIBRARY_NAME = "nvcuvid.dll" if sys.platform == "win32" else "libnvcuvid.so.1"
# `primary_ctx`, PyAV's default, fails if the app has activated that context with other flags.
_DEVICE_OPTIONS: dict[str, object] = {"primary_ctx": "0", "current_ctx": "1"}
RESERVED_BYTES = 512 << 20  # of GPU memory, for ring buffers and the sources that fall back
_STREAM_SETTINGS = ("extradata", "colorspace", "color_range", "reorder_depth")


class DecodingDevice(DeviceMemory, Protocol):
    def current(self) -> contextlib.AbstractContextManager[None]: ...
    def wait_for_stream(self) -> None: ...
    def get_free_bytes(self) -> int: ...


class NvdecBackend:
    def __init__(self, device: DecodingDevice, stream: av.VideoStream) -> None:
        self._device = device
        self._codec = stream.codec_context.codec.canonical_name
        if self._codec not in CODECS:
            raise HardwareDecoderError(f"its codec is {self._codec}, not {' or '.join(CODECS)}")
        # With the fallback, a stream that NVDEC rejects gives host frames. Without it, the error
        # would be the same as for corrupt data.
        hwaccel = HWAccel(
            "cuda", allow_software_fallback=True, options=_DEVICE_OPTIONS, is_hw_owned=True
        )
        try:
            with device.current():
                context = av.CodecContext.create(self._codec, "r", hwaccel)
        except av.FFmpegError as error:
            raise HardwareDecoderError(f"FFmpeg cannot use the GPU ({error.strerror})") from error
        assert isinstance(context, av.VideoCodecContext)
        if not context.is_hwaccel:
            raise HardwareDecoderError(f"this build of FFmpeg has no NVDEC {self._codec} decoder")
        for name in _STREAM_SETTINGS:
            if value := getattr(stream.codec_context, name):
                setattr(context, name, value)
        context.thread_count, context.options = 1, dict(LIMITS)
        self._context = context
        self._skips_unreferenced = self._has_session = False

    def decode(self, packet: "av.Packet[Any] | None", is_sampled: bool) -> list[av.VideoFrame]:
        if is_sampled == self._skips_unreferenced:
            self._skips_unreferenced = not is_sampled
            self._context.skip_frame = "DEFAULT" if is_sampled else "NONREF"
        try:
            frames = self._context.decode(packet)
        except av.error.NotImplementedError as error:  # from AV1, which has no software path here
            raise HardwareDecoderError(f"this GPU does not decode {self._codec}") from error
        except (av.error.ExternalError, av.error.MemoryError) as error:
            raise HardwareDecoderError(f"the NVIDIA driver failed ({error.strerror})") from error
        if frames and not self._has_session:  # its memory is allocated with the first frame
            self._has_session = True
            self._require_free_memory()
        return frames

    def _require_free_memory(self) -> None:
        with self._device.current():
            free_bytes = self._device.get_free_bytes()
        if free_bytes < RESERVED_BYTES:
            raise HardwareDecoderError(
                f"its decoder would leave {free_bytes >> 20} MB of GPU memory free "
                f"(minimum {RESERVED_BYTES >> 20})"
            )

    def find_fallback_cause(self, frame: av.VideoFrame) -> str | None:
        if frame.format.name == "cuda":
            return None
        return (
            f"NVDEC rejected {self._codec} in {frame.format.name} at {frame.width}×{frame.height}. "
            "This GPU does not support that format, or has no free decoder session or memory"
        )

    def convert_frame(self, frame: av.VideoFrame) -> Picture:
        if (pixel_format := frame.sw_format) is None:
            return to_picture(frame, (False, 1, 1), 1.0)
        bit_depth = pixel_format.components[0].bits
        sample_bytes = 1 if bit_depth == 8 else 2
        luma, *chroma = frame.planes
        # Each buffer with its channel count: U and V are interleaved in NV12 and P010.
        buffers = [(luma, 1), *((buffer, 2 // len(chroma)) for buffer in chroma)]
        # Wider samples are little-endian and aligned to the high bit, so the kernel reads their
        # last byte. The color matrix adds back the mean of the dropped bits.
        planes = [
            DevicePlane(
                buffer.buffer_ptr + (channel + 1) * sample_bytes - 1,
                (buffer.height, buffer.width),
                (buffer.line_size, channel_count * sample_bytes),
            )
            for buffer, channel_count in buffers
            for channel in range(channel_count)
        ]
        to_rgb = get_color_matrix(frame)
        if bit_depth > 8:
            mean_remainder = (1 - 2.0 ** (8 - bit_depth)) / 2
            to_rgb = to_rgb.copy()
            to_rgb[:, 3] += mean_remainder * np.sum(to_rgb[:, :3], axis=1)
        with self._device.current():
            self._device.wait_for_stream()
        return DeviceImage.from_planes(planes, Picture((), to_rgb), frame, self._device)

    def read_pixel_aspect(self) -> float:
        return float(self._context.sample_aspect_ratio or 1)

    def restart(self) -> None:
        self._context.flush_buffers()

    def close(self) -> None:
        del self._context  # which frees the decoder session
