"""An int8 backbone as TensorRT takes it: symmetric Q/DQ pairs on each product's two operands.

Weights stay floats behind their pair, the one form that every TensorRT reads, so they can be the
fp32 graph's own parts. TensorRT moves each Q up into the layer before it.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import onnx

from edgevid.errors import ModelError
from edgevid.export.calibration import ranges
from edgevid.export.equalization import equalize_graph
from edgevid.export.graph_editor import GraphEditor, get_attribute
from edgevid.export.quantize import run_quantizer
from edgevid.runtime.engines.base import Floats

PRODUCTS = ("Conv", "MatMul")


class SymmetricQuantizer:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._graph = GraphEditor(model)
        self.is_transformer = self._graph.is_transformer

    def candidates(self, frames: Floats) -> Iterator[tuple[str, onnx.ModelProto]]:
        """Graphs with their names, the smallest in a bundle first. `frames` are [n, C, H, W]."""
        graph, layers = self._graph, self._graph.list_layers
        if not layers():
            raise ModelError("No int8 for GPUs: this backbone has no layer that it would speed up.")
        yield "GPU int8", self._quantize(layers(), frames)
        equalize_graph(graph, frames)
        # The first layer and depthwise ones lose the most in int8, and gain the least.
        if robust := [node for node in layers()[1:] if get_attribute(node, "group", 1) == 1]:
            yield "GPU int8 with equalized channels", self._quantize(robust, frames)

    def _quantize(self, layers: Sequence[onnx.NodeProto], frames: Floats) -> onnx.ModelProto:
        model = self._graph.model
        found = ranges(model, [node.input[0] for node in layers], frames)
        peaks = {name: np.float32(max(-low, high)) for name, (low, high) in found.items()}
        options = {
            "ActivationSymmetric": True,
            "WeightSymmetric": True,
            "QuantizeBias": False,  # TensorRT refuses an int32 bias
            "AddQDQPairToWeight": True,
            "OpTypesToExcludeOutputQuantization": list(PRODUCTS),
            "QDQOpTypePerChannelSupportToAxis": {"MatMul": 1},
            "TensorQuantOverrides": {n: [{"rmin": -p, "rmax": p}] for n, p in peaks.items()},
        }
        return run_quantizer(
            model,
            frames[:1],
            op_types_to_quantize=list(PRODUCTS),
            nodes_to_quantize=[node.name for node in layers],
            per_channel=True,
            extra_options=options,
        )
