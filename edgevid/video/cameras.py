"""Attached cameras: Video4Linux, AVFoundation on macOS, DirectShow on Windows."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from edgevid.video.sources import Camera

DRIVER = {"darwin": "avfoundation", "win32": "dshow"}.get(sys.platform, "v4l2")
SYSFS = Path("/sys/class/video4linux")
# AVFoundation refuses any rate that the camera does not list, FFmpeg's default of 29.97 too.
_RATES = (30, 25, 60, 24, 20, 15, 10, 5)


def list_cameras() -> list[str]:
    """One line a camera: the source to give, then its name. No camera is opened."""
    return [f"{index}: {name}" for index, (_, name) in sorted(_devices().items())]


def device_name(camera: "Camera") -> str | None:
    """What FFmpeg calls the camera, given as an index, a path, or "camera:" and its name."""
    wanted = camera.address.removeprefix("camera:")
    if DRIVER == "v4l2" and (wanted.isdigit() or wanted.startswith("/")):
        path = f"/dev/video{wanted}" if wanted.isdigit() else wanted
        if Path(path).exists():
            return path
    for index, (device, name) in _devices().items():
        if wanted in (str(index), name):
            return device
    return None


def modes(camera: "Camera") -> Iterator[dict[str, str]]:
    """FFmpeg's options for each capture mode to try, in order of preference."""
    asked = {}
    if camera.size:
        asked["video_size"] = "x".join(str(int(side)) for side in camera.size)
    if camera.fps:
        asked["framerate"] = str(camera.fps)
    if DRIVER == "v4l2":
        # Without `input_format`, FFmpeg keeps the current size but selects a raw format, even if
        # the camera is set to MJPEG. USB 2 has the bandwidth for only about 5 fps of raw 1080p.
        yield asked | {"input_format": "mjpeg"}
    if DRIVER == "avfoundation":
        yield from (
            {"framerate": str(rate)} | asked for rate in _RATES[: 1 if camera.fps else None]
        )
    else:
        yield asked


def _devices() -> dict[int, tuple[str, str]]:
    if DRIVER == "v4l2":
        # A USB camera has a second node, for metadata, whose index within the device is 1.
        return {
            int(node.name[5:]): (f"/dev/{node.name}", _read(node / "name"))
            for node in SYSFS.glob("video[0-9]*")
            if _read(node / "index") in ("0", "")
        }
    import av

    try:
        found = [d for d in av.device.enumerate_input_devices(DRIVER) if "video" in d.media_types]
    except (av.FFmpegError, ValueError):
        return {}
    form = "video={}" if DRIVER == "dshow" else "{}:none"
    return {index: (form.format(d.name), d.description) for index, d in enumerate(found)}


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
