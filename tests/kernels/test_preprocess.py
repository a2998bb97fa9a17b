"""The preprocessing kernel against a float64 resize, Pillow and OpenCV."""

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from edgevid.bundle import Preprocess
from edgevid.kernels import Preprocessor, instruction_sets
from edgevid.video.picture import BT709, Picture, from_array, from_channels, yuv_to_rgb

every_isa = pytest.mark.parametrize("isa", instruction_sets())
sides = st.integers(1, 150)
# The result is rounded to a grey level, so it lies within half of one of the float64 value.
HALF_LEVEL = 0.5 + 1e-3


def levels(size, channels=3, **options):
    return Preprocess(size, (0.0,) * channels, (1.0,) * channels, **options)


def noise(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8)


def triangle(source, target):
    """[target, source]: a triangle as wide as two output pixels, or two input pixels if wider."""
    distance = (np.arange(source) + 0.5) / source - (np.arange(target)[:, None] + 0.5) / target
    weights = np.maximum(1 - np.abs(distance) * min(source, target), 0)
    return weights / weights.sum(axis=1, keepdims=True)


def resized(image, size):
    """float64 [H, W, C] → [C, *size]"""
    down, across = (triangle(image.shape[axis], size[axis]) for axis in (0, 1))
    return (down @ image.transpose(2, 0, 1).astype(np.float64) @ across.T).clip(0, 255)


def bt601(y, u, v):
    """Limited range, with the standard's published coefficients. Chroma is repeated."""
    rows, columns = (np.arange(n) // -(-n // m) for n, m in zip(y.shape, u.shape, strict=True))
    y, (u, v) = 1.164384 * (y - 16.0), (p[rows][:, columns] - 128.0 for p in (u, v))
    return np.dstack([y + 1.596027 * v, y - 0.391762 * u - 0.812968 * v, y + 2.017232 * u])


def check(isa, picture, rgb, size):
    actual = Preprocessor(levels(size), isa)(picture)
    np.testing.assert_allclose(actual, resized(rgb, size), rtol=0, atol=HALF_LEVEL)


VIEWS = {
    "plain": lambda x: x,
    "mirrored": lambda x: x[:, ::-1],
    "upside down": lambda x: x[::-1],
    "turned": np.rot90,
    "turned back": lambda x: np.rot90(x, -1),
    "every third": lambda x: x[::2, ::3],
    "swapped": lambda x: x[..., ::-1],
    "with alpha": lambda x: np.dstack([x, x[..., 0]])[..., :3],
    "planar": lambda x: np.ascontiguousarray(x.transpose(2, 0, 1)).transpose(1, 2, 0),
    "column major": np.asfortranarray,
    "grey": lambda x: np.broadcast_to(x[..., :1], x.shape),
    "one row": lambda x: np.broadcast_to(x[:1], x.shape),
}


@every_isa
@pytest.mark.parametrize("view", VIEWS)
@given(height=sides, width=sides, size=st.tuples(st.integers(1, 50), st.integers(1, 50)))
def test_rgb_and_bgr_of_any_strides_equal_a_float64_resize(isa, view, height, width, size):
    frame = VIEWS[view](noise(height, width, 3))
    check(isa, from_array(frame, "rgb"), frame, size)
    check(isa, from_array(frame, "bgr"), frame[..., ::-1], size)


@every_isa
@given(height=sides, width=sides)
def test_yuv_equals_conversion_and_then_a_float64_resize(isa, height, width):
    size, y = (23, 37), noise(2 * height, 2 * width)
    u, v = noise(2, height, width)
    nv12 = np.vstack([y, np.dstack([u, v]).reshape(height, -1)])
    check(isa, from_array(nv12, "nv12"), bt601(y, u, v), size)

    matrix, odd = from_array(nv12, "nv12").to_rgb, y[:-1, :-1]
    check(isa, Picture((odd, u, v), matrix), bt601(odd, u, v), size)

    u, v = noise(2, 2 * height, width)
    yuyv = np.dstack([y[:, ::2], u, y[:, 1::2], v])
    for shape in ((2 * height, -1), (2 * height, -1, 2)):
        check(isa, from_array(yuyv.reshape(shape), "yuyv"), bt601(y, u, v), size)


@every_isa
def test_ten_channels_are_each_resized(isa):
    stack = noise(41, 67, 10)
    actual = Preprocessor(levels((19, 21), channels=10), isa)(from_channels(stack))
    np.testing.assert_allclose(actual, resized(stack, (19, 21)), rtol=0, atol=HALF_LEVEL)


@every_isa
@pytest.mark.parametrize("layout", ["rgb", "nv12"])
def test_mean_and_deviation_apply_in_the_models_channel_order(isa, layout):
    picture = from_array(noise(48, 64, 3) if layout == "rgb" else noise(48, 64), layout)
    mean, std = (104.0, 117.0, 128.0), (1.0, 2.0, 57.0)
    actual = Preprocessor(Preprocess((17, 19), mean, std, channels="bgr"), isa)(picture)
    bgr = Preprocessor(levels((17, 19)), isa)(picture)[::-1].astype(np.float64)
    np.testing.assert_allclose(actual.T, (bgr.T - mean) / std, rtol=0, atol=1e-4)


@pytest.mark.parametrize("shape", [(1080, 1920), (100, 176), (641, 359)])
def test_the_filter_is_pillows(shape):
    frame = noise(*shape, 3)
    expected = np.asarray(Image.fromarray(frame).resize((224, 224), Image.BILINEAR))
    actual = Preprocessor(levels((224, 224)))(from_array(frame, "rgb"))
    assert np.abs(actual.transpose(1, 2, 0) - expected).max() <= 1  # Pillow rounds twice


@pytest.mark.parametrize(
    ("shape", "rounding", "size", "left"),
    [
        ((360, 640), "torchvision", (455, 256), 116),
        ((360, 640), "mmaction2", (455, 256), 115),
        ((100, 176), "torchvision", (450, 256), 113),
        ((100, 176), "mmaction2", (451, 256), 113),
    ],
)
def test_a_centre_crop_with_opencvs_filter(shape, rounding, size, left):
    frame = noise(*shape, 3)
    expected = cv2.resize(frame, size, interpolation=cv2.INTER_LINEAR)[16:240, left : left + 224]
    spec = levels((224, 224), filter="linear", short_side=256, rounding=rounding)
    actual = Preprocessor(spec)(from_array(frame, "rgb"))
    assert np.abs(actual.transpose(1, 2, 0) - expected).max() <= 1


def test_bt709_colour_bars_come_out_pure():
    bars = {(63, 102, 240): (255, 0, 0), (173, 42, 26): (0, 255, 0), (32, 240, 118): (0, 0, 255)}
    for yuv, rgb in bars.items():
        np.testing.assert_allclose(yuv_to_rgb(BT709, False) @ (*yuv, 1), rgb, atol=1.5)
