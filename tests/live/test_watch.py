"""Several sources through one model, HTTP cameras, and the states that cameras are in."""

import gc
import http.server
import threading
import time
import weakref
from collections import Counter
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import edgevid
from edgevid import Camera
from edgevid.video import live
from edgevid.video.clock import LiveClock
from edgevid.video.decoder import Decoder
from edgevid.video.file import VideoFile
from edgevid.video.picture import Picture
from edgevid.video.sources import cameras_in
from tests.live import probe, rig
from tests.live.probe import made_at, probe_model
from tests.live.rig import Follower, Relay, wait_until
from tests.support import json_lines, moving_frames, run_cli
from tests.video.tools import encode, ffmpeg


@pytest.fixture(scope="module")
def model(bundle):
    return edgevid.load(bundle, "cpu", threads=1)


def recording(path, first_s, count=30):
    """Bar codes at 10 fps, so that every frame is one of the probe's key frames."""
    grey = np.stack([probe.bars(first_s + index / 10) for index in range(count)])
    return encode(grey[..., None].repeat(3, axis=3), path)


@pytest.mark.parametrize("fps", [8, 40])
def test_http_mjpeg_is_timed_by_the_real_clock(fps):
    with rig.MjpegCamera(fps) as camera, Follower(probe_model().watch(camera.url)) as follower:
        (_, early), (_, late) = (follower.first(lambda p, t=t: p.time > t) for t in (0.5, 2))
    # FFmpeg says 25 fps, whatever is sent.
    assert late.time - early.time == pytest.approx(made_at(late)[-1] - made_at(early)[-1], abs=0.2)


def test_a_slow_loop_gets_a_fresh_prediction(mjpeg):
    with probe_model().watch(mjpeg.url) as watch:
        next(watch)
        time.sleep(1.5)
        prediction = next(watch)
        assert probe.now() - made_at(prediction)[-1] < 0.8
    assert not prediction.ready  # more than a window was missed


def test_a_refused_login_is_not_retried_at_once(mjpeg, caplog):
    with Relay(mjpeg.port) as relay:
        wrong = f"http://{rig.USER}:wrong@{rig.HOST}:{relay.port}/"
        with Follower(probe_model().watch(wrong, mjpeg.url)) as follower:
            follower.first(lambda p: p.time > 1.5)
    assert "refused the login" in caplog.text
    assert 1 <= relay.accepted <= 4  # one attempt, in which FFmpeg asks with and without the login


def test_a_lost_camera_is_retried_ever_less_often(refusing, monkeypatch):
    attempts, connect = [], live.connect
    monkeypatch.setattr(
        live, "connect", lambda *a: attempts.append(time.monotonic()) or connect(*a)
    )
    with probe_model().watch(refusing, refusing):
        wait_until(lambda: len(attempts) >= 8)
    assert attempts[7] - attempts[0] > 1.5


def test_a_lost_connections_decoder_is_freed_without_the_garbage_collector(mjpeg, monkeypatch):
    decoders, initialize = [], Decoder.__init__

    def track_decoder(decoder, *arguments, **options):
        decoders.append(weakref.ref(decoder))
        initialize(decoder, *arguments, **options)

    monkeypatch.setattr(Decoder, "__init__", track_decoder)
    gc.disable()
    try:
        with Relay(mjpeg.port) as relay:
            url = mjpeg.url.replace(str(mjpeg.port), str(relay.port))
            with Follower(probe_model().watch(url)) as follower:
                follower.first(lambda p: True)
                relay.cut()
                wait_until(
                    lambda: any(stats.reconnects for stats in follower.watch.stats().values())
                )
                assert [alive() is not None for alive in decoders] == [False, True]
        assert decoders[1]() is None
    finally:
        gc.enable()


