"""The Triton kernels on torch tensors, against the torch heads and the C++ preprocessing."""

import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import edgevid
from edgevid import kernels
from edgevid.bundle import Preprocess
from edgevid.kernels.gpu.heads import create_head_program
from edgevid.kernels.gpu.preprocess import PREPROCESS_TILES, create_preprocess_sequence
from edgevid.models.network import build_head
from edgevid.runtime.cuda.driver import Device
from edgevid.runtime.cuda.filter_cache import FilterCache
from edgevid.runtime.cuda.kernels import load_kernels
from edgevid.runtime.cuda.upload import Uploader
from edgevid.video.picture import BT709, Picture, from_array, from_channels, yuv_to_rgb
from tests.kernels.test_preprocess import HALF_LEVEL, bt601, resized
from tests.support import assert_close, small_network

pytestmark = pytest.mark.device
SPEC = Preprocess((9, 17), (124.0, 116.0, 104.0), (58.0, 57.0, 57.5))


def random_head(kind, frames, classes, **shape):
    spec = small_network(kind, frames, **shape).spec
    labels = tuple(map(str, range(classes)))
    spec = dataclasses.replace(spec, outputs=(dataclasses.replace(spec.outputs[0], labels=labels),))
    head = build_head(spec.branch.head, 1, frames, classes).eval().requires_grad_(False)
    for vector in (p for p in head.parameters() if p.ndim == 1):
        vector += torch.randn_like(vector) / 4  # a norm starts as ones and zeros
    return spec, head


@pytest.mark.parametrize("half", [False, True], ids=["fp32", "fp16"])
@pytest.mark.parametrize(
    ("kind", "frames", "classes", "clips", "shape"),
    [
        ("trn", 8, 27, 1, {}),  # the papers' sizes
        ("ret", 20, 101, 1, {"heads": 16}),
        ("trn", 11, 3, 1, {"width": 5, "hidden": 7, "centred": 5}),  # past 256 tuples a scale
        ("trn", 3, 33, 6, {"width": 67, "hidden": 65, "centred": 0}),  # 18 rows: two tiles
        ("trn-single", 2, 1, 2, {"width": 16, "hidden": 16, "centred": 3}),
        ("trn", 4, 3, 2, {"width": 19, "hidden": 5, "centred": 4, "direct": 12}),
        ("ret", 17, 35, 2, {"width": 66, "hidden": 130, "heads": 2, "layers": 3, "centred": 7}),
        ("ret", 1, 2, 3, {"width": 3, "hidden": 1, "heads": 3, "centred": 0}),
    ],
)
def test_a_head_equals_torch_in_float64(torch_device, kind, frames, classes, clips, shape, half):
    spec, head = random_head(kind, frames, classes, **shape)
    fused = kernels.TritonHead(spec, head.kernel_weights(), torch_device, half)
    embeddings = 3 * torch.randn(clips, frames, spec.branch.head.width)
    expected = head.double().combine(embeddings.double()).numpy()
    # fp16 rounds each operand by up to 5e-4; TF32, which would fail the other bound, by as much.
    assert_close(fused(embeddings.to(torch_device)).cpu().numpy(), expected, 3e-3 if half else 2e-5)


def test_a_head_refuses_what_it_cannot_run(torch_device):
    spec, head = random_head("trn", 3, 2, width=8, hidden=8, centred=0)
    fused = kernels.TritonHead(spec, head.kernel_weights(), torch_device)
    with pytest.raises(edgevid.UsageError, match=r"\[clips, 3, 8\]"):
        fused(torch.zeros(1, 4, 8, device=torch_device))
    with pytest.raises(edgevid.UsageError, match="no Triton kernel"):
        kernels.TritonHead(small_network("lstm").spec, {}, torch_device)


@pytest.mark.parametrize(
    ("name", "change"),
    [("tuples.0", lambda t: t + 1), ("tuples.1", lambda t: -t), ("first", lambda w: w[1:])],
)
def test_weights_that_would_lead_a_kernel_astray_are_refused(name, change):
    spec, head = random_head("trn", 3, 2, width=8, hidden=8, centred=0)
    weights = head.kernel_weights()
    with pytest.raises(ValueError, match=r"outside the window|first has shape"):
        create_head_program(spec.branch.head, 3, 2, weights | {name: change(weights[name])}, False)


