"""`scan` gives what `run` gives, however the work is split, and does it only once."""

import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import edgevid
from edgevid.scanning import cluster, driver, joining, pieces, scan, workers
from tests.live.rig import HOST, reserve_port
from tests.scanning import dying
from tests.scanning.conftest import H264
from tests.support import LABELS, json_lines, missing, run_cli
from tests.video.tools import ffmpeg

ROOT = Path(__file__).parents[2]
# Ray 2.61's own dashboard and agent processes call these two functions. edgevid calls neither.
RAY_WARNING_FILTERS = (
    "ignore:'asyncio.get_event_loop_policy' is deprecated:DeprecationWarning",
    "ignore:datetime.datetime.utcnow() is deprecated:DeprecationWarning",
)
NAMESPACES = "unshare --user --map-root-user --net --pid --fork --kill-child --mount-proc"


@pytest.fixture
def tasks(monkeypatch):
    """Do the work in this process and finish it out of order. Gathers the tasks."""
    done, rng = [], random.Random(0)

    class Inline:
        def __init__(self, setup, count):
            self.slots, self._setup, self._waiting = count, setup, []

        def submit(self, ticket, task):
            self._waiting.append((ticket, task))

        def collect(self):
            ticket, task = self._waiting.pop(rng.randrange(len(self._waiting)))
            done.append(task)
            return ticket, pieces.work(self._setup, task)

        def close(self):
            pass

    monkeypatch.setattr(driver, "Processes", Inline)
    return done


@pytest.fixture
def both(reusing, thresholds, tmp_path):
    """Scan's result for a file, and the predictions and ended events of a single pass."""

    def run(path, **options):
        def tune(spec):
            return spec.with_thresholds(thresholds)

        (result,) = scan(reusing, path, tmp_path / "out", workers=3, tune=tune, **options)
        with edgevid.load(reusing, "cpu", 1) as model:
            model.spec, predictions = tune(model.spec), []
            try:
                predictions.extend(model.watch(path, **options))
            except edgevid.VideoError as error:
                assert result.error == str(error)
        events = [e.as_dict() for p in predictions for e in p.events if e.end is not None]
        assert result.events == events and len(events) >= 5
        return result, predictions

    return run


@pytest.mark.parametrize(
    ("name", "options", "rate"),
    [
        ("a.mp4", "-c copy", 6),
        ("a.ts", "-c copy", None),
        ("open-groups.mp4", f"{H264} -x264-params open-gop=1:scenecut=0:b-adapt=0", None),
        ("a.mov", "-c:v libx265 -preset ultrafast -x265-params keyint=47:pools=none", None),
        # One gap moves the grid, and another lies where the second piece would start.
        (
            "gaps.mkv",
            f"{H264} -fps_mode vfr -vf \"select='not(between(t,20,23.3)+between(t,60.2,63))'\"",
            None,
        ),
    ],
)
def test_pieces_give_the_scores_and_events_of_one_pass(
    long_video, both, tasks, tmp_path, monkeypatch, name, options, rate
):
    ffmpeg(f"-i {{}} {options} -threads 1 {{}}", long_video, tmp_path / name)
    seen, update = [], joining.Tracker.update

    class Listening(joining.Tracker):
        def update(self, time, scores, ready):
            seen.append((time, ready, *scores))
            return update(self, time, scores, ready)

    monkeypatch.setattr(joining, "Tracker", Listening)
    _, predictions = both(tmp_path / name, rate=rate)
    assert [task.piece is not None for task in tasks] == [False, True, True, True]
    np.testing.assert_array_equal(seen, [(p.time, p.ready, *p.event_scores) for p in predictions])


def test_pieces_that_start_where_reuse_goes_on_are_caught_at_the_join(
    long_video, both, tasks, monkeypatch
):
    # Which also shows that this model and video can tell a wrong start from a right one.
    period_of = pieces.period_of
    monkeypatch.setattr(pieces, "period_of", lambda time: period_of(time + 7))
    both(long_video)
    assert pieces.Task(str(long_video)) in tasks


