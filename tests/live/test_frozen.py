"""The `frozen` state on inter-coded video, where a static scene repeats its pixels exactly."""

import itertools

import av
import numpy as np
import pytest

from edgevid import Camera
from edgevid.runtime.health import FROZEN_S, FROZEN_WITHOUT_I_FRAME_S, Health
from edgevid.video.picture import from_array
from tests.live import probe
from tests.live.gstreamer import require_gstreamer
from tests.live.probe import probe_model
from tests.live.rig import Follower, wait_until
from tests.live.rtsp_camera import RtspCamera, encode_h264
from tests.support import moving_frames
from tests.video.tools import encode

FPS, GOP_S = 4, 10
SMART_CODEC = f"-c:v libx264 -pix_fmt yuv420p -tune zerolatency -qp 30 -g {GOP_S * FPS}"


def create_static_scene(duration_s, noise_sigma):
    """Return uint8 RGB [duration_s * FPS, 90, 160, 3]."""
    scene = moving_frames(1)
    noise = np.random.default_rng(0).normal(0, noise_sigma, (duration_s * FPS, *scene.shape[1:]))
    return (scene + noise).round().clip(0, 255).astype(np.uint8)


def list_logged_states(path, caplog):
    caplog.set_level("INFO")
    assert list(probe_model(window=2).watch(path))
    return [record.state for record in caplog.records if hasattr(record, "state")]


def measure_longest_repeat_s(path):
    with av.open(str(path)) as container:
        images = [frame.to_ndarray().tobytes() for frame in container.decode(video=0)]
    return max(len(list(run)) for _, run in itertools.groupby(images)) / FPS


def test_noisy_static_scene_with_skipped_p_frames_is_ok(tmp_path, caplog):
    path = encode(create_static_scene(30, noise_sigma=1), tmp_path / "quiet.mp4", SMART_CODEC, FPS)
    assert measure_longest_repeat_s(path) > FROZEN_S + 1
    assert list_logged_states(path, caplog) == []


def test_noiseless_scene_with_skipped_p_frames_is_frozen(tmp_path, caplog):
    path = encode(create_static_scene(30, noise_sigma=0), tmp_path / "still.mp4", SMART_CODEC, FPS)
    assert list_logged_states(path, caplog) == ["frozen"]


def test_frozen_ends_when_i_frames_show_sensor_noise_again(tmp_path, caplog):
    frames = np.concatenate([create_static_scene(20, 0), create_static_scene(50, 1)])
    path = encode(frames, tmp_path / "recovered.mp4", SMART_CODEC, FPS)
    assert list_logged_states(path, caplog) == ["frozen", "ok"]


def test_repeated_frames_without_an_i_frame_are_frozen_after_the_longer_timeout():
    health, image = Health("camera"), from_array(moving_frames(1)[0], "rgb")
    states = []
    for time_s in range(100):
        health.see(image, time_s, has_new_i_frame=time_s == 0)
        states.append(health.state)
    assert states.index("frozen") == FROZEN_WITHOUT_I_FRAME_S == states.count("ok")


@pytest.mark.parametrize(("gop_length", "expected_state"), [(5, "frozen"), (1000, "ok")])
def test_live_camera_is_frozen_only_if_an_i_frame_repeats(monkeypatch, gop_length, expected_state):
    monkeypatch.setattr("edgevid.runtime.health.FROZEN_S", 0.3)
    access_units = encode_h264([probe.bars(1000)] * gop_length, gop_length, qp="30")
    with (
        RtspCamera(access_units, fps=20) as camera,
        Follower(probe_model().watch(Camera(camera.url, timeout=10))) as follower,
    ):
        follower.first(lambda prediction: prediction.time > 1)
        wait_until(lambda: follower.states() == [expected_state])


@pytest.mark.parametrize(("timeout_s", "expected_state"), [(0.3, "frozen"), (1000, "ok")])
def test_pipeline_uses_the_longer_timeout(monkeypatch, timeout_s, expected_state):
    require_gstreamer("videotestsrc")
    monkeypatch.setattr("edgevid.runtime.health.FROZEN_S", 0.3)
    monkeypatch.setattr("edgevid.runtime.health.FROZEN_WITHOUT_I_FRAME_S", timeout_s)
    source = "videotestsrc pattern=white ! video/x-raw,width=64,height=48"
    with Follower(probe_model().watch(Camera(source, timeout=10))) as follower:
        follower.first(lambda prediction: prediction.time > 1)
        wait_until(lambda: follower.states() == [expected_state])
