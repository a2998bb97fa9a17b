"""What an app that embeds edgevid relies on: clean ends, its own buffers, and silence."""

import gc
import json
import signal
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import edgevid
from edgevid import Camera
from tests.live import rig
from tests.live.probe import probe_model
from tests.live.rig import Publisher, wait_until
from tests.support import moving_frames

FRAMES = moving_frames(12)

# In a process of its own, where nothing else starts threads or opens files.
CLOSING = """
import gc, os, sys, time, av, edgevid
def count():
    time.sleep(0.1)
    return [len(os.listdir(f"/proc/self/{kind}")) for kind in ("task", "fd")]
gc.disable()
bundle, *sources = sys.stdin.read().split()
edgevid.load(bundle, "cpu", threads=1).close()
before = count()
with edgevid.load(bundle, "cpu", threads=3) as model:
    loaded = count()
    assert loaded[0] > before[0]
    with model.watch(sources) as watch:
        next(p for p in watch if p.source.startswith("rtsp"))
        assert count() > loaded
    assert count() == loaded, "with"
    for prediction in model.watch(sources):
        break
    assert count() == loaded, "break"
    stream, watch = model.stream("rgb"), model.watch(sources)
    next(watch)
assert count() == before, "the model's close"
"""


@pytest.fixture(scope="module")
def model(bundle):
    return edgevid.load(bundle, "cpu", threads=1)


def test_closing_frees_threads_and_sockets_and_nothing_is_printed(bundle, server, clip, refusing):
    with Publisher(server, "a"):
        given = f"{bundle} {server.url('a')} {clip} {refusing}"
        command = [sys.executable, "-c", CLOSING]
        result = subprocess.run(command, input=given, capture_output=True, text=True, timeout=100)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


def test_closing_lets_go_of_the_engine_and_the_rings(clip):
    model = probe_model()
    stream, watch, engine = model.stream("rgb"), model.watch(clip), model.engine
    next(watch)
    held = [weakref.ref(stream.queue.state), weakref.ref(engine)]
    gc.disable()
    try:
        model.close()
        model.close()
        assert engine.closed
        del engine
        assert [alive() for alive in held] == [None, None]
    finally:
        gc.enable()
    assert list(watch) == []
    for use in (
        lambda: stream.push(FRAMES[0]),
        lambda: model.predict(clip),
        lambda: model.watch(clip),
    ):
        with pytest.raises(edgevid.UsageError, match="closed"):
            use()


@pytest.mark.parametrize("use", ["predict", "push", "watch"])
def test_closing_waits_for_an_inference_in_another_thread(clip, use):
    model = probe_model(0.3)
    engine, stream, watch = model.engine, model.stream("rgb"), model.watch(clip)
    uses = {
        "predict": (model.predict, clip),
        "push": (stream.push, FRAMES[0]),
        "watch": (next, watch, None),
    }
    with ThreadPoolExecutor(1) as pool:
        started, result = time.monotonic(), pool.submit(*uses[use])
        wait_until(lambda: engine.batch_sizes)
        model.close()
        assert time.monotonic() - started >= 0.3
    assert engine.closed and result.exception() is None


def test_close_ends_a_wait_from_another_thread_or_a_signal_handler(silent, mjpeg):
    watch = probe_model().watch([Camera(rig.rtsp_url(silent, "a"), timeout=0.5)] * 2)
    threading.Timer(0.1, watch.close).start()
    assert list(watch) == []

    watch = probe_model(0.2).watch(mjpeg.url)
    before = signal.signal(signal.SIGUSR1, lambda *_: watch.close())
    try:
        next(watch)
        threading.Timer(0.3, signal.pthread_kill, [threading.get_ident(), signal.SIGUSR1]).start()
        assert len(list(watch)) < 20
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert not [thread for thread in threading.enumerate() if "edgevid" in thread.name]


def test_the_app_may_overwrite_its_buffer_once_push_returns(model):
    ours, fresh, buffer = model.stream("rgb"), model.stream("rgb"), np.empty_like(FRAMES[0])
    for index, frame in enumerate(FRAMES):
        buffer[:] = frame
        prediction = ours.push(buffer, time=index / 4)
        buffer[:] = 0
        np.testing.assert_array_equal(prediction.logits, fresh.push(frame, time=index / 4).logits)


@pytest.mark.parametrize("time_of_day", [1.8e12, 1.8e18])
def test_unix_time_in_milliseconds_or_nanoseconds_is_an_error(model, time_of_day):
    with pytest.raises(edgevid.FrameError, match="milliseconds or nanoseconds"):
        model.stream("rgb").push(FRAMES[0], time=time_of_day)


@pytest.mark.parametrize("interval", [10, 33, 33e3, 33e6])
def test_consecutive_gaps_give_predictions_and_one_warning(model, interval, caplog, monkeypatch):
    monkeypatch.setattr(time, "monotonic", lambda: 0.0)
    stream = model.stream("rgb")
    assert not any(stream.push(FRAMES[index], time=index * interval).ready for index in range(8))
    assert caplog.text.count("milliseconds or nanoseconds") == 1


def test_real_gaps_and_unix_seconds_give_no_warning(model, monkeypatch, caplog):
    stream = model.stream("rgb")
    for index in range(24):  # clips of two frames, a minute apart
        stream.push(FRAMES[0], time=1.8e9 + index // 2 * 60 + index % 2)
    for index in range(12):  # a camera that really sends a frame a minute
        monkeypatch.setattr(time, "monotonic", lambda index=index: 60.0 * index)
        assert not stream.push(FRAMES[0], time=60 * index).ready
    assert "milliseconds" not in caplog.text


@pytest.mark.parametrize(("end", "status"), [("SIGINT", 130), ("SIGTERM", 143), ("pipe", 0)])
def test_the_command_ends_cleanly(bundle, mjpeg, refusing, end, status):
    command = [sys.executable, "-m", "edgevid", "run", bundle, mjpeg.url, refusing, "--json"]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # as in a terminal
    ) as process:
        try:
            first = json.loads(process.stdout.readline())
            process.stdout.close() if end == "pipe" else process.send_signal(signal.Signals[end])
            assert process.wait(10) == status
        finally:
            process.kill()
        messages = process.stderr.read().splitlines()
    assert first["source"] == f"http://{rig.USER}:***@{rig.HOST}:{mjpeg.port}/video"
    assert all(" is ok." in line or " is lost: " in line for line in filter(None, messages))


def test_pushing_frames_needs_no_decoder(bundle):
    program = (
        "import sys; sys.modules['av'] = None; import edgevid, numpy;"
        "edgevid.load(sys.argv[1], 'cpu').stream('rgb').push(numpy.zeros((8, 8, 3), 'u1'))"
    )
    subprocess.run([sys.executable, "-c", program, bundle], check=True)
