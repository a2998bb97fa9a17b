"""Kernel launches and their weights, as plain data that the CUDA driver or Triton can execute."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

MIN_TABLE_ROWS = 16
_POINTER_TYPES = {"float16": "*fp16", "float32": "*fp32", "int32": "*i32"}


class KernelSignature(NamedTuple):
    """Everything that determines a kernel's machine code, except for the target GPU."""

    name: str  # of a function in `jit`
    pointer_types: tuple[str, ...]
    constants: tuple[tuple[str, int], ...]
    warp_count: int


@dataclass(frozen=True)
class Launch:
    name: str
    buffer_names: tuple[str, ...]  # the pointer arguments; the first is an int64 table
    constants: dict[str, int]
    program_count: int  # for each group of `items_per_program` items
    items_per_program: int = 1
    warp_count: int = 4

    def get_grid(self, item_count: int) -> tuple[int, int]:
        return self.program_count, divide_up(item_count, self.items_per_program)


@dataclass(frozen=True)
class LaunchSequence:
    """Stages that run in order. The caller binds every buffer not in `weights` or `scratch`.

    A stage lists candidate launches that compute the same result with different tile sizes. The
    first is the default, and works at every batch size.
    """

    stages: tuple[tuple[Launch, ...], ...]
    weights: dict[str, NDArray[Any]]
    scratch: dict[str, int] = field(default_factory=dict)  # float32 elements per item

    def get_signature(self, launch: Launch) -> KernelSignature:
        pointer_types = [
            _POINTER_TYPES[self.weights[name].dtype.name] if name in self.weights else "*fp32"
            for name in launch.buffer_names[1:]
        ]
        constants = tuple(launch.constants.items())
        return KernelSignature(launch.name, ("*i64", *pointer_types), constants, launch.warp_count)

    def list_signatures(self) -> list[KernelSignature]:
        return [self.get_signature(launch) for stage in self.stages for launch in stage]


def divide_up(count: int, divisor: int) -> int:
    return -(-count // divisor)


def round_up(count: int, multiple: int) -> int:
    return divide_up(count, multiple) * multiple


def round_up_to_power_of_two(count: int, minimum: int = 16) -> int:
    return max(1 << (count - 1).bit_length(), minimum)


def get_table_row_count(item_count: int) -> int:
    """Return the rows of a table for `item_count` items. The padding rows hold zeros."""
    return round_up_to_power_of_two(item_count, MIN_TABLE_ROWS)


def pad_array(array: NDArray[Any], *shape: int, dtype: Any = np.float32) -> NDArray[Any]:
    """Pad `array` with trailing zeros to `shape`. A size of -1 leaves that axis unchanged."""
    sizes = [old if new < 0 else new for old, new in zip(array.shape, shape, strict=True)]
    result = np.zeros(sizes, dtype)
    result[tuple(map(slice, array.shape))] = array
    return result