def test_a_recording_on_a_web_server_is_not_taken_for_a_camera(tmp_path):
    recording(tmp_path / "a.mkv", 0)
    ffmpeg("-i {} -c copy {}", tmp_path / "a.mkv", tmp_path / "a.m3u8")
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer((rig.HOST, 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            for name, words in {"a.mkv": "Download", "a.m3u8": "segments"}.items():
                with pytest.raises(edgevid.VideoError, match=words):
                    next(probe_model().watch(f"http://{rig.HOST}:{server.server_port}/{name}"))
        finally:
            server.shutdown()


@pytest.mark.parametrize("batches", [False, True])
def test_files_lose_no_key_frame_and_are_batched_only_where_it_pays(tmp_path, batches):
    paths = [recording(tmp_path / f"{i}.mp4", 10 * i, 10 + i) for i in range(3)] * 4
    cameras = [Camera(path, str(index)) for index, path in enumerate(paths)]
    model = probe_model(0.002, batches)
    predictions = list(watch := model.watch(cameras))
    for index in range(len(paths)):
        times = 10 * (index % 3) + np.arange(10 + index % 3) / 10
        windows = [made_at(p) for p in predictions if p.source == str(index)]
        expected = [times[np.maximum(np.arange(i - 7, i + 1), 0)] for i in range(len(times))]
        np.testing.assert_allclose(windows, expected, atol=1e-6)
    assert max(model.engine.batch_sizes) == (8 if batches else 1)
    assert {stats.dropped for stats in watch.stats().values()} == {0}


def test_cameras_that_are_due_together_share_a_batch_and_a_file_beside_them_is_whole(
    mjpeg, tmp_path
):
    model, file = probe_model(0.15, batches=True), recording(tmp_path / "a.mp4", 500, 12)
    with Follower(model.watch([mjpeg.url] * 3, Camera(file, "file"))) as follower:
        follower.first(lambda p: p.source == "file" and p.time > 1.05)
        names = list(follower.watch.stats())
    assert 4 in model.engine.batch_sizes
    assert [p.time for _, p in follower.seen if p.source == "file"] == [i / 10 for i in range(12)]
    assert [name[-3:] for name in names] == ["deo", " #2", " #3", "ile"]


def test_overloaded_cameras_take_turns(mjpeg):
    cameras = [Camera(mjpeg.url, name) for name in "abc"]
    with Follower(probe_model(0.2).watch(cameras)) as follower:
        wait_until(lambda: len(follower.seen) >= 12)
    assert sorted(p.source for _, p in follower.seen[6:12]) == list("aabbcc")


def test_a_bad_file_among_several_ends_alone_and_is_reported(model, clip, tmp_path):
    (bad := tmp_path / "bad.mp4").write_bytes(b"no video" * 100)
    seen = []
    with pytest.raises(edgevid.VideoError, match=r"bad\.mp4 is not a video"):
        seen.extend(model.watch(bad, clip))
    assert len(seen) == 16
    with pytest.raises(edgevid.VideoError, match="does not exist"):
        model.watch(clip, tmp_path / "typo.mp4")


def test_a_file_of_cameras_gives_each_its_name_region_and_mirroring(model, bundle, tmp_path):
    frames = moving_frames(20, 96, 160)
    encode(frames, tmp_path / "hall.mkv", "-c:v ffv1 -pix_fmt bgr0")
    text = """
        [[camera]]
        name = "left"
        url = "hall.mkv"
        region = [0, 0.25, 0.5, 1]
        [[Camera]]
        Name = "mirror"
        URL = "hall.mkv"
        region = [0.5, 0, 1, 1]
        mirror = true
    """
    (tmp_path / "Site.TOML").write_text(text, "utf-8-sig", newline="\r\n")
    lines = json_lines(run_cli("run", bundle, tmp_path / "Site.TOML", "--json"))
    for name, view in {"left": frames[:, 24:, :80], "mirror": frames[:, :, :79:-1]}.items():
        stream = model.stream("rgb")
        pushed = [p.logits for i, f in enumerate(view) if (p := stream.push(f, time=i / 10))]
        watched = [line["logits"] for line in lines if line["source"] == name]
        np.testing.assert_allclose(watched, pushed, atol=1e-4)


def test_the_commands_options_hold_for_a_files_cameras_that_set_none_of_their_own(tmp_path):
    text = "[[camera]]\nurl = 0\n[[camera]]\nurl = 1\nMirror = false\ntimeout = 1"
    (tmp_path / "site.toml").write_text(text)
    cameras = cameras_in([tmp_path / "site.toml"], mirror=True, timeout=9)
    assert [(camera.mirror, camera.timeout) for camera in cameras] == [(True, 9), (False, 1)]


def test_two_views_of_one_source_can_be_told_apart(model, clip):
    halves = [Camera(clip, region=(left, 0, left + 0.5, 1)) for left in (0, 0.5)]
    watch = model.watch(halves, halves[0])
    assert Counter(p.source for p in watch) == {str(clip): 32, f"{clip} #2": 16}
    assert list(watch.stats()) == [str(clip), f"{clip} #2", f"{clip} #3"]


def test_an_address_must_name_its_host():
    for url in ("rtsp://", "RTSP://me:a/b@/live", "http://:8080/video"):
        with pytest.raises(edgevid.UsageError, match="no host"):
            Camera(url)
    for url in ("udp://:5000", "rtsp://:pw@door/", "rtsp://[::1]:554", "rtsp://me:a@#b@door/c"):
        assert Camera(url).kind == "stream"


@given(
    edges=st.lists(st.floats(0, 1), min_size=2, max_size=2, unique=True), width=st.integers(1, 40)
)
def test_a_region_keeps_colour_under_the_same_pixels(edges, width):
    left, right = sorted(edges)
    luma = np.tile(np.arange(width, dtype=np.uint8), (4, 1))
    picture = Picture((luma, luma[::2, ::2], luma[::2, ::2]))
    y, u, _ = Camera("a", region=(left, 0, right, 1)).view(picture).planes
    np.testing.assert_array_equal(y[::2, ::2], u)
    assert abs(int(y[0, 0]) - left * width) <= 2 and abs(y[0, -1] + 1 - right * width) <= 3


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", r"\[\[camera\]\]"),
        ("[camera]\nurl = 'a'", r"\[\[camera\]\]"),
        ("[[camera]]\nurl = rtsp://a", "line 2"),
        ("[[camera]]\nname = 'a'", "camera 1.*no url"),
        ("[[camera]]\nurl = 'a'\nmiror = true", "miror.*mirror"),
        ("[[camera]]\nurl = 'a'\nmirror = 'false'", "mirror"),
        ("[[camera]]\nurl = 'a'\nregion = [0, 0, 640, 480]", "shares"),
        ("[[camera]]\nurl = 'a'\nregion = [0.5, 0, 0.5, 1]", "shares"),
        ("[[camera]]\nurl = 'a'\nfps = 0", "fps"),
        ("[[camera]]\nurl = 1.5", "float"),
        ("[[camera]]\nurl = 'vidéo.mp4'", "url.*UTF-8"),
        ("[[camera]]\nurl = 'a'\nname = 'x'\n" * 2, "camera 2.*own name"),
    ],
)
def test_a_bad_file_of_cameras_is_refused(model, tmp_path, text, words):
    (tmp_path / "site.toml").write_text(text, "cp1252")
    with pytest.raises(edgevid.UsageError, match=f"site.toml.*{words}"):
        model.watch(tmp_path / "site.toml")


