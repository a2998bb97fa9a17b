"""How frames reach the GPU, and when the engine captures, waits and batches."""

import threading
import weakref

import numpy as np
import pytest
import torch

import edgevid
from edgevid.runtime.engines.base import Work
from edgevid.runtime.engines.torch_cuda import TorchBackbone
from edgevid.video.device_image import DeviceImage
from edgevid.video.picture import from_array
from tests.gpu import standins
from tests.gpu.models import FRAMES, torch_logits
from tests.gpu.simulator import CAPTURE_INVALIDATED
from tests.support import assert_close, write_video


@pytest.fixture
def load_checkpoint(driver, tiny, monkeypatch):
    if driver:
        standins.patch_torch(monkeypatch, driver)
    return lambda: edgevid.load(tiny().checkpoint, "cuda")


def create_requests(engine, count):
    """One stream per frame, whose window is that frame three times."""
    return [Work(engine.new_state(1), [from_array(f, "rgb")], 0, [0] * 3) for f in FRAMES[:count]]


def test_every_batch_size_is_captured_at_load(simulator, load_checkpoint):
    engine = load_checkpoint().engine
    simulator.calls.clear()
    simulator.interprets = False
    for size in engine.batch_sizes:
        engine.step(create_requests(engine, size))
    assert simulator.calls["cuGraphLaunch"] == len(engine.batch_sizes) == 3
    assert not simulator.calls["cuStreamBeginCapture"]


def test_torch_engine_runs_without_a_graph_if_capture_fails(
    simulator, load_checkpoint, tiny, caplog
):
    simulator.failing["capture"] = CAPTURE_INVALIDATED
    logits = load_checkpoint().predict(FRAMES[:3], "rgb").logits
    assert_close(logits, torch_logits(tiny(), FRAMES[:3]))
    assert "without a CUDA graph" in caplog.text and not simulator.calls["cuGraphLaunch"]


def test_one_invalidated_capture_is_retried_with_another_memory_pool(
    simulator, load_checkpoint, caplog
):
    class FailOnce(dict):
        def get(self, name):
            return self.pop(name, None)

    simulator.failing = FailOnce(capture=CAPTURE_INVALIDATED)
    load_checkpoint()
    assert simulator.calls["cuStreamBeginCapture"] == 4
    assert "without a CUDA graph" not in caplog.text


def test_batch_size_that_does_not_fit_is_left_out(simulator, load_checkpoint, monkeypatch, caplog):
    def bind(backbone, size, real_bind=TorchBackbone.bind):
        if size == 4:
            raise edgevid.DeviceError("CUDA out of memory.")
        return real_bind(backbone, size)

    monkeypatch.setattr(TorchBackbone, "bind", bind)
    assert load_checkpoint().engine.batch_sizes == (1, 2)
    assert "Not using batches of 4. CUDA out of memory." in caplog.text


@pytest.mark.device
def test_steps_survive_device_synchronization_in_another_thread(driver, load_checkpoint, tiny):
    if driver:
        pytest.skip("needs a GPU: the simulated driver has no device-wide synchronization")
    engine, stop, errors = load_checkpoint().engine, threading.Event(), []

    def synchronize_repeatedly():
        try:
            while not stop.is_set():
                torch.cuda.synchronize()
        except RuntimeError as error:
            errors.append(error)

    thread = threading.Thread(target=synchronize_repeatedly)
    thread.start()
    try:
        results = [engine.step(create_requests(engine, count))[-1] for count in (1, 2, 4, 8, 16)]
    finally:
        stop.set()
        thread.join()
    assert not errors
    assert_close(results, [torch_logits(tiny(), FRAMES[[i] * 3]) for i in (0, 1, 3, 7, 15)])


def test_next_batch_is_uploaded_before_the_engine_waits_for_the_current_one(
    simulator, load_checkpoint, tiny
):
    engine = load_checkpoint().engine
    requests = create_requests(engine, 5)
    engine.step(requests[:1])  # uploads the filters
    simulator.call_order.clear()
    results = engine.step(requests)
    upload, launch, wait = "cuMemcpyHtoDAsync", "cuGraphLaunch", "cuEventSynchronize"
    order = [name for name in simulator.call_order if name in (upload, launch, wait)]
    assert order == [*[upload] * 4, launch, upload, wait, launch, wait]
    assert_close(results, [torch_logits(tiny(), FRAMES[[index] * 3]) for index in range(5)])


@pytest.mark.parametrize("is_integrated", [False, True])
def test_unified_memory_needs_no_transfer(simulator, load_checkpoint, tiny, is_integrated):
    simulator.integrated = is_integrated
    model = load_checkpoint()
    model.predict(FRAMES[3:6], "rgb")  # uploads the filters
    simulator.calls.clear()
    assert_close(model.predict(FRAMES[:3], "rgb").logits, torch_logits(tiny(), FRAMES[:3]))
    assert simulator.calls["cuMemcpyHtoDAsync"] == (0 if is_integrated else 3)


@pytest.mark.device
def test_prefetched_image_keeps_its_buffer_until_it_is_dropped(load_checkpoint):
    engine = load_checkpoint().engine
    first, second = (engine.prefetch_image(from_array(frame, "rgb")) for frame in FRAMES[:2])
    np.testing.assert_array_equal(first.read_plane(1), FRAMES[0, :, :, 1])
    address, lease = second.device_planes[0].address, weakref.ref(second.owner)
    assert address != first.device_planes[0].address
    del second
    assert lease() is None
    assert engine.prefetch_image(from_array(FRAMES[2], "rgb")).device_planes[0].address == address
    engine.close()
    with pytest.raises(edgevid.UsageError, match="closed"):
        engine.prefetch_image(from_array(FRAMES[3], "rgb"))


@pytest.mark.device
def test_watch_batches_up_to_the_engine_limit_and_uploads_before_the_step(
    driver, load_checkpoint, tmp_path, monkeypatch
):
    pytest.importorskip("av")
    model, batches = load_checkpoint(), []
    engine, limit = model.engine, 12
    assert engine.max_batch_size == engine.batch_sizes[-1]
    engine.max_batch_size = limit
    if driver:
        driver.interprets = False
    step = engine.step
    monkeypatch.setattr(engine, "step", lambda batch: batches.append(batch) or step(batch))
    write_video(path := tmp_path / "clip.mp4", FRAMES[:2], 1)
    assert len([*model.watch([path] * (limit + 1))]) == 2 * (limit + 1)
    assert max(map(len, batches)) == limit
    assert all(isinstance(request.inputs[0], DeviceImage) for request in batches[0])
