"""Scenarios that `test_v4l2.py` runs in a child process, which has the ioctl shim preloaded.

Usage: python -m tests.live.v4l2_scenarios FUNCTION [ARGUMENT...]. The result is printed as JSON.
"""

import gc
import json
import os
import sys
import threading
from pathlib import Path

from edgevid import Camera
from edgevid.video.connect import connect
from edgevid.video.live import LiveSource
from tests.live.probe import made_at, probe_model
from tests.live.rig import wait_until

SHIM_DIRECTORY = Path(os.environ["V4L2_SHIM_DIRECTORY"])
ADDRESS = f"camera:{SHIM_DIRECTORY / 'device'}"
BACKLOG_PACKET_COUNT = 5


class BlockingListener:
    """Decodes every frame, but blocks before the next one while `is_running` is clear."""

    def __init__(self):
        self.is_running = threading.Event()
        self.is_running.set()
        self.packet_count = self.frame_count = 0
        self.causes = []

    def connected(self, stream, tick):
        pass

    def packet(self, packet, arrival):
        self.packet_count += 1

    def frame(self, decode_image, *_):
        self.is_running.wait()
        decode_image()
        self.frame_count += 1

    def skipped(self):
        pass

    def lost(self, cause, advice):
        self.causes.append(cause)


def is_device_mapped():
    return str(SHIM_DIRECTORY / "device") in Path("/proc/self/maps").read_text()


def read_window(settings="{}"):
    """Return the frame indices that the first full window's bar codes carry."""
    with probe_model().watch(Camera(ADDRESS, **json.loads(settings))) as watch:
        prediction = next(prediction for prediction in watch if prediction.ready)
    return made_at(prediction).round().astype(int).tolist()


def interrupt_capture(interruption, consumer):
    """Stop, unplug or stall the camera. A "slow" consumer has a backlog when the device closes."""
    listener = BlockingListener()
    source = LiveSource(Camera(ADDRESS, timeout=2 if interruption == "stalled" else 30), listener)
    source.start()
    wait_until(lambda: listener.frame_count, 60)
    if consumer == "slow":
        listener.is_running.clear()
        wait_until(lambda: listener.packet_count >= listener.frame_count + BACKLOG_PACKET_COUNT)
    assert is_device_mapped()
    if interruption == "stop":
        source.stop()
    else:
        (SHIM_DIRECTORY / interruption).touch()
    wait_until(lambda: not is_device_mapped())
    listener.is_running.set()
    if interruption != "stop":
        wait_until(lambda: listener.causes)
        frame_count = listener.frame_count
        (SHIM_DIRECTORY / interruption).unlink()
        wait_until(lambda: listener.frame_count > frame_count, 60)
        source.stop()
    source.join()
    gc.collect()
    return listener.causes[:1]


def close_without_reading():
    with connect(Camera(ADDRESS), threading.Event()) as container:
        codec_name = container.streams.video[0].codec_context.name
    del container
    gc.collect()
    return codec_name


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
