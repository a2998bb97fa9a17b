"""Run the GStreamer pipeline that arrives on standard input, until that input closes.

This is a script, in place of gst-launch-1.0, whose arguments would show a camera's password to
every user of the machine. Its one line of output is the reason why the pipeline stopped.

With element names as arguments, it prints those that are installed instead, one per line.
"""

import ctypes
import json
import os
import sys
import threading
from typing import NoReturn

_LIBRARY = "libgstreamer-1.0.so.0"
_NULL, _PAUSED, _PLAYING = 1, 3, 4  # GstState
_FAILURE, _NO_PREROLL = 0, 3  # GstStateChangeReturn
_END, _ERROR = 1, 2  # GstMessageType
_FOREVER = ctypes.c_uint64(2**64 - 1)


class _GError(ctypes.Structure):
    _fields_ = (("domain", ctypes.c_uint32), ("code", ctypes.c_int), ("message", ctypes.c_char_p))


def print_installed_elements(names: list[str]) -> None:
    gst = ctypes.CDLL(_LIBRARY)
    gst.gst_element_factory_find.restype = ctypes.c_void_p
    gst.gst_init(None, None)
    for name in names:
        if gst.gst_element_factory_find(name.encode()):
            print(name)


def start_pipeline(gst: ctypes.CDLL, pipeline: ctypes.c_void_p) -> None:
    """Set `pipeline` to PLAYING. A failure is reported on its bus."""
    result = gst.gst_element_set_state(pipeline, _PAUSED)
    if result == _NO_PREROLL:
        # A live source paces itself. Synchronizing to the clock would delay every frame by the
        # upstream latency, which is 2 s for rtspsrc by default.
        gst.gst_bin_get_by_name.restype = ctypes.c_void_p
        pacer = ctypes.c_void_p(gst.gst_bin_get_by_name(pipeline, b"edgevid_pacer"))
        gst.gst_util_set_object_arg(pacer, b"sync", b"false")
    if result != _FAILURE:
        gst.gst_element_set_state(pipeline, _PLAYING)


def run_pipeline() -> None:
    description = json.loads(sys.stdin.readline())
    report = os.dup(1)
    os.dup2(2, 1)  # camera drivers chatter there

    def leave(reason: bytes) -> NoReturn:
        os.write(report, reason[:1000])
        os._exit(0)

    try:
        gst = ctypes.CDLL(_LIBRARY)
    except OSError:
        leave(b"GStreamer is not installed: apt install gstreamer1.0-plugins-good")
    for function in (gst.gst_parse_launch, gst.gst_element_get_bus, gst.gst_bus_timed_pop_filtered):
        function.restype = ctypes.c_void_p
    gst.gst_init(None, None)
    error = ctypes.POINTER(_GError)()
    pipeline = ctypes.c_void_p(gst.gst_parse_launch(description.encode(), ctypes.byref(error)))
    if error:
        leave(error.contents.message)

    def stop_with_parent() -> None:
        sys.stdin.read()
        gst.gst_element_set_state(pipeline, _NULL)  # Jetson's camera daemon needs this
        os._exit(0)

    threading.Thread(target=stop_with_parent, daemon=True).start()
    bus = ctypes.c_void_p(gst.gst_element_get_bus(pipeline))
    start_pipeline(gst, pipeline)
    message = ctypes.c_void_p(gst.gst_bus_timed_pop_filtered(bus, _FOREVER, _END | _ERROR))
    gst.gst_message_parse_error(message, ctypes.byref(error), None)  # leaves it unset at an end
    gst.gst_element_set_state(pipeline, _NULL)
    leave(error.contents.message if error else b"")


if __name__ == "__main__":
    if element_names := sys.argv[1:]:
        print_installed_elements(element_names)
    else:
        run_pipeline()
