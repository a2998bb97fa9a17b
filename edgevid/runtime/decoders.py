"""Decide whether a source gets a hardware decoder on this machine, with this engine."""

import ctypes
import logging
from functools import cache, partial

from edgevid.errors import DeviceError, UsageError
from edgevid.runtime.engines.base import Engine
from edgevid.runtime.jetson import find_jetson
from edgevid.video.gstreamer import list_missing_elements
from edgevid.video.gstreamer_decoder import APT_PACKAGES, GStreamerBackend
from edgevid.video.hardware_decoder import BackendFactory, DecoderSelector, HardwareDecoderError
from edgevid.video.sources import Camera

MIN_PYAV_VERSION = 19
_ORIN_ONLY_L4T = 36  # JetPack 6. A container hides the board's name, but not this release.
_list_missing_elements = cache(list_missing_elements)  # each call starts a process
log = logging.getLogger(__name__)


def create_decoder_selector(camera: Camera, engine: Engine | None) -> DecoderSelector:
    """Raise at once if `camera.decoder` is "nvdec" and this machine or source cannot use it."""
    if engine is None or camera.decoder == "software":
        return DecoderSelector(camera.name)
    is_required = camera.decoder == "nvdec"
    has_packets = camera.kind not in ("folder", "pipeline")
    if is_required and not has_packets:
        raise UsageError(
            f"{camera.name} is an image sequence or a GStreamer pipeline, which nvdec cannot "
            "decode. Use --decoder auto."
        )
    # Attached cameras send MJPEG or raw frames, so `auto` uses software for them.
    can_use_frames = engine.reads_device_images or needs_gstreamer_decoder()
    is_candidate = has_packets and camera.kind != "device" and can_use_frames
    if not is_required and not is_candidate:
        return DecoderSelector(camera.name)
    try:
        return DecoderSelector(camera.name, _find_backend(engine), is_required)
    except HardwareDecoderError as error:
        if is_required:
            raise DeviceError(
                f"The decoder nvdec was requested for {camera.name}, but {error}. "
                "Use --decoder software, or for the remedy run: edgevid doctor"
            ) from None
        _log_once(f"Video is decoded in software: {error}.")
        return DecoderSelector(camera.name)


def require_nvdec() -> None:
    """Raise HardwareDecoderError if this machine lacks the software that NVDEC needs."""
    import av

    if int(av.__version__.partition(".")[0]) < MIN_PYAV_VERSION:
        raise HardwareDecoderError(f"NVDEC needs PyAV {MIN_PYAV_VERSION}, not {av.__version__}")
    from edgevid.video.nvdec import LIBRARY_NAME

    try:
        ctypes.CDLL(LIBRARY_NAME)
    except OSError:
        raise HardwareDecoderError(
            f"the NVIDIA driver's {LIBRARY_NAME} is missing. In a container, add `video` to "
            "NVIDIA_DRIVER_CAPABILITIES"
        ) from None


def needs_gstreamer_decoder() -> bool:
    """Whether this is a Jetson without the NVDEC API: Orin, or Thor before JetPack 7.1."""
    if not (jetson := find_jetson()):
        return False
    if "Orin" in jetson.board or (jetson.l4t or "").startswith(f"{_ORIN_ONLY_L4T}."):
        return True
    try:
        require_nvdec()
    except HardwareDecoderError:
        return True
    return False


def require_gstreamer_decoder() -> None:
    """Raise HardwareDecoderError if GStreamer lacks an element that a Jetson's decoder needs."""
    if missing_names := _list_missing_elements(tuple(APT_PACKAGES)):
        raise HardwareDecoderError(f"GStreamer has no {', '.join(missing_names)}")


def format_gstreamer_install_command() -> str:
    """Return the command that installs what `require_gstreamer_decoder` reports as missing."""
    packages = {APT_PACKAGES[name] for name in _list_missing_elements(tuple(APT_PACKAGES))}
    return f"sudo apt install {' '.join(sorted(packages))}"


def _find_backend(engine: Engine) -> BackendFactory:
    if needs_gstreamer_decoder():  # its frames are in host memory, which any engine can read
        require_gstreamer_decoder()
        return GStreamerBackend
    if engine.gpu is None:
        raise HardwareDecoderError("the model runs on the CPU, not on an NVIDIA GPU")
    if not engine.reads_device_images:
        raise HardwareDecoderError(
            "the model preprocesses on the CPU, because it reads optical flow or Triton is missing"
        )
    require_nvdec()
    from edgevid.video.nvdec import NvdecBackend

    return partial(NvdecBackend, engine.gpu)


@cache
def _log_once(message: str) -> None:
    log.warning("%s", message)
