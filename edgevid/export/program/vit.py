"""Match a vision transformer: a patch embedding, then pre-norm residual branches.

A branch is LayerNorm → linear layers → attention or an activation → linear layer. The weight layers
are found by data flow. The operators between them can be written in many ways (fused or separate
Q, K and V; SDPA, matmul or einsum), so they are not matched by name: they are run on random
values and compared with the function that the kernel computes.
"""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx import Node

from edgevid.export.program.builder import ProgramBuilder, select_computing_node
from edgevid.export.program.float_program import (
    ACTIVATIONS,
    BLOCK_SIZE,
    FloatLayer,
    compute_attention,
)
from edgevid.export.program.tracing import (
    TracedModule,
    UnsupportedGraphError,
    aten,
    get_input,
    get_operator,
)

_WEIGHT_OPERATORS = (aten.conv2d, aten.linear, aten.layer_norm)
_SOFTMAX_OPERATORS = (aten.scaled_dot_product_attention, aten.softmax, aten._softmax)
_QUERY_SCALE = BLOCK_SIZE**-0.5
_TOLERANCE = 1e-3  # absolute; admits GELU's tanh form, which is within 5e-4 of the exact one
_ACTIVATION_INPUT_STD = 4.0  # large enough to distinguish ReLU6 from ReLU
# Only changed tokens are computed, and they are computed in every layer. So only the keys, the
# values and the program's outputs must persist between frames; all blocks share the other maps.
_RESIDUAL_MAP = "residual"


