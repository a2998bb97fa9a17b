"""Run the pooling and the embedding in the kernels, so that a device needs no ONNX Runtime.

The tail's operators are applied to element indices instead of values. An index identifies one
channel of one cell, and a cell is a weighted sum of a layer's pixels: layout operators move the
indices, and an average defines new cells.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from edgevid.export.program.float_program import BLOCK_SIZE, FloatLayer, FloatTail
from edgevid.export.program.tracing import LAYOUT_OPERATORS, aten, get_input, get_operator

MAX_CELL_COUNT = 64  # per map; the `average` kernel visits every source pixel for each cell
_SPATIAL_POOLS = (aten.avg_pool2d, aten.adaptive_avg_pool2d, aten._adaptive_avg_pool2d)
_REDUCTIONS = (aten.mean, aten.sum)


@dataclass(frozen=True)
class _PooledMap:
    """Cells of one layer. Channel `c` of cell `i` has the index `start + i * channel_count + c`."""

    layer: FloatLayer
    pooling: Tensor | None  # [cells, pixels]; None if each pixel is a cell
    start: int

    @property
    def channel_count(self) -> int:
        return self.layer.shape[2]

    @property
    def pixel_count(self) -> int:
        return self.layer.shape[0] * self.layer.shape[1]

    @property
    def cell_count(self) -> int:
        return self.pixel_count if self.pooling is None else len(self.pooling)

    @property
    def stop(self) -> int:
        return self.start + self.cell_count * self.channel_count

    def contains(self, indices: Tensor) -> Tensor:
        return (indices >= self.start) & (indices < self.stop)

    def split_indices(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        """Return the cell and the channel of each index."""
        local = indices - self.start
        return local // self.channel_count, local % self.channel_count

    def get_pooling(self, cells: Tensor) -> Tensor:
        if self.pooling is None:
            return functional.one_hot(cells, self.pixel_count).float()
        return self.pooling[cells]


class PoolingAnalysis:
    def __init__(self, tail: FloatTail) -> None:
        self._traced = traced = tail.traced
        self._tail_nodes = traced.list_ancestors(traced.output, tail.inputs)
        self._maps: list[_PooledMap] = []
        self._indices: dict[Node, Any] = {}  # a tensor, or a list of them after a split
        for node, layer in tail.inputs.items():
            self._indices[node] = tail.to_node_layout(node, self._add_map(layer).view(layer.shape))
        for node in self._tail_nodes:
            if not all(source in self._indices for source in node.all_input_nodes):
                continue
            if get_operator(node) in LAYOUT_OPERATORS:
                inputs = {source: self._indices[source] for source in node.all_input_nodes}
                self._indices[node] = traced.evaluate(node, inputs)
            elif get_operator(node) in (*_SPATIAL_POOLS, *_REDUCTIONS):
                self._add_average(node)

    def count_read_pixels(self) -> dict[FloatLayer, int]:
        """Return how many leading pixels of each of the tail's inputs affect its output."""
        others = (node for node in self._tail_nodes if node not in self._indices)
        read_nodes = {self._traced.output, *(n for node in others for n in node.all_input_nodes)}
        counts = {pooled.layer: 1 for pooled in self._maps}
        for node in read_nodes & self._indices.keys():
            indices = self._indices[node]
            for pooled in self._maps:
                cells, _ = pooled.split_indices(indices[pooled.contains(indices)])
                if pooled.pooling is not None:
                    cells = pooled.pooling[cells.unique()].any(dim=0).nonzero()
                if len(cells):
                    counts[pooled.layer] = max(counts[pooled.layer], int(cells.max()) + 1)
        return counts

    def create_layers(self) -> list[FloatLayer]:
        """Return layers that compute the tail's output, or none if it has other operators."""
        node, linears = self._traced.skip_reshapes(self._traced.output), []
        while get_operator(node) is aten.linear:
            if not all(map(self._traced.is_constant, node.all_input_nodes[1:])):
                return []
            linears.append(self._traced.get_arguments(node))
            node = self._traced.skip_reshapes(get_input(node))
        features = self._indices.get(node)
        if features is None or features.numel() != features.shape[-1]:
            return []
        features = features.flatten()
        used_maps = [pooled for pooled in self._maps if pooled.contains(features).any()]
        cell_lists = [
            p.split_indices(features[p.contains(features)])[0].unique() for p in used_maps
        ]
        if max(map(len, cell_lists)) > MAX_CELL_COUNT:
            return []
        weight, bias = _compose_linears(linears[::-1], len(features))

        layers: list[FloatLayer] = []
        for pooled, used_cells in zip(used_maps, cell_lists, strict=True):
            mask, channel_count = pooled.contains(features), pooled.channel_count
            cells, channels = pooled.split_indices(features[mask])
            columns = torch.searchsorted(used_cells, cells) * channel_count + channels
            matrix = torch.zeros(len(weight), len(used_cells) * channel_count)
            matrix.index_add_(1, columns, weight[:, mask])
            shape, pooling = (1, len(used_cells), channel_count), pooled.get_pooling(used_cells)
            average = FloatLayer("average", shape, pooled.layer, weight=pooling, map_kind="float")
            partial_sum = layers[-1] if layers else None
            embedding = FloatLayer(
                "embedding",
                (1, 1, len(weight)),
                average,
                partial_sum,
                matrix,
                torch.zeros_like(bias) if partial_sum else bias,
                map_kind="float",
            )
            layers += [average, embedding]
        return layers

    def _add_map(self, layer: FloatLayer, pooling: Tensor | None = None) -> Tensor:
        """Register new cells, and return their indices [cells × channels]."""
        pooled = _PooledMap(layer, pooling, self._maps[-1].stop if self._maps else 0)
        self._maps.append(pooled)
        return torch.arange(pooled.start, pooled.stop)

    def _add_average(self, node: Node) -> None:
        """Give `node` indices if it averages cells of one map, in the same way for each channel."""
        source, indices = get_input(node), self._indices[get_input(node)]
        pooled = next((pooled for pooled in self._maps if pooled.contains(indices).all()), None)
        if pooled is None:
            return
        channel_count, shape = pooled.channel_count, self._traced.values[node].shape
        cells, channels = pooled.split_indices(indices)
        axis = _find_channel_axis(cells, channels, channel_count)
        if axis is None or (get_operator(node) in _SPATIAL_POOLS and axis >= indices.ndim - 2):
            return

        def pool_one_channel(cell_values: Tensor) -> Tensor:
            return self._traced.evaluate(node, {source: cell_values[cells.narrow(axis, 0, 1)]})

        zeros = torch.zeros(pooled.cell_count)
        cell_shape = pool_one_channel(zeros).shape
        cell_count = math.prod(cell_shape)
        if cell_count * channel_count != math.prod(shape) or cell_count > MAX_CELL_COUNT:
            return
        # The operator is linear, so its Jacobian is exactly its weights.
        pooling = torch.autograd.functional.jacobian(pool_one_channel, zeros).view(cell_count, -1)
        if pooled.pooling is not None:
            pooling = pooling @ pooled.pooling
        output_axis = [a == b for a, b in zip(shape, cell_shape, strict=True)].index(False)
        new_indices = self._add_map(pooled.layer, pooling).view(*cell_shape, channel_count)
        self._indices[node] = new_indices.transpose(output_axis, -1).squeeze(-1)


def _find_channel_axis(cells: Tensor, channels: Tensor, channel_count: int) -> int | None:
    """Return the axis along which the cell is constant and the channel counts up from 0."""
    for axis, size in enumerate(cells.shape):
        if size == channel_count and (cells == cells.narrow(axis, 0, 1)).all():  # noqa: SIM102
            if (channels.movedim(axis, -1) == torch.arange(size)).all():
                return axis
    return None


def _compose_linears(linears: list[dict[str, Any]], feature_count: int) -> tuple[Tensor, Tensor]:
    """Return the weight and bias of consecutive linear layers, zero-padded to whole blocks."""
    weight, bias = None, torch.zeros(feature_count)
    for linear in linears:
        weight = linear["weight"] if weight is None else linear["weight"] @ weight
        bias = functional.linear(bias, linear["weight"], linear["bias"])
    weight = torch.eye(feature_count) if weight is None else weight
    padding = -len(bias) % BLOCK_SIZE
    return functional.pad(weight, (0, 0, 0, padding)), functional.pad(bias, (0, padding))
