"""Scores in, events out."""

import dataclasses
import json
import time
from datetime import datetime, timezone

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import edgevid
from edgevid.bundle import ModelSpec, Output
from edgevid.bundle.schema import parse
from edgevid.cli.tuning import tuned
from edgevid.runtime.events import Tracker
from tests.events.scripted import FALL, FALLS, IDLE, WAVE, frame, scripted_model, spec_of


def events_of(scores_at, spec=None, seconds=20, rate=4):
    tracker = Tracker(spec or spec_of(), "door")
    times = np.arange(seconds * rate) / rate
    found = [e for t in times.tolist() for e in tracker.update(t, np.float32(scores_at(t)))]
    return [*found, *tracker.flush()]


def fall(score):
    return [score, 1 - score, 0]


def test_an_action_is_announced_while_it_lasts_and_again_when_over():
    opened, ended = events_of(lambda t: fall(0.95 if 5 <= t < 9 else 0.01))
    assert (opened.label, opened.end, opened.source) == ("fall", None, "door")
    assert 5 < opened.time <= 5.5
    assert 9 <= ended.time <= 9.25
    assert (ended.id, ended.start) == (opened.id, opened.start)
    # A window's middle frame is 0.875 s older than its newest.
    assert (ended.start, ended.end) == pytest.approx((5 - 0.875, 9 - 0.875), abs=0.15)
    assert ended.confidence == pytest.approx(0.95)
    assert opened.start_utc is None


@pytest.mark.parametrize("rate", [4, 8, 30, 120])
def test_the_rate_changes_neither_the_events_nor_their_times(rate):
    def scores(t):  # an action, a blip of a tenth of a window, and an action with a dip in it
        action = np.interp(t, [2, 3, 4, 5], [0, 1, 1, 0])
        dipping = np.interp(t, [12, 13, 14, 15, 16, 17], [0, 0.9, 0.45, 0.9, 0.9, 0])
        return fall(action + dipping + (7.95 < t < 8.15))

    spans = [(e.start, e.end) for e in events_of(scores, rate=rate) if e.end]
    # The ramps cross 0.6 going up and 0.4 coming down; smoothing delays a ramp by 0.16 s.
    expected = np.array([(2.6, 4.6), (12.667, 16.556)]) + 0.16 - 0.875
    np.testing.assert_allclose(spans, expected, atol=0.11)


@pytest.mark.parametrize(("again", "events"), [((6, 6.6), 1), ((7, 8), 2), ((6, 20), 2)])
def test_a_second_peak_within_one_gesture_is_no_second_event(again, events):
    found = events_of(lambda t: fall(float(5 <= t < 5.6 or again[0] <= t < again[1])), rate=10)
    assert len(found) == 2 * events


def test_a_score_that_hovers_at_the_threshold_gives_one_event():
    rng = np.random.default_rng(0)
    assert len(events_of(lambda t: fall(rng.uniform(0.42, 0.85)), seconds=600)) == 2


@pytest.mark.parametrize("classes", [1, 2, 3, 400])
def test_flat_scores_open_nothing_and_end_what_is_open(classes):
    spec = spec_of(Output("action", tuple(map(str, range(classes)))))
    rng = np.random.default_rng(0)

    def scores(t):
        logits = rng.normal(0, 0.3, classes)
        logits[0] += 12 * (50 <= t < 53)
        return np.exp(logits) / np.exp(logits).sum()

    found = events_of(scores, spec, seconds=600)
    assert len(found) == (2 if classes > 1 else 0)
    assert all(50 < event.time < 54 for event in found)


