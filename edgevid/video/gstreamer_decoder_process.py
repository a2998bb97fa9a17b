"""Control the child process in which GStreamer decodes one stream.

A driver that crashes or hangs ends only that process, and raises HardwareDecoderError here.
"""

import contextlib
import socket
import subprocess
import sys
import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np

from edgevid.video import gstreamer_decoder_child
from edgevid.video.gstreamer_decoder_child import Fields, receive_message, send_message
from edgevid.video.hardware_decoder import HardwareDecoderError
from edgevid.video.picture import Pixels

REPLY_TIMEOUT_S = 5.0
OPEN_TIMEOUT_S = 30.0  # which includes loading GStreamer and the driver
_EXIT_TIMEOUT_S = 2.0
_ROW_ALIGNMENT = 4  # bytes, in GStreamer's default layout of NV12


@dataclass(eq=False)
class FrameHandle:
    """A decoded frame in the child. The first request after its last reference releases it."""

    frame_id: int
    timestamp_ns: int


class DecoderProcess:
    """The child is killed by `close`, by any error, or when this object is garbage-collected."""

    def __init__(self) -> None:
        try:
            self._socket, child_socket = socket.socketpair()
            with child_socket:
                self._child = subprocess.Popen(
                    [sys.executable, "-I", "-S", gstreamer_decoder_child.__file__],
                    stdin=child_socket.fileno(),
                    stdout=subprocess.DEVNULL,  # NVIDIA's libraries print diagnostics
                    stderr=subprocess.DEVNULL,
                    start_new_session=True,  # Ctrl-C is for the app, which then ends the child
                )
        except OSError as error:
            raise HardwareDecoderError(f"its process cannot start ({error.strerror})") from error
        self._handles: weakref.WeakSet[FrameHandle] = weakref.WeakSet()
        self._finalizer = weakref.finalize(self, _kill_child, self._child, self._socket)

    def open_pipelines(
        self, caps: str, decoder: str, properties: dict[str, str], converter: str
    ) -> None:
        """Replace the decoder and the NV12 converter, which are pipeline descriptions.

        `caps` describe the access units. `properties` are set on the last element of `decoder`,
        if it has them. Frames that were pulled stay valid, and the others are discarded.
        """
        pipelines: Fields = {"decoder": decoder, "properties": properties, "converter": converter}
        self._send_request("open", reply_timeout_s=OPEN_TIMEOUT_S, caps=caps, **pipelines)

    def push_access_unit(self, data: bytes, timestamp_ns: int | None) -> None:
        self._send_request("push", data, timestamp_ns=timestamp_ns)

    def end_stream(self) -> None:
        self._send_request("end")

    def pull_frame(self, timeout_s: float | None) -> FrameHandle | None:
        """Return the next frame in display order, or None at `timeout_s` or the stream's end.

        With `timeout_s=None`, it is an error if neither comes within REPLY_TIMEOUT_S.
        """
        fields, _ = self._send_request("pull", timeout_s=timeout_s)
        if not fields:
            return None
        self._handles.add(handle := FrameHandle(**fields))
        return handle

    def read_planes(self, handle: FrameHandle) -> tuple[Pixels, Pixels, Pixels]:
        """Convert a frame, and return its Y, U and V planes in host memory."""
        fields, data = self._send_request("convert", frame_id=handle.frame_id)
        width, height = fields["width"], fields["height"]
        stride, row_count = width + -width % _ROW_ALIGNMENT, height * 3 // 2
        if len(data) != stride * row_count:
            raise HardwareDecoderError(
                f"GStreamer gave {len(data)} bytes for {width}×{height} in NV12, "
                f"not {stride * row_count}"
            )
        rows = np.frombuffer(data, np.uint8).reshape(row_count, stride)[:, :width]
        return rows[:height], rows[height:, ::2], rows[height:, 1::2]

    def close(self) -> None:
        self._finalizer()

    def _send_request(
        self, command: str, payload: bytes = b"", reply_timeout_s: float = 0.0, **arguments: Any
    ) -> tuple[Fields, bytearray]:
        """Return the reply. `reply_timeout_s` defaults to REPLY_TIMEOUT_S."""
        reply_timeout_s = reply_timeout_s or REPLY_TIMEOUT_S
        referenced_ids = [handle.frame_id for handle in self._handles]
        request = {"command": command, "referenced_ids": referenced_ids, **arguments}
        try:
            self._socket.settimeout(reply_timeout_s)
            send_message(self._socket, request, payload)
            fields, data = receive_message(self._socket)
        except TimeoutError:
            self.close()
            cause = f"the GStreamer decoder gave no output for {reply_timeout_s:g} s"
        except (EOFError, OSError):
            self.close()
            cause = f"the GStreamer decoder exited with status {self._child.returncode}"
        else:
            if "error" not in fields:
                return fields, data
            self.close()
            cause = f"GStreamer failed ({fields['error'].rstrip('.')})"
        raise HardwareDecoderError(cause)


def _kill_child(child: "subprocess.Popen[bytes]", connection: socket.socket) -> None:
    child.kill()  # the kernel releases its decoder session
    connection.close()
    with contextlib.suppress(subprocess.TimeoutExpired):  # in an uninterruptible driver call
        child.wait(_EXIT_TIMEOUT_S)
