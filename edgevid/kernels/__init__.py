"""The fused kernels, and the geometry that they share.

`TritonHead` and `triton_preprocess` work on torch tensors, and import torch when first named.
"""

import importlib
from typing import Any

from edgevid.kernels._native import instruction_sets
from edgevid.kernels.heads import fused_head
from edgevid.kernels.preprocess import Preprocessor

__all__ = ["Preprocessor", "fused_head", "instruction_sets"]


def __getattr__(name: str) -> Any:
    if name in ("TritonHead", "triton_preprocess"):
        return getattr(importlib.import_module("edgevid.kernels.gpu.tensors"), name)
    raise AttributeError(f"module 'edgevid.kernels' has no attribute {name!r}")
