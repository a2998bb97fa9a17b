"""Match a convolutional network: conv2d → batch norm → residual add → ReLU, and max pooling."""

import operator

from torch.fx import Node

from edgevid.export.program.builder import ProgramBuilder, require_no_dilation, to_pair
from edgevid.export.program.float_program import FloatLayer
from edgevid.export.program.tracing import UnsupportedGraphError, aten, get_input, get_operator


class CnnProgramBuilder(ProgramBuilder):
    channels_first = True

    def list_weight_nodes(self) -> list[Node]:
        return [node for node in self.traced.nodes if get_operator(node) is aten.conv2d]

    def add_layers(self) -> UnsupportedGraphError | None:
        first_mismatch = None
        for node in self.traced.nodes:
            try:
                if get_operator(node) is aten.conv2d:
                    self._add_convolution(node)
                elif get_operator(node) is aten.max_pool2d and get_input(node) in self.node_layers:
                    self._add_max_pool(node)
            except UnsupportedGraphError as error:
                first_mismatch = first_mismatch or error
        return first_mismatch

    def _add_convolution(self, node: Node) -> None:
        """Fuse each following operator that is the only consumer of the result before it."""
        source = self.node_layers.get(get_input(node))
        if source is None and (self.layers or get_input(node) is not self.traced.frame):
            raise self.create_input_error(node)
        layer = self.create_convolution(node, source)
        result = self._fuse_residual(layer, self._fold_batch_norm(layer, node))
        if relu := self.traced.find_only_consumer(result, aten.relu):
            layer.activation, result = "relu", relu
        self.node_layers[result] = self.add_layer(node, layer)

    def _fold_batch_norm(self, layer: FloatLayer, node: Node) -> Node:
        norm = self.traced.find_only_consumer(node, aten._native_batch_norm_legit_no_training)
        result = norm and self.traced.find_only_consumer(norm, operator.getitem)
        if norm is None or result is None:
            return node
        parameters = self.traced.get_parameters(norm)
        scale = (parameters["running_var"] + parameters["eps"]).rsqrt()
        if parameters["weight"] is not None:
            scale = scale * parameters["weight"]
        layer.weight = layer.weight * scale.view(-1, 1, 1, 1)
        layer.bias = (layer.bias - parameters["running_mean"]) * scale
        if parameters["bias"] is not None:
            layer.bias = layer.bias + parameters["bias"]
        return result

    def _fuse_residual(self, layer: FloatLayer, node: Node) -> Node:
        """If both operands are convolutions, the one that is computed last gets the addition."""
        add = self.traced.find_only_consumer(node, aten.add)
        if add is None or self.traced.get_arguments(add)["alpha"] != 1:
            return node
        for operand in add.all_input_nodes:
            if (residual := self.node_layers.get(operand)) and residual.shape == layer.shape:
                layer.other = residual
                return add
        return node

    def _add_max_pool(self, node: Node) -> None:
        source, parameters = self.node_layers[get_input(node)], self.traced.get_arguments(node)
        if not source.is_rectified:  # the kernel pads with zeros, not with negative infinity
            raise UnsupportedGraphError.from_node(node, "max-pools values that no ReLU precedes")
        require_no_dilation(node, parameters)
        layer = FloatLayer(
            "maximum",
            self.get_map_shape(node),
            source,
            kernel=to_pair(parameters["kernel_size"]),
            stride=to_pair(parameters["stride"] or parameters["kernel_size"]),
            padding=to_pair(parameters["padding"]),
            ceil_mode=parameters["ceil_mode"],
        )
        self.node_layers[node] = self.add_layer(node, layer)
