from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

_Floats = NDArray[np.float32]

CELL: int

def instruction_sets() -> list[str]: ...
def compare(frame: _Floats, before: _Floats, isa: str = "") -> _Floats: ...
def copy_cells(frame: _Floats, to: _Floats, cells: NDArray[np.uint8]) -> None: ...

class Filter:
    def __init__(self, first: NDArray[np.int32], weights: _Floats) -> None: ...

def preprocess(
    planes: Sequence[NDArray[np.uint8]],
    down: Sequence[Filter],
    across: Sequence[Filter],
    colour: _Floats | None,
    scale: _Floats,
    shift: _Floats,
    out: _Floats,
    isa: str = "",
) -> None: ...

class Head:
    @property
    def slot_size(self) -> int: ...
    def project(self, ring: _Floats, slot: int, embedding: _Floats) -> None: ...
    def predict(self, ring: _Floats, window: Sequence[int]) -> _Floats: ...

class RelationHead(Head):
    def __init__(
        self, weights: Mapping[str, Any], frames: int, centred: int, half: bool, isa: str = ""
    ) -> None: ...

class EncoderHead(Head):
    def __init__(
        self, weights: Mapping[str, Any], heads: int, centred: int, half: bool, isa: str = ""
    ) -> None: ...

class Backbone:
    def __init__(self, values: int, cells: int, threads: int, isa: str = "") -> None: ...
    @property
    def memory_size(self) -> int: ...
    @property
    def multiply_adds(self) -> float: ...
    def add_tensor(self, pixels: int, channels: int, kind: str) -> None: ...
    def add_step(
        self,
        op: str,
        activation: str,
        source: int,
        other: int,
        target: int,
        order: NDArray[Any],
        arrays: Mapping[str, NDArray[Any]],
        epsilon: float,
        settles: bool,
        sparse: bool = False,
    ) -> None: ...
    def run(
        self,
        memory: NDArray[np.uint8],
        frame: _Floats,
        changed: NDArray[np.uint8],
        tolerance: float,
        together: bool,
    ) -> float: ...
    def read(self, memory: NDArray[np.uint8], index: int) -> _Floats: ...
