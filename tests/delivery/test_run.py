"""`edgevid run` in a terminal, in a pipe, and when it is stopped."""

import contextlib
import json
import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyte
import pytest

from edgevid.bundle import Output
from edgevid.cli import console
from edgevid.runtime.prediction import make_prediction
from tests.delivery.stage import decoded, recording
from tests.events.scripted import FALL, IDLE
from tests.support import assert_refused, json_lines

LABEL = "[bold]fall\x1b[2J"
SCRIPTED = f"""
import signal, sys, edgevid
from edgevid.cli import main
from tests.delivery.stage import quick_model
signal.signal(signal.SIGINT, signal.default_int_handler)  # as in a terminal
edgevid.load = lambda *_: quick_model(({LABEL!r}, "idle", "wave"))
try:
    main()
finally:
    if "PIL" in sys.modules or "edgevid.video.footage" in sys.modules:
        print("loaded what draws and saves", file=sys.stderr)
"""
ROOT = Path(__file__).parents[2]


def command(*arguments):
    return [sys.executable, "-c", SCRIPTED, "run", "model", *map(str, arguments)]


def run(*arguments):
    return subprocess.run(command(*arguments), capture_output=True, text=True, cwd=ROOT, timeout=99)


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    return recording(tmp_path_factory.mktemp("v") / "a.mp4", (IDLE, 1), (FALL, 1), (IDLE, 1))


def test_events_come_twice_as_json_and_nothing_is_loaded_to_draw_or_save(video):
    result = run(video, "--events", "--json")
    began, ended = json_lines(result)
    assert (began["source"], began["label"], began["end"]) == (str(video), LABEL, None)
    assert began["id"] == ended["id"] and 0.7 < ended["start"] < 1.1 < 1.7 < ended["end"] < 2.1
    assert ended["confidence"] == pytest.approx(0.9) and result.stderr == ""
    assert json_lines(run(video, "--events", "--json", "--threshold", "0.95")) == []


def test_a_terminal_gets_a_table_under_the_events(video):
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100", "LINES": "24"}
    with subprocess.Popen(command(video), stdout=theirs, cwd=ROOT, env=environment) as process:
        os.close(theirs)
        feed = pyte.ByteStream(screen := pyte.Screen(100, 24)).feed
        with contextlib.suppress(OSError), os.fdopen(ours, "rb", 0) as terminal:
            for data in iter(lambda: terminal.read(4096), b""):
                feed(data)
    began, ended, heading, row = (line.split() for line in screen.display if line.strip())
    assert began[2:] == [r"[bold]fall\x1b[2J", "began,", "90%"] and ended[3] == "ended"
    assert {"label", "confidence", "fps", "latency", "memory"} < set(heading)
    assert row[1:4] == ["ended", "idle", "96%"] and row[-3::2] == ["ms", "MB"]
    assert process.returncode == 0 and not screen.cursor.hidden


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_stopping_ends_the_event_and_finishes_the_files(stage, tmp_path, stop):
    stage.row = FALL
    options = "--events", "--json", "--clips", tmp_path, "--save", tmp_path / "out.mp4"
    with subprocess.Popen(
        command(stage.url, *options), stdout=subprocess.PIPE, cwd=ROOT
    ) as process:
        try:
            first = process.stdout.readline()
            process.send_signal(stop)
            events = [json.loads(line) for line in (first, *process.stdout)]
            assert process.wait(30) == 128 + stop
        finally:
            process.kill()
    assert [event["end"] is None for event in events] == [True, False] * (len(events) // 2)
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert len(files) == 1 + len(events) // 2 and all(len(decoded(path)[0]) for path in files)


def test_an_option_without_the_one_that_it_belongs_to_is_refused(video):
    assert_refused(run(video, "--clips-mb", 5), "--clips DIR")


def test_output_that_cannot_be_written_is_one_message(video):
    with Path("/dev/full").open("w") as full:
        pipes = {"stdout": full, "stderr": subprocess.PIPE}
        result = subprocess.run(command(video), **pipes, text=True, cwd=ROOT, timeout=99)
    assert_refused(result, "No space left")


def test_a_name_that_the_locale_cannot_spell_is_escaped(video, tmp_path, monkeypatch):
    (named := tmp_path / "挥手.mp4").symlink_to(video)
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")
    assert r"\u6325\u624b.mp4" in run(video, named, "--events").stdout


def test_a_line_says_when_a_label_is_sure_only_among_actions():
    outputs = [Output("action", ("a", "b"), gated=True)]
    idle, busy = (make_prediction(outputs, np.log(np.float32([9, 1]) * k)) for k in (0.01, 1))
    assert console.verdict(busy) == "a 90%" and "nothing is happening" in console.verdict(idle)
    assert console.record("", idle)["activity"] == pytest.approx(0.1 / 1.1)