@given(
    pace=st.sampled_from([None, 0, 0.2, 21 / 25, 1, 30 / 25, 1000]),
    delays=st.lists(st.floats(0, 0.3), min_size=100, max_size=100),
    jump=st.sampled_from([0, -500, 500]),
)
def test_any_stamps_give_times_within_a_second_of_the_real_clock(pace, delays, jump):
    made = np.arange(100) / 10
    arrivals = np.maximum.accumulate(50 + made + delays)
    stamps = [None] * 100 if pace is None else made * pace + jump * (made > 5)
    clock = LiveClock()
    times = np.array([clock.time(*pair) for pair in zip(stamps, arrivals, strict=True)])
    assert (np.diff(times) >= 0).all()
    assert (times <= arrivals + 1e-6).all() and (times >= arrivals - 1 - 1e-6).all()


def test_good_stamps_keep_their_spacing_through_network_jitter():
    made = np.arange(200) / 25
    arrivals = np.ceil(made / 0.2 - 1e-9) * 0.2 + 7  # in bursts of five
    clock = LiveClock()
    times = [clock.time(*pair) for pair in zip(made, arrivals, strict=True)]
    np.testing.assert_allclose(np.diff(times), 0.04, atol=1e-9)


def states_of(model, frames, layout="rgb"):
    """The state after each frame, at 4 a second."""
    stream = model.stream(layout, name="door")
    return [stream.push(f, time=i / 4) and stream.stats().state for i, f in enumerate(frames)]


