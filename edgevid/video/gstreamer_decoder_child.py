"""The child process of one stream's GStreamer decoder. It needs only the standard library.

It answers requests on the socket that is its standard input, and exits when that closes. Decoded
frames stay in the decoder's surfaces, and only those that the parent requests are converted.
"""

import ctypes
import itertools
import json
import os
import select
import socket
import struct
import threading
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

# Beyond this count, the oldest surface is converted and released, so the decoder never runs out.
MAX_HELD_SURFACES = 6
_MESSAGE_HEADER = struct.Struct("=II")  # the sizes of the JSON fields and of the payload
_STATE_NULL, _STATE_PLAYING = 1, 4  # GstState
_MESSAGE_ERROR = 2  # GstMessageType
_MAP_READ = 1  # GstMapFlags
_NO_TIMESTAMP = 2**64 - 1  # GST_CLOCK_TIME_NONE
_BUS_POLL_NS = 50_000_000
_SOURCE = "appsrc name=source format=time max-bytes=0"
_SINK = "appsink name=sink sync=false async=false enable-last-sample=false"

Fields = dict[str, Any]


def send_message(connection: socket.socket, fields: Fields, payload: bytes = b"") -> None:
    text = json.dumps(fields).encode()
    connection.sendall(_MESSAGE_HEADER.pack(len(text), len(payload)) + text)
    if payload:
        connection.sendall(payload)


def receive_message(connection: socket.socket) -> tuple[Fields, bytearray]:
    """Return the next message's fields and payload. Raise EOFError if the peer has closed."""
    text_size, payload_size = _MESSAGE_HEADER.unpack(_receive(connection, _MESSAGE_HEADER.size))
    return json.loads(_receive(connection, text_size)), _receive(connection, payload_size)


def _receive(connection: socket.socket, size: int) -> bytearray:
    data = bytearray(size)
    remainder = memoryview(data)
    while remainder:
        if not (received_size := connection.recv_into(remainder)):
            raise EOFError
        remainder = remainder[received_size:]
    return data


class _GError(ctypes.Structure):
    _fields_ = (("domain", c_uint), ("code", c_int), ("message", c_char_p))


class _GstBuffer(ctypes.Structure):
    """The start of a GstBuffer on a 64-bit machine. GStreamer has only a macro for `pts`."""

    _fields_ = (("mini_object", c_void_p * 8), ("pool", c_void_p), ("pts", c_uint64))


class _GstMapInfo(ctypes.Structure):
    _fields_ = (
        ("memory", c_void_p),
        ("flags", c_int),
        ("data", c_void_p),
        ("size", c_size_t),
        ("maxsize", c_size_t),
        ("private", c_void_p * 8),
    )


# The result type, then the argument types.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "gst_init": (None, c_void_p, c_void_p),
    "gst_parse_launch": (c_void_p, c_char_p, c_void_p),
    "gst_bin_get_by_name": (c_void_p, c_void_p, c_char_p),
    "gst_util_set_object_arg": (None, c_void_p, c_char_p, c_char_p),
    "gst_element_set_state": (c_int, c_void_p, c_int),
    "gst_element_get_bus": (c_void_p, c_void_p),
    "gst_bus_pop_filtered": (c_void_p, c_void_p, c_int),
    "gst_message_parse_error": (None, c_void_p, c_void_p, c_void_p),
    "gst_object_unref": (None, c_void_p),
    "gst_mini_object_unref": (None, c_void_p),
    "gst_buffer_new_allocate": (POINTER(_GstBuffer), c_void_p, c_size_t, c_void_p),
    "gst_buffer_fill": (c_size_t, c_void_p, c_size_t, c_char_p, c_size_t),
    "gst_buffer_map": (c_int, c_void_p, c_void_p, c_int),
    "gst_buffer_unmap": (None, c_void_p, c_void_p),
    "gst_sample_get_buffer": (POINTER(_GstBuffer), c_void_p),
    "gst_sample_get_caps": (c_void_p, c_void_p),
    "gst_caps_get_structure": (c_void_p, c_void_p, c_uint),
    "gst_structure_get_int": (c_int, c_void_p, c_char_p, c_void_p),
    "gst_app_src_push_buffer": (c_int, c_void_p, c_void_p),
    "gst_app_src_push_sample": (c_int, c_void_p, c_void_p),
    "gst_app_src_end_of_stream": (c_int, c_void_p),
    "gst_app_sink_try_pull_sample": (c_void_p, c_void_p, c_uint64),
    "gst_app_sink_is_eos": (c_int, c_void_p),
}


