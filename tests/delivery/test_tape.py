"""A camera's past: enough of it, decodable, and bounded."""

from types import SimpleNamespace
from unittest import mock

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgevid.video import footage
from edgevid.video.file import VideoFile
from edgevid.video.footage import Stretch, Tape
from tests.support import moving_frames
from tests.video.tools import encode, pixels


def tape_of(seconds, intra_only):
    tape = Tape("door")
    tape.seconds, tape._coding = seconds, SimpleNamespace(intra_only=intra_only)
    return tape


def send(tape, size, arrival, starts=False):
    packet = av.Packet(bytes(size))
    packet.is_keyframe = starts
    tape.packet(packet, arrival)
    return list(tape._past.chunks)


@given(
    packets=st.lists(st.tuples(st.integers(1, 100), st.booleans()), max_size=80),
    seconds=st.floats(0, 3),
    limit=st.sampled_from([150, 1000, 10**6]),
)
def test_the_past_is_an_unbroken_run_from_a_whole_picture(packets, seconds, limit):
    tape, reader = tape_of(seconds, False), footage._Backlog()
    tape._readers.add(reader)
    with mock.patch.object(footage, "MAX_BYTES", limit):
        for now, (size, starts) in enumerate(packets):
            kept = send(tape, size, now, starts)
            assert max(sum(len(c.data) for c in kept), reader.bytes) <= limit + 100
            assert [c.arrival for c in kept] == list(range(now + 1 - len(kept), now + 1))
            assert not kept or kept[0].starts
            whole = [index for index in range(now + 1) if packets[index][1]]
            if limit == 10**6 and whole:
                first = max((i for i in whole if i <= now - seconds), default=whole[0])
                assert kept[0].arrival == first


def test_raw_video_that_does_not_fit_is_kept_at_a_lower_rate(monkeypatch):
    monkeypatch.setattr(footage, "MAX_BYTES", 6000)
    tape = tape_of(5, True)
    for index in range(600):
        kept = send(tape, 100, index / 30)
    times = [chunk.arrival for chunk in kept]
    assert times[0] <= 599 / 30 - 5 and len(kept) <= 60 and np.diff(times).max() < 0.14


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.nut", "-c:v rawvideo -pix_fmt yuyv422"),
        ("a.mkv", "-c:v rawvideo -pix_fmt yuv420p"),
        ("a.flv", "-c:v libx264 -pix_fmt yuv420p -g 10 -bf 2"),
        ("a.ts", "-c:v libx264 -pix_fmt yuv420p -g 10 -bf 2"),
    ],
)
def test_packets_give_the_same_pixels_after_their_connection_is_gone(tmp_path, name, options):
    path, tape = encode(moving_frames(30), tmp_path / name, options), Tape("door")
    tape.seconds = 10
    with av.open(str(path)) as container:
        tape.connected(stream := container.streams.video[0], float(stream.time_base))
        for index, packet in enumerate(p for p in container.demux(stream) if p.size):
            tape.packet(packet, index / 10)
    (stretch := Stretch(0)).reach(10, over=True)
    tape.now = lambda: 1e9
    with VideoFile(path) as video:
        expected = [pixels(frame.picture()) for frame in video]
    assert [pixels(frame.picture()) for frame in tape.frames(stretch)] == expected
