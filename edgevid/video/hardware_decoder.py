"""Select a stream's decoder, and fall back from hardware to software where that is allowed.

Demuxing, timestamps and reconnection do not depend on the decoder. A hardware decoder runs beside
the software one until their first frames have been compared, so a fallback at the start of a
stream loses no frame.
"""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import av
import numpy as np

from edgevid.errors import VideoError
from edgevid.video.convert import Orientation, apply_orientation, to_picture
from edgevid.video.decoder import Decoder
from edgevid.video.picture import Picture

# H.264 and H.265 are bit-exact. This allows for another rounding of 10-bit samples to 8 bits.
MAX_MEAN_ERROR = 1.0
# How many frames one decoder may output before the other has output any.
MAX_UNVERIFIED_FRAMES = 24
log = logging.getLogger(__name__)


class HardwareDecoderError(Exception):
    """The hardware cannot decode this stream. The message gives the cause, with no full stop."""


class HardwareBackend(Protocol):
    """One stream's hardware decoder. Its constructor and methods raise HardwareDecoderError."""

    def decode(self, packet: "av.Packet[Any] | None", is_sampled: bool) -> list[av.VideoFrame]:
        """As `Decoder.decode`. Only `convert_frame` may read the frames' pixels."""

    def find_fallback_cause(self, frame: av.VideoFrame) -> str | None:
        """Return why the backend decoded `frame` in software, or None if it did not."""

    def convert_frame(self, frame: av.VideoFrame) -> Picture:
        """Return `frame` as stored, with no rotation. It stays valid after `close`."""

    def read_pixel_aspect(self) -> float:
        """Return the pixel aspect in the stream's latest parameter sets, or 1."""

    def restart(self) -> None: ...
    def close(self) -> None: ...


BackendFactory = Callable[[av.VideoStream], HardwareBackend]


class DecoderSelector:
    """Opens the decoder of each of a source's connections, and records which kind is in use.

    With `is_required`, a stream that the hardware cannot decode raises VideoError.
    """

    def __init__(
        self,
        source_name: str = "",
        create_backend: BackendFactory | None = None,
        is_required: bool = False,
    ) -> None:
        self.active_decoder = "nvdec" if create_backend else "software"
        self._source_name = source_name
        self._create_backend = create_backend
        self._is_required = is_required
        self._logged_cause = ""

    def open_decoder(
        self,
        stream: av.VideoStream,
        name: object,
        threads: int | None,
        live: bool = False,
        is_short: bool = False,
    ) -> Decoder:
        """Return a decoder for `stream`, with the arguments of `Decoder`.

        An `is_short` file is decoded in software unless hardware is required: that starts sooner,
        and detects corrupt macroblocks.
        """
        if self._create_backend and (self._is_required or not is_short):
            try:
                backend = self._create_backend(stream)
            except HardwareDecoderError as error:
                self.report_fallback(str(error))
            else:
                return HardwareDecoder(stream, name, threads, live, backend, self)
        self.active_decoder = "software"
        return Decoder(stream, name, threads, live)

    def report_fallback(self, cause: str) -> None:
        if self._is_required:
            raise self.create_error(cause)
        self.active_decoder = "software"
        if cause != self._logged_cause:
            self._logged_cause = cause
            log.warning("%s is decoded in software: %s.", self._source_name, cause)

    def create_error(self, cause: str) -> VideoError:
        return VideoError(
            f"{self._source_name} cannot be decoded with nvdec: {cause}. Use --decoder software."
        )