class _GStreamerError(Exception):
    pass


def _load_gstreamer() -> ctypes.CDLL:
    try:
        gst = ctypes.CDLL("libgstapp-1.0.so.0")  # which also resolves the core library's symbols
    except OSError as error:
        raise _GStreamerError(str(error)) from None
    for name, (result_type, *argument_types) in _SIGNATURES.items():
        function = getattr(gst, name)
        function.restype, function.argtypes = result_type, argument_types
    gst.gst_init(None, None)
    return gst


class _Pipeline:
    """`elements` between an appsrc and an appsink."""

    def __init__(self, gst: ctypes.CDLL, elements: str) -> None:
        self._gst, error = gst, POINTER(_GError)()
        description = f"{_SOURCE} ! {elements} ! {_SINK}"
        self._pipeline = gst.gst_parse_launch(description.encode(), byref(error))
        if error:
            raise _GStreamerError(error.contents.message.decode(errors="replace"))
        self._bus = gst.gst_element_get_bus(self._pipeline)
        self.source = gst.gst_bin_get_by_name(self._pipeline, b"source")
        self._sink = gst.gst_bin_get_by_name(self._pipeline, b"sink")

    def set_optional_properties(self, element_name: str, properties: dict[str, str]) -> None:
        """GStreamer ignores those that the element lacks, unlike in a pipeline description."""
        element = self._gst.gst_bin_get_by_name(self._pipeline, element_name.encode())
        for name, value in properties.items():
            self._gst.gst_util_set_object_arg(element, name.encode(), value.encode())
        self._gst.gst_object_unref(element)

    def start(self) -> None:
        if not self._gst.gst_element_set_state(self._pipeline, _STATE_PLAYING):
            self._check_bus()
            raise _GStreamerError("the pipeline does not start")

    def pull_sample(self, timeout_s: float | None) -> int | None:
        """Return a GstSample that the caller owns, or None at the timeout or the stream's end."""
        timeout_ns = _BUS_POLL_NS if timeout_s is None else int(timeout_s * 1e9)
        while not (sample := self._gst.gst_app_sink_try_pull_sample(self._sink, timeout_ns)):
            self._check_bus()
            if timeout_s is not None or self._gst.gst_app_sink_is_eos(self._sink):
                return None
        self._check_bus()
        return sample

    def close(self) -> None:
        self._gst.gst_element_set_state(self._pipeline, _STATE_NULL)
        for gst_object in (self._sink, self.source, self._bus, self._pipeline):
            self._gst.gst_object_unref(gst_object)

    def _check_bus(self) -> None:
        """Raise the pipeline's error, if it has one. This also discards its other messages."""
        if message := self._gst.gst_bus_pop_filtered(self._bus, _MESSAGE_ERROR):
            error = POINTER(_GError)()
            self._gst.gst_message_parse_error(message, byref(error), None)
            raise _GStreamerError(error.contents.message.decode(errors="replace"))


