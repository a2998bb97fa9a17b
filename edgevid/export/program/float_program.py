"""The kernels' layers with float weights, and their evaluation in torch for calibration."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from edgevid.export.program.tracing import TracedModule
from edgevid.runtime.engines.base import Floats

BLOCK_SIZE = 64  # channels that share a scale; also the size of an attention head
# The kernels' activations, by their names in a bundle. The ViT builder recognizes all of them.
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "relu": functional.relu,
    "gelu": functional.gelu,
}
_BATCH_SIZE = 4


@dataclass(eq=False, repr=False)
class FloatLayer:
    """A bundle's `Layer` before quantization. Its result is [batch, rows, columns, channels].

    op          parameters
    patches     weight [outputs, C, H, W]; bias [outputs], or [tokens, outputs] with positions
    product     weight [outputs, C, H, W]; bias [outputs]
    norm        weight, bias [channels]
    average     weight [cells, source pixels]
    embedding   weight [outputs, source pixels × channels]; bias [outputs]
    """

    op: str
    shape: tuple[int, int, int]  # rows, columns, channels; tokens are one row
    source: "FloatLayer | None"  # None is the frame
    other: "FloatLayer | None" = None  # the residual; for attention, the keys and values
    weight: Tensor = torch.empty(0)  # noqa: RUF009 (replaced, never modified in place)
    bias: Tensor = torch.empty(0)  # noqa: RUF009
    activation: str = "none"
    kernel: tuple[int, int] = (1, 1)
    stride: tuple[int, int] = (1, 1)
    padding: tuple[int, int] = (0, 0)
    ceil_mode: bool = False
    epsilon: float = 0.0
    map_kind: str | None = None  # None lets calibration select the sign and an offset
    shared_map: str | None = None  # layers with the same name and shape write to the same map
    needed_pixel_count: int | None = None  # leading pixels that are read; None is all

    @property
    def is_rectified(self) -> bool:
        return self.activation == "relu" or self.op == "maximum"


@dataclass(frozen=True)
class FloatTail:
    """The operators that compute the traced module's output from the program's outputs."""

    traced: TracedModule
    inputs: dict[Node, FloatLayer]
    channels_first: bool  # the layout of the nodes in `inputs`: NCHW, or else tokens

    def to_node_layout(self, node: Node, result: Tensor) -> Tensor:
        """Rearrange a layer's result for one frame, [rows, columns, channels], as `node` has it."""
        ordered = result.permute(2, 0, 1) if self.channels_first else result
        return ordered.reshape(self.traced.values[node].shape)


@dataclass(frozen=True)
class FloatProgram:
    layers: list[FloatLayer]  # in execution order
    tail: FloatTail | None  # None if the last layer's result is the embedding

    @property
    def outputs(self) -> list[FloatLayer]:
        return list(self.tail.inputs.values()) if self.tail else self.layers[-1:]

    def compute_activations(self, frames: Floats) -> Iterator[dict[FloatLayer, Tensor]]:
        """Yield every layer's result for each small batch of `frames` [n, C, H, W]."""
        for batch in torch.from_numpy(frames).split(_BATCH_SIZE):
            results: dict[Any, Tensor] = {None: batch.permute(0, 2, 3, 1)}
            for layer in self.layers:
                other = results[layer.other] if layer.other else None
                results[layer] = _run_layer(layer, results[layer.source], other)
            del results[None]
            yield results


def _run_layer(layer: FloatLayer, x: Tensor, other: Tensor | None) -> Tensor:
    match layer.op:
        case "patches" | "product":
            x = functional.conv2d(
                x.permute(0, 3, 1, 2), layer.weight, None, layer.stride, layer.padding
            )
            x = x.permute(0, 2, 3, 1).flatten(1, 2)
            if class_token_count := layer.shape[0] * layer.shape[1] - x.shape[1]:
                x = functional.pad(x, (0, 0, class_token_count, 0))
            x = x + layer.bias
        case "maximum":
            window = layer.kernel, layer.stride, layer.padding
            x = functional.max_pool2d(x.permute(0, 3, 1, 2), *window, ceil_mode=layer.ceil_mode)
            x = x.permute(0, 2, 3, 1)
        case "norm":
            x = functional.layer_norm(x, layer.shape[-1:], layer.weight, layer.bias, layer.epsilon)
        case "attention":
            assert other is not None
            return compute_attention(x, *other.chunk(2, dim=-1))
        case "average":
            x = layer.weight @ x.flatten(1, 2)
        case "embedding":
            x = functional.linear(x.flatten(1), layer.weight, layer.bias)
    x = x.reshape(-1, *layer.shape)
    return ACTIVATIONS[layer.activation](x if other is None else x + other)


def compute_attention(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Apply the kernels' attention to [batch, 1, tokens, channels]. It does not scale `queries`."""
    q, k, v = (
        x[:, 0].unflatten(2, (-1, BLOCK_SIZE)).transpose(1, 2) for x in (queries, keys, values)
    )
    result = functional.scaled_dot_product_attention(q, k, v, scale=1.0)
    return result.transpose(1, 2).reshape(queries.shape)