class HardwareDecoder(Decoder):
    """Decodes with `backend`. The software decoder that it extends is the reference."""

    def __init__(
        self,
        stream: av.VideoStream,
        name: object,
        threads: int | None,
        live: bool,
        backend: HardwareBackend,
        selector: DecoderSelector,
    ) -> None:
        super().__init__(stream, name, threads, live)
        self._live, self._selector = live, selector
        self._backend: HardwareBackend | None = backend
        self._is_verified = self._is_concealing = False
        self._hardware_frames: list[av.VideoFrame] = []  # both are held until verification
        self._software_frames: list[av.VideoFrame] = []

    def decode(
        self, packet: "av.Packet[Any] | None", is_sampled: bool = True
    ) -> list[av.VideoFrame]:
        if (backend := self._backend) is None:
            return super().decode(packet, is_sampled)
        if not self._is_verified:
            return self._decode_and_verify(backend, packet, is_sampled)
        try:
            frames = backend.decode(packet, is_sampled)
        except HardwareDecoderError as error:
            if not self._live:  # a fallback would lose the file's frames up to the next I-frame
                raise self._selector.create_error(str(error)) from error
            self._fall_back_to_software(str(error))
            return []
        for frame in frames:
            if cause := backend.find_fallback_cause(frame):
                self._selector.report_fallback(cause)
            else:
                self._selector.active_decoder = "nvdec"
        return frames

    def restart(self) -> None:
        super().restart()
        self._hardware_frames, self._software_frames = [], []
        if self._backend:
            self._backend.restart()

    def picture(self, frame: av.VideoFrame) -> Callable[[], Picture]:
        if (backend := self._backend) is None or not self._is_verified:
            return super().picture(frame)
        orientation = self._track_geometry(frame)
        return partial(self._convert_frame, backend, frame, orientation, self._aspect)

    def close(self) -> None:
        backend, self._backend = self._backend, None
        if backend:
            backend.close()

    def _read_pixel_aspect(self) -> float:
        if self._backend and self._is_verified:
            return self._backend.read_pixel_aspect()
        return super()._read_pixel_aspect()

    def _convert_frame(
        self,
        backend: HardwareBackend,
        frame: av.VideoFrame,
        orientation: Orientation,
        pixel_aspect: float,
    ) -> Picture:
        try:
            return apply_orientation(backend.convert_frame(frame), orientation, pixel_aspect)
        except HardwareDecoderError as error:
            raise self._selector.create_error(str(error)) from error

    def _decode_and_verify(
        self, backend: HardwareBackend, packet: "av.Packet[Any] | None", is_sampled: bool
    ) -> list[av.VideoFrame]:
        cause = None
        try:
            self._hardware_frames += backend.decode(packet, is_sampled)
        except HardwareDecoderError as error:
            cause = str(error)
        except av.FFmpegError:
            pass  # invalid data, which the software decoder raises next
        try:
            self._software_frames += super().decode(packet, is_sampled)
        except av.FFmpegError:
            if cause is None:
                raise
        if cause is None and (skipped_frames := self._pop_incomparable_frames(packet is None)):
            self._selector.active_decoder = "software"
            return skipped_frames
        hardware_frames, software_frames = self._hardware_frames, self._software_frames
        if cause is None and hardware_frames and software_frames:
            cause = self._find_mismatch(backend, hardware_frames[0], software_frames[0])
        elif cause is None:
            pending_count = len(hardware_frames) + len(software_frames)
            if pending_count <= (0 if packet is None else MAX_UNVERIFIED_FRAMES):
                return []
            cause = (
                f"the hardware has output {len(hardware_frames)} frames, and FFmpeg "
                f"{len(software_frames)}"
            )
        self._hardware_frames, self._software_frames = [], []
        if cause:
            self._fall_back_to_software(cause)
            return software_frames
        # The container's display matrix is attached only to the software decoder's frames.
        self._track_geometry(software_frames[0])
        super().restart()
        self._is_verified, self._selector.active_decoder = True, "nvdec"
        return hardware_frames

    def _pop_incomparable_frames(self, is_draining: bool) -> list[av.VideoFrame]:
        """Pop the software frames from a corrupt one to the next I-frame, and drop the hardware's.

        Each decoder conceals errors in its own way, so those frames differ.
        """
        count = 0
        for frame in self._software_frames[: len(self._hardware_frames)]:
            self._is_concealing = frame.is_corrupt or (self._is_concealing and not frame.key_frame)
            if not self._is_concealing:
                break
            count += 1
        if count and is_draining:
            count = len(self._software_frames)
        frames = self._software_frames[:count]
        del self._software_frames[:count], self._hardware_frames[:count]
        return frames

    def _find_mismatch(
        self, backend: HardwareBackend, frame: av.VideoFrame, reference: av.VideoFrame
    ) -> str | None:
        if cause := backend.find_fallback_cause(frame):
            return cause
        try:
            actual = backend.convert_frame(frame)
        except HardwareDecoderError as error:
            return str(error)
        expected = to_picture(reference, (False, 1, 1), 1.0)
        shapes, expected_shapes = ([p.shape for p in image.planes] for image in (actual, expected))
        if shapes != expected_shapes:
            return f"the hardware's planes have shapes {shapes}, and FFmpeg's {expected_shapes}"
        for index in range(len(expected.planes)):
            actual_rows, expected_rows = (i.read_plane(index, 7) for i in (actual, expected))
            mean_error = np.abs(actual_rows.astype(np.int16) - expected_rows).mean()
            if mean_error > MAX_MEAN_ERROR:
                return (
                    f"the hardware's first frame differs from FFmpeg's by {mean_error:.1f} levels "
                    f"on average (maximum {MAX_MEAN_ERROR:g})"
                )
        return None

    def _fall_back_to_software(self, cause: str) -> None:
        self.close()
        self._selector.report_fallback(cause)
