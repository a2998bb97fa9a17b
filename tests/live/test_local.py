"""GStreamer pipelines, for real, and the selection of attached cameras and their modes."""

import errno
import os
import re
import signal
import sys
from pathlib import Path

import av
import numpy as np
import pytest

import edgevid
from edgevid import Camera
from edgevid.video import cameras, connect
from edgevid.video.gstreamer import REQUIRED_ELEMENTS, description, list_missing_elements
from tests.live.gstreamer import require_gstreamer
from tests.live.probe import Probe, made_at, now, probe_model
from tests.live.rig import Follower, Publisher, wait_until
from tests.video.tools import rgb

BALL = "videotestsrc pattern=ball ! video/x-raw,width=64,height=48"


@pytest.fixture
def gstreamer():
    require_gstreamer("videotestsrc", "rtspsrc", "rtpjpegdepay", "jpegdec")


def children():
    """The arguments of each of this process's GStreamer children, by process id."""
    lists = (path.read_text() for path in Path("/proc/self/task").glob("*/children"))
    found = {int(pid): Path(f"/proc/{pid}/cmdline").read_text() for pid in " ".join(lists).split()}
    return {pid: arguments for pid, arguments in found.items() if "gstreamer" in arguments}


@pytest.mark.parametrize("size", [(322, 242), (1280, 720)])  # BT.601 with padded rows, and BT.709
def test_a_pipeline_gives_its_size_and_colours(gstreamer, monkeypatch, size):
    pictures, step = [], Probe.step
    monkeypatch.setattr(Probe, "step", lambda s, b: pictures.append(b[0].inputs[0]) or step(s, b))
    caps = "video/x-raw,format=BGRx,width={},height={},framerate=5/1".format(*size)
    source = (
        f"videotestsrc pattern=solid-color foreground-color=0xffc82850 ! {caps} ! appsink drop=1"
    )
    with probe_model().watch(source) as watch:
        next(watch)
    assert pictures[0].height == size[1]
    assert pictures[0].width * pictures[0].pixel_aspect == pytest.approx(size[0], abs=1)
    np.testing.assert_allclose(rgb(pictures[0], (4, 4)), np.tile([200, 40, 80], (4, 4, 1)), atol=3)


@pytest.mark.slow
@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_a_pipeline_that_crashes_or_hangs_is_started_again(gstreamer, fault):
    with Follower(probe_model().watch(Camera(f"gst:{BALL}", "ball", timeout=1))) as follower:
        (start, _), (end, _) = (follower.first(lambda p, t=t: p.time > t) for t in (0.1, 1.1))
        assert end - start == pytest.approx(1, abs=0.4)
        (child,) = children()
        os.kill(child, fault)
        wait_until(lambda: follower.watch.stats()["ball"].reconnects)
        assert len(children()) == 1
    assert not children()


def test_a_pipelines_password_is_in_no_childs_arguments(gstreamer, server):
    source = f"rtspsrc location={server.url('a')} latency=0 protocols=tcp ! rtpjpegdepay ! jpegdec"
    with Publisher(server, "a", "mjpeg"), probe_model().watch(source) as watch:
        prediction = next(watch)
        assert now() - made_at(prediction)[-1] < 2
        (arguments,) = children().values()
    assert "Zq9" not in arguments + prediction.source


def test_live_pipeline_is_not_delayed_by_its_latency_setting(gstreamer, server):
    # `latency` is left at rtspsrc's default of 2 s. It never delays the first frame.
    source = f"rtspsrc location={server.url('a')} protocols=tcp ! rtpjpegdepay ! jpegdec"
    with Publisher(server, "a", "mjpeg"), Follower(probe_model().watch(source)) as follower:
        follower.first(lambda prediction: prediction.time > 2, 30)
    assert min(when - made_at(p)[-1] for when, p in follower.seen if p.time > 0.5) < 1


def test_documented_rtsp_pipelines_set_latency_and_transport():
    text = "".join(page.read_text() for page in Path(__file__).parents[2].glob("docs/*.md"))
    properties = re.findall(r"rtspsrc (location=[^!]*)!", text)
    assert properties and all("latency=100 protocols=tcp" in found for found in properties)


