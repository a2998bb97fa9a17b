"""Real RTSP cameras, and what goes wrong with them. Ages are from the making of a frame."""

import contextlib
import ssl
import time

import numpy as np
import pytest

import edgevid
from edgevid import Camera
from edgevid.video.decoder import Decoder
from tests.live import rig
from tests.live.probe import made_at, now, probe_model
from tests.live.rig import Follower, Publisher, Relay, wait_until
from tests.support import missing


@pytest.mark.parametrize("codec", ["libx264", "libx265"])
def test_a_window_holds_frames_at_the_models_spacing(server, codec):
    with Publisher(server, "a", codec), Follower(probe_model().watch(server.url("a"))) as follower:
        when, prediction = follower.first(lambda p: p.time > 2)
        assert follower.states() == ["ok"]
    assert follower.seen[0][1].time == 0
    assert prediction.ready
    assert np.ptp(made_at(prediction)) == pytest.approx(0.7, abs=0.2)
    assert when - made_at(prediction)[-1] < 1


@pytest.mark.slow
def test_time_follows_the_real_clock_when_the_cameras_stamps_do_not(server):
    model = probe_model()
    with (
        Publisher(server, "a", fps=21, stamped_fps=25),
        Follower(model.watch(server.url("a"))) as f,
    ):
        (_, early), (_, late) = f.first(lambda p: p.time > 2), f.first(lambda p: p.time > 7)
    # By the stamps, the 5 s between them would be 4.2 s.
    assert late.time - early.time == pytest.approx(made_at(late)[-1] - made_at(early)[-1], abs=0.3)


@contextlib.contextmanager
def publisher_killed(server, publisher, relay):
    publisher.close()
    yield
    publisher.start()


@contextlib.contextmanager
def server_restarted(server, publisher, relay):
    server.kill()
    yield
    publisher.close()
    server.start()
    publisher.start()


@contextlib.contextmanager
def stream_stalled(server, publisher, relay):
    publisher.stall()
    yield
    publisher.resume()


@contextlib.contextmanager
def port_silent(server, publisher, relay):
    relay.mute, before = True, relay.accepted
    yield
    wait_until(lambda: relay.accepted > before)  # the worst moment: an attempt has just begun
    relay.mute = False


@pytest.mark.parametrize(
    "fault",
    [
        publisher_killed,
        *(
            pytest.param(fault, marks=pytest.mark.slow)
            for fault in (server_restarted, stream_stalled, port_silent)
        ),
    ],
)
def test_predictions_are_back_within_five_seconds_and_never_mix_connections(server, fault, caplog):
    caplog.set_level("INFO")
    # The window outlasts the outage, so only the reconnect itself can empty the queue.
    model = probe_model(window=30)
    with Publisher(server, "a") as publisher, Relay(server.port) as relay:
        camera = Camera(rig.rtsp_url(relay.port, "a"), "door")
        with Follower(model.watch(camera, rate=10)) as follower:
            follower.first(lambda p: p.time > 0.5)
            with fault(server, publisher, relay):
                wait_until(lambda: follower.states() == ["lost"], 6)
                time.sleep(0.2)
                before = len(follower.seen)
            back = now()
            when, _ = follower.first(lambda p: made_at(p)[-1] > back)
            stats = follower.watch.stats()["door"]

    assert when - back < 5
    assert (stats.state, stats.reconnects) == ("ok", 1)
    last_before = made_at(follower.seen[before - 1][1])[-1]
    assert all(made_at(p).min() > last_before and not p.ready for _, p in follower.seen[before:])
    times = [p.time for _, p in follower.seen]
    assert times == sorted(times)
    assert [r.state for r in caplog.records if hasattr(r, "state")] == ["ok", "lost", "ok"]


@pytest.mark.slow
def test_a_slow_model_drops_frames_and_stays_fresh(server):
    model = probe_model(seconds=0.35)
    with Publisher(server, "a"), Follower(model.watch(server.url("a"))) as follower:
        follower.first(lambda p: p.time > 4)
        (stats,) = follower.watch.stats().values()
    # A queue would be 3 s long by now.
    assert max(when - made_at(p)[-1] for when, p in follower.seen[2:]) < 1 + 0.35
    assert stats.state == "overloaded"
    assert stats.dropped > 2 * stats.key_frames - 4
    assert stats.dropped + stats.key_frames == pytest.approx(follower.seen[-1][1].time * 10, abs=9)
    assert stats.latency_ms > 350 > 1000 / stats.fps - 100


