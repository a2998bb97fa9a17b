"""Convert a FloatProgram to a bundle's Program: allocate the maps and store the arrays."""

import math
from collections.abc import Callable, Hashable
from typing import Any

import onnx
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from edgevid.bundle import Layer, Map, Program
from edgevid.export.onnx_export import MethodModule, export_onnx
from edgevid.export.program.block_quantization import BlockQuantizer
from edgevid.export.program.float_program import BLOCK_SIZE, FloatLayer, FloatProgram, FloatTail
from edgevid.runtime.engines.base import Floats


def quantize_program(
    program: FloatProgram, frames: Floats, store_array: Callable[[NDArray[Any]], str]
) -> tuple[Program, list[onnx.ModelProto]]:
    """Return the int8 program, and the ONNX graph that follows it if it has a tail.

    `frames` [n, C, H, W] are the calibration data. `store_array` returns an array's part name.
    """
    quantizer = BlockQuantizer(program, frames)
    maps: list[Map] = []
    layers: list[Layer] = []
    shared_indices: dict[Hashable, int] = {}
    map_indices: dict[FloatLayer | None, int] = {None: -1}
    for layer in program.layers:
        key = (layer.shared_map, layer.shape) if layer.shared_map else layer
        if key not in shared_indices:
            shared_indices[key] = len(maps)
            maps.append(Map(*layer.shape, quantizer.get_map_kind(layer)))
        map_indices[layer] = shared_indices[key]
        arrays = _create_arrays(layer, quantizer)
        if (offset := quantizer.find_offset(layer)) is not None:
            arrays["centre"] = offset
        layers.append(
            Layer(
                layer.op,
                target=map_indices[layer],
                source=map_indices[layer.source],
                other=map_indices[layer.other],
                arrays={name: store_array(x.contiguous().numpy()) for name, x in arrays.items()},
                activation=layer.activation,
                kernel=layer.kernel,
                stride=layer.stride,
                padding=layer.padding,
                epsilon=layer.epsilon,
                sparse=layer.op == "product" and quantizer.is_sparse(layer.source),
                needed=layer.needed_pixel_count,
            )
        )
    outputs = tuple(map_indices[layer] for layer in program.outputs)
    graphs = [_export_tail(program.tail, quantizer)] if program.tail else []
    return Program(tuple(maps), tuple(layers), outputs), graphs


def _create_arrays(layer: FloatLayer, quantizer: BlockQuantizer) -> dict[str, Tensor]:
    """Return the arrays that docs/bundle.md lists for `layer.op`."""
    match layer.op:
        case "patches":
            return {"weights": _to_output_blocks(layer.weight), "bias": layer.bias}
        case "product":
            return quantizer.quantize_weights(layer)
        case "norm":
            return {"gain": layer.weight, "bias": layer.bias}
        case "average":
            return {"weights": layer.weight}
        case "embedding":
            average, bias = layer.source, layer.bias
            assert average is not None and average.source is not None
            if (offset := quantizer.find_offset(average.source)) is not None:
                # The average is computed from the stored values, which lack the offset.
                bias = (
                    bias + layer.weight @ torch.outer(average.weight.sum(dim=1), offset).flatten()
                )
            return {"weights": _to_output_blocks(layer.weight), "bias": bias}
    return {}


def _to_output_blocks(weight: Tensor) -> Tensor:
    """[outputs, ...] → [outputs / 64, inputs, 64]"""
    return weight.flatten(1).unflatten(0, (-1, BLOCK_SIZE)).mT


def _export_tail(tail: FloatTail, quantizer: BlockQuantizer) -> onnx.ModelProto:
    """Export the tail as a function of the output maps, flattened and concatenated."""
    sizes = [math.prod(layer.shape) for layer in tail.inputs.values()]
    offsets = {layer: quantizer.find_offset(layer) for layer in tail.inputs.values()}

    def run_tail(values: Tensor) -> Tensor:
        inputs = {}
        for (node, layer), stored in zip(tail.inputs.items(), values.split(sizes, 1), strict=True):
            result, offset = stored.reshape(layer.shape), offsets[layer]
            inputs[node] = tail.to_node_layout(node, result if offset is None else result + offset)
        return tail.traced.evaluate(tail.traced.output, inputs)

    module = MethodModule(nn.Identity(), run_tail)  # the weights are constants of `run_tail`
    return export_onnx(
        module, (sum(sizes),), "program", "embeddings", role="backbone", dynamic_batch=False
    )
