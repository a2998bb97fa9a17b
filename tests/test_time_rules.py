"""The documented time rules, against one reference, through both `push` and `watch`."""

from fractions import Fraction

import av
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from tests.live.probe import HEIGHT, WIDTH, bars, probe_model

WINDOW_MS, FRAME_COUNT = 800, 8


def list_expected_predictions(times_ms, interleave_count):
    """Return (time, ready, the times of its window's frames) for each sampled frame."""
    predictions, points = [], []
    for index, time in enumerate(times_ms):
        if not index or time - times_ms[index - 1] > WINDOW_MS:
            origin, points = time, []
        reached_count = (time - origin) * interleave_count * FRAME_COUNT // WINDOW_MS + 1
        if reached_count > len(points):
            points += [time] * (reached_count - len(points))
            ages = range((FRAME_COUNT - 1) * interleave_count, -1, -interleave_count)
            window = [points[max(len(points) - 1 - age, 0)] for age in ages]
            predictions.append((time, len(points) > ages[0], window))
    return predictions


def create_frame(time_ms):
    return np.repeat(bars(time_ms / 1000)[..., None], 3, axis=2)


def run_push(model, times_ms, rate, directory):
    stream = model.stream("rgb", rate=rate)
    return [p for time in times_ms if (p := stream.push(create_frame(time), time / 1000))]


def run_push_if_wanted(model, times_ms, rate, directory):
    stream = model.stream("rgb", rate=rate)
    return [stream.push(create_frame(t), t / 1000) for t in times_ms if stream.wants(t / 1000)]


def run_watch(model, times_ms, rate, directory):
    with av.open(path := directory / "video.mkv", "w") as container:
        stream = container.add_stream("ffv1", 100)
        codec = stream.codec_context
        codec.width, codec.height, codec.time_base = WIDTH, HEIGHT, Fraction(1, 1000)
        for time in times_ms:
            frame = av.VideoFrame.from_ndarray(create_frame(time), "rgb24")
            frame.pts, frame.time_base = time, codec.time_base
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return list(model.watch(path, rate=rate))


@pytest.mark.parametrize("run", [run_push, run_push_if_wanted, run_watch])
@given(
    intervals_ms=st.lists(st.sampled_from([10, 40, 100, 110, 350, 800, 810]), max_size=30),
    interleave_count=st.integers(1, 2),
)
@example(
    intervals_ms=[40, 800, 40, 810], interleave_count=1
)  # a gap counts from an unsampled frame
@example(intervals_ms=[40] * 30, interleave_count=1)
def test_predictions_follow_the_time_rules(tmp_path_factory, run, intervals_ms, interleave_count):
    times_ms = np.cumsum([0, *intervals_ms]).tolist()
    rate = interleave_count * FRAME_COUNT * 1000 / WINDOW_MS
    predictions = run(probe_model(), times_ms, rate, tmp_path_factory.mktemp("video"))
    actual = [(round(1000 * p.time), p.ready, p.logits.tolist()) for p in predictions]
    assert actual == list_expected_predictions(times_ms, interleave_count)
