"""Apply GPTQ to the Conv and MatMul weights of an ONNX graph."""

from collections.abc import Sequence

import onnx
import torch
from torch import Tensor

from edgevid.export.calibration import activations
from edgevid.export.gptq import SAMPLES_PER_FRAME, WEIGHT_LIMIT, GptqQuantizer, sample_windows
from edgevid.export.graph_editor import GraphEditor, get_attribute
from edgevid.runtime.engines.base import Floats


def round_weights(graph: GraphEditor, frames: Floats) -> None:
    """Round in place, with one scale per output. Grouped Convs are not modified.

    The weights stay floats, which ONNX Runtime's quantizer then stores without further loss. A
    Conv's bias corrects the mean error.
    """
    nodes = [node for node in graph.list_layers() if get_attribute(node, "group", 1) == 1]
    if not nodes:
        return
    for node, inputs in zip(nodes, _sample_inputs(graph, nodes, frames), strict=True):
        weight, inputs = graph.get_weight(node, 1), inputs.float()
        if node.op_type == "MatMul":
            graph.set_weight(node, 1, _round_matrix(weight.T, inputs).T)
            continue
        mean = inputs.mean(dim=0)
        rounded = _round_matrix(weight.flatten(1), inputs - mean)
        graph.set_weight(node, 1, rounded.view_as(weight))
        graph.set_weight(node, 2, graph.get_bias(node) + (weight.flatten(1) - rounded) @ mean)


def _sample_inputs(
    graph: GraphEditor, nodes: Sequence[onnx.NodeProto], frames: Floats
) -> list[Tensor]:
    """Return, for each node, a sample of the vectors that its weights multiply, in fp16."""
    generator = torch.Generator().manual_seed(0)
    samples: list[list[Tensor]] = [[] for _ in nodes]
    for batch in activations(graph.model, [node.input[0] for node in nodes], frames):
        for node, node_samples in zip(nodes, samples, strict=True):
            x = batch[node.input[0]]
            if node.op_type == "MatMul":
                rows = x.reshape(-1, x.shape[-1])
                indices = torch.randperm(len(rows), generator=generator)
                x = rows[indices[: SAMPLES_PER_FRAME * len(x)]]
            else:
                x = sample_windows(
                    x,
                    graph.get_weight_shape(node, 1)[2:],
                    get_attribute(node, "strides", [1, 1]),
                    get_attribute(node, "pads", [0] * 4),
                    get_attribute(node, "dilations", [1, 1]),
                    generator,
                )
            node_samples.append(x.flatten(1).half())
    return [torch.cat(samples.pop(0)) for _ in nodes]


def _round_matrix(weight: Tensor, inputs: Tensor) -> Tensor:
    scales = weight.abs().amax(dim=1, keepdim=True).clamp(min=1e-12) / WEIGHT_LIMIT
    quantized = GptqQuantizer(inputs).quantize(weight, scales, WEIGHT_LIMIT)
    # ONNX Runtime derives the scale from each output's largest weight, so that one must not shrink.
    largest = weight.abs().argmax(dim=1, keepdim=True)
    return quantized.scatter(1, largest, weight.gather(1, largest).sign() * WEIGHT_LIMIT) * scales
