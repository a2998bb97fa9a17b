"""The int8 backbone's kernels, layer by layer, against the formulas in float64."""

import dataclasses
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view

from edgevid.bundle import Layer, Map, Program
from edgevid.kernels import _native, instruction_sets
from edgevid.kernels.backbone import Int8Backbone

FEW = settings(max_examples=12)


def steps_of(blocks, kind):
    length = np.linalg.norm(blocks.reshape(-1, 2, 32), axis=2).max(axis=1, keepdims=True)
    peak = np.abs(blocks).max(axis=1, keepdims=True) * (kind == "signed")
    return np.maximum(length / 252, peak / 127) * (kind != "float")


class Sketch:
    """A program with random weights, all of whose maps can be read."""

    def __init__(self, seed, shape):
        self.rng, self.shape = np.random.default_rng(seed), shape
        self.maps, self.layers, self.arrays = [], [], {}
        self.frame = self.rng.normal(size=shape).astype(np.float32)

    def add(self, op, size, kind, arrays=(), **fields):
        parts = {name: f"{len(self.layers)}.{name}" for name in arrays}
        self.arrays |= {part: arrays[name] for name, part in parts.items()}
        self.layers.append(Layer(op, len(self.maps), arrays=parts, **fields))
        self.maps.append(Map(*size, kind))
        return len(self.maps) - 1

    def normal(self, *shape):
        return self.rng.normal(size=shape).astype(np.float32)

    def window(self, op, source, channels, kind, kernel=1, stride=1, padding=0, **fields):
        before = self.maps[source] if source >= 0 else Map(*self.shape[1:], self.shape[0], "float")
        size = [
            (side + 2 * padding - kernel) // stride + 1 for side in (before.rows, before.columns)
        ]
        inputs, arrays = kernel**2 * before.channels, {}
        if op == "patches":
            arrays["weights"] = self.normal(channels // 64, inputs, 64) / inputs**0.5
        if op == "product":
            levels = self.rng.normal(size=(channels, inputs // 32, 32))
            levels *= 124 / np.linalg.norm(levels, axis=2, keepdims=True)
            arrays["weights"] = levels.round().clip(-64, 64).astype(np.int8).reshape(channels, -1)
            steps = self.rng.uniform(0.5, 1.5, (channels, inputs // 64)) / 22 / inputs**0.5
            arrays["steps"] = steps.astype(np.float32)
        if arrays:
            arrays["bias"] = self.normal(channels) / 4
        fields |= {"kernel": (kernel,) * 2, "stride": (stride,) * 2, "padding": (padding,) * 2}
        if kind in ("unsigned", "centred") and arrays:
            fields["activation"] = "relu"
        if kind == "centred":
            kind, arrays["centre"] = (
                "signed",
                self.centre(source, None) if op == "maximum" else self.normal(channels),
            )
        return self.add(op, (*size, channels), kind, arrays, source=source, **fields)

    def centre(self, index, default=0):
        return self.arrays.get(f"{index}.centre", default)

    def stored_zero(self, index):
        """Padding, which is rounded like any other pixel."""
        if (centre := self.centre(index, None)) is None:
            return 0
        step = steps_of(centre.reshape(-1, 64), "signed")
        return ((-centre.reshape(-1, 64) / step).round() * step).ravel()

    def build(self, isa="", threads=1):
        program = Program(tuple(self.maps), tuple(self.layers), tuple(range(len(self.maps))))
        return Int8Backbone(program, self.shape, self.arrays.__getitem__, threads, isa)

    def check(self, isa):
        """Each layer is given what the kernels found for the ones before it."""
        backbone = self.build(isa)
        values, found = backbone(self.frame, backbone.new_memory())[0][0].astype(float), []
        for m in self.maps:
            count = m.rows * m.columns * m.channels
            found.append(values[:count].reshape(m.rows, m.columns, -1))
            values = values[count:]
        for layer, m, actual in zip(self.layers, self.maps, found, strict=True):
            expected = self.formula(layer, found).reshape(-1, m.channels)
            expected = (expected - self.centre(layer.target) * (layer.op != "maximum")).reshape(
                -1, 64
            )
            step = steps_of(expected, m.kind)
            # Half a step of rounding; and the weights' steps have 15 bits, and GELU is a fit.
            slack = 1e-3 if layer.activation == "gelu" else 2e-4 * np.abs(expected).max()
            slack += 2e-3 * (layer.op in ("patches", "attention"))  # on 16-bit terms
            assert (np.abs(actual.reshape(-1, 64) - expected) <= 0.51 * step + slack).all(), layer

    def formula(self, layer, found):
        arrays = {name: self.arrays[part].astype(float) for name, part in layer.arrays.items()}
        x = found[layer.source] if layer.source >= 0 else self.frame.transpose(1, 2, 0)
        if layer.op == "norm":
            x = (x - x.mean(2, keepdims=True)) / np.sqrt(x.var(2, keepdims=True) + layer.epsilon)
            return x * arrays["gain"] + arrays["bias"]
        if layer.op == "attention":
            tokens = x.shape[0] * x.shape[1]
            keys, values = found[layer.other].reshape(tokens, 2, -1, 64).transpose(1, 0, 2, 3)
            powers = np.exp(np.einsum("qhd,khd->qhk", x.reshape(tokens, -1, 64), keys))
            return np.einsum("qhk,khd->qhd", powers / powers.sum(2, keepdims=True), values)
        if layer.op == "average":
            return arrays["weights"] @ x.reshape(-1, x.shape[2])
        if layer.op == "embedding":
            y = x.ravel() @ np.hstack(arrays["weights"]) + arrays["bias"]
            return y + (found[layer.other] if layer.other >= 0 else 0)
        pad, stride = layer.padding[0], layer.stride[0]
        zero = self.stored_zero(layer.source)
        x = np.pad(x - zero, ((pad, pad), (pad, pad), (0, 0))) + zero
        windows = sliding_window_view(x, layer.kernel, (0, 1))[::stride, ::stride]
        if layer.op == "maximum":
            return windows.max(axis=(3, 4))
        if layer.op == "patches":
            y = windows.reshape(-1, arrays["weights"].shape[1]) @ np.hstack(arrays["weights"])
            y = np.pad(y, ((found[layer.target][..., 0].size - len(y), 0), (0, 0)))
        else:
            weights = arrays["weights"] * arrays["steps"].repeat(64, axis=1)
            y = windows.transpose(0, 1, 3, 4, 2).reshape(-1, weights.shape[1]) @ weights.T
        y = y + arrays["bias"] + (found[layer.other].reshape(y.shape) if layer.other >= 0 else 0)
        if layer.activation == "gelu":
            return y * (1 + np.vectorize(math.erf)(y / 2**0.5)) / 2
        return y.clip(min=0) if layer.activation == "relu" else y


def residual(seed, height, width, stem=3, stride=2):
    sketch = Sketch(seed, (3, height, width))
    kind = "centred" if seed % 2 else "unsigned"
    x = sketch.window("patches", -1, 64, kind, stem, 2, stem // 2)
    x = sketch.window("maximum", x, 64, kind, 3, 1, 1)
    skip = sketch.window("product", x, 128, "signed", 1, stride)
    y = sketch.window("product", x, 128, "unsigned", 3, stride, 1, sparse=True)
    sketch.arrays[f"{y}.bias"] -= 1
    y = sketch.window("product", y, 128, "unsigned", 3, 1, 1, other=skip, sparse=True)
    sketch.window("product", y, 64, "float")
    sketch.window("product", skip, 64, "float", 5, 1, 2)
    total = -1
    for source in (skip, y):
        pixels = sketch.maps[y].rows * sketch.maps[y].columns
        arrays = {"weights": sketch.normal(3, pixels).clip(min=0) / pixels}
        pooled = sketch.add("average", (1, 3, 128), "float", arrays, source=source)
        arrays = {"weights": sketch.normal(2, 3 * 128, 64), "bias": sketch.normal(128)}
        total = sketch.add("embedding", (1, 1, 128), "float", arrays, source=pooled, other=total)
    return sketch


def transformer(seed, rows, columns, class_tokens):
    sketch = Sketch(seed, (3, 4 * rows, 4 * columns))
    size = 1, rows * columns + class_tokens, 128
    arrays = {"weights": sketch.normal(2, 48, 64) / 7, "bias": sketch.normal(*size[1:])}
    x = sketch.add("patches", size, "float", arrays, kernel=(4, 4), stride=(4, 4))
    arrays = {"gain": sketch.normal(128), "bias": sketch.normal(128)}
    normed = sketch.add("norm", size, "signed", arrays, source=x, epsilon=0.1)
    queries, kept = (sketch.window("product", normed, width, "signed") for width in (128, 256))
    sketch.arrays[sketch.layers[queries].arrays["steps"]] /= 4
    mixed = sketch.add("attention", size, "signed", source=queries, other=kept)
    y = sketch.window("product", mixed, 128, "float", other=x)
    sketch.window("product", normed, 128, "float", other=y, activation="gelu")
    return sketch


seeds, sides = st.integers(0, 99), st.integers(1, 23)


@pytest.mark.parametrize("isa", instruction_sets())
@FEW
@given(seeds, sides, sides, st.sampled_from([1, 3, 7]), st.integers(1, 2))
def test_convolutions_and_pooling_equal_their_formulas(isa, seed, height, width, stem, stride):
    residual(seed, height, width, stem, stride).check(isa)


@pytest.mark.parametrize("isa", instruction_sets())
@FEW
@given(seeds, st.integers(1, 9), st.integers(1, 9), st.integers(0, 2))
def test_a_transformer_block_equals_its_formulas(isa, seed, rows, columns, class_tokens):
    transformer(seed, rows, columns, class_tokens).check(isa)


@pytest.mark.parametrize("isa", instruction_sets())
@pytest.mark.parametrize("kind", ["unsigned", "signed"])
@pytest.mark.parametrize("used", [(1, 1), (2, 1), (4, 2), (4, 16)])
def test_sums_do_not_overflow_where_weights_and_values_line_up(isa, kind, used):
    sketch = Sketch(0, (1, 1, 1))
    x = sketch.window("patches", -1, 64, kind)
    sketch.window("product", x, 64, "float")
    pattern = np.zeros((4, 16))  # a column's channels are multiplied together
    pattern[: used[0], : used[1]] = 1
    level = min(int(128 / np.linalg.norm(pattern[:2])), 64 if kind == "signed" else 127)
    sketch.arrays["0.weights"][:], sketch.arrays["0.bias"][:] = 0, pattern.ravel()
    sketch.arrays["1.weights"][:] = np.outer(np.resize([1, -1], 64), pattern.ravel() * level)
    sketch.check(isa)


@pytest.mark.parametrize("isa", instruction_sets())
@pytest.mark.parametrize("level", [4, -300])
def test_the_first_layer_does_not_overflow_on_a_flat_frame_of_any_range(isa, level):
    sketch = Sketch(0, (3, 16, 16))
    sketch.window("patches", -1, 64, "float", 16, 16)
    sketch.frame[:], sketch.arrays["0.weights"] = level, np.abs(sketch.arrays["0.weights"])
    sketch.check(isa)


@FEW
@given(seeds, st.integers(20, 70), st.integers(20, 70), st.sampled_from([3, 7]))
def test_computing_what_changed_gives_the_bits_of_computing_it_all(seed, height, width, stem):
    sketch = residual(seed, height, width, stem)
    backbone, frame = sketch.build(threads=3), sketch.frame.clip(-1, 1)  # and so in one range
    memory, alone = backbone.new_memory(), sketch.build()
    backbone(frame, memory)
    for _ in range(3):
        after = frame.copy()
        after[:, sketch.rng.integers(height), sketch.rng.integers(width)] += 1
        changed = (_native.compare(after, frame)[0] > 0).view(np.uint8)
        values, share = backbone(frame := after, memory, changed)
        np.testing.assert_array_equal(values, alone(frame, alone.new_memory())[0])
        assert 0 < share < 1 or height * width < 50 * 50


def test_a_tolerance_stops_a_faint_change_and_not_a_strong_one():
    sketch = residual(0, 64, 64)
    backbone, everywhere = sketch.build(), np.ones((8, 8), np.uint8)
    before, _ = backbone(sketch.frame, memory := backbone.new_memory())
    values, share = backbone(sketch.frame * 1.001, memory, everywhere, 0.05)
    assert share < 0.1
    np.testing.assert_array_equal(values, before)
    values, share = backbone(-sketch.frame, memory, everywhere, 0.05)
    assert share == 1


def test_changed_tokens_attend_to_the_others_and_class_tokens_always_follow():
    sketch = transformer(0, 4, 4, 1)
    sketch.frame = sketch.frame.clip(-3, 3)
    backbone, changed = sketch.build(), np.array([[0, 0], [0, 1]], np.uint8)
    before, _ = backbone(sketch.frame, memory := backbone.new_memory())
    sketch.frame[:, 8:, 8:] += 1
    values, _ = backbone(sketch.frame, memory, changed)
    whole, _ = backbone(sketch.frame, backbone.new_memory())
    before, values, whole = (x[0, -17 * 128 :].reshape(17, 128) for x in (before, values, whole))
    moved = [0, 11, 12, 15, 16]
    np.testing.assert_array_equal(values[moved], whole[moved])
    np.testing.assert_array_equal(np.delete(values, moved, 0), np.delete(before, moved, 0))
    assert not np.array_equal(values[0], before[0])


@pytest.mark.parametrize("isa", instruction_sets())
@FEW
@given(seeds, sides, sides)
def test_cells_are_compared_and_copied(isa, seed, height, width):
    rng = np.random.default_rng(seed)
    frame, before = rng.normal(size=(2, 3, height, width)).astype(np.float32)
    change = np.pad(frame - before, ((0, 0), (0, -height % 8), (0, -width % 8)))
    cells = change.reshape(3, change.shape[1] // 8, 8, -1, 8)
    expected = [np.abs(cells).max(axis=(0, 2, 4)), np.abs(cells.mean(axis=(2, 4))).max(axis=0)]
    np.testing.assert_allclose(_native.compare(frame, before, isa), expected, atol=1e-6)

    flags = rng.integers(0, 2, expected[0].shape, np.uint8)
    expected = np.where(flags.repeat(8, 0).repeat(8, 1)[:height, :width], frame, before)
    _native.copy_cells(frame, before, flags)
    np.testing.assert_array_equal(before, expected)


@settings(max_examples=150)
@given(st.data())
def test_a_program_that_does_not_hold_together_is_refused_or_harmless(data):
    sketch = data.draw(st.sampled_from([residual, transformer]))(0, 3, 3, 1)
    sketch.build()  # valid before the mutation, so a rejection below is caused by it
    items = data.draw(st.sampled_from([sketch.layers, sketch.maps]))
    index = data.draw(st.integers(0, len(items) - 1))
    field = data.draw(st.sampled_from(dataclasses.fields(items[index]))).name
    numbers = st.sampled_from([-2, -1, 0, 1, 2, 3, 5, 64, 192, 2**31, 2**70])
    other = st.sampled_from([getattr(item, field) for item in items])
    kinds = {int: numbers, type(None): numbers, tuple: st.tuples(numbers, numbers)}
    value = data.draw(kinds.get(type(getattr(items[index], field)), other) | other)
    items[index] = dataclasses.replace(items[index], **{field: value})
    try:
        backbone = sketch.build()
    except (ValueError, LookupError, TypeError):
        return
    values, _ = backbone(sketch.frame, backbone.new_memory())
    assert values.size == sum(m.rows * m.columns * m.channels for m in sketch.maps)


def test_weights_that_could_overflow_are_refused():
    sketch = residual(0, 4, 4)
    sketch.arrays["2.weights"][0, :32] = 23
    with pytest.raises(ValueError, match="overflow"):
        sketch.build()
