"""A bundle's table of contents. See docs/bundle.md."""

from dataclasses import dataclass, field
from typing import Any

from edgevid.bundle.spec import ModelSpec
from edgevid.errors import require_choice

FORMAT_VERSION = 2  # the highest that this release reads
HALVED_SUFFIX = ".fp16"  # after a part's name: the external data of a halved initialiser


def require_export_options(precision: str, target: str) -> None:
    require_choice("The precision", precision, ("auto", "fp32", "fp16", "int8"))
    require_choice("The target", target, ("cpu", "cuda", "jetson"))


@dataclass(frozen=True)
class Graph:
    """An ONNX graph. Its large tensors are parts of their own, which other graphs may share."""

    onnx: str
    tensors: dict[str, str]  # initialiser → part
    halved: tuple[str, ...] = ()  # initialisers that are their fp32 part, rounded to fp16


@dataclass(frozen=True)
class Map:
    """A feature map that a program writes. Tokens are one row."""

    rows: int
    columns: int
    channels: int
    kind: str  # "unsigned" or "signed" bytes in blocks, or "float"


@dataclass(frozen=True)
class Layer:
    op: str  # one of those in docs/bundle.md
    target: int  # indices of maps
    source: int = -1  # the frame
    other: int = -1  # added to the result; for attention, the keys and values
    arrays: dict[str, str] = field(default_factory=dict)  # name → part
    activation: str = "none"  # or "relu" or "gelu"
    kernel: tuple[int, int] = (1, 1)
    stride: tuple[int, int] = (1, 1)
    padding: tuple[int, int] = (0, 0)  # above and to the left
    epsilon: float = 0.0
    sparse: bool = False  # skipping the source's zeros should pay
    needed: int | None = None  # only this many leading pixels are ever read


@dataclass(frozen=True)
class Program:
    """A backbone as the int8 kernels run it. Its result is the `outputs`, flattened and joined."""

    maps: tuple[Map, ...]
    layers: tuple[Layer, ...]
    outputs: tuple[int, ...]


@dataclass(frozen=True)
class Variant:
    """One way to turn normalised frames [batch, C, H, W] into embeddings [batch, width]."""

    precision: str  # "fp32", "fp16" or "int8"
    graphs: tuple[Graph, ...]  # each one's output is the next one's input
    target: str = "any"  # the engines it suits: "cpu", "gpu" or "any"
    half_head: bool = False  # the kernels may keep the head's weights in 16 bits
    tolerance: float = 1e-3  # on the reference logits, relative to the largest
    measured: dict[str, Any] = field(default_factory=dict)  # its cost in accuracy, at export
    reuse: float = 0.0  # the change that still counts as none, in multiples of the runtime's limits
    updates: int = 7  # of parts of the picture, before all of it is computed again
    program: Program | None = None  # runs before the graphs


@dataclass(frozen=True)
class BranchParts:
    variants: tuple[Variant, ...]  # best first; the last is the exact one
    head: Graph  # embeddings [batch, frames, width] → logits [batch, classes]
    head_weights: dict[str, str]  # for a fused kernel; empty where the head has none
    reference_pictures: str  # uint8 [n, H, W, C], generated
    reference_logits: str  # [n, classes]: the torch model's, as each picture enters a stream


@dataclass(frozen=True)
class Manifest:
    model: ModelSpec
    branches: tuple[BranchParts, ...]
    format_version: int = 1  # as read; the writer stores the lowest that the content needs
