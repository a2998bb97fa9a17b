"""Simulated cameras: a child process that replays one clip in real time to each connection.

It listens on loopback, and sends the clip's own packets in a NUT container, which frames them
with no added delay. As a separate process, its CPU time is not counted as the pipeline's.
"""

import contextlib
import heapq
import io
import itertools
import select
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np

from edgevid.datasets.synthetic import draw_scene
from edgevid.errors import VideoError
from edgevid.video.file import VideoFile

GENERATED_CLIP_NAME = "generated 1080p H.264 at 30 fps and 4 Mbit/s"
_GENERATED_FPS, _GENERATED_GOP, _GENERATED_BIT_RATE = 30, 60, 4_000_000
_MAX_CLIP_SECONDS = 60  # of a longer clip, only the start is replayed
_START_SPREAD_S = 1.0  # real cameras do not send their I-frames together
_GOLDEN_RATIO = 0.618  # its multiples, modulo 1, are evenly spread at every count
_CHILD = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from edgevid.bench.camera_server import serve_clip; serve_clip(sys.argv[1])"
)


class CameraServer(NamedTuple):
    url: str
    fps: float


def write_camera_clip(path: Path) -> None:
    """Write one GOP as an IP camera encodes it. The scene pans, so that no work can be reused."""
    rng = np.random.default_rng(0)
    scene = draw_scene(rng, 270, 600).repeat(4, axis=0).repeat(4, axis=1)
    noise = rng.integers(0, 8, (1080 + _GENERATED_GOP, 1920, 1), np.uint8)
    options = {"preset": "veryfast", "bf": "0", "g": str(_GENERATED_GOP), "sc_threshold": "0"}
    with av.open(f"file:{path}", "w") as container:
        stream = container.add_stream("libx264", _GENERATED_FPS, options)
        assert isinstance(stream, av.VideoStream)
        codec = stream.codec_context
        codec.width, codec.height, codec.pix_fmt = 1920, 1080, "yuv420p"
        codec.bit_rate = _GENERATED_BIT_RATE
        for index in range(_GENERATED_GOP):
            pixels = scene[:, 5 * index :][:, :1920].clip(0, 247) + noise[index:][:1080]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())


@contextlib.contextmanager
def start_camera_server(clip: Path) -> Iterator[CameraServer]:
    with VideoFile(clip) as video:
        if not video.has_stamps:
            raise VideoError(f"{clip} has no timestamps. Save it as MP4.")
        fps = 1 / video.interval
    command = [sys.executable, "-c", _CHILD, str(clip), *sys.path]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
    ) as child:
        try:
            assert child.stdout
            if not (port := child.stdout.readline().strip().decode()):
                raise VideoError(f"{clip} cannot be replayed as a camera. Save it as H.264.")
            yield CameraServer(f"tcp://127.0.0.1:{port}", fps)
        finally:
            child.kill()


class _LoopedClip:
    """`get_chunk(0)` is the container's header and first packet, and each later one a packet."""

    def __init__(self, path: str) -> None:
        self._chunks: list[bytes] = []
        self._buffer = io.BytesIO()
        self._muxer = av.open(self._buffer, "w", "nut", {"flush_packets": "1"})
        with VideoFile(path) as video:
            self.interval = video.interval
            self._stream = self._muxer.add_stream_from_template(video.stream, opaque=True)
            packets = itertools.dropwhile(lambda packet: not packet.is_keyframe, video.packets())
            max_count = round(_MAX_CLIP_SECONDS / self.interval)
            self._packets = [p for p in itertools.islice(packets, max_count) if p.size]
        # Each packet's position in display order, so that timestamps continue across the loop.
        pts_order = np.argsort([packet.pts or 0 for packet in self._packets], kind="stable")
        self._display_indices = np.argsort(pts_order)
        self._reorder_delay = int((np.arange(len(pts_order)) - self._display_indices).max())

    def get_chunk(self, index: int) -> bytes:
        while index >= len(self._chunks):
            self._chunks.append(self._mux_packet(len(self._chunks)))
        return self._chunks[index]

    def _mux_packet(self, index: int) -> bytes:
        offset = index % len(self._packets)
        packet = av.Packet(bytes(self._packets[offset]))
        packet.stream, packet.is_keyframe = self._stream, self._packets[offset].is_keyframe
        packet.time_base = Fraction(self.interval).limit_denominator(100_000)
        packet.dts = index
        packet.pts = index - offset + int(self._display_indices[offset]) + self._reorder_delay
        self._buffer.seek(0)
        self._buffer.truncate()
        self._muxer.mux(packet)
        return self._buffer.getvalue()


def serve_clip(path: str) -> None:
    """Print the port, then serve until the parent process closes standard input or kills this."""
    clip = _LoopedClip(path)
    clip.get_chunk(0)
    server = socket.create_server(("127.0.0.1", 0), backlog=1024)
    print(server.getsockname()[1], flush=True)
    inputs = [server] if sys.platform == "win32" else [server, sys.stdin]
    # A heap of (when the next packet is due, the connection's number, that packet, the socket).
    schedule: list[tuple[float, int, int, socket.socket]] = []
    connection_numbers = itertools.count()
    while True:
        timeout = max(schedule[0][0] - time.monotonic(), 0) if schedule else None
        for readable in select.select(inputs, [], [], timeout)[0]:
            if readable is not server:
                return
            connection, number = server.accept()[0], next(connection_numbers)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            start_time = time.monotonic() + number * _GOLDEN_RATIO % 1 * _START_SPREAD_S
            heapq.heappush(schedule, (start_time, number, 0, connection))
        while schedule and schedule[0][0] <= time.monotonic():
            due_time, number, index, connection = heapq.heappop(schedule)
            try:
                connection.sendall(clip.get_chunk(index))
            except OSError:
                connection.close()
            else:
                heapq.heappush(schedule, (due_time + clip.interval, number, index + 1, connection))
