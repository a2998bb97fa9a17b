"""What the CNN and ViT builders share: convolution parameters, and the coverage rule."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch.fx import Node

from edgevid.export.program.float_program import BLOCK_SIZE, FloatLayer, FloatProgram, FloatTail
from edgevid.export.program.pooling_fusion import PoolingAnalysis
from edgevid.export.program.tracing import (
    LAYOUT_OPERATORS,
    TracedModule,
    UnsupportedGraphError,
    get_operator,
)
from edgevid.kernels.backbone import MAX_WINDOW

MAX_FLOAT_LAYER_FRACTION = 0.1  # of the weight layers, which the tail may run in fp32


class ProgramBuilder(ABC):
    channels_first: ClassVar[bool]  # the layout of the nodes in `node_layers`

    def __init__(self, traced: TracedModule) -> None:
        self.traced = traced
        self.layers: list[FloatLayer] = []
        self.node_layers: dict[Node, FloatLayer] = {}  # the layers whose results the tail may read

    @abstractmethod
    def list_weight_nodes(self) -> list[Node]:
        """List the nodes that do most of the work in this family of networks."""

    @abstractmethod
    def add_layers(self) -> UnsupportedGraphError | None:
        """Add every layer that the kernels can run, and return the first mismatch, if any."""

    def limit_computed_pixels(self, pixel_counts: dict[FloatLayer, int]) -> None:  # noqa: B027
        """Skip unread pixels, given how many leading pixels of each output the tail reads."""

    def build(self) -> FloatProgram:
        traced, weight_nodes = self.traced, self.list_weight_nodes()
        if not weight_nodes:
            raise UnsupportedGraphError("it has no 2D convolution and no linear layer over tokens")
        mismatch = self.add_layers()
        tail_nodes = traced.list_ancestors(traced.output, self.node_layers)
        float_nodes = [node for node in weight_nodes if node in tail_nodes]
        if len(float_nodes) > MAX_FLOAT_LAYER_FRACTION * len(weight_nodes):
            raise mismatch or self.create_input_error(float_nodes[0])
        if traced.frame in tail_nodes:
            reader = next(node for node in tail_nodes if node in traced.frame.users)
            raise UnsupportedGraphError.from_node(
                reader, "reads the frame but is not the first layer"
            )

        read = {traced.output, *(source for node in tail_nodes for source in node.all_input_nodes)}
        inputs = {node: layer for node, layer in self.node_layers.items() if node in read}
        tail = FloatTail(traced, inputs, self.channels_first)
        pooling = PoolingAnalysis(tail)
        self.limit_computed_pixels(pooling.count_read_pixels())
        for layer in inputs.values():
            layer.shared_map = None  # no later layer may overwrite an output
        fused_layers = pooling.create_layers()
        return FloatProgram(self.layers + fused_layers, None if fused_layers else tail)

    def add_layer(self, node: Node, layer: FloatLayer) -> FloatLayer:
        """Append `layer` if the kernels support its size. An error names `node`."""
        if (channel_count := layer.shape[2]) % BLOCK_SIZE:
            raise UnsupportedGraphError.from_node(
                node, f"has {channel_count} output channels; expected a multiple of {BLOCK_SIZE}"
            )
        if max(*layer.kernel, *layer.stride, *(size + 1 for size in layer.padding)) > MAX_WINDOW:
            raise UnsupportedGraphError.from_node(
                node,
                f"has kernel={layer.kernel}, stride={layer.stride}, padding={layer.padding}; "
                f"expected kernel and stride up to {MAX_WINDOW}, and padding below that",
            )
        self.layers.append(layer)
        return layer

    def create_convolution(self, node: Node, source: FloatLayer | None) -> FloatLayer:
        """Convert a conv2d node. `source` is None for the frame."""
        parameters = self.traced.get_parameters(node)
        if (groups := parameters["groups"]) != 1:
            raise UnsupportedGraphError.from_node(node, f"has groups={groups}; expected 1")
        weight, bias, padding = parameters["weight"], parameters["bias"], parameters["padding"]
        kernel = to_pair(weight.shape[2:])
        if padding == "same" and not all(size % 2 for size in kernel):
            raise UnsupportedGraphError.from_node(node, f"pads its {kernel} kernel asymmetrically")
        if isinstance(padding, str):
            padding = [size // 2 if padding == "same" else 0 for size in kernel]
        require_no_dilation(node, parameters)
        return FloatLayer(
            "product" if source else "patches",
            self.get_map_shape(node),
            source,
            weight=weight,
            bias=torch.zeros(len(weight)) if bias is None else bias,
            kernel=kernel,
            stride=to_pair(parameters["stride"]),
            padding=to_pair(padding),
        )

    def get_map_shape(self, node: Node) -> tuple[int, int, int]:
        *_, channels, rows, columns = self.traced.values[node].shape
        return rows, columns, channels

    def create_input_error(self, node: Node) -> UnsupportedGraphError:
        """Name the first operator that separates `node` from the layers added so far."""
        ancestors = self.traced.list_ancestors(node, {self.traced.frame, *self.node_layers})
        cause = select_computing_node(ancestors[:-1] or ancestors)
        name = get_operator(cause).__name__
        return UnsupportedGraphError.from_node(
            cause, f"applies `{name}`, which the kernels do not implement at this position"
        )


def select_computing_node(nodes: Sequence[Node]) -> Node:
    """Return the first of `nodes` that does more than rearrange elements, or else the first."""
    return next((node for node in nodes if get_operator(node) not in LAYOUT_OPERATORS), nodes[0])


def require_no_dilation(node: Node, parameters: dict[str, Any]) -> None:
    if (dilation := to_pair(parameters["dilation"])) != (1, 1):
        raise UnsupportedGraphError.from_node(node, f"has dilation={dilation}; expected (1, 1)")


def to_pair(sizes: int | Sequence[int]) -> tuple[int, int]:
    """Expand an ATen size argument, in which one value applies to both axes."""
    return (sizes, sizes) if isinstance(sizes, int) else (sizes[0], sizes[-1])
