"""The time rules, on real engines."""

import math
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import edgevid
from tests.support import HEADS, assert_close, moving_frames

FRAMES = moving_frames(64)


@pytest.fixture(scope="module")
def model(bundle):
    return edgevid.load(bundle, "cpu", threads=1)


def logits_of(model, indices):
    return model.predict(FRAMES[list(indices)], "rgb").logits


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("fps", [10, 12.5, 30000 / 1001, 60])
def test_key_frames_at_grid_times_end_in_predicts_logits(models, head, fps):
    model = edgevid.load(models(head).bundle, "cpu", threads=1)
    n, spacing = model.frames, model.window / model.frames
    keys = [FRAMES[math.floor((i + 0.5) * len(FRAMES) / n)] for i in range(n)]
    stream, predictions = model.stream("rgb"), []
    for index in range(math.ceil((n - 1) * spacing * fps - 1e-9) + 1):
        # Frames that are not the first to reach a grid point are black, and must not count.
        point = math.floor(index / fps / spacing + 1e-9)
        frame = keys[point] if point == len(predictions) else np.zeros_like(keys[0])
        if prediction := stream.push(frame, time=round(1000 + index / fps, 3)):
            predictions.append(prediction)

    assert [p.ready for p in predictions] == [False] * (n - 1) + [True]
    np.testing.assert_array_equal(predictions[-1].logits, model.predict(FRAMES, "rgb").logits)
    assert np.abs(predictions[-1].logits - predictions[-2].logits).max() > 1e-4


@pytest.mark.needs_torch
@pytest.mark.parametrize("head", HEADS)
def test_exact_matches_torch_on_pixels_prepared_by_hand(models, head):
    import torch

    from edgevid.models.checkpoint import load_checkpoint

    network = load_checkpoint(models(head).checkpoint)
    spec = network.spec.branch.preprocess
    frames = moving_frames(network.spec.frames, *spec.size)
    clip = torch.tensor((frames - np.array(spec.mean)) / spec.std).float().permute(0, 3, 1, 2)
    with torch.no_grad():
        expected = network(clip[None])[0].numpy()
    for path in models(head):
        assert_close(edgevid.load(path, "cpu", exact=True).predict(frames, "rgb").logits, expected)


@given(
    steps=st.lists(st.sampled_from([0, 20, 100, 250, 260, 700, 2000, 2100, -50]), max_size=30),
    lanes=st.integers(1, 3),
)
def test_any_times_give_the_window_that_the_rules_describe(model, steps, lanes):
    stream = model.stream("rgb", rate=4 * lanes)
    times = np.cumsum([5000, *steps]).tolist()  # milliseconds, so that the rules below are exact
    points = []
    for index, time in enumerate(times):
        if not index or not 0 <= time - times[index - 1] <= 2000:
            origin, points = time, []
        reached = (time - origin) * lanes // 250 + 1
        is_key = reached > len(points)
        points += [index] * (reached - len(points))

        assert stream.wants(time / 1000) == is_key
        prediction = stream.push(FRAMES[index], time=time / 1000)
        assert (prediction is not None) == is_key
        if prediction:
            window = [points[max(len(points) - 1 - age * lanes, 0)] for age in range(7, -1, -1)]
            np.testing.assert_array_equal(prediction.logits, logits_of(model, window))
            assert prediction.ready == (len(points) > 7 * lanes)
            assert prediction.time == time / 1000


def test_reset_empties_the_queue(model):
    stream = model.stream("rgb")
    for index in range(10):
        stream.push(FRAMES[index], time=index / 4)
    stream.reset()
    prediction = stream.push(FRAMES[20], time=2.3)
    assert not prediction.ready
    np.testing.assert_array_equal(prediction.logits, logits_of(model, [20] * 8))


def test_a_clip_shorter_than_the_window_repeats_its_frames(model):
    expected = logits_of(model, [0, 0, 0, 1, 1, 2, 2, 2])
    np.testing.assert_array_equal(logits_of(model, range(3)), expected)


@pytest.mark.parametrize("head", ["trn", "ret", "lstm"])
def test_streams_in_threads_give_what_they_give_alone(models, head):
    model = edgevid.load(models(head).bundle, "cpu")

    def follow(offset):
        stream = model.stream("bgr")
        return [stream.push(frame, time=i / 4).logits for i, frame in enumerate(FRAMES[offset:])]

    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(follow, range(4)))
    for offset, logits in enumerate(together):
        np.testing.assert_array_equal(logits, follow(offset))


