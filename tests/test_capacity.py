"""`bench --cameras`, and the choice of decoder on a machine with no GPU."""

import dataclasses
import itertools
import subprocess
import sys
import time
from pathlib import Path

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import edgevid
from edgevid.bench import camera_server, capacity
from edgevid.bench.cpu_time import get_cpu_seconds
from edgevid.runtime.watch import MAX_CAMERAS
from tests.support import assert_refused, json_lines, run_cli

IDLE_TRIAL = capacity.Trial(1, "software", 3.0, 90, 1.0, 0, [], 0.01, 0.02, 0.0, 0.0, 0.0, {})


def create_model_machine(true_capacity, load_scale, counts):
    """Return a `run` for a machine whose load is proportional to its cameras."""

    def run(count, seconds):
        counts.append(count)
        return dataclasses.replace(
            IDLE_TRIAL,
            camera_count=count,
            dropped_count=max(count - true_capacity, 0),
            decoded_fraction=min(true_capacity / count * 1.05, 1),
            decoding_load=min(load_scale * count / max(true_capacity, 1), 1),
        )

    return run


@given(st.integers(0, 300), st.integers(1, MAX_CAMERAS), st.floats(0.2, 1.2))
def test_search_returns_a_sustained_count_within_its_resolution(true_capacity, first, load_scale):
    run = create_model_machine(true_capacity, load_scale, counts := [])
    max_cameras, _ = capacity.find_max_cameras(run(first, 3.0), run)
    expected = min(true_capacity, MAX_CAMERAS)
    assert 0.95 * expected <= max_cameras <= expected
    assert max_cameras in (0, *counts)
    assert len(counts) == len(set(counts)) <= 12


@pytest.mark.parametrize(
    ("changes", "stage"),
    [
        ({"decoding_load": 0.95, "inference_load": 0.3}, "decoding"),
        ({"decoding_load": 0.3, "inference_load": 0.95}, "inference"),
        ({"decoding_load": 0.3, "inference_load": 0.2}, "host"),
    ],
)
def test_limiting_stage_is_the_saturated_one(changes, stage):
    assert dataclasses.replace(IDLE_TRIAL, dropped_count=1, **changes).limiting_stage == stage


def test_server_replays_the_clip_in_a_loop_with_continuous_timestamps(tmp_path, clip):
    with av.open(clip) as container:
        expected = [frame.to_ndarray() for frame in container.decode(video=0)]
    looped = camera_server._LoopedClip(str(clip))
    (path := tmp_path / "received.nut").write_bytes(b"".join(map(looped.get_chunk, range(80))))
    with av.open(path) as container:
        frames = list(container.decode(video=0))
    np.testing.assert_array_equal([frame.to_ndarray() for frame in frames], expected * 2)
    intervals = [b.time - a.time for a, b in itertools.pairwise(frames)]
    np.testing.assert_allclose(intervals, 0.1, atol=1e-3)


def test_bench_cameras_reports_the_whole_pipeline(bundle, clip, monkeypatch):
    policy = dataclasses.replace(capacity.POLICY, warm_up_s=0.2, max_latency_s=5.0)
    monkeypatch.setattr(capacity, "POLICY", dataclasses.replace(policy, min_decoded_fraction=0.5))
    monkeypatch.setattr(capacity, "MAX_CAMERAS", 3)
    monkeypatch.setattr("edgevid.runtime.feeds.MAX_WAIT_S", 5.0)
    with edgevid.load(bundle, "cpu", threads=1) as model:
        result = edgevid.bench.benchmark_cameras(model, 3, clip, seconds=2)
    assert (result.decoder, result.cameras, result.source) == ("software", 3, str(clip))
    assert result.source_fps == pytest.approx(3 * 10, rel=0.3)
    assert result.key_frames + result.dropped == pytest.approx(3 * 2 * 4, rel=0.3)
    assert result.max_cameras == 3 or result.dropped
    assert 0 < result.latency_ms["p50"] <= result.latency_ms["p99"]
    assert 0 < result.cpu_load < 1.05 and result.memory_mb > 0


def test_bench_cameras_rejects_invalid_arguments(bundle, tmp_path):
    assert_refused(run_cli("bench", bundle, "--cameras", 0), "cameras", MAX_CAMERAS)
    assert_refused(run_cli("bench", bundle, "--cameras", 2, "--source", tmp_path), "video file")


def test_software_decoder_gives_the_default_results_and_is_reported(bundle, clip):
    arguments = "run", bundle, clip, "--json", "--device", "cpu"
    expected = json_lines(run_cli(*arguments))
    assert json_lines(run_cli(*arguments, "--decoder", "software")) == expected != []
    options = "--json", "--device", "cpu", "--seconds", 0, "--source", clip
    (report,) = json_lines(run_cli("bench", bundle, *options))
    assert (report["decoder"], report["max_cameras"]) == ("software", None)


@pytest.mark.parametrize("command", ["run", "bench"])
def test_nvdec_without_a_gpu_is_an_error_that_names_the_remedy(bundle, clip, command):
    source = [clip] if command == "run" else ["--source", clip]
    result = run_cli(command, bundle, *source, "--device", "cpu", "--decoder", "nvdec")
    assert_refused(result, "nvdec", "not on an NVIDIA GPU", "--decoder software")


def test_camera_rejects_an_unknown_decoder(clip):
    assert edgevid.Camera(clip, decoder="nvdec").decoder == "nvdec"
    with pytest.raises(edgevid.UsageError, match="choose from auto, software, nvdec"):
        edgevid.Camera(clip, decoder="cuda")


@pytest.mark.skipif(sys.platform != "linux", reason="GStreamer children run only on Linux")
@pytest.mark.parametrize("argument", ["gstreamer_decoder_child.py", "camera_server"])
def test_cpu_time_includes_only_running_decoder_children(argument):
    code = "import time\nwhile time.process_time() < 0.3: pass\nprint(flush=True); input()"
    before = get_cpu_seconds() - time.process_time()
    command = [sys.executable, "-c", code, argument]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        child_seconds = get_cpu_seconds() - time.process_time() - before
        child.communicate(b"\n")
    assert child_seconds == pytest.approx(0.3 if "gstreamer" in argument else 0, abs=0.1)


@pytest.mark.parametrize(
    ("options", "expected"),
    [([], "int8 on edgevid's kernels"), (["--exact"], "fp32 on onnxruntime")],
)
def test_bench_names_what_computes_the_backbone(options, expected):
    path = Path(__file__).parent / "formats/0.1.0/int8-convolutions.edgevid"
    assert expected in run_cli("bench", path, "--device", "cpu", "--seconds", 0, *options).stdout