class VitProgramBuilder(ProgramBuilder):
    channels_first = False

    def __init__(self, traced: TracedModule) -> None:
        super().__init__(traced)
        self._generator = torch.Generator().manual_seed(0)
        self._weight_nodes = {n for n in traced.nodes if get_operator(n) in _WEIGHT_OPERATORS}

    def list_weight_nodes(self) -> list[Node]:
        linears = (node for node in self.traced.nodes if get_operator(node) is aten.linear)
        return [node for node in linears if self.traced.values[node].ndim > 2]

    def add_layers(self) -> UnsupportedGraphError | None:
        residual = self._add_embedding()
        while addition := self._find_residual_addition(residual):
            layer_count = len(self.layers)
            try:
                self._add_branch(residual, *addition)
            except UnsupportedGraphError as error:
                del self.layers[layer_count:]
                return error
            residual = addition[0]
        for node in self.traced.nodes:
            if self._is_norm_of(node, residual):
                self.node_layers[node] = self._add_norm(node, self.node_layers[residual], "float")
        return None

    def limit_computed_pixels(self, pixel_counts: dict[FloatLayer, int]) -> None:
        """If only the class token is read, the last block computes no other query."""
        counts = dict(pixel_counts)
        for layer in reversed(self.layers):
            token_count, count = layer.shape[1], counts[layer]
            layer.needed_pixel_count = count if count < token_count else None
            other_count = token_count if layer.op == "attention" else count
            for operand, read_count in ((layer.source, count), (layer.other, other_count)):
                if operand:
                    counts[operand] = max(counts.get(operand, 0), read_count)

    def _add_embedding(self) -> Node:
        """Add the layers before the first block, and return the node of their result."""
        first_linear = self.list_weight_nodes()[0]
        residual = tokens = self._get_source(self._require_norm([first_linear]))
        if has_leading_norm := get_operator(residual) is aten.layer_norm:
            tokens = self._get_source(residual)
        convolution = self._require_only_source(tokens, aten.conv2d)
        if get_input(convolution) is not self.traced.frame:
            raise self.create_input_error(convolution)
        layer = self.create_convolution(convolution, None)

        # With patches of zero, the tokens are the class tokens plus the position embeddings.
        noise = self._create_noise(convolution)
        offsets = self._evaluate_rows(tokens, {convolution: torch.zeros_like(noise)})
        patches = noise.flatten(-2).reshape(layer.shape[2], -1).T
        padding = (0, 0, len(offsets) - len(patches), 0)
        actual = self._evaluate_rows(tokens, {convolution: noise}) - offsets
        if padding[2] < 0 or not _is_close(actual, torch.nn.functional.pad(patches, padding)):
            raise UnsupportedGraphError.from_node(
                convolution, "is not followed by only class tokens and position embeddings"
            )
        layer.bias = offsets + torch.nn.functional.pad(layer.bias.expand_as(patches), padding)
        layer.shape, layer.map_kind = (1, len(offsets), layer.shape[2]), "float"
        self.add_layer(convolution, layer)
        if has_leading_norm:
            layer = self._add_norm(residual, layer, "float")
        layer.shared_map = _RESIDUAL_MAP
        self.node_layers[residual] = layer
        return residual

    def _find_residual_addition(self, residual: Node) -> tuple[Node, Node] | None:
        """Return the node that adds a branch to `residual`, and the branch's last node."""
        for node in self.traced.nodes:
            if get_operator(node) is aten.add and len(node.all_input_nodes) == 2:
                for skip, branch in itertools.permutations(node.all_input_nodes):
                    is_variable = not any(map(self.traced.is_constant, (skip, branch)))
                    if is_variable and self.traced.skip_reshapes(skip) is residual:
                        return node, branch
        return None

    def _add_branch(self, residual: Node, addition: Node, branch: Node) -> None:
        output_linear = self._require_only_source(branch, aten.linear)
        hidden = get_input(output_linear)
        input_linears = self._require_sources(hidden, aten.linear)
        norm = self._require_norm(input_linears)
        if not self._is_norm_of(norm, residual):
            raise self.create_input_error(norm)
        residual_layer = self.node_layers[residual]
        normalized = self._add_norm(norm, residual_layer, "signed", "normalized")
        operators = self.traced.list_ancestors(hidden, input_linears)
        if softmax := next((n for n in operators if get_operator(n) in _SOFTMAX_OPERATORS), None):
            hidden_layer = self._add_attention(input_linears, softmax, hidden, normalized)
        else:
            hidden_layer = self._add_activated_linear(input_linears, hidden, normalized)

        weight, bias = self._get_linear_parameters(output_linear)
        scale = self._get_branch_scale(output_linear, residual, addition)
        layer = self._add_linear(output_linear, hidden_layer, weight * scale[:, None], bias * scale)
        layer.other, layer.map_kind, layer.shared_map = residual_layer, "float", _RESIDUAL_MAP
        self.node_layers[addition] = layer

    def _add_attention(
        self, linears: Sequence[Node], softmax: Node, result: Node, source: FloatLayer
    ) -> FloatLayer:
        """`linears` give the queries, the keys and the values, fused or separate, in any order."""
        inputs = {node: self._create_noise(node) for node in linears}
        actual, width = self._evaluate_rows(result, inputs), self.traced.values[result].shape[-1]
        projections = torch.cat([_to_rows(noise) for noise in inputs.values()], dim=1)
        is_divisible = projections.shape[1] == 3 * width and width % BLOCK_SIZE == 0
        for order in itertools.permutations(range(3)) if is_divisible else ():
            q, k, v = (projections.chunk(3, dim=1)[index][None, None] for index in order)
            if _is_close(actual, compute_attention(q * _QUERY_SCALE, k, v)[0, 0]):
                break
        else:
            raise UnsupportedGraphError.from_node(
                softmax,
                f"is not softmax(Q·Kᵀ / {1 / _QUERY_SCALE:g})·V over all tokens with a head size "
                f"of {BLOCK_SIZE}",
            )
        weights, biases = (
            torch.cat(tensors).unflatten(0, (3, width))[list(order)]
            for tensors in zip(*map(self._get_linear_parameters, linears), strict=True)
        )
        node = linears[0]
        keys_values = self._add_linear(
            node, source, weights[1:].flatten(0, 1), biases[1:].flatten()
        )
        queries = self._add_linear(
            node, source, weights[0] * _QUERY_SCALE, biases[0] * _QUERY_SCALE
        )
        queries.shared_map = "queries"
        layer = FloatLayer(
            "attention",
            queries.shape,
            queries,
            keys_values,
            map_kind="signed",
            shared_map="attended",
        )
        return self.add_layer(softmax, layer)

    def _add_activated_linear(
        self, linears: Sequence[Node], result: Node, source: FloatLayer
    ) -> FloatLayer:
        inputs = {node: _ACTIVATION_INPUT_STD * self._create_noise(node) for node in linears}
        actual = self._evaluate_rows(result, inputs)
        for name, activation in ACTIVATIONS.items() if len(linears) == 1 else ():
            if _is_close(actual, activation(_to_rows(inputs[linears[0]]))):
                layer = self._add_linear(
                    linears[0], source, *self._get_linear_parameters(linears[0])
                )
                layer.activation, layer.shared_map = name, "hidden"
                return layer
        raise UnsupportedGraphError.from_node(
            select_computing_node(self.traced.list_ancestors(result, linears)),
            f"computes none of the kernels' activations ({', '.join(ACTIVATIONS)})",
        )

    def _get_branch_scale(self, linear: Node, residual: Node, addition: Node) -> Tensor:
        """Return the factor per channel, such as LayerScale's, with which `linear` is added."""
        noise, skipped = self._create_noise(linear), self._create_noise(residual)
        if noise.numel() == skipped.numel():
            ones = {linear: torch.ones_like(noise), residual: torch.zeros_like(skipped)}
            scale = self._evaluate_rows(addition, ones)[0]
            actual = self._evaluate_rows(addition, {linear: noise, residual: skipped})
            is_same_width = noise.shape[-1] == skipped.shape[-1] == len(scale)
            if is_same_width and _is_close(actual, _to_rows(skipped) + _to_rows(noise) * scale):
                return scale
        raise UnsupportedGraphError.from_node(
            linear, "is not added to the residual directly or with a constant factor per channel"
        )

    def _add_linear(
        self, node: Node, source: FloatLayer, weight: Tensor, bias: Tensor
    ) -> FloatLayer:
        shape = (1, source.shape[1], len(weight))
        layer = FloatLayer("product", shape, source, None, weight[:, :, None, None], bias)
        layer.map_kind = "signed"
        return self.add_layer(node, layer)

    def _add_norm(
        self, node: Node, source: FloatLayer, map_kind: str, shared_map: str | None = None
    ) -> FloatLayer:
        parameters, width = self.traced.get_parameters(node), source.shape[2]
        if (shape := list(parameters["normalized_shape"])) != [width]:
            raise UnsupportedGraphError.from_node(
                node, f"has normalized_shape={shape}; expected [{width}]"
            )
        weight, bias = parameters["weight"], parameters["bias"]
        layer = FloatLayer(
            "norm",
            source.shape,
            source,
            weight=torch.ones(width) if weight is None else weight,
            bias=torch.zeros(width) if bias is None else bias,
            epsilon=parameters["eps"],
            map_kind=map_kind,
            shared_map=shared_map,
        )
        return self.add_layer(node, layer)

    def _get_linear_parameters(self, node: Node) -> tuple[Tensor, Tensor]:
        parameters = self.traced.get_parameters(node)
        weight, bias = parameters["weight"], parameters["bias"]
        return weight, torch.zeros(len(weight)) if bias is None else bias

    def _get_source(self, node: Node) -> Node:
        return self.traced.skip_reshapes(get_input(node))

    def _is_norm_of(self, node: Node, source: Node) -> bool:
        return get_operator(node) is aten.layer_norm and self._get_source(node) is source

    def _require_norm(self, linears: Sequence[Node]) -> Node:
        """Return the LayerNorm that all of `linears` read."""
        norm = self._get_source(linears[0])
        for linear in linears:
            if get_operator(norm) is not aten.layer_norm or self._get_source(linear) is not norm:
                raise UnsupportedGraphError.from_node(
                    linear, "does not directly follow the LayerNorm of a pre-norm transformer block"
                )
        return norm

    def _require_sources(self, node: Node, expected_operator: object) -> list[Node]:
        """Return the nearest weight layers from which `node` is computed, in execution order."""
        boundary = {self.traced.frame, *self._weight_nodes, *self.node_layers}
        operators = self.traced.list_ancestors(node, boundary)
        read = {node, *(source for step in operators for source in step.all_input_nodes)}
        sources = [n for n in (self.traced.frame, *self.traced.nodes) if n in read & boundary]
        for source in sources:
            if get_operator(source) is not expected_operator:
                is_layer = source in self._weight_nodes or not operators
                cause = source if is_layer else select_computing_node(operators)
                raise UnsupportedGraphError.from_node(
                    cause, "is not part of a patch embedding or a pre-norm transformer block"
                )
        return sources

    def _require_only_source(self, node: Node, expected_operator: object) -> Node:
        *others, source = self._require_sources(node, expected_operator)
        if others:
            raise UnsupportedGraphError.from_node(source, "is one of several parallel layers")
        return source

    def _create_noise(self, node: Node) -> Tensor:
        return torch.randn(self.traced.values[node].shape, generator=self._generator)

    def _evaluate_rows(self, node: Node, inputs: dict[Node, Tensor]) -> Tensor:
        return _to_rows(self.traced.evaluate(node, inputs))


def _to_rows(tokens: Tensor) -> Tensor:
    """Return [tokens, channels]. With one frame, batch-first and token-first layouts are equal."""
    return tokens.reshape(-1, tokens.shape[-1])


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    return actual.shape == expected.shape and torch.allclose(actual, expected, 1e-4, _TOLERANCE)
