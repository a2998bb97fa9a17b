"""An int8 backbone for CPUs: prepare the float graph, then hand it to ONNX Runtime's quantiser.

A convolutional network gets fixed activation ranges and stays in int8 from end to end. A
transformer's activations vary too much for that: only its weight products are int8, each with a
range found at run time.
"""

import contextlib
import logging
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnxruntime import quantization
from onnxruntime.capi import onnxruntime_pybind11_state as onnxruntime_errors

from edgevid.errors import ModelError
from edgevid.export.calibration import ranges
from edgevid.export.equalization import equalize_graph
from edgevid.export.graph_editor import GraphEditor
from edgevid.export.graph_gptq import round_weights
from edgevid.runtime.engines.base import Floats

_CONV_OPS = ("Conv", "Add", "Relu", "MaxPool")
# reduce_range keeps weights within gptq.WEIGHT_LIMIT.
_WEIGHTS = {"per_channel": True, "reduce_range": True, "weight_type": quantization.QuantType.QInt8}
# The quantizer raises the first two itself; the others come from its shape inference and session.
_REJECTED_GRAPH_ERRORS = (
    ValueError,
    RuntimeError,
    onnx.shape_inference.InferenceError,
    onnxruntime_errors.Fail,
    onnxruntime_errors.InvalidGraph,
    onnxruntime_errors.NotImplemented,
)


class OrtQuantizer:
    def __init__(self, model: onnx.ModelProto, frames: Floats) -> None:
        """`frames` are normalised [n, C, H, W]."""
        self._graph = GraphEditor(model)
        self._frames = frames
        if not self._graph.list_layers():
            raise ModelError("No int8: this backbone has no layer that int8 would speed up.")

    def rough(self) -> onnx.ModelProto:
        """As fast as the real thing and quick to make, for timing alone."""
        return self._quantize(self._frames[:1])

    def candidates(self) -> Iterator[tuple[str, onnx.ModelProto]]:
        """Graphs with their names, fastest first."""
        graph, frames = self._graph, self._frames
        equalize_graph(graph, frames[::2])
        # Errors made early pass through every later layer, and are most of the total.
        early = graph.list_layers()[: len(graph.list_layers()) // 4 + 1]
        exact = [(node, graph.get_weights(node)) for node in early]
        round_weights(graph, frames)
        yield "int8", self._quantize(frames[::2])

        for node, weights in exact:
            for index, weight in weights.items():
                graph.set_weight(node, index, weight)
        names = [node.name for node in graph.nodes]
        in_float = names[: names.index(early[-1].name) + 1]
        # ONNX Runtime quantises a float Conv by itself, coarsely and with no guard against
        # saturation, if its input is quantised for another reader.
        consumers = graph.get_consumers()
        in_float += [consumer.name for node in early for consumer in consumers[node.input[0]]]
        yield "int8 with its early layers in float", self._quantize(frames[::2], in_float)

    def _quantize(self, frames: Floats, in_float: Sequence[str] = ()) -> onnx.ModelProto:
        model, options = self._graph.model, {"nodes_to_exclude": list(in_float), **_WEIGHTS}
        if self._graph.is_transformer:
            return run_quantizer(model, None, op_types_to_quantize=["MatMul"], **options)
        return run_quantizer(
            model,
            frames[:1],
            op_types_to_quantize=list(_CONV_OPS),
            activation_type=quantization.QuantType.QUInt8,
            extra_options={"TensorQuantOverrides": self._ranges(frames)},
            **options,
        )

    def _ranges(self, frames: Floats) -> dict[str, list[dict[str, Any]]]:
        graph, consumers = self._graph, self._graph.get_consumers()
        nodes = [node for node in graph.nodes if node.op_type in _CONV_OPS]
        constants = {node.output[0] for node in graph.nodes if node.op_type == "Constant"}
        tensors = [
            name
            for node in nodes
            for index, name in enumerate([*node.input, *node.output])
            if not graph.has_weight(node, index) and name not in constants
        ]
        # A tensor that only a ReLU reads takes that one's range, and the two are fused.
        fused = {
            name: consumers[name][0].output[0]
            for name in tensors
            if [node.op_type for node in consumers[name]] == ["Relu"]
        }
        found = ranges(graph.model, [fused.get(name, name) for name in tensors], frames)
        found |= {name: found[after] for name, after in fused.items() if after in found}
        # Max pooling picks among its input's levels, and must keep their scale to run in int8.
        found |= {n.output[0]: found[n.input[0]] for n in nodes if n.op_type == "MaxPool"}
        return {
            name: [{"rmin": np.float32(low), "rmax": np.float32(high)}]
            for name, (low, high) in found.items()
        }


def run_quantizer(model: onnx.ModelProto, frames: Floats | None, **options: Any) -> onnx.ModelProto:
    """Quantize statically, or dynamically if `frames` is None.

    Static quantization requires frames even if `options` give every range. A graph that ONNX
    Runtime rejects raises ModelError, so that the model can still be exported in float.
    """
    with tempfile.TemporaryDirectory() as directory, _quiet():
        source, result = Path(directory, "fp32.onnx"), Path(directory, "int8.onnx")
        onnx.save(model, source)
        try:
            if frames is None:
                quantization.quantize_dynamic(source, result, **options)
            else:
                reader = _Reader(model.graph.input[0].name, frames)
                quantization.quantize_static(source, result, reader, **options)
        except _REJECTED_GRAPH_ERRORS as error:
            cause = str(error).partition("\n")[0]
            raise ModelError(
                f"No int8: ONNX Runtime's quantizer rejects this backbone ({cause}). "
                "Use --precision fp16 or another backbone."
            ) from error
        return onnx.load(result)


class _Reader(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, name: str, frames: Floats) -> None:
        self._feeds = iter([{name: frames}])

    def get_next(self) -> dict[str, Floats] | None:
        return next(self._feeds, None)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The quantiser gives advice through the root logger, which that would configure for good."""
    root, handler = logging.getLogger(), logging.NullHandler()
    root.addHandler(handler)
    try:
        yield
    finally:
        root.removeHandler(handler)