def assert_same_levels(actual, spec, picture):
    """Sums in another order can fall on the other side of a half, and so move one grey level."""
    levels = (
        np.abs(actual - kernels.Preprocessor(spec)(picture)) * np.array(spec.std)[:, None, None]
    )
    assert levels.max() < 1.001
    assert (levels > 0.001).mean() < 0.02


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    layout=st.sampled_from(["rgb", "bgr", "nv12", "yuyv"]),
    size=st.tuples(st.integers(1, 30), st.integers(1, 40)),
    channels=st.sampled_from(["rgb", "bgr"]),
    filter=st.sampled_from(["antialias", "linear"]),
    short_side=st.sampled_from([None, 17, 23]),
)
def test_preprocessing_equals_the_cpu_kernels(torch_device, layout, size, **choices):
    spec, (height, width) = dataclasses.replace(SPEC, **choices), (2 * size[0], 2 * size[1])
    shape = {"nv12": (height * 3 // 2, width), "yuyv": (height, width, 2)}.get(layout)
    frames = np.random.default_rng(0).integers(0, 256, (2, *(shape or (height, width, 3))), "u1")
    actual = kernels.triton_preprocess(torch.tensor(frames, device=torch_device), layout, spec)
    for result, frame in zip(actual.cpu().numpy(), frames, strict=True):
        assert_same_levels(result, spec, from_array(frame, layout))


@pytest.mark.parametrize("layout", ["rgb", "nv12"])
@pytest.mark.parametrize(
    ("source_size", "size"),
    [((6, 8), (19, 17)), ((150, 302), (17, 9)), ((2, 2), (1, 1))],
    ids=["upscale", "filters span several tiles", "one pixel"],
)
def test_preprocessing_is_the_rounded_float64_resize(torch_device, layout, source_size, size):
    height, width = source_size
    if layout == "rgb":
        frame = rgb = noise(height, width, 3)
    else:
        frame = noise(height * 3 // 2, width)
        rgb = bt601(frame[:height], frame[height:, ::2], frame[height:, 1::2])
    spec = Preprocess(size, (0.0,) * 3, (1.0,) * 3)
    actual = kernels.triton_preprocess(torch.tensor(frame[None], device=torch_device), layout, spec)
    np.testing.assert_allclose(actual[0].cpu(), resized(rgb, size), rtol=0, atol=HALF_LEVEL)


@pytest.mark.parametrize("magnitude", [1e-2, 1e6])  # the second overflows fp16
def test_relation_head_keeps_fp32_accuracy_at_any_magnitude(torch_device, magnitude):
    spec, head = random_head("trn", 4, 3, width=16, hidden=16, centred=8)
    fused = kernels.TritonHead(spec, head.kernel_weights(), torch_device)
    embeddings = magnitude * torch.randn(2, 4, 16)
    expected = head.double().combine(embeddings.double()).numpy()
    assert_close(fused(embeddings.to(torch_device)).cpu().numpy(), expected, 2e-5)


def test_preprocessing_takes_strided_tensors_and_writes_fp16(torch_device):
    planar = torch.randint(0, 256, (2, 3, 20, 30), dtype=torch.uint8, device=torch_device)
    frames = planar.permute(0, 2, 3, 1)
    half = kernels.triton_preprocess(frames, "rgb", SPEC, half=True)
    assert torch.equal(half, kernels.triton_preprocess(frames.contiguous(), "rgb", SPEC).half())
    with pytest.raises(edgevid.FrameError, match="uint8"):
        kernels.triton_preprocess(frames.float(), "rgb", SPEC)


def noise(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8)


def planar(turn=lambda plane: plane, aspect=1.0):
    planes = noise(31, 48)[:, :41], noise(16, 32)[:, :21], noise(16, 33)[:, :21]  # padded rows
    return Picture(tuple(map(turn, planes)), yuv_to_rgb(BT709, True), aspect)


@pytest.mark.parametrize("channels", [3, 10])
def test_every_tile_size_preprocesses_a_batch_of_strided_host_images(
    driver, all_tiles, monkeypatch, channels
):
    pictures = [from_channels(noise(20, 26, channels)), Picture(tuple(noise(channels, 20, 26)))]
    if channels == 3:
        pictures += [
            planar(),
            planar(lambda plane: plane.T[::-1], aspect=0.5),
            planar(lambda plane: plane[::-1, ::-1], aspect=2.0),
            from_array(noise(30, 40), "nv12"),
            from_array(noise(20, 40, 4)[..., 2::-1], "rgb"),  # of BGRA
            from_array(noise(40, 900, 3)[5:25, 30:50], "bgr"),  # mostly gaps
            from_array(np.broadcast_to(noise(1, 12, 3), (12, 12, 3)), "rgb"),
        ]
    spec = Preprocess((9, 17), (120.0,) * channels, (50.0,) * channels, "bgr", short_side=19)
    monkeypatch.setattr("edgevid.runtime.cuda.filter_cache.MAX_GEOMETRIES", 2)
    monkeypatch.setattr("edgevid.runtime.cuda.upload.CHUNK_BYTES", 1000)
    monkeypatch.setattr("edgevid.runtime.cuda.upload.BYTES_PER_THREAD", 2000)
    gpu = Device()
    with gpu.current():
        (kernels,) = load_kernels(gpu, [create_preprocess_sequence(spec)])
        uploader, filters = Uploader(gpu), FilterCache(gpu, spec)
        for tile_index in range(len(PREPROCESS_TILES)):
            batch = pictures[::-1] if tile_index % 2 else pictures
            images = uploader.upload_batch(batch)
            result = gpu.allocate_pinned(4 * len(batch) * channels * 9 * 17)
            buffers = {
                "sources": gpu.put(np.array(filters.create_source_rows(images))),
                "frames": gpu.allocate(result.nbytes),
            }
            gpu.wait_for_transfers()
            kernels.bind(len(batch), buffers)[0][tile_index].enqueue()
            gpu.download(result.ctypes.data, buffers["frames"], result.nbytes)
            gpu.synchronize()
            results = result.view(np.float32).reshape(-1, channels, 9, 17).copy()
            for actual, picture, image in zip(results, batch, images, strict=True):
                assert_same_levels(actual, spec, picture)
                for index, plane in enumerate(picture.planes):
                    np.testing.assert_array_equal(image.read_plane(index), plane)
                    np.testing.assert_array_equal(image.read_plane(index, 3, 2), plane[::3, ::2])
    gpu.close()
