"""Read and change the weights of an ONNX graph."""

from collections import defaultdict
from typing import Any

import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor


def get_attribute(node: onnx.NodeProto, name: str, default: Any) -> Any:
    return next((helper.get_attribute_value(a) for a in node.attribute if a.name == name), default)


class GraphEditor:
    """A copy of a model in which no two nodes share an initializer.

    The exporter stores equal tensors once, so editing one would otherwise change other nodes.
    """

    def __init__(self, model: onnx.ModelProto) -> None:
        self.model = onnx.ModelProto()
        self.model.CopyFrom(model)
        graph = self.model.graph
        initializers = {tensor.name: tensor for tensor in model.graph.initializer}
        del graph.initializer[:], graph.value_info[:]
        self._weights: dict[str, onnx.TensorProto] = {}
        for node in graph.node:
            for index, name in enumerate(node.input):
                if name in initializers:
                    self._store_initializer(node, index, initializers[name])

    @property
    def nodes(self) -> list[onnx.NodeProto]:
        return list(self.model.graph.node)

    @property
    def is_transformer(self) -> bool:
        return any(node.op_type == "MatMul" for node in self.list_layers())

    def is_conv(self, node: onnx.NodeProto) -> bool:
        """Return whether `node` is a 2D convolution with constant weights."""
        return node.op_type == "Conv" and len(self.get_weight_shape(node, 1)) == 4

    def list_layers(self) -> list[onnx.NodeProto]:
        """List the layers to quantize: the Convs or the MatMuls, whichever are more numerous."""
        convs = [node for node in self.nodes if self.is_conv(node)]
        matmuls = [
            node
            for node in self.nodes
            if node.op_type == "MatMul" and len(self.get_weight_shape(node, 1)) == 2
        ]
        return max(convs, matmuls, key=len)

    def get_producers(self) -> dict[str, onnx.NodeProto]:
        return {name: node for node in self.nodes for name in node.output}

    def get_consumers(self) -> dict[str, list[onnx.NodeProto]]:
        consumers = defaultdict(list)
        for node in self.nodes:
            for name in node.input:
                consumers[name].append(node)
        return consumers

    def has_weight(self, node: onnx.NodeProto, index: int) -> bool:
        return index < len(node.input) and node.input[index] in self._weights

    def get_weight_shape(self, node: onnx.NodeProto, index: int) -> tuple[int, ...]:
        """Return () if input `index` is not a constant."""
        return tuple(self._weights[node.input[index]].dims) if self.has_weight(node, index) else ()

    def get_weight(self, node: onnx.NodeProto, index: int) -> Tensor:
        return torch.tensor(numpy_helper.to_array(self._weights[node.input[index]]))

    def get_weights(self, node: onnx.NodeProto) -> dict[int, Tensor]:
        """Return a layer's weight and, for a Conv, its bias, by input index."""
        bias = {2: self.get_bias(node)} if self.is_conv(node) else {}
        return {1: self.get_weight(node, 1)} | bias

    def get_bias(self, conv: onnx.NodeProto) -> Tensor:
        """Return zeros if `conv` has no bias."""
        if self.has_weight(conv, 2):
            return self.get_weight(conv, 2)
        return torch.zeros(self.get_weight_shape(conv, 1)[0])

    def set_weight(self, node: onnx.NodeProto, index: int, value: Tensor) -> None:
        self._store_initializer(node, index, numpy_helper.from_array(value.contiguous().numpy()))

    def insert_before(self, node: onnx.NodeProto, op_type: str, operand: Tensor) -> None:
        """Pass the node's first input through `op_type`, with a constant second operand."""
        name = f"{node.output[0]}.{op_type}"
        index = [other.output[0] for other in self.nodes].index(node.output[0])
        self.model.graph.node.insert(
            index, helper.make_node(op_type, [node.input[0]], [name], name)
        )
        self.set_weight(self.model.graph.node[index], 1, operand)
        node.input[0] = name

    def _store_initializer(
        self, node: onnx.NodeProto, index: int, tensor: onnx.TensorProto
    ) -> None:
        name = f"{node.output[0]}.{index}"
        if name not in self._weights:
            self._weights[name] = self.model.graph.initializer.add()
        self._weights[name].CopyFrom(tensor)
        self._weights[name].name = name
        node.input.extend([""] * (index + 1 - len(node.input)))
        node.input[index] = name
