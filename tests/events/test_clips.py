"""Accuracy on clips, against answers worked out by hand."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

import edgevid
from edgevid.analysis import evaluate
from edgevid.analysis.accuracy import accuracy, average_precision
from edgevid.bundle import Output
from edgevid.cli import app
from tests.events.scripted import film, scripted_model, spec_of

RISING, FALLING = [0, 0, 1, 1, 2, 2, 3, 3], [3, 3, 2, 2, 1, 1, 0, 0]


def direction(rows):
    """Down, flat or up, from the first frame to the last."""
    return [rows[0] - rows[-1], 0.5, rows[-1] - rows[0]]


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    root = tmp_path_factory.mktemp("clips")
    late = [0] * 6 + [3, 3]
    for name, takes in {
        "UP": [RISING, late, FALLING],
        "down": [FALLING],
        "flat": [[1] * 8],
    }.items():
        for index, rows in enumerate(takes):
            film(root / name / f"{index}.mp4", rows)
    return root


@pytest.fixture
def model():
    return scripted_model(direction, spec_of(Output("action", ("down", "flat", "up"))))


def test_accuracy_overall_and_per_class(model, clips):
    result = evaluate(model, clips)
    assert result.as_dict() == {
        "clips": 5,
        "top1": 0.8,
        "top5": 1,
        "per_class": {"down": 1, "flat": 1, "up": 2 / 3},
        "skipped": 0,
    }
    (wrong,) = [outcome for outcome in result.outcomes if outcome.wrong]
    assert (wrong.clip.path.name, wrong.truth, wrong.label) == ("2.mp4", ("up",), "down")


def test_a_fraction_sees_only_the_start(model, clips):
    early = evaluate(model, clips, fractions=[0.5, 0.25, 1]).early
    assert early[0.25].per_class == {"down": 0, "flat": 1, "up": 0}  # two equal frames
    assert early[0.5].per_class == {"down": 1, "flat": 1, "up": 1 / 3}  # not yet the late one
    assert early[1].top1 == 0.8


def test_shuffling_costs_only_the_classes_that_need_order(clips):
    seen = []

    def strictly(rows):
        seen.append(rows.tolist())
        return [seen[-1] == FALLING, 0.5, seen[-1] == RISING]

    model = scripted_model(strictly, spec_of(Output("action", ("down", "flat", "up"))))
    result = evaluate(model, clips, shuffle=True)
    assert result.per_class == {"down": 1, "flat": 1, "up": 1 / 3}
    assert result.shuffled.per_class == {"down": 0, "flat": 1, "up": 0}
    assert all(sorted(rows) == RISING for rows in seen[:6])
    first, seen[:] = seen[:], []
    evaluate(model, clips, shuffle=True)
    assert seen == first


@pytest.mark.parametrize("share", [0, 25, -1, float("nan")])
def test_a_fraction_that_is_no_share_is_refused(model, clips, share):
    with pytest.raises(edgevid.UsageError, match=r"such as 0\.25"):
        evaluate(model, clips, fractions=[share])


def test_a_folder_can_be_given_another_label(clips):
    model = scripted_model(direction, spec_of(Output("action", ("down", "idle", "up"))))
    with pytest.raises(edgevid.DataError, match="--as 'flat=LABEL'"):
        evaluate(model, clips)
    assert evaluate(model, clips, renames={"fl*": "idle"}).per_class["idle"] == 1


def test_a_folder_matches_a_label_with_other_spacing(tmp_path):
    film(tmp_path / "swiping_up" / "0.mp4", RISING)
    spec = spec_of(Output("action", ("Swiping Down", "No gesture", "Swiping Up")))
    assert evaluate(scripted_model(direction, spec), tmp_path).per_class == {"Swiping Up": 1}


def test_the_output_that_the_folders_name_is_scored(clips):
    spec = spec_of(Output("noun", ("door", "up")), Output("verb", ("down", "flat", "up")))
    assert evaluate(scripted_model(lambda rows: [0, 9, *direction(rows)], spec), clips).top1 == 0.8


def test_top_five_counts_the_fifth_and_not_the_sixth():
    scores = np.tile(np.arange(7, 0, -1, dtype=np.float32), (4, 1, 1))
    result = accuracy(scores, [[0], [4], [5], [6]], "abcdefg", multi_label=False)
    assert (result.top1, result.top5, result.map) == (0.25, 0.5, None)


@given(st.lists(st.tuples(st.integers(0, 6), st.booleans()), min_size=1, max_size=40))
def test_average_precision_is_the_area_under_the_stepped_curve(pairs):
    scores, present = map(np.array, zip(*pairs, (3, True), strict=True))
    area = reached = 0
    for threshold in sorted(set(scores), reverse=True):
        taken = present[scores >= threshold]
        area += (taken.sum() / present.sum() - reached) * taken.mean()
        reached = taken.sum() / present.sum()
    assert average_precision(scores, present) == pytest.approx(area)


def test_clips_with_several_labels_give_map(tmp_path):
    rows = ["0.mp4,sit", "0.mp4,eat", "1.mp4,sit", "2.mp4,eat", "3.mp4,background"]
    (tmp_path / "list.csv").write_text("\n".join(["file,label", *rows]))
    for index in range(4):
        film(tmp_path / f"{index}.mp4", [index] * 8)
    # Logits this large all have the score 1. "sit" ranks its clips 1st and 3rd, "eat" 1st and 2nd.
    logits = [[40, 31], [20, -5], [-3, 30], [30, -9]]
    spec = spec_of(Output("action", ("sit", "eat"), "sigmoid"))
    result = evaluate(scripted_model(lambda r: logits[r[0]], spec), tmp_path / "list.csv")
    assert result.per_class == pytest.approx({"sit": (1 + 2 / 3) / 2, "eat": 1})
    assert result.as_dict()["map"] == pytest.approx(11 / 12)
    assert (result.clips, result.top1) == (4, 1)


def test_predict_names_every_likely_label(clips, monkeypatch):
    spec = spec_of(Output("action", ("sit", "eat", "run"), "sigmoid"))
    monkeypatch.setattr(edgevid, "load", lambda *_: scripted_model(lambda _: [1, 2, -1], spec))
    result = CliRunner().invoke(app, ["predict", "model", str(clips / "flat" / "0.mp4")])
    assert result.stdout.endswith("0.mp4: eat 88%, sit 73%\n")