def test_list_missing_elements_depends_on_installed_plugins(gstreamer, monkeypatch, tmp_path):
    assert set(REQUIRED_ELEMENTS) == {
        "videoconvert",
        "videoscale",
        "identity",
        "matroskamux",
        "fdsink",
    }
    assert list_missing_elements(["videotestsrc", "nosuchsrc"]) == ["nosuchsrc"]
    monkeypatch.setenv("GST_PLUGIN_SYSTEM_PATH_1_0", str(tmp_path))
    monkeypatch.setenv("GST_REGISTRY_1_0", str(tmp_path / "registry.bin"))
    assert list_missing_elements(["videotestsrc", "bin"]) == ["videotestsrc"]  # `bin` is built in


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("gst:nosuchsrc", 'no element "nosuchsrc"'),
        ("filesrc location=/no/such/file ! jpegdec", "Resource not found"),
        ("videotestsrc pattern=Zq9 user-pw=Zq9 ! queue", r'property "pattern".* to "\*\*\*"'),
    ],
)
def test_a_bad_pipeline_gives_gstreamers_reason(gstreamer, source, words):
    with pytest.raises(edgevid.VideoError, match=words) as caught:
        next(probe_model().watch(Camera(source, "camera")))
    assert "Zq9" not in str(caught.value)


def test_csi_stands_for_jetsons_camera_pipeline():
    assert description(Camera("csi:1", size=(640, 480), fps=60)) == (
        "nvarguscamerasrc sensor-id=1 ! "
        "video/x-raw(memory:NVMM),width=640,height=480,framerate=60/1,format=NV12 ! nvvidconv"
    )


def test_a_pipeline_is_refused_where_it_cannot_run(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(edgevid.UsageError, match="needs Linux"):
        Camera(BALL)


def test_linux_cameras_are_listed_without_their_metadata_nodes(tmp_path, monkeypatch):
    for node, index, name in [(10, 0, "Wrist"), (2, 0, "C920"), (3, 1, "C920")]:
        (folder := tmp_path / f"video{node}").mkdir()
        (folder / "index").write_text(f"{index}\n")
        (folder / "name").write_text(f"{name}\n")
    monkeypatch.setattr(cameras, "SYSFS", tmp_path)
    monkeypatch.setattr(cameras, "DRIVER", "v4l2")
    assert cameras.list_cameras() == ["2: C920", "10: Wrist"]
    assert cameras.device_name(Camera("camera:Wrist")) == "/dev/video10"
    with pytest.raises(edgevid.VideoError, match="2: C920; 10: Wrist"):
        next(probe_model().watch("camera:Door"))


def test_device_without_v4l2_is_rejected_by_its_driver():
    # ENOTTY shows that FFmpeg accepted the options and called the driver. See also test_v4l2.py.
    with pytest.raises(edgevid.VideoError, match=rf"/dev/null.*{os.strerror(errno.ENOTTY)}"):
        next(probe_model().watch("/dev/null"))


@pytest.fixture
def install_driver(mjpeg, monkeypatch):
    """Replace a macOS or Windows demuxer, which this FFmpeg lacks, with one that reads `mjpeg`.

    The demuxer accepts `supported_rates`, or no requested rate if its default is among them.
    FFmpeg itself still parses the other options. Returns the (device, framerate) of each attempt.
    """

    def install(driver, default_rate, supported_rates):
        devices = [
            av.device.DeviceInfo("mic", "Mic", False, ["audio"]),
            av.device.DeviceInfo("usb", "C920", False, ["video"]),
        ]
        monkeypatch.setattr(av.device, "enumerate_input_devices", {driver: devices}.__getitem__)
        for module in (cameras, connect):
            monkeypatch.setattr(module, "DRIVER", driver)
        real_open, attempts = av.open, []

        def open_device(device, mode, format_name, options, container_options, **keywords):
            assert format_name == driver
            attempts.append((device, rate := container_options.pop("framerate", default_rate)))
            if float(rate) not in supported_rates:
                raise av.error.OSError(errno.EIO, os.strerror(errno.EIO))
            return real_open(mjpeg.url, mode, None, options, container_options, **keywords)

        monkeypatch.setattr(av, "open", open_device)
        return attempts

    return install


@pytest.mark.parametrize(
    ("driver", "default_rate", "camera", "expected_attempt"),
    [
        ("avfoundation", "29.97", Camera("0"), ("usb:none", "15")),
        ("avfoundation", "29.97", Camera("0", fps=5), ("usb:none", "5")),
        ("dshow", "5", Camera("camera:C920"), ("video=usb", "5")),
    ],
)
def test_device_opens_at_a_supported_rate(
    install_driver, driver, default_rate, camera, expected_attempt
):
    attempts = install_driver(driver, default_rate, supported_rates=(5, 15))
    with probe_model().watch(camera) as watch:
        assert made_at(next(watch))[-1] == pytest.approx(now(), abs=5)
    assert attempts[-1] == expected_attempt


def test_device_rejects_an_unsupported_requested_rate(install_driver):
    attempts = install_driver("avfoundation", "29.97", supported_rates=(5, 15))
    with pytest.raises(edgevid.VideoError, match=r"Input/output error.*size and fps"):
        next(probe_model().watch(Camera("0", fps=30)))
    assert attempts == [("usb:none", "30")]
