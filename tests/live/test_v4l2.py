"""Attached cameras through FFmpeg's V4L2 demuxer, with `v4l2_shim.c` in place of the driver."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.delivery.stage import decoded, made_at, paint
from tests.events.scripted import FALL
from tests.live import probe, rig
from tests.support import assert_refused, json_lines, missing

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="V4L2 is a Linux API")

ROOT = Path(__file__).parents[2]
BUNDLE = ROOT / "tests/formats/0.1.0/avg.edgevid"
SCENARIO = "-m", "tests.live.v4l2_scenarios"
CLI = "-m", "edgevid"
FPS, FRAME_COUNT = 20, 200
SIZE = f"{probe.WIDTH}x{probe.HEIGHT}"


def encode_yuyv(luma):
    return np.stack([luma, np.full_like(luma, 128)], axis=-1).tobytes()


ENCODERS = {"YUYV": encode_yuyv, "MJPG": rig.jpeg}


class ShimCamera:
    """The shim's control directory. The bar code of frame N reads N seconds."""

    def __init__(self, library, directory, pixel_formats):
        self.directory = directory
        self.address = f"camera:{directory / 'device'}"
        self.environment = os.environ | {
            "LD_PRELOAD": str(library),
            "V4L2_SHIM_DIRECTORY": str(directory),
            # Overwrite freed memory, so that a use after free crashes.
            "GLIBC_TUNABLES": "glibc.malloc.perturb=165:glibc.malloc.tcache_count=0",
        }
        directory.mkdir()
        (directory / "device").touch()
        (directory / "mode").write_text(f"{pixel_formats[0]} {probe.WIDTH} {probe.HEIGHT} {FPS}")
        for fourcc in pixel_formats:
            for index in range(FRAME_COUNT):
                (directory / f"{fourcc}-{index}").write_bytes(ENCODERS[fourcc](paint(FALL, index)))

    def start_python(self, *arguments):
        return subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            cwd=ROOT,
            env=self.environment,
        )

    def run_python(self, *arguments, stop_after_line_count=0):
        """Run to the end, or send SIGTERM after `stop_after_line_count` lines of output."""
        with self.start_python(*arguments) as process:
            try:
                lines = [process.stdout.readline() for _ in range(stop_after_line_count)]
                if lines:
                    process.terminate()
                process.wait(120)
            finally:
                process.kill()
            stdout, stderr = "".join(lines) + process.stdout.read(), process.stderr.read()
        return subprocess.CompletedProcess(arguments, process.returncode, stdout, stderr)

    def run_scenario(self, *arguments):
        (result,) = json_lines(self.run_python(*SCENARIO, *arguments))
        assert "use-after-close" not in self.read_log()
        return result

    def read_log(self):
        return (self.directory / "log").read_text().splitlines()


@pytest.fixture(scope="module")
def shim_library(tmp_path_factory):
    if not (compiler := shutil.which("cc")):
        missing("the V4L2 shim needs a C compiler")
    library = tmp_path_factory.mktemp("v4l2") / "v4l2_shim.so"
    source = Path(__file__).with_name("v4l2_shim.c")
    subprocess.run([compiler, "-shared", "-fPIC", "-pthread", "-o", library, source], check=True)
    return library


@pytest.fixture
def create_camera(shim_library, tmp_path):
    """The camera supports `pixel_formats`, and is set to the first."""
    return lambda *pixel_formats: ShimCamera(shim_library, tmp_path / "camera", pixel_formats)


def compute_index_steps(frame_indices):
    return np.diff(np.round(frame_indices).astype(int)) % FRAME_COUNT