def test_a_prediction_holds_probabilities_in_the_order_of_the_labels(model):
    prediction = model.stream("rgb").push(FRAMES[0])
    exponentials = np.exp(prediction.logits.astype(np.float64))
    expected = exponentials / exponentials.sum()
    np.testing.assert_allclose(prediction.scores, expected, atol=1e-6)
    assert prediction.label == model.labels[expected.argmax()]
    assert prediction.confidence == pytest.approx(expected.max())


def test_stats_count_key_frames_apart_from_source_frames(model):
    stream = model.stream("rgb")
    assert stream.stats().fps == 0
    for index in range(20):
        stream.push(FRAMES[index], time=index / 20)
    stats = stream.stats()
    assert (stats.frames, stats.key_frames, stats.dropped) == (20, 4, 0)
    assert stats.fps > 0 and stats.latency_ms > 0 and stats.memory_mb > 10


@pytest.mark.parametrize(
    ("layout", "frame", "words"),
    [
        ("rgb", FRAMES[0] / 255, "float64"),
        ("rgb", None, "NoneType"),
        ("bgr", FRAMES[0].transpose(2, 0, 1), r"\[3, 90, 160\]"),
        ("rgb", FRAMES[0, :0], r"\[0, 160, 3\]"),
        ("nv12", FRAMES[0], "nv12"),
        ("yuyv", np.zeros((4, 5, 2), np.uint8), "even"),
        ("rgb", np.zeros((1, 9000, 3), np.uint8), "8192"),
    ],
)
def test_a_bad_frame_is_refused_even_between_key_frames(model, layout, frame, words):
    good = {"nv12": np.zeros((6, 4), np.uint8), "yuyv": np.zeros((4, 8), np.uint8)}
    stream = model.stream(layout)
    stream.push(good.get(layout, FRAMES[0]), time=0)
    with pytest.raises(edgevid.FrameError, match=words):
        stream.push(frame, time=0.01)


@pytest.mark.parametrize("time", [math.nan, math.inf, "1.5"])
def test_a_bad_time_is_refused(model, time):
    with pytest.raises(edgevid.FrameError, match="seconds"):
        model.stream("rgb").push(FRAMES[0], time=time)


@pytest.mark.needs_torch
def test_a_clip_may_be_any_array_whose_frames_the_engine_takes(model, monkeypatch):
    import torch

    expected, wrap = logits_of(model, range(9)), model.engine.picture
    monkeypatch.setattr(model.engine, "picture", lambda frame, layout: wrap(frame.numpy(), layout))
    actual = model.predict(torch.from_numpy(FRAMES[:9]), "rgb").logits
    np.testing.assert_array_equal(actual, expected)


def test_the_layout_is_never_guessed(model):
    with pytest.raises(edgevid.UsageError, match="laid out"):
        model.predict(FRAMES)
    with pytest.raises(edgevid.UsageError, match="rgb, bgr, nv12, yuyv"):
        model.stream("colour")


def test_predict_orders_runs_the_backbone_once_per_frame(model, clip, monkeypatch):
    orders = [range(8), range(8)[::-1], [0] * 8]
    centers = [Fraction(2 * index + 1, 16) for index in range(8)]
    expected = [model.predict(clip, positions=[centers[i] for i in o]).logits for o in orders]
    frames, embed = [], model.engine.embed
    monkeypatch.setattr(model.engine, "embed", lambda frame: frames.append(frame) or embed(frame))
    np.testing.assert_array_equal([p.logits for p in model.predict_orders(clip, orders)], expected)
    assert len(frames) == 8


@pytest.mark.needs_torch
def test_checkpoint_uses_its_thread_count_only_while_it_runs(models):
    import torch

    app_count, observed_counts = torch.get_num_threads(), set()
    model = edgevid.load(models("trn").checkpoint, "cpu", threads=app_count + 1)
    model.engine.network.backbone.register_forward_hook(
        lambda *_: observed_counts.add(torch.get_num_threads())
    )
    model.predict(FRAMES[:1], "rgb")
    assert (observed_counts, torch.get_num_threads()) == ({app_count + 1}, app_count)