def test_a_file_with_no_usable_stamps_is_read_whole(long_video, both, tasks, tmp_path):
    ffmpeg("-i {} -c copy {}", long_video, tmp_path / "a.avi")
    both(tmp_path / "a.avi")
    assert len(tasks) == 1


def test_damage_in_one_piece_gives_runs_events_and_error(long_video, both, tasks, tmp_path):
    data = bytearray(long_video.read_bytes())
    data[len(data) // 2 : len(data) // 2 + 3000] = b"\xaa" * 3000
    (tmp_path / "a.mp4").write_bytes(data)
    result, _ = both(tmp_path / "a.mp4")
    assert "damaged" in result.error and result.seconds > 149


def test_a_second_scan_does_only_what_is_missing_or_stale(bundle, reusing, clip, tasks, tmp_path):
    archive, out = tmp_path / "archive", tmp_path / "out"
    for name in ("a/1.mp4", "b/1.mp4", "b/2.MP4", ".trash/3.mp4", "b/notes.txt"):
        (archive / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(clip, archive / name)
    (archive / "b/again").symlink_to(archive)

    def scanned(model=bundle, **options):
        tasks.clear()
        results = scan(model, [archive, archive / "a/1.mp4"], out, **options)
        assert [Path(r.source) for r in results] == [archive / name for name in everything]
        names = sorted(str(Path(task.path).relative_to(archive)) for task in tasks)
        assert [not r.reused for r in results] == [name in names for name in everything]
        return names

    everything = ["a/1.mp4", "b/1.mp4", "b/2.MP4"]
    assert scanned() == everything and len(list(out.iterdir())) == 3
    assert scanned() == scanned(shutil.copy(bundle, tmp_path / "moved.edgevid"), workers=5) == []
    next(out.glob("2.MP4*")).write_text("{")
    os.utime(archive / "a/1.mp4", (0, 0))
    assert scanned() == ["a/1.mp4", "b/2.MP4"]
    for change in (
        {"model": reusing},
        {"rate": 8},
        {"exact": True},
        {"tune": lambda spec: spec.with_thresholds({"wave": 0.5})},
    ):
        assert scanned(**change) == everything and scanned() == everything


def test_results_that_are_read_back_name_the_video_as_it_is_given_now(
    bundle, clip, tasks, tmp_path, monkeypatch
):
    options = {"tune": lambda spec: spec.with_thresholds(dict.fromkeys(LABELS, 0.2))}
    monkeypatch.chdir(clip.parent)
    scan(bundle, clip.name, tmp_path, **options)
    monkeypatch.chdir(tmp_path)
    (result,) = scan(bundle, clip, tmp_path, **options)
    assert result.reused and {e["source"] for e in result.events} == {result.source} == {str(clip)}


def test_a_script_without_a_main_guard_is_told_so_and_no_video_is_blamed(bundle, clip, tmp_path):
    script = tmp_path / "app.py"
    script.write_text("import sys, edgevid.scanning\nedgevid.scanning.scan(*sys.argv[1:])")
    arguments = [sys.executable, script, bundle, clip, tmp_path / "out"]
    result = subprocess.run(arguments, capture_output=True, text=True, timeout=100)
    assert "__main__" in result.stderr.splitlines()[-1] and not list(tmp_path.glob("out/*"))


@pytest.fixture(scope="module")
def command(reusing, thresholds, long_video, tmp_path_factory):
    """The arguments for a copy of the long video, and the ended events that `run` prints."""
    video = shutil.copy(long_video, tmp_path_factory.mktemp("archive") / "long.mp4")
    arguments = [reusing, video, "--json", "--device=cpu", "--threads=1"]
    arguments += [f"--threshold={label}={value}" for label, value in thresholds.items()]
    events = json_lines(run_cli("run", *arguments, "--events"))
    return arguments, [event for event in events if event["end"] is not None]


def test_the_command_reports_a_bad_file_and_does_the_rest(command, tmp_path):
    arguments, expected = command
    (bad := tmp_path / "bad.mp4").write_bytes(b"no video" * 100)
    result = run_cli("scan", *arguments, bad, "-o", tmp_path / "out", "--workers=2")
    assert [json.loads(line) for line in result.stdout.splitlines()] == expected
    assert result.returncode == 1 and f"{bad} is not a video" in result.stderr
    assert "1 of 2 videos" in result.stderr and "Traceback" not in result.stderr
    assert json.loads(next(tmp_path.glob("out/long.mp4.*")).read_text())["events"] == expected


def test_a_killed_worker_changes_nothing_and_a_file_that_kills_each_fails_alone(
    reusing, thresholds, command, clip, tmp_path, monkeypatch
):
    (_, video, *_), expected = command
    video.with_suffix(".killed").unlink(missing_ok=True)
    monkeypatch.setattr(workers, "_serve", dying.serve)
    monkeypatch.setattr(driver, "ATTEMPTS", 2)
    paths = [video, shutil.copy(clip, tmp_path / "poison.mp4")]
    options = {"workers": 2, "device": "cpu", "tune": lambda s: s.with_thresholds(thresholds)}
    good, poison = scan(reusing, paths, tmp_path / "out", **options)
    assert video.with_suffix(".killed").exists() and good.events == expected and not good.error
    assert "ended its worker 2 times" in poison.error


@pytest.mark.slow
def test_two_ray_nodes_give_the_same_events_with_a_worker_killed(command, tmp_path):
    arguments, expected = command
    (killed := arguments[1].with_suffix(".killed")).unlink(missing_ok=True)
    path = f"{os.environ['PATH']}:/usr/sbin:/sbin"
    if not (shutil.which("unshare") and shutil.which("ip", path=path)):
        missing("unshare or ip is not installed; see .ci/install-for-network-namespaces")
    if subprocess.run([*NAMESPACES.split(), "true"], capture_output=True).returncode:
        missing("this system lets no user make a network namespace")
    with tempfile.TemporaryDirectory(prefix="ray") as home:  # short, for the sockets in it
        environment = {
            "PATH": path,
            "HOME": home,
            "PYTHONPATH": str(ROOT),
            "PYTHONWARNINGS": ",".join([os.environ["PYTHONWARNINGS"], *RAY_WARNING_FILTERS]),
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        scanning = ["scan", *arguments, "-o", tmp_path]
        program = [*NAMESPACES.split(), sys.executable, "-m", "tests.scanning.on_ray", *scanning]
        result = subprocess.run(
            program, env=environment, capture_output=True, text=True, timeout=400
        )
    assert json_lines(result) == expected
    assert killed.exists() and "A worker died" in result.stderr


def test_bad_arguments_are_refused_before_any_work(bundle, clip, tmp_path):
    for path, options, words in (
        (tmp_path / "absent.mp4", {}, "does not exist"),
        (tmp_path, {}, "no videos"),
        (clip, {"workers": 0}, "from 1 to"),
        (clip, {"rate": 0}, "rate"),
    ):
        with pytest.raises(edgevid.Error, match=words):
            scan(bundle, path, tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())


def test_a_cluster_that_is_not_there_is_refused_at_once(bundle, clip, tmp_path):
    with reserve_port() as holder, pytest.raises(edgevid.UsageError, match=r"Ray cluster.*refused"):
        scan(bundle, clip, tmp_path, ray=f"{HOST}:{holder.getsockname()[1]}")


def test_a_cluster_must_fit_a_worker_and_its_new_nodes_are_used(bundle, monkeypatch):
    nodes = [{"Alive": alive, "Resources": {"CPU": n}} for alive, n in ((1, 3), (1, 3), (0, 64))]
    names = dict.fromkeys(("is_initialized", "remote", "put"), mock.Mock())
    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace(nodes=lambda: nodes, **names))
    monkeypatch.setattr(cluster, "_RECOUNT_S", 0)
    setup = pieces.Setup(str(bundle), "cpu", 2, False, None, None, ((),))
    for change, words in (({"threads": 4}, "--threads 3"), ({"device": "cuda"}, "no GPU")):
        with pytest.raises(edgevid.UsageError, match=words):
            cluster.Cluster(setup._replace(**change), "auto", "")
    assert (pool := cluster.Cluster(setup, "auto", "")).slots == 2 * 2
    nodes.append({"Alive": True, "Resources": {"CPU": 8}})
    assert pool.slots == 2 * 6
