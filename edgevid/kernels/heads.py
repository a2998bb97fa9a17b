"""Pick the C++ kernel for a head."""

from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray

from edgevid.bundle import HeadSpec
from edgevid.kernels import _native


def fused_head(
    spec: HeadSpec, frames: int, weights: Mapping[str, NDArray[Any]], half: bool, isa: str = ""
) -> _native.Head | None:
    """None for a head that has no kernel. `half` keeps weights read once a step as bfloat16."""
    if spec.kind in ("trn", "trn-single"):
        return _native.RelationHead(weights, frames, spec.centred, half, isa)
    if spec.kind == "ret":
        return _native.EncoderHead(weights, spec.heads, spec.centred, half, isa)
    return None
