"""Several views of one camera use one connection and one decoder."""

import contextlib
import io
import select
import socket
import threading

import av
import numpy as np
import pytest

from edgevid import Camera
from edgevid.video.decoder import Decoder
from tests.live.probe import HEIGHT, WIDTH, bars, probe_model
from tests.live.rig import Closing, Follower

LEFT_CODE, RIGHT_CODE, FRAME_COUNT = 1234, 5678, 40


def encode_two_codes():
    """MPEG-TS whose left and right halves show different bar codes."""
    pixels = np.hstack([bars(LEFT_CODE / 1000), bars(RIGHT_CODE / 1000)])
    with av.open(buffer := io.BytesIO(), "w", "mpegts") as container:
        stream = container.add_stream("libx264", 25, {"bf": "0"})
        stream.codec_context.width, stream.codec_context.height = 2 * WIDTH, HEIGHT
        for _ in range(FRAME_COUNT):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "gray")))
        container.mux(stream.encode())
    return buffer.getvalue()


class VideoServer(Closing):
    """Sends `data` to each connection, and leaves it open until `end_streams`."""

    def __init__(self, data):
        self.connections, self._data = [], data
        self._is_ended, self._stop = False, threading.Event()
        self._socket = socket.create_server(("127.0.0.1", 0))
        self.url = f"tcp://127.0.0.1:{self._socket.getsockname()[1]}"
        self._thread = threading.Thread(target=self._serve)
        self._thread.start()

    def end_streams(self):
        self._is_ended = True
        for connection in self.connections:
            connection.close()

    def close(self):
        self._stop.set()
        self._thread.join()
        self._socket.close()

    def _serve(self):
        while not self._stop.is_set():
            if select.select([self._socket], [], [], 0.05)[0]:
                connection, _ = self._socket.accept()
                if self._is_ended:
                    connection.close()
                else:
                    self.connections.append(connection)
                    connection.sendall(self._data)


@pytest.mark.parametrize(("right_timeout", "expected_count"), [(30, 1), (31, 2)])
def test_regions_share_a_connection_if_their_settings_are_equal(
    monkeypatch, right_timeout, expected_count
):
    decoders, decode = set(), Decoder.decode
    monkeypatch.setattr(Decoder, "decode", lambda self, *a: decoders.add(self) or decode(self, *a))
    monkeypatch.setattr("edgevid.runtime.feeds.MAX_WAIT_S", 30.0)
    with VideoServer(encode_two_codes()) as server:
        left = Camera(server.url, "left", region=(0, 0, 0.5, 1), timeout=30)
        right = Camera(server.url, "right", region=(0.5, 0, 1, 1), timeout=right_timeout)
        with (
            Follower(probe_model().watch(left, right)) as follower,
            contextlib.ExitStack() as stack,
        ):
            stack.callback(server.end_streams)  # or closing the watch would wait for its timeout
            for name, code in (("left", LEFT_CODE), ("right", RIGHT_CODE)):
                _, prediction = follower.first(lambda p, name=name: p.source == name)
                assert prediction.logits[-1] == code
            assert len(server.connections) == len(decoders) == expected_count
