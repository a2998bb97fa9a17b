"""Rescale and reorder a program's channels for block quantization. Its output does not change.

A block of 64 channels shares one scale, so a few large channels would leave the others few
quantized values. Each channel is divided by a factor in the layers that produce it and multiplied
by that factor in the layers that consume it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from edgevid.export.program.float_program import FloatLayer, FloatProgram
from edgevid.runtime.engines.base import Floats

_MIN_RELATIVE_ENERGY = 1e-3  # bounds the factor of a channel that is always zero
_WORDS_PER_BLOCK, _CHANNELS_PER_WORD = 16, 4  # byte j of word i is channel 16 j + i


@dataclass(frozen=True)
class _ChannelGroup:
    """Layers whose results share channels, such as a residual path, and their consumers."""

    producers: list[FloatLayer]
    consumers: list[FloatLayer]  # with op="product"

    @property
    def quantized_inputs(self) -> list[FloatLayer]:
        sources = [consumer.source for consumer in self.consumers]
        return [layer for layer in self.producers if layer in sources]


def equalize_program(program: FloatProgram, frames: Floats) -> None:
    """Modify `program` in place, from its activations on `frames` [n, C, H, W]."""
    groups = _list_channel_groups(program)
    layers = [layer for group in groups for layer in group.quantized_inputs]
    energies = {layer: torch.zeros(layer.shape[2]) for layer in layers}
    nonzero_counts = {layer: torch.zeros(layer.shape[2]) for layer in layers}
    for activations in program.compute_activations(frames):
        for layer in layers:
            energies[layer] += activations[layer].square().sum(dim=(0, 1, 2))
            nonzero_counts[layer] += activations[layer].count_nonzero(dim=(0, 1, 2))
    for group in groups:
        _rescale_channels(group, [energies[layer] for layer in group.quantized_inputs])
        if all(layer.op != "norm" for layer in group.producers):  # a norm cannot permute channels
            counts = torch.stack([nonzero_counts[layer] for layer in group.quantized_inputs])
            _reorder_channels(group, counts.sum(dim=0))


def _list_channel_groups(program: FloatProgram) -> list[_ChannelGroup]:
    """List the groups in which a factor per channel can be applied and then undone."""
    members = {layer: [layer] for layer in program.layers}
    for layer in program.layers:
        linked = {"product": layer.other, "maximum": layer.source}.get(layer.op)
        if linked:
            members[layer] = members[linked]
            members[layer].append(layer)

    groups = []
    for layer, producers in members.items():
        if layer is not producers[0] or any(output in producers for output in program.outputs):
            continue
        readers = [x for x in program.layers if x.source in producers or x.other in producers]
        is_scalable = all(
            x.op != "attention" and x.activation in ("none", "relu") for x in producers
        )
        if is_scalable and readers and all(x.op in ("product", "maximum") for x in readers):
            consumers = [x for x in readers if x.op == "product" and x.source in producers]
            groups.append(_ChannelGroup(producers, consumers))
    return groups


def _rescale_channels(group: _ChannelGroup, activation_energies: Sequence[Tensor]) -> None:
    """Minimize the product of the activations' and the weights' norms, which bounds the error."""
    weight_energies = [layer.weight.square().sum(dim=(0, 2, 3)) for layer in group.consumers]
    factors = (_average_energies(activation_energies) / _average_energies(weight_energies)) ** 0.25
    for layer in group.producers:
        if layer.op != "maximum":
            layer.weight = layer.weight / factors.view(-1, *[1] * (layer.weight.ndim - 1))
            layer.bias = layer.bias / factors
    for layer in group.consumers:
        layer.weight = layer.weight * factors.view(-1, 1, 1)


def _average_energies(energies: Sequence[Tensor]) -> Tensor:
    """Return each channel's energy relative to its tensor's mean, averaged over the tensors."""
    relative = [energy / energy.mean().clamp(min=1e-24) for energy in energies]
    return torch.stack(relative).mean(dim=0).clamp(min=_MIN_RELATIVE_ENERGY)


def _reorder_channels(group: _ChannelGroup, nonzero_counts: Tensor) -> None:
    """Put channels of similar sparsity into one word, since the kernels skip words of zeros.

    Each block receives both dense and sparse words.
    """
    words = nonzero_counts.argsort(stable=True).view(_WORDS_PER_BLOCK, -1, _CHANNELS_PER_WORD)
    order = words.permute(1, 2, 0).flatten()
    for layer in group.producers:
        if layer.op != "maximum":
            layer.weight, layer.bias = layer.weight[order], layer.bias[..., order]
    for layer in group.consumers:
        layer.weight = layer.weight[:, order]
