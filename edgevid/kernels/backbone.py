"""Run a bundle's int8 program on the C++ kernels.

The kernels know nothing of geometry: each step reads the source pixels that a table lists. The
tables are made here.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgevid.bundle import Layer, Map, Program
from edgevid.kernels import _native

Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]
Table = NDArray[np.intp]
CELL = _native.CELL
MAX_WINDOW = 64
MAX_VALUES = 1 << 30  # in all of a program's maps
_GLOBAL = ("average", "embedding")  # these read every pixel of their source


class Int8Backbone:
    """Weights only. A stream's feature maps lie in its own `new_memory`, from frame to frame.

    Raises ValueError or LookupError for a program that does not hold together.
    """

    def __init__(
        self,
        program: Program,
        shape: tuple[int, ...],
        array: Callable[[str], NDArray[Any]],
        threads: int = 1,
        isa: str = "",
    ) -> None:
        """`shape` is a frame's [C, H, W], and `array` reads a part."""
        first, maps = program.layers[0], program.maps
        for layer in program.layers:
            numbers = *layer.kernel, *layer.stride, *(pad + 1 for pad in layer.padding)
            if not all(1 <= number <= MAX_WINDOW for number in numbers):
                raise ValueError("a layer of the backbone has an impossible window")
        targets = [(maps[layer.target], _taps(layer, maps)) for layer in program.layers]
        _require_small(8 * sum(m.rows * m.columns * taps for m, taps in targets))  # tables' bytes
        _require_small(sum(m.rows * m.columns * m.channels for m in maps))
        self._outputs = program.outputs
        self._size = channels, height, width = shape
        self._corner = first.padding
        # Below the padded picture lies one more patch of zeros, for tokens that see no pixels.
        self._padded = (
            channels,
            height + 2 * first.padding[0] + first.kernel[0],
            width + 2 * first.padding[1],
        )
        _require_small(4 * math.prod(self._padded))
        self._cells = -(-height // CELL), -(-width // CELL)
        self._kernel = kernel = _native.Backbone(
            math.prod(self._padded), math.prod(self._cells) + 1, threads, isa
        )
        for m in maps:
            kernel.add_tensor(m.rows * m.columns, m.channels, m.kind)
        # A transformer's layers write over each other's maps, so nothing there is an earlier value.
        settles = len({layer.target for layer in program.layers}) == len(program.layers)
        for layer in program.layers:
            target = maps[layer.target]
            arrays = {name: array(part) for name, part in layer.arrays.items()}
            if layer.op == "patches":
                arrays |= self._patch_tables(layer, target)
                order = np.arange(target.rows * target.columns)
            elif layer.op in _GLOBAL:
                order = np.arange(target.rows * target.columns)
                arrays["reads"] = np.tile(np.arange(_taps(layer, maps)), len(order))
            else:
                arrays["reads"], order = _reads(layer, maps[layer.source], target)
            links = layer.source, layer.other, layer.target
            kernel.add_step(
                layer.op,
                layer.activation,
                *links,
                order[: layer.needed],
                arrays,
                layer.epsilon,
                settles,
                layer.sparse,
            )
        if not all(0 <= index < len(maps) for index in self._outputs or [-1]):
            raise ValueError("the backbone's outputs are not among its maps")
        self.multiply_adds = kernel.multiply_adds

    def new_memory(self) -> Bytes:
        return np.zeros(self._kernel.memory_size, np.uint8)

    def __call__(
        self,
        frame: Floats,
        memory: Bytes,
        changed: Bytes | None = None,
        tolerance: float = 0.0,
        together: bool = True,
    ) -> tuple[Floats, float]:
        """The outputs [1, values] for a normalised frame, and the share of the work that was done.

        With `changed`, a flag for each cell, only what those cells reach is computed, and it stops
        where a block of a map would move by less than `tolerance` of its length. `together` lets
        the threads share this frame.
        """
        padded, (top, left) = np.zeros(self._padded, np.float32), self._corner
        padded[:, top : top + self._size[1], left : left + self._size[2]] = frame
        flags = np.ones(math.prod(self._cells) + 1, np.uint8)
        if changed is None:
            tolerance = 0.0
        else:
            flags[:-1] = changed.ravel()
        share = self._kernel.run(memory, padded, flags, tolerance, together)
        outputs = [self._kernel.read(memory, index).ravel() for index in self._outputs]
        return np.concatenate(outputs)[None], share

    def _patch_tables(self, layer: Layer, target: Map) -> dict[str, Table]:
        """Where each patch starts, its values from there, and the cells that it touches.

        A target with more pixels than patches starts with class tokens. They read zeros, and the
        flag after the last cell, which is always set.
        """
        channels, height, width = self._padded
        corners, touched = [], []
        for side, size, stride, pad in zip(
            self._size[1:], layer.kernel, layer.stride, layer.padding, strict=True
        ):
            corners.append(corner := np.arange(0, side + 2 * pad - size + 1, stride))
            steps = np.unique([*range(0, size, CELL), size - 1])
            touched.append(np.clip(corner[:, None] - pad + steps, 0, side - 1) // CELL)
        starts = (corners[0][:, None] * width + corners[1]).ravel()
        reads = _pairs(touched[0] * self._cells[1], touched[1])
        extra = target.rows * target.columns - len(starts)
        offsets = np.indices((channels, *layer.kernel)).reshape(3, -1)
        return {
            "starts": np.pad(
                starts, (extra, 0), constant_values=(height - layer.kernel[0]) * width
            ),
            "reads": np.pad(reads, ((extra, 0), (0, 0)), constant_values=math.prod(self._cells)),
            "patch": np.array([height * width, width, 1]) @ offsets,
        }


def _taps(layer: Layer, maps: tuple[Map, ...]) -> int:
    source = maps[layer.source]
    return source.rows * source.columns if layer.op in _GLOBAL else math.prod(layer.kernel)


def _reads(layer: Layer, source: Map, target: Map) -> tuple[Table, Table]:
    """[target pixels, taps] of source pixels, and an order that keeps like padding together."""
    padding = source.rows * source.columns
    y, x = (
        np.arange(count)[:, None] * stride - pad + np.arange(size)
        for count, size, stride, pad in zip(
            (target.rows, target.columns), layer.kernel, layer.stride, layer.padding, strict=True
        )
    )
    reads = _pairs(
        np.where((y >= 0) & (y < source.rows), y * source.columns, padding),
        np.where((x >= 0) & (x < source.columns), x, padding),
    ).clip(max=padding)
    return reads, np.lexsort((reads == padding).T)


def _pairs(y: Table, x: Table) -> Table:
    """[rows, a] and [columns, b] → their sums [rows × columns, a × b]."""
    return (y[:, None, :, None] + x[None, :, None, :]).reshape(len(y) * len(x), -1)


def _require_small(values: int) -> None:
    if not 0 < values <= MAX_VALUES:
        raise ValueError("the backbone's feature maps have an impossible size")