@pytest.mark.parametrize(
    "name", ["background", "None", "IDLE", "other", "No gesture", "Doing_other_things", "walking"]
)
def test_background_labels_make_no_events(name):
    spec = spec_of(Output("action", ("fall", name, "walk")))
    spec = spec.with_background(["Walking"]) if name == "walking" else spec
    found = events_of(lambda t: np.eye(3)[int(t // 5) % 3], spec)
    assert [event.label for event in found if event.end] == ["fall", "walk", "fall"]


def test_sigmoid_labels_overlap_and_each_output_has_its_own_events():
    spec = spec_of(Output("doing", ("sit", "eat"), "sigmoid"), Output("where", ("none", "sit")))
    tracker, found = Tracker(spec), []
    for t in np.arange(0, 20, 0.25).tolist():
        scores = {"doing": [2 < t < 12, 5 < t < 15], "where": [t <= 8, t > 8]}
        found += tracker.update(t, {name: np.float32(own) for name, own in scores.items()})
    assert [(e.output, e.label, e.end is None) for e in found] == [
        ("doing", "sit", True),
        ("doing", "eat", True),
        ("where", "sit", True),
        ("doing", "sit", False),
        ("doing", "eat", False),
    ]
    assert [(e.output, e.end) for e in tracker.flush()] == [("where", 19.75)]


def test_a_labels_own_threshold_applies_to_it_alone():
    def scores(t):
        return [0.5, 0.5, 0] if t < 10 else [0, 0.5, 0.5]

    assert not events_of(scores)
    assert {e.label for e in events_of(scores, tuned(spec_of(), ["Fall=0.4"], None))} == {"fall"}
    spec = tuned(spec_of(), ["fall=0.9", "0.4"], None)
    assert {e.label for e in events_of(scores, spec)} == {"wave"}
    assert parse(ModelSpec, json.loads(json.dumps(dataclasses.asdict(spec)))) == spec


@pytest.mark.parametrize(
    ("threshold", "words"),
    [
        ("jump=0.5", "'jump' is not one of"),
        ("wave=0.5", "makes no events"),
        ("fall=80", "from 0.001 to 1"),
        ("fall=nan", "from 0.001 to 1"),
        ("fall", "fall=0.8"),
    ],
)
def test_a_threshold_that_cannot_work_is_refused(threshold, words):
    with pytest.raises(edgevid.UsageError, match=words):
        tuned(spec_of(), [threshold], ["wave"])


STEPS = st.tuples(
    st.sampled_from([0.0, 0.03, 0.25, 0.25, 0.25, 1.0, 9.0, -3.0]),
    st.tuples(*[st.sampled_from([0, 0.39, 0.6, 0.61, 1, 1, float("nan")])] * 2),
    st.sampled_from([True] * 7 + [False]),
)


@given(st.lists(STEPS, max_size=80), st.sampled_from([0, 0.08]), st.sampled_from([0, 0.15]))
def test_each_event_is_announced_once_when_ready_and_ended_once(steps, smoothing, min_length):
    output = Output("action", ("a", "b"), "sigmoid", smoothing=smoothing, min_length=min_length)
    tracker, now, open_now, seen = Tracker(spec_of(output)), 0.0, {}, set()

    def take(events, ready):
        for event in events:
            if event.end is None:
                assert ready and event.id not in seen and event.label not in open_now
                assert event.start <= event.time + 1e-6
                open_now[event.label] = event
                seen.add(event.id)
            else:
                opened = open_now.pop(event.label)
                assert (event.id, event.start) == (opened.id, opened.start)
                assert event.start <= event.end <= event.time + 1e-6
                assert opened.confidence <= event.confidence <= 1

    for step, scores, ready in steps:
        take(tracker.update(now := now + step, np.float32(scores), ready), ready)
        assert ready or not open_now
    take(tracker.flush(), False)
    assert not open_now


def test_scores_that_are_not_numbers_do_not_deafen_a_stream():
    found = events_of(lambda t: fall(float("nan") if t == 1 else float(5 < t < 9)))
    assert [event.label for event in found] == ["fall", "fall"]


def push(stream, rows, start=0.0):
    return [stream.push(frame(row), start + i / 4) for i, row in enumerate(rows)]


def test_push_opens_nothing_until_ready_and_flush_ends_it_once():
    with scripted_model().stream("rgb", name="rtsp://me:secret@door/") as stream:
        predictions = push(stream, [FALL] * 12)
    ((opened,),) = [p.events for p in predictions if p.events]
    assert isinstance(opened, edgevid.Event)
    assert opened.start == next(p.time for p in predictions if p.ready)
    (ended,) = stream.flush()
    assert (ended.id, ended.end) == (opened.id, 2.75)
    assert stream.flush() == () and stream.queue.flush_as_prediction() is None
    assert "secret" not in json.dumps(ended.as_dict())


@pytest.mark.parametrize("frames", [1, 8])
@pytest.mark.parametrize("cause", ["reset", "gap", "backwards"])
def test_a_restart_ends_the_open_event_where_it_was_last_seen(cause, frames):
    stream = scripted_model(spec=spec_of(FALLS, frames=frames, window=frames / 4)).stream("rgb")
    (opened,) = [e for p in push(stream, [FALL] * 12) for e in p.events]
    if cause == "reset":
        stream.reset()
    after = push(stream, [FALL] * 12, {"reset": 3, "gap": 5, "backwards": 0}[cause])
    assert [(e.id, e.end) for e in after[0].events] == [(opened.id, 2.75)]
    (again,) = [e for p in after[1:] for e in p.events]
    assert again.id != opened.id


def test_closing_gives_the_ends_in_a_prediction_that_is_not_ready():
    stream = scripted_model().stream("rgb")
    push(stream, [IDLE] * 8 + [WAVE] * 4)
    closing = stream.queue.flush_as_prediction()
    assert (closing.ready, closing.time) == (False, 2.75)
    assert [(e.label, e.end) for e in closing.events] == [("wave", 2.75)]


def test_a_gated_model_makes_events_only_from_logits_that_beat_nothing():
    logits = [[-3.0, -9.0], [2.0, -1.0]]  # "fall" has over 95% of the score in both
    spec = spec_of(Output("action", ("fall", "wave"), gated=True))
    stream = scripted_model(lambda rows: logits[rows[-1]], spec).stream("rgb")
    predictions = push(stream, [0] * 20 + [1] * 8 + [0] * 8)
    opened, ended = [e for p in predictions for e in p.events]
    assert 5 < opened.time < 7 <= ended.time
    assert ended.confidence == pytest.approx(np.e**2 / (np.e**2 + np.e**-1 + 1))
    assert predictions[0].activity == pytest.approx(1 - 1 / (np.e**-3 + np.e**-9 + 1), rel=1e-5)


def test_two_streams_never_share_an_id():
    model = scripted_model()
    found = [e for _ in "ab" for p in push(model.stream("rgb"), [FALL] * 12) for e in p.events]
    assert len({event.id for event in found}) == 2


def test_unix_times_give_utc():
    stream = scripted_model().stream("rgb")
    push(stream, [FALL] * 12, datetime(2026, 3, 1, 9, 30, tzinfo=timezone.utc).timestamp())
    record = stream.flush()[0].as_dict()
    assert record["start_utc"] == "2026-03-01T09:30:01.750Z"
    assert record["end_utc"] == "2026-03-01T09:30:02.750Z"


def test_a_live_push_gives_utc(monkeypatch):
    stream, clock = scripted_model().stream("rgb"), [500.0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    monkeypatch.setattr(time, "time", lambda: clock[0] + 1.8e9)
    for _ in range(12):
        stream.push(frame(FALL))
        clock[0] += 0.25
    (event,) = stream.flush()
    assert event.start_utc.timestamp() == 1.8e9 + 501.75
    assert event.end_utc.timestamp() == 1.8e9 + 502.75
