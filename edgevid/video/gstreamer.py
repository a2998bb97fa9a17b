"""A GStreamer pipeline as a camera, such as one for a Jetson's CSI ports.

It runs in a child process, so a driver that hangs or crashes takes nothing else with it. Raw
frames come back in Matroska, which carries their size, colours and times.
"""

import contextlib
import json
import re
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path

import av

from edgevid.video.passwords import scrub
from edgevid.video.sources import Camera

_CSI = (
    "nvarguscamerasrc sensor-id={} ! "
    "video/x-raw(memory:NVMM),width={},height={},framerate={}/1,format=NV12 ! nvvidconv"
)
# GStreamer pads rows where Matroska does not, so other widths are scaled to a multiple of 8.
# `identity` paces a source that is not live, such as videotestsrc or a file. The child process
# finds it by name, and disables it for a live source.
_TAIL = (
    "videoconvert ! videoscale ! video/x-raw,format=I420,width=[8,65536,8],height=[2,65536,2] ! "
    "identity name=edgevid_pacer sync=true ! matroskamux streamable=true ! fdsink sync=false fd={}"
)
REQUIRED_ELEMENTS = tuple(re.findall(r"(?:^|! )(\w+) ", _TAIL))
_CHILD_COMMAND = (sys.executable, "-I", "-S", str(Path(__file__).with_name("gstreamer_child.py")))
_REGISTRY_TIMEOUT_S = 60.0  # GStreamer's first start scans every plugin
_POLL_S = 0.1
_BT709, _UNSPECIFIED = 1, 2  # AVColorSpace


def description(camera: Camera) -> str:
    """The user's part of the pipeline, without the appsink that OpenCV's pipelines end in."""
    if sensor := re.fullmatch(r"csi:(?://)?(\d+)", camera.address):
        return _CSI.format(
            sensor[1], *map(int, camera.size or (1280, 720)), round(camera.fps or 30)
        )
    return re.sub(r"!\s*appsink\b[^!]*$", "", camera.address.removeprefix("gst:")).strip()


def list_missing_elements(names: Sequence[str]) -> list[str]:
    """Return the `names` that no installed plugin provides: all of them if GStreamer fails."""
    try:
        child = subprocess.run(
            [*_CHILD_COMMAND, *names], capture_output=True, text=True, timeout=_REGISTRY_TIMEOUT_S
        )
    except subprocess.TimeoutExpired:
        return list(names)
    installed_names = child.stdout.splitlines()
    return [name for name in names if name not in installed_names]


def assume_colours(stream: av.VideoStream) -> None:
    """Where a pipeline names no colour matrix, GStreamer means BT.709 above 576 rows."""
    if stream.codec_context.colorspace == _UNSPECIFIED and stream.codec_context.height > 576:
        stream.codec_context.colorspace = _BT709


class Pipeline:
    """The running pipeline, as a file that ends when it falls silent or `stop` is set."""

    def __init__(self, camera: Camera, start_timeout: float, stop: threading.Event) -> None:
        self._camera, self._stop = camera, stop
        self._patience = start_timeout
        self._socket, theirs = socket.socketpair()
        self._socket.settimeout(_POLL_S)
        self.timed_out = False
        with theirs:
            self._child = subprocess.Popen(
                _CHILD_COMMAND,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                bufsize=0,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the app, which then ends the child
            )
            whole = f"{description(camera)} ! {_TAIL.format(theirs.fileno())}"
        assert self._child.stdin
        with contextlib.suppress(BrokenPipeError):
            self._child.stdin.write(json.dumps(whole).encode() + b"\n")

    def read(self, size: int) -> bytes:
        deadline = time.monotonic() + self._patience
        while not self._stop.is_set() and not self.timed_out:
            try:
                data = self._socket.recv(size)
            except TimeoutError:
                self.timed_out = time.monotonic() > deadline
            except OSError:
                break
            else:
                self._patience = self._camera.timeout
                return data
        return b""

    def close(self) -> str:
        """End the child, and return GStreamer's reason if it had stopped by itself."""
        self._socket.close()
        try:
            reason, _ = self._child.communicate(timeout=2)
        except subprocess.TimeoutExpired:
            self._child.kill()
            reason, _ = self._child.communicate()
        return scrub(reason.decode(errors="replace"), self._camera.address).rstrip(".")
