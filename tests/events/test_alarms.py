"""Alerts on long recordings, thresholds, and keeping them in a bundle."""

import json
import zipfile
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

import edgevid
from edgevid.analysis import evaluate_recordings
from edgevid.analysis.alarms import judge, poisson_bound
from edgevid.bundle import BundleWriter
from edgevid.bundle.amend import store_outputs
from edgevid.cli import app
from edgevid.datasets import Span
from tests.events.scripted import FALL, IDLE, STUMBLE, WAVE, film, scripted_model


def acted(seconds, *actions):
    rows = np.full(seconds * 4, IDLE)
    for row, start, end in actions:
        rows[start * 4 : end * 4] = row
    return rows


@pytest.fixture(scope="module")
def ward(tmp_path_factory):
    """Three falls, of which one does not show; a wave; and two stumbles that are not falls."""
    root = tmp_path_factory.mktemp("ward")
    film(
        root / "day.mp4", acted(60, (FALL, 5, 8), (WAVE, 15, 18), (STUMBLE, 25, 28), (FALL, 57, 60))
    )
    film(root / "night.mp4", acted(30, (STUMBLE, 10, 13)))
    rows = ["day.mp4,5,8,fall", "day.mp4,15,18,wave", "day.mp4,40,43,Fall", "day.mp4,57,60,fall"]
    rows += ["day.mp4,30,35,walking", "night.mp4,,,"]
    (root / "events.csv").write_text("\n".join(["file,start,end,label", *rows]))
    return root / "events.csv"


def run_eval(*arguments):
    result = CliRunner().invoke(app, ["eval", *map(str, arguments)], catch_exceptions=False)
    return result.stdout


@pytest.mark.parametrize(("count", "bound"), [(0, 2.996), (1, 4.744), (10, 16.96), (1000, 1053.6)])
def test_the_bound_is_the_tabled_one(count, bound):
    """Half the 95th percentile of chi-squared with 2 * count + 2 degrees of freedom."""
    assert poisson_bound(count) == pytest.approx(bound, rel=2e-4)


def test_an_alert_finds_the_event_that_it_saw():
    truths = [Span(10, 12), Span(12.5, 14), Span(20, 30), Span(25, 31), Span(50, 51)]
    verdict = judge(truths, [3, 13.9, 21, 29, 33.1, 49.8], window=2)
    assert verdict.tally.delays == [1.4, 1, -0.2]
    assert (verdict.tally.events, verdict.tally.repeats) == (4, 1)
    assert (verdict.missed, verdict.false) == ([Span(10, 12)], [3, 33.1])


@given(
    st.lists(st.tuples(st.integers(0, 60), st.integers(1, 8)), max_size=10),
    st.sets(st.integers(0, 280), max_size=20),
)
def test_every_alert_and_event_is_counted_once(spans, quarters):
    truths, alerts = [Span(a, a + b) for a, b in spans], [q / 4 for q in sorted(quarters)]
    verdict = judge(truths, alerts, window=2)
    tally = verdict.tally
    assert verdict.false == [t for t in alerts if not any(a - 0.5 <= t <= b + 2 for a, b in truths)]
    assert tally.found + tally.repeats + tally.false_alarms == len(alerts)
    assert tally.found + len(verdict.missed) == tally.events <= len(truths)


def test_recall_delay_and_false_alarms(ward, caplog):
    alarms = evaluate_recordings(scripted_model(), ward)
    assert "walking" in caplog.text
    seconds = 59.75 + 29.75 - 2 * 1.75  # from the first ready prediction to the last
    assert (alarms.recordings, alarms.hours * 3600) == (2, pytest.approx(seconds))
    fall, total = alarms.per_label["fall"], alarms.total
    assert (fall.events, fall.found, fall.false_alarms, fall.delays) == (3, 2, 2, [0.5, 0.5])
    assert (total.recall, total.per_day) == (0.75, pytest.approx(2 * 86400 / seconds))
    assert total.per_day_at_most == pytest.approx(6.296 * 86400 / seconds, rel=1e-3)
    assert alarms.false_s == 2 * 2.5  # each stumble, from its third prediction to its end
    wrong = [(m.clip.path.name, *m.clip.span, m.confidence is None) for m in alarms.mistakes]
    assert wrong == [
        ("day.mp4", 40, 43, True),
        ("day.mp4", 23.5, 25.5, False),
        ("night.mp4", 8.5, 10.5, False),
    ]


@pytest.mark.parametrize("rate", [None, 8])
@pytest.mark.parametrize("threshold", [0.05, 0.3, 0.8, 0.95])
def test_the_sweep_gives_what_a_model_with_that_threshold_gives(ward, threshold, rate):
    model = scripted_model()
    swept = evaluate_recordings(model, ward, rate=rate).sweep["fall"][threshold]
    model.spec = model.spec.with_thresholds({"fall": threshold})
    assert swept == evaluate_recordings(model, ward, rate=rate).per_label["fall"]


def test_the_chosen_threshold_parts_falls_from_stumbles(ward):
    alarms = evaluate_recordings(scripted_model(), ward)
    for chosen in (alarms.choose(), alarms.choose(per_day=0)):
        assert 0.7 < chosen["fall"] < 0.9
        assert chosen["wave"] == 0.6