def test_dark_and_frozen_pictures_are_states_that_are_logged_once(model, caplog):
    caplog.set_level("INFO")
    moving = list(moving_frames(4))
    night = list(np.random.default_rng(0).integers(0, 20, (12, 90, 160, 3), np.uint8))
    states = states_of(model, moving + night + moving + [moving[0]] * 24 + moving[1:])
    assert states == ["ok"] * 11 + ["dark"] * 5 + ["ok"] * 24 + ["frozen"] * 4 + ["ok"] * 3
    assert [(r.camera, r.state, r.levelname) for r in caplog.records] == [
        ("door", "dark", "WARNING"),
        ("door", "ok", "INFO"),
        ("door", "frozen", "WARNING"),
        ("door", "ok", "INFO"),
    ]


def test_a_quiet_dim_or_repeating_scene_is_ok(model):
    rng, scene = np.random.default_rng(0), moving_frames(1)[0]
    quiet = [scene + rng.integers(0, 2, scene.shape, np.uint8) for _ in range(40)]
    red_light = [frame * np.uint8([1, 0, 0]) for frame in quiet]
    for frames in (quiet, red_light, list(moving_frames(4)) * 10):
        assert set(states_of(model, frames)) == {"ok"}


def test_video_black_is_dark_though_its_level_is_not_zero(model):
    black = np.full((6, 4), 128, np.uint8)
    black[:4] = 30
    assert states_of(model, [black] * 10, "nv12")[-1] == "dark"


def test_a_still_picture_is_frozen_even_when_encoded_again_and_again(model, tmp_path):
    still = moving_frames(1).repeat(250, axis=0)
    path = encode(still, tmp_path / "a.mp4", "-pix_fmt yuv420p -tune zerolatency -g 20")
    with VideoFile(path) as video:
        assert len({frame.picture().planes[0].tobytes() for frame in video}) > 1
    list(watch := model.watch(path))
    assert watch.stats()[str(path)].state == "frozen"


@pytest.mark.slow
def test_an_empty_room_on_a_real_camera_is_ok(model, shared, caplog):
    assert len(list(model.watch(shared / "data/streams/one-by-one-person-detection.mp4"))) == 558
    assert not caplog.records


def test_a_stream_that_gets_no_frames_is_lost(model, monkeypatch):
    stream, frames = model.stream("rgb"), moving_frames(2)
    stream.push(frames[0])
    later = time.monotonic() + 6
    monkeypatch.setattr(time, "monotonic", lambda: later)
    assert stream.stats().state == "lost"
    stream.push(frames[1])
    assert stream.stats().state == "ok"


def test_a_live_camera_goes_dark_and_recovers(mjpeg):
    with Follower(probe_model().watch(mjpeg.url)) as follower:
        paint, mjpeg.paint = mjpeg.paint, lambda: 0 * probe.bars(0)
        wait_until(lambda: follower.states() == ["dark"])
        mjpeg.paint = paint
        wait_until(lambda: follower.states() == ["ok"])
