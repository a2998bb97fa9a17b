"""Both GPU engines from `load` to logits, against the torch model."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import edgevid
from edgevid.runtime.engines.base import Work
from edgevid.video.picture import from_array
from tests.gpu.models import FRAMES, torch_logits
from tests.support import assert_close

pytestmark = pytest.mark.device


def padded(indices):
    return [indices[max(len(indices) - age, 0)] for age in (3, 2, 1)]


@pytest.mark.parametrize("head", ["trn", "ret", "lstm"])
def test_a_stream_matches_torch_as_it_fills_wraps_and_resets(load, tiny, head):
    model = load(files := tiny(head))
    on_gpu = ["preprocess", "backbone", "head"][: 2 if head == "lstm" else 3]
    assert (model.engine.device, model.engine.stages_on_gpu) in [
        (d, on_gpu) for d in ("cuda", "jetson")
    ]
    stream, seen, results = model.stream("rgb"), [], []
    for index in range(12):  # three times round the ring, a reset, then a partly filled queue
        if index == 10:
            stream.reset()
            seen = []
        seen.append(index)
        prediction = stream.push(FRAMES[index], time=index)
        results.append((prediction.logits, torch_logits(files, FRAMES[padded(seen)])))
        assert prediction.ready == (len(seen) >= 3)
    actual, expected = np.array(results).swapaxes(0, 1)
    assert_close(actual, expected)
    assert np.abs(np.diff(expected, axis=0)).max(axis=1).min() > 3e-3 * np.abs(expected).max()


def test_one_batch_serves_streams_of_any_layout_and_size(load, tiny):
    engine = load(files := tiny()).engine
    clips = {
        "rgb": FRAMES[:3],
        "bgr": FRAMES[3:6, ::2, ::-1],
        "nv12": FRAMES[6:9, :, :, 0],
        "yuyv": FRAMES[9:12, :10, :, :2],
    }
    states = {layout: engine.new_state(3) for layout in clips}
    batch = [
        Work(states[layout], [from_array(clip[t], layout)], t, [0, 1, 2] if t == 2 else None)
        for t in range(3)
        for layout, clip in clips.items()
    ]
    expected = [torch_logits(files, clip, layout) for layout, clip in clips.items()]
    assert_close(engine.step(batch[:1]) + engine.step(batch[1:]), expected)


def test_a_frame_may_take_a_slot_that_an_earlier_window_in_its_batch_reads(load, tiny):
    engine = load(files := tiny()).engine
    state, windows = engine.new_state(3), [padded(range(t + 1)) for t in range(5)]
    batch = [
        Work(state, [from_array(FRAMES[t], "rgb")], t % 3, [i % 3 for i in window])
        for t, window in enumerate(windows)
    ]
    assert_close(engine.step(batch), [torch_logits(files, FRAMES[window]) for window in windows])
    with pytest.raises(ValueError, match="ring buffer of 3"):
        engine.step([batch[0]._replace(slot=3)])


@pytest.mark.parametrize("head", ["trn", "lstm"])
def test_request_with_no_input_predicts_from_stored_frames(load, tiny, head):
    engine = load(files := tiny(head)).engine
    state, windows = engine.new_state(2), [[0, 1, 1], [1, 0, 0]]
    batch = [Work(state, [from_array(FRAMES[slot], "rgb")], slot, None) for slot in range(2)]
    batch += [Work(state, (), 1, window) for window in windows]
    expected = [torch_logits(files, FRAMES[window]) for window in windows]
    assert_close(engine.step(batch) + engine.step(batch[-1:]), [*expected, expected[-1]])


def test_two_threads_share_a_model(load, tiny):
    model = load(files := tiny())

    def follow(first):
        stream = model.stream("rgb")
        pushed = [stream.push(FRAMES[first + t], time=t).logits for t in range(4)]
        return pushed[-1], model.predict(FRAMES[first : first + 3], "rgb").logits

    with ThreadPoolExecutor(2) as pool:
        for first, (streamed, whole) in zip((0, 8), pool.map(follow, (0, 8)), strict=True):
            assert_close(streamed, torch_logits(files, FRAMES[first + 1 : first + 4]))
            assert_close(whole, torch_logits(files, FRAMES[first : first + 3]))


class ByInterface:
    def __init__(self, tensor, **changes):
        self.tensor = tensor
        self.__cuda_array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": tuple(tensor.shape),
            "strides": tensor.stride(),
            "data": (tensor.data_ptr(), False),
            "stream": 1,
            **changes,
        }


class ByDlpack:
    """A CPU tensor's own capsule, said to be on the GPU."""

    def __init__(self, tensor):
        self.tensor, self.dtype = tensor, tensor.dtype

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, stream):
        assert stream > 2  # the engine's own, which the producer is to make wait
        return self.tensor.__dlpack__()