@pytest.mark.parametrize(
    ("pixel_formats", "expected_format"),
    [(["YUYV"], "YUYV"), (["MJPG"], "MJPG"), (["MJPG", "YUYV"], "MJPG")],
)
def test_camera_delivers_frames_at_its_size_and_prefers_mjpeg(
    create_camera, pixel_formats, expected_format
):
    camera = create_camera(*pixel_formats)
    frame_indices = camera.run_scenario("read_window")
    # The window spans 14 frames at FPS, or fewer distinct frames on a loaded machine.
    assert 0 < compute_index_steps(frame_indices).sum() <= FPS
    assert camera.read_log() == [f"format {expected_format} {SIZE}", f"streaming {expected_format}"]


def test_size_and_fps_reach_the_driver(create_camera):
    camera = create_camera("MJPG")
    camera.run_scenario("read_window", json.dumps({"size": [640, 480], "fps": 15}))
    assert camera.read_log() == ["format MJPG 640x480", "rate 15/1", "streaming MJPG"]


@pytest.mark.parametrize(
    ("pixel_format", "interruption", "consumer", "expected_cause"),
    [
        ("YUYV", "stop", "slow", None),
        ("MJPG", "stop", "slow", None),
        ("YUYV", "unplugged", "slow", "No such device"),
        ("MJPG", "unplugged", "slow", "No such device"),
        ("YUYV", "unplugged", "fast", "No such device"),
        ("YUYV", "stalled", "fast", "timed out"),
    ],
)
def test_packets_stay_valid_after_the_device_closes(
    create_camera, pixel_format, interruption, consumer, expected_cause
):
    causes = create_camera(pixel_format).run_scenario("interrupt_capture", interruption, consumer)
    if expected_cause:
        assert expected_cause in causes[0]
    else:
        assert causes == []


def test_device_closes_cleanly_before_its_first_read(create_camera):
    assert create_camera("YUYV").run_scenario("close_without_reading") == "rawvideo"


def test_run_prints_predictions_until_sigterm(create_camera):
    camera = create_camera("MJPG")
    result = camera.run_python(
        *CLI, "run", BUNDLE, camera.address, "--json", stop_after_line_count=3
    )
    assert result.returncode == 128 + signal.SIGTERM, result.stderr
    predictions = [json.loads(line) for line in result.stdout.splitlines()]
    assert {prediction["source"] for prediction in predictions} == {camera.address}
    assert predictions[0]["time"] < predictions[1]["time"] < predictions[2]["time"]


@pytest.mark.parametrize(
    ("control_file", "expected_words"),
    [("busy", ["busy", "Close the program"]), ("unplugged", ["No such device", "is a camera"])],
)
def test_run_reports_the_drivers_error(create_camera, control_file, expected_words):
    camera = create_camera("MJPG")
    (camera.directory / control_file).touch()
    assert_refused(camera.run_python(*CLI, "run", BUNDLE, camera.address), *expected_words)


@pytest.mark.parametrize("pixel_format", ENCODERS)
def test_record_saves_consecutive_frames(create_camera, tmp_path, pixel_format):
    camera = create_camera(pixel_format)
    options = "--label", "wave", "--takes", 1, "--background", 0, "--seconds", 1.5, "--pause", 0
    result = camera.run_python(*CLI, "record", tmp_path / "data", camera.address, *options)
    assert result.returncode == 0, result.stderr
    (clip_path,) = (tmp_path / "data/wave").rglob("*.mp4")
    assert set(compute_index_steps(made_at(decoded(clip_path)[1]))) == {1}


@pytest.mark.parametrize("pixel_format", ENCODERS)
def test_run_saves_event_clip_with_consecutive_frames(create_camera, tmp_path, pixel_format):
    camera = create_camera(pixel_format)
    options = "--events", "--json", "--threshold", 0.01, "--clips", tmp_path / "clips"
    result = camera.run_python(
        *CLI, "run", BUNDLE, camera.address, *options, stop_after_line_count=1
    )
    assert result.returncode == 128 + signal.SIGTERM, result.stderr
    event = json.loads(result.stdout.splitlines()[0])
    (clip_path,) = (tmp_path / "clips").rglob(f"*{event['id']}*.mp4")
    assert set(compute_index_steps(made_at(decoded(clip_path)[1]))) == {1}
