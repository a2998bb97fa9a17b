"""The fp16 backbone for GPUs, and a float graph that rounds as it does."""

import dataclasses
import logging

import onnx
from onnx import TensorProto, helper
from onnxruntime.quantization.onnx_model import ONNXModel
from onnxruntime.transformers.float16 import convert_float_to_float16

from edgevid.bundle import Graph
from edgevid.bundle.manifest import HALVED_SUFFIX
from edgevid.errors import ModelError
from edgevid.export.draft import Draft

# These give only values that they were given, which are rounded already.
_MOVES = {"Concat", "Expand", "Flatten", "Gather", "Identity", "MaxPool", "Relu", "Reshape"}
_MOVES |= {"Slice", "Split", "Squeeze", "Transpose", "Unsqueeze"}
logging.getLogger(convert_float_to_float16.__module__).addHandler(logging.NullHandler())


def to_half(model: onnx.ModelProto) -> onnx.ModelProto:
    """fp16 between an fp32 input and output. From TensorRT 10 on, a graph's types decide."""
    try:
        half = ONNXModel(convert_float_to_float16(model, keep_io_types=True))
        half.topological_sort()
        del half.model.graph.value_info[:]
        onnx.checker.check_model(half.model, full_check=True)
    except (ValueError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        cause = str(error).partition("\n")[0]
        raise ModelError(f"No fp16 for GPUs: this backbone does not convert ({cause}).") from error
    return half.model


def store_half(draft: Draft) -> Graph:
    """Its large weights add nothing to the bundle: the device rounds the fp32 ones."""
    model, parts, halved = to_half(draft.float_graph), draft.store(draft.float_graph).tensors, {}
    for tensor in model.graph.initializer:
        if tensor.name in parts and tensor.data_type == TensorProto.FLOAT16:
            halved[tensor.name] = part = parts[tensor.name]
            size = len(tensor.raw_data)
            onnx.external_data_helper.set_external_data(tensor, part + HALVED_SUFFIX, 0, size)
            tensor.ClearField("raw_data")
    graph = draft.store(model)
    return dataclasses.replace(graph, tensors=graph.tensors | halved, halved=tuple(halved))


def rounding_to_half(model: onnx.ModelProto, only_after: tuple[str, ...] = ()) -> onnx.ModelProto:
    """Round the input, each weight and each layer's result to fp16, or the results `only_after`.

    On a CPU, ONNX Runtime runs an fp16 graph in fp32 and drops the casts between its layers, so
    that graph would show neither its rounding nor an overflow. Casts written out like this stay.
    """
    result = onnx.shape_inference.infer_shapes(model)
    graph, nodes = result.graph, list(result.graph.node)
    values = *graph.input, *graph.value_info
    floats = {v.name for v in values if v.type.tensor_type.elem_type == TensorProto.FLOAT}
    floats |= {t.name for t in graph.initializer if t.data_type == TensorProto.FLOAT}
    rounded: list[onnx.NodeProto] = []
    renamed: dict[str, str] = {}

    def round_off(names: list[str]) -> None:
        for name in (name for name in names if name in floats):
            narrow, renamed[name] = f"{name}.fp16", f"{name}.rounded"
            rounded.append(helper.make_node("Cast", [name], [narrow], to=TensorProto.FLOAT16))
            rounded.append(
                helper.make_node("Cast", [narrow], [renamed[name]], to=TensorProto.FLOAT)
            )

    if not only_after:
        round_off([value.name for value in (*graph.input, *graph.initializer)])
    for node in nodes:
        node.input[:] = [renamed.get(name, name) for name in node.input]
        rounded.append(node)
        if node.op_type in only_after if only_after else node.op_type not in _MOVES:
            round_off(list(node.output))
    del graph.node[:], graph.value_info[:]
    graph.node.extend(rounded)
    return result
