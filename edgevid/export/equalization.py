"""Channel equalization of an ONNX graph, for tensors that int8 quantizes with one scale.

A few large channels would otherwise leave the others few quantized values. Each channel is divided
by a factor in its producer and multiplied by it in its consumers, so the float result is unchanged.
"""

import onnx
import torch
from torch import Tensor

from edgevid.export.calibration import compute_channel_peaks
from edgevid.export.graph_editor import GraphEditor, get_attribute
from edgevid.runtime.engines.base import Floats

# For these operators, f(x / s) = f(x) / s for a positive factor s per channel.
_HOMOGENEOUS_OPS = ("Relu", "MaxPool", "AveragePool", "GlobalAveragePool", "Add", "Identity")
_MIN_RELATIVE_PEAK = 1 / 32


def equalize_graph(graph: GraphEditor, frames: Floats) -> None:
    (_equalize_matmuls if graph.is_transformer else _equalize_convs)(graph, frames)


def _compute_factors(peaks: Tensor) -> Tensor:
    """Equalize half way (the square root), because the consumers' weights absorb the factors."""
    return (peaks / peaks.max().clamp(min=1e-12)).clamp(min=_MIN_RELATIVE_PEAK).sqrt()


def _equalize_convs(graph: GraphEditor, frames: Floats) -> None:
    """Equalize each group of tensors that leads from Convs to Convs, such as a residual path."""
    groups = {node.output[0]: [node.output[0]] for node in graph.nodes}
    for node in graph.nodes:
        if node.op_type in _HOMOGENEOUS_OPS:
            tensors = (*node.input, *node.output)
            merged = list(dict.fromkeys(n for name in tensors for n in groups.get(name, [name])))
            groups |= dict.fromkeys(merged, merged)
    producers, consumers = graph.get_producers(), graph.get_consumers()

    def is_scalable(node: onnx.NodeProto | None) -> bool:
        return node is not None and (node.op_type in _HOMOGENEOUS_OPS or graph.is_conv(node))

    def is_closed(names: tuple[str, ...]) -> bool:
        nodes = [producers.get(name) for name in names]
        nodes += [node for name in names for node in consumers[name]]
        if not all(consumers[name] for name in names) or not all(map(is_scalable, nodes)):
            return False
        convs = (producers[name] for name in names if producers[name].op_type == "Conv")
        return len({graph.get_weight_shape(conv, 1)[0] for conv in convs}) == 1  # no broadcast

    closed_groups = list(filter(is_closed, dict.fromkeys(map(tuple, groups.values()))))
    conv_inputs = [
        name
        for names in closed_groups
        for name in names
        if any(map(graph.is_conv, consumers[name]))
    ]
    peaks = compute_channel_peaks(graph.model, conv_inputs, frames, 1) if conv_inputs else {}
    for names in closed_groups:
        factors = _compute_factors(torch.stack([peaks[n] for n in names if n in peaks]).amax(dim=0))
        for name in names:
            if graph.is_conv(conv := producers[name]):
                graph.set_weight(conv, 1, graph.get_weight(conv, 1) / factors.view(-1, 1, 1, 1))
                graph.set_weight(conv, 2, graph.get_bias(conv) / factors)
            for conv in filter(graph.is_conv, consumers[name]):
                group_count = get_attribute(conv, "group", 1)
                weight = graph.get_weight(conv, 1).unflatten(0, (group_count, -1))
                scaled = weight * factors.view(group_count, 1, -1, 1, 1)
                graph.set_weight(conv, 1, scaled.flatten(0, 1))


def _equalize_matmuls(graph: GraphEditor, frames: Floats) -> None:
    """Fold the division into the LayerNorm before a MatMul, or else insert a Mul."""
    nodes = graph.list_layers()
    inputs = [node.input[0] for node in nodes]
    peaks = compute_channel_peaks(graph.model, inputs, frames, -1)
    producers, consumers = graph.get_producers(), graph.get_consumers()
    for node, name in zip(nodes, inputs, strict=True):
        factors, norm = _compute_factors(peaks[name]), producers.get(name)
        if norm is not None and _is_affine_norm(graph, norm) and len(consumers[name]) == 1:
            for index in (1, 2):
                graph.set_weight(norm, index, graph.get_weight(norm, index) / factors)
        else:
            graph.insert_before(node, "Mul", 1 / factors)
        graph.set_weight(node, 1, graph.get_weight(node, 1) * factors[:, None])


def _is_affine_norm(graph: GraphEditor, node: onnx.NodeProto) -> bool:
    return node.op_type == "LayerNormalization" and all(graph.has_weight(node, i) for i in (1, 2))