class _DecoderServer:
    """The other end of `DecoderProcess`, which documents the requests."""

    def __init__(self) -> None:
        self._gst = _load_gstreamer()
        self._pipelines: list[_Pipeline] = []
        self._frame_ids = itertools.count()
        self._surfaces: dict[int, int] = {}  # GstSample addresses by frame ID, oldest first
        self._images: dict[int, tuple[Fields, bytes]] = {}  # converted frames, by frame ID

    def handle_request(self, request: Fields, payload: bytearray) -> tuple[Fields, bytes]:
        self._release_frames(set(request["referenced_ids"]))
        match request["command"]:
            case "open":
                self._open_pipelines(request)
            case "push":
                self._push_access_unit(bytes(payload), request["timestamp_ns"])
            case "end":
                self._gst.gst_app_src_end_of_stream(self._decoder.source)
            case "pull":
                return self._pull_frame(request["timeout_s"]), b""
            case "convert":
                if request["frame_id"] in self._surfaces:
                    self._convert_surface(request["frame_id"])
                return self._images[request["frame_id"]]
        return {}, b""

    def _release_frames(self, referenced_ids: set[int]) -> None:
        for frame_id in self._surfaces.keys() - referenced_ids:
            self._gst.gst_mini_object_unref(self._surfaces.pop(frame_id))
        for frame_id in self._images.keys() - referenced_ids:
            del self._images[frame_id]

    def _open_pipelines(self, request: Fields) -> None:
        for frame_id in list(self._surfaces):  # a surface does not outlive its decoder
            self._convert_surface(frame_id)
        for pipeline in self._pipelines:
            pipeline.close()
        # The converter is replaced too: nvvidconv never resizes its intermediate surface.
        self._converter = _Pipeline(self._gst, request["converter"])
        self._decoder = _Pipeline(self._gst, f"{request['decoder']} name=decoder")
        self._decoder.set_optional_properties("source", {"caps": request["caps"]})
        self._decoder.set_optional_properties("decoder", request["properties"])
        self._pipelines = [self._converter, self._decoder]
        for pipeline in self._pipelines:
            pipeline.start()

    def _push_access_unit(self, data: bytes, timestamp_ns: int | None) -> None:
        buffer = self._gst.gst_buffer_new_allocate(None, len(data), None)
        self._gst.gst_buffer_fill(buffer, 0, data, len(data))
        buffer.contents.pts = _NO_TIMESTAMP if timestamp_ns is None else timestamp_ns
        self._gst.gst_app_src_push_buffer(self._decoder.source, buffer)  # which takes ownership

    def _pull_frame(self, timeout_s: float | None) -> Fields:
        if not (sample := self._decoder.pull_sample(timeout_s)):
            return {}
        self._surfaces[frame_id := next(self._frame_ids)] = sample
        timestamp_ns = self._gst.gst_sample_get_buffer(sample).contents.pts
        if len(self._surfaces) > MAX_HELD_SURFACES:
            self._convert_surface(next(iter(self._surfaces)))
        return {"frame_id": frame_id, "timestamp_ns": timestamp_ns}

    def _convert_surface(self, frame_id: int) -> None:
        gst, surface = self._gst, self._surfaces.pop(frame_id)
        gst.gst_app_src_push_sample(self._converter.source, surface)
        sample, mapping = self._converter.pull_sample(None), _GstMapInfo()
        gst.gst_mini_object_unref(surface)
        buffer = gst.gst_sample_get_buffer(sample)
        if not buffer or not gst.gst_buffer_map(buffer, byref(mapping), _MAP_READ):
            raise _GStreamerError("the converted frame cannot be read")
        structure = gst.gst_caps_get_structure(gst.gst_sample_get_caps(sample), 0)
        width, height = c_int(), c_int()
        gst.gst_structure_get_int(structure, b"width", byref(width))
        gst.gst_structure_get_int(structure, b"height", byref(height))
        size = {"width": width.value, "height": height.value}
        self._images[frame_id] = size, ctypes.string_at(mapping.data, mapping.size)
        gst.gst_buffer_unmap(buffer, byref(mapping))
        gst.gst_mini_object_unref(sample)


def _exit_on_hangup(connection: socket.socket) -> None:
    """Exit when the parent does, even while the main thread is blocked in the driver."""
    poller = select.poll()
    poller.register(connection, select.POLLHUP)
    poller.poll()
    os._exit(0)


def serve_requests() -> None:
    connection = socket.socket(fileno=0)
    threading.Thread(target=_exit_on_hangup, args=(connection,), daemon=True).start()
    try:
        server = _DecoderServer()
        while True:
            send_message(connection, *server.handle_request(*receive_message(connection)))
    except _GStreamerError as error:
        send_message(connection, {"error": str(error)})
        threading.Event().wait()  # an exit could fail the parent's send before it reads the error


if __name__ == "__main__":
    serve_requests()