@pytest.mark.slow
def test_a_slow_decoder_jumps_ahead_and_stays_fresh(server, monkeypatch):
    decode = Decoder.decode
    monkeypatch.setattr(Decoder, "decode", lambda *given: time.sleep(0.1) or decode(*given))
    with Publisher(server, "a"), Follower(probe_model().watch(server.url("a"))) as follower:
        follower.first(lambda p: p.time > 5)
        (stats,) = follower.watch.stats().values()
    # Decoding every frame, at half the camera's rate, would be 5 s behind by now.
    assert max(when - made_at(p)[-1] for when, p in follower.seen[2:]) < 1.2
    assert stats.dropped > 5


@pytest.mark.slow
def test_dead_cameras_delay_no_other(server, refusing, silent):
    sources = [refusing, rig.rtsp_url(silent, "a"), server.url("nobody"), server.url("a")]
    with Publisher(server, "a"), Follower(probe_model().watch(sources)) as follower:
        follower.first(lambda p: p.time > 3.5)  # past the silent one's first timeout
        assert follower.states() == ["lost", "lost", "lost", "ok"]
    assert np.diff([when for when, _ in follower.seen]).max() < 1


def test_one_of_several_cameras_may_come_late(server):
    sources = [Camera(server.url(name), name) for name in "ab"]
    with Follower(probe_model().watch(sources)) as follower:
        time.sleep(0.5)
        with Publisher(server, "b"):
            _, prediction = follower.first(lambda p: True)
    assert (prediction.source, prediction.time) == ("b", 0)


@pytest.mark.parametrize(
    ("path", "password", "words"),
    [("nobody", rig.PASSWORD, "404 Not Found"), ("a", "wrong", "refused the login")],
)
def test_a_single_camera_that_the_server_does_not_give_is_an_error(server, path, password, words):
    with Publisher(server, "a"), pytest.raises(edgevid.VideoError, match=words):
        next(probe_model().watch(Camera(server.url(path, password), timeout=8)))


def test_a_single_camera_that_was_never_there_is_an_error(refusing, silent):
    with pytest.raises(edgevid.VideoError, match="Connection refused"):
        next(probe_model().watch(refusing))
    for url in (rig.rtsp_url(silent, "a"), f"http://{rig.HOST}:{silent}/video"):
        with pytest.raises(edgevid.VideoError, match="timed out"):
            next(probe_model().watch(Camera(url, timeout=0.3)))


def test_a_password_works_as_people_paste_it(server):
    url = f"rtsp://{rig.USER}:{rig.PASSWORD}@{rig.HOST}:{server.port}/a"
    with Publisher(server, "a"), probe_model().watch(url) as watch:
        assert next(watch).source == f"rtsp://{rig.USER}:***@{rig.HOST}:{server.port}/a"


def test_a_camera_behind_tls_must_be_trusted_unless_that_is_turned_off(tmp_path, monkeypatch):
    if not rig.MEDIAMTX:
        missing("mediamtx is not installed; see .ci/install-for-cameras")
    certificate, key = rig.certify(tmp_path)
    with contextlib.ExitStack() as stack:
        port = stack.enter_context(rig.reserve_port()).getsockname()[1]
        tls = {"rtspEncryption": "optional", "rtspsAddress": f"{rig.HOST}:{port}"}
        tls |= {"rtspServerCert": str(certificate), "rtspServerKey": str(key)}
        stack.enter_context(Publisher(stack.enter_context(rig.RtspServer(tmp_path, **tls)), "a"))
        web = stack.enter_context(rig.MjpegCamera(certificate=(certificate, key)))
        for url in (rig.rtsp_url(port, "a").replace("rtsp", "rtsps", 1), web.url):
            monkeypatch.delenv("SSL_CERT_FILE", raising=False)
            with pytest.raises(edgevid.VideoError, match="certificate"):
                next(probe_model().watch(Camera(url, timeout=8)))
            assert next(probe_model().watch(Camera(url, timeout=8, verify=False))).time == 0
            monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
            assert next(probe_model().watch(Camera(url, timeout=8))).time == 0


def test_tls_uses_the_distributions_ca_bundle_if_openssl_has_no_default(tmp_path, monkeypatch):
    certificate, key = rig.certify(tmp_path)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "absent.pem"))
    assert ssl.get_default_verify_paths().cafile is None  # as on Ubuntu 22.04
    with rig.MjpegCamera(certificate=(certificate, key)) as server:
        camera = Camera(server.url, timeout=8)
        with pytest.raises(edgevid.VideoError, match="certificate"):
            next(probe_model().watch(camera))
        ca_files = str(tmp_path / "other-distribution.crt"), str(certificate)
        monkeypatch.setattr("edgevid.video.connect.SYSTEM_CA_FILES", ca_files)
        with probe_model().watch(camera) as watch:
            assert next(watch).time == 0
