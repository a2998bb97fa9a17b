"""The examples run, and give what the library gives."""

import array
import configparser
import json
import runpy
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace as Fields

import numpy as np
import pytest

import edgevid
from edgevid.video.sources import read_cameras
from tests.events.scripted import FALL, IDLE, frame, scripted_model
from tests.support import json_lines, missing, moving_frames, run_cli

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
FRAMES = moving_frames(24)
GREY = FRAMES[..., :1]
YUYV = FRAMES[..., :2]


@pytest.mark.parametrize("name", ["opencv_loop.py", "asyncio_app.py"])
def test_a_script_labels_a_file_as_watch_does(bundle, clip, name):
    output = subprocess.check_output([sys.executable, EXAMPLES / name, bundle, clip], text=True)
    expected = [[f"{p.time:.2f}", p.label] for p in edgevid.load(bundle).watch(clip) if p.ready]
    assert [line.split()[:2] for line in output.splitlines()] == expected
    assert len(expected) == 9


def test_the_asyncio_app_ends_on_ctrl_c_while_its_cameras_are_lost(bundle, refusing):
    with subprocess.Popen(
        [sys.executable, EXAMPLES / "asyncio_app.py", bundle, refusing, refusing],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            assert "is lost" in process.stderr.readline()
            process.send_signal(signal.SIGINT)
            assert process.wait(10) == 0
        finally:
            process.kill()


@pytest.fixture
def node(bundle, monkeypatch):
    """The ROS 2 example's node, on stand-ins for rclpy and the messages."""

    class Node:
        def __init__(self, name):
            self.sent, self.errors = [], []

        def declare_parameter(self, name, default):
            return Fields(value=str(bundle))

        def create_publisher(self, kind, topic, depth):
            return Fields(publish=lambda message: self.sent.append(json.loads(message.data)))

        def create_subscription(self, kind, topic, callback, quality):
            self.receive = callback

        def get_logger(self):
            return Fields(error=lambda text, **_: self.errors.append(text))

    for name, module in {
        "rclpy": Fields(),
        "rclpy.executors": Fields(ExternalShutdownException=Exception),
        "rclpy.node": Fields(Node=Node),
        "rclpy.qos": Fields(QoSProfile=Fields, ReliabilityPolicy=Fields(BEST_EFFORT=2)),
        "sensor_msgs.msg": Fields(Image=Fields),
        "std_msgs.msg": Fields(String=Fields),
    }.items():
        monkeypatch.setitem(sys.modules, name, module)
    return runpy.run_path(str(EXAMPLES / "ros2_node.py"))["ActionNode"]()


def image(pixels, encoding, index):
    height, width, _ = pixels.shape
    rows = np.pad(pixels.reshape(height, -1), ((0, 0), (0, 13)), constant_values=255)
    stamp = Fields(sec=1_800_000_000 + index // 10, nanosec=index % 10 * 100_000_000)
    sizes = {"height": height, "width": width, "step": rows.shape[1]}
    data = array.array("B", rows.tobytes())
    return Fields(header=Fields(stamp=stamp), encoding=encoding, data=data, **sizes)


@pytest.mark.parametrize(
    ("encoding", "sent", "layout", "meant"),
    [
        ("rgb8", FRAMES, "rgb", FRAMES),
        ("bgr8", FRAMES[..., ::-1], "rgb", FRAMES),
        ("bgra8", FRAMES[..., [2, 1, 0, 0]], "rgb", FRAMES),
        ("mono8", GREY, "rgb", GREY.repeat(3, axis=3)),
        ("yuv422_yuy2", YUYV, "yuyv", YUYV),
        ("uyvy", YUYV[..., [1, 0]], "yuyv", YUYV),
    ],
)
def test_the_ros_node_uses_the_stamp_encoding_and_step(node, encoding, sent, layout, meant):
    stream, expected = node.model.stream(layout), []
    for index, pixels in enumerate(sent):
        node.receive(image(pixels, encoding, index))
        if (p := stream.push(meant[index], time=index / 10)) and p.ready:
            expected.append([1_800_000_000 + p.time, p.confidence])
    assert len(expected) == 3
    actual = [[message["time"], message["confidence"]] for message in node.sent]
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5)


def test_the_ros_node_publishes_both_ends_of_an_event(node):
    node.model = scripted_model()
    for index, row in enumerate([FALL] * 30 + [IDLE] * 10):
        node.receive(image(frame(row), "rgb8", index))
    events = [event for message in node.sent for event in message["events"]]
    assert [(e["label"], e["end"] is None) for e in events] == [("fall", True), ("fall", False)]


def test_the_ros_node_names_an_encoding_that_it_cannot_read(node):
    node.receive(image(YUYV[0], "16UC1", 0))
    assert "16UC1" in node.errors[0]


def test_systemd_unit_can_access_a_jetsons_gpu_and_argus_socket():
    unit = configparser.ConfigParser(interpolation=None)
    unit.read(EXAMPLES / "edgevid.service")
    service = unit["Service"]
    assert set(service["SupplementaryGroups"].split()) == {"video", "render"}
    assert not service.getboolean("DynamicUser") and not service.getboolean("PrivateTmp")
    assert service["User"] != "root"


def test_systemd_accepts_every_setting_of_the_unit(tmp_path):
    if not shutil.which("systemd-analyze"):
        missing("systemd-analyze is not installed")

    def verify_unit(text):
        (path := tmp_path / "edgevid.service").write_text(text)
        result = subprocess.run(["systemd-analyze", "verify", path], capture_output=True, text=True)
        return [line for line in result.stderr.splitlines() if "edgevid.service" in line]

    text = (EXAMPLES / "edgevid.service").read_text()
    text = text.replace("/opt/edgevid/.venv/bin/edgevid", sys.executable)
    assert verify_unit(text) == []
    assert "strictest" in verify_unit(text.replace("=strict", "=strictest"))[0]


def test_the_systemd_units_command_runs(bundle, clip, tmp_path):
    unit = configparser.ConfigParser(interpolation=None)
    unit.read(EXAMPLES / "edgevid.service")
    (tmp_path / unit["Service"]["LoadCredential"].split(":")[0]).write_text(
        f"[[camera]]\nurl = '{clip}'"
    )
    line = unit["Service"]["ExecStart"].replace("${CREDENTIALS_DIRECTORY}", str(tmp_path))
    line = line.replace("${STATE_DIRECTORY}", str(tmp_path)).replace("8080", "0")
    arguments = shlex.split(line.replace("/opt/edgevid/ckpt.edgevid", str(bundle)))[1:]
    events = json_lines(run_cli(*arguments, "--threshold", "0.01"))
    assert {event["end"] is None for event in events} == {True, False}
    assert list((tmp_path / "clips").rglob("*.mp4"))
    assert [camera.kind for camera in read_cameras(EXAMPLES / "cameras.toml")] == [
        "stream",
        "device",
    ]
