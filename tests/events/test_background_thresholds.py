"""A threshold makes events for a label whose name marks it as background."""

import dataclasses
import shutil

import numpy as np
import pytest

import edgevid
from edgevid.bundle import Bundle, Output
from edgevid.bundle.amend import store_outputs
from edgevid.scanning import pieces
from tests.events.scripted import FALL, FALLS, IDLE, ROWS, film, scripted_model, spec_of


def create_model(gated):
    """When `gated`, an idle window has an activity of about 0.007."""
    spec = spec_of(dataclasses.replace(FALLS, gated=gated))
    return scripted_model(lambda rows: np.log(ROWS[rows[-1]]) + (5 if rows[-1] else -5), spec)


@pytest.fixture(scope="module")
def video_path(tmp_path_factory):
    return film(tmp_path_factory.mktemp("video") / "a.mp4", [FALL] * 20 + [IDLE] * 20)


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(
    ("thresholds", "expected"), [({}, ["fall"]), ({"Idle": 0.8}, ["fall", "idle"])]
)
def test_idle_makes_events_only_with_a_threshold(video_path, gated, thresholds, expected):
    model = create_model(gated)
    model.spec = model.spec.with_thresholds(thresholds)
    assert [e.label for p in model.watch(video_path) for e in p.events if e.end] == expected


def test_scan_workers_do_not_gate_a_label_that_was_given_a_threshold(video_path, monkeypatch):
    monkeypatch.setattr(pieces, "load", lambda *_: create_model(gated=True))
    for event_labels, expected in (((), 0.0064), (("idle",), 0.96)):
        setup = pieces.Setup("scripted", "cpu", 1, False, None, None, (event_labels,))
        scores = pieces.work(setup, pieces.Task(str(video_path)))
        assert scores.values[-1, 1] == pytest.approx(expected, abs=1e-3)


def test_a_label_and_its_negation_can_both_make_events():
    spec = spec_of(Output("action", ("helmet", "no_helmet"))).with_thresholds({"no_helmet": 0.7})
    assert spec.outputs[0].event_thresholds() == {"helmet": 0.6, "no_helmet": 0.7}
    silenced = spec.with_background(["no_helmet"])
    assert silenced.outputs[0].event_thresholds() == {"helmet": 0.6}


def test_only_a_bundle_that_overrides_a_background_label_needs_version_2(bundle, tmp_path):
    path = shutil.copy(bundle, tmp_path / "model.edgevid")
    with edgevid.load(path, "cpu", 1) as model:
        spec, label = model.spec, model.labels[0]
    output = spec.outputs[0]
    for event_labels, expected_version in (((), 1), ((label,), 2), ((), 1)):
        stored = dataclasses.replace(output, thresholds={label: 0.7}, event_labels=event_labels)
        store_outputs(path, [stored])
        with Bundle(path) as opened:
            assert opened.manifest.format_version == expected_version
            assert opened.spec.outputs == (stored,)