def test_recordings_with_no_events_bound_the_false_alarms(ward, monkeypatch):
    monkeypatch.setattr(edgevid, "load", lambda *_: scripted_model())
    (table := ward.with_name("quiet.txt")).write_text("file,start,end,label\nnight.mp4,,,\n")
    record = json.loads(run_eval("model", table, "--json", "--threshold", "fall=0.8"))
    assert (record["events"], record["recall"], record["false_alarms"]) == (0, None, 0)
    assert record["false_alarms_per_day_upper"] == pytest.approx(2.996 * 86400 / 28, rel=1e-3)
    assert record["per_label"]["fall"]["chosen_threshold"] == 0.8
    limited = json.loads(run_eval("model", table, "--json", "--false-alarms", 1))["per_label"]
    assert 0.7 <= limited["fall"]["chosen_threshold"] <= 0.75  # just above the stumble
    assert limited["wave"]["chosen_threshold"] == 0.6


def test_a_threshold_that_is_given_is_the_one_chosen(ward, monkeypatch):
    monkeypatch.setattr(edgevid, "load", lambda *_: scripted_model())
    fall = json.loads(run_eval("model", ward, "--json", "--threshold", "Fall=0.33"))["per_label"][
        "fall"
    ]
    assert (fall["threshold"], fall["chosen_threshold"], fall["false_alarms"]) == (0.33, 0.33, 2)


def test_a_recording_that_will_not_decode_is_counted_and_the_rest_go_on(ward, tmp_path):
    from edgevid.datasets import Dataset, Recording

    (broken := tmp_path / "broken.mp4").write_text("x")
    whole = film(tmp_path / "whole.mkv", acted(60, (STUMBLE, 5, 8))).read_bytes()
    (cut := tmp_path / "cut.mkv").write_bytes(whole[: len(whole) * 3 // 4])
    recordings = [
        Recording(path, 30, (), "") for path in (broken, cut, ward.with_name("night.mp4"))
    ]
    alarms = evaluate_recordings(scripted_model(), Dataset(tmp_path, [], [], recordings))
    assert (alarms.recordings, alarms.skipped, alarms.total.false_alarms) == (1, 2, 1)


def test_the_falls_table_is_read_as_it_is(shared):
    table, model = shared / "data/streams/falls.csv", scripted_model(lambda rows: [0, 1, 0])
    with pytest.raises(edgevid.DataError, match=r"--as 'Falling \(BW\)=fall'"):
        evaluate_recordings(model, table)
    alarms = evaluate_recordings(model, table, renames={"falling*": "fall"})
    assert (alarms.recordings, alarms.total.events) == (3, 3)
    with pytest.raises(edgevid.UsageError, match="No label in the data is 'Fell'"):
        evaluate_recordings(model, table, renames={"Fell": "fall"})


def test_the_command_prints_plots_and_stores(ward, bundle, tmp_path, monkeypatch):
    (copy := tmp_path / "real.edgevid").write_bytes(bundle.read_bytes())
    copy.chmod(0o640)
    (link := tmp_path / "link.edgevid").symlink_to(copy)
    load = edgevid.load

    def scripted(path, *_):  # the bundle's labels and thresholds, with scores that are known
        return scripted_model(spec=load(path, "cpu", 1).spec)

    monkeypatch.setattr(edgevid, "load", scripted)
    options = ["--as", "fall=clap", "--background", "point", "--plot", tmp_path / "plot.svg"]
    text = run_eval(link, ward, *options, "--store")
    assert "clap 0.6 2 of 3 (67%) 0.50 s 0 2 2,009 6,325" in " ".join(text.split())
    assert "clap: 3 events" in ElementTree.parse(tmp_path / "plot.svg").getroot().itertext()

    after = json.loads(run_eval(link, ward, *options[:2], "--json"))
    assert (after["found"], after["false_alarms"]) == (3, 0)
    assert link.is_symlink() and copy.stat().st_mode & 0o777 == 0o640
    with zipfile.ZipFile(bundle) as old, zipfile.ZipFile(copy) as new:
        assert old.namelist() == new.namelist()
        assert all(old.read(name) == new.read(name) for name in old.namelist()[1:])
        before, now = (json.loads(archive.read("edgevid.json")) for archive in (old, new))
    before["model"]["outputs"][0] |= {"background": ["point"], "thresholds": {"clap": 0.8}}
    assert now == before
    info = json.loads(CliRunner().invoke(app, ["info", str(copy), "--json"]).stdout)
    assert (info["background"], info["thresholds"]) == (["point"], {"clap": 0.8, "wave": 0.6})


def test_a_store_that_fails_leaves_the_bundle_whole(bundle, tmp_path, monkeypatch):
    def full(self, path, manifest):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    (copy := tmp_path / "model.edgevid").write_bytes(bundle.read_bytes())
    spec = edgevid.load(copy, "cpu", 1).spec.with_thresholds({"wave": 0.9})
    monkeypatch.setattr(BundleWriter, "write", full)
    with pytest.raises(edgevid.UsageError, match="No space left"):
        store_outputs(copy, spec.outputs)
    assert list(tmp_path.iterdir()) == [copy] and copy.read_bytes() == bundle.read_bytes()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--store"], "is a checkpoint"),
        (["--report", "day.mp4"], "ends in .html"),
        (["--plot", "plot.png"], "ends in .svg"),
        (["--no-events", "--false-alarms", "1"], "are about alerts"),
        (["--as", "fall"], "Give a name and its label"),
        (["--as", "fall=jump"], "'jump' is not one of"),
    ],
)
def test_options_that_cannot_work_are_refused(ward, monkeypatch, options, words):
    monkeypatch.setattr(edgevid, "load", lambda *_: scripted_model())
    with pytest.raises(edgevid.UsageError, match=words):
        run_eval(ward, ward, *options)