@pytest.mark.parametrize("protocol", ["interface", "dlpack"])
def test_frames_on_the_gpu_are_read_where_they_lie(load, tiny, driver, torch_device, protocol):
    model = load(files := tiny())
    planar = torch.tensor(FRAMES[:3].transpose(0, 3, 1, 2).copy(), device=torch_device)
    wrap = ByInterface if protocol == "interface" else ByDlpack if driver else lambda frame: frame
    stream = model.stream("bgr")
    if driver:
        with pytest.raises(edgevid.FrameError, match="not in the memory"):
            stream.push(wrap(planar[0].permute(1, 2, 0)))
        driver.memory[planar.data_ptr()] = planar.numpy()
        driver.calls.clear()
    logits = [stream.push(wrap(planar[t].permute(1, 2, 0)[2:]), time=t).logits for t in range(3)]
    assert_close(logits[-1], torch_logits(files, FRAMES[:3, 2:], "bgr"))
    with pytest.raises(edgevid.FrameError, match=r"\[H, W, 3\]"):
        stream.push(wrap(planar[0]))
    floats = planar[0].float()
    with pytest.raises(edgevid.FrameError, match="uint8"):
        stream.push(ByInterface(floats, typestr="<f4") if wrap is ByInterface else wrap(floats))
    if driver:
        assert driver.calls["cuMemcpyHtoDAsync"] == 1  # the filters, and no pixels
        del driver.memory[planar.data_ptr()]


def test_the_cpu_never_reads_a_frame_that_is_on_the_gpu(simulator, trt, tiny):
    """The simulated device's memory is the host's, so only an unmapped address can show this."""
    model = edgevid.load(tiny().bundle, "cuda")
    frame = ByInterface(torch.zeros(24, 32, 3, dtype=torch.uint8), data=(4096, False))
    simulator.interprets, simulator.memory[4096] = False, FRAMES[0]
    assert model.stream("rgb").push(frame).logits.shape == (3,)
    assert model.predict([frame], "rgb").logits.shape == (3,)
    del simulator.memory[4096]


@pytest.mark.parametrize(
    ("head", "launches"),
    [
        ("trn", ["compute_relation_logits", "reduce_partial_logits"]),
        ("ret", ["compute_attention", "compute_feed_forward", "compute_logits"]),
    ],
)
def test_a_frame_is_one_copy_one_replay_and_the_logits(simulator, load, tiny, head, launches):
    stream = load(tiny(head)).stream("rgb")
    stream.push(FRAMES[0], time=0)
    simulator.reset()
    stream.push(FRAMES[1], time=1)
    assert simulator.calls["cuMemcpyHtoDAsync"] == simulator.calls["cuGraphLaunch"] == 1
    assert simulator.calls["cuEventSynchronize"] == 1
    unexpected = {"cuMemAlloc", "cuLaunchKernel", "cuStreamSynchronize", "cuStreamBeginCapture"}
    assert not unexpected & simulator.calls.keys()
    assert simulator.launches == ["preprocess_frames", "project_embeddings", *launches]
    assert simulator.downloads == [4 * 32]  # three classes, padded


def test_device_memory_is_reused_and_then_all_freed(simulator, trt, tiny):
    def held():
        gc.collect()
        others = sum(value != "stream" for value in simulator.handles.values())
        return len(simulator.memory), len(simulator.pinned), others

    before = held()
    model = edgevid.load(tiny().bundle, "cuda")
    model.predict(FRAMES, "rgb")
    simulator.calls.clear()
    model.predict(FRAMES, "rgb")
    assert not simulator.calls["cuMemAlloc"]
    stream = model.stream("rgb")
    model.engine.close()
    assert held() == before
    with pytest.raises(edgevid.Error, match="closed"):
        stream.push(FRAMES[0])

    model = edgevid.load(tiny().bundle, "cuda")
    assert held() != before
    del model
    assert held() == before


def test_tf32_is_off_inside_the_torch_engine_alone():
    from edgevid.runtime.engines.torch_cuda import disable_tf32

    with disable_tf32():
        assert torch.backends.cudnn.conv.fp32_precision == "ieee"
    assert torch.backends.cudnn.conv.fp32_precision == "tf32"
