"""Quantize a program's weights in blocks of 64, as the int8 kernels require (kernels/steps.h)."""

from collections import defaultdict

import torch
from torch import Tensor

from edgevid.export.gptq import WEIGHT_LIMIT, GptqQuantizer, sample_windows
from edgevid.export.program.float_program import BLOCK_SIZE, FloatLayer, FloatProgram
from edgevid.runtime.engines.base import Floats

MAX_HALF_BLOCK_NORM = 128  # the L2 norm of 32 quantized weights
_WEIGHT_LIMITS = {"signed": WEIGHT_LIMIT, "unsigned": 127}  # by the kind of the source map
_MIN_MEAN_ENERGY_FRACTION = 0.55  # above it, a map is stored minus its mean
_MAX_NONZERO_WORD_FRACTION = 0.72  # below it, skipping words of zeros is faster
_SCALE_MARGIN = 1.04  # for what rounding and its compensation add to a block's norm
_InputKey = tuple[FloatLayer | None, tuple[int, int], tuple[int, int], tuple[int, int]]


class BlockQuantizer:
    """Selects offsets and quantized weights from the program's activations on `frames`."""

    def __init__(self, program: FloatProgram, frames: Floats) -> None:
        generator = torch.Generator().manual_seed(0)
        keys = dict.fromkeys(_get_input_key(x) for x in program.layers if x.op == "product")
        calibrated = [x for x in program.layers if x.map_kind is None and x.op != "maximum"]
        self._input_samples: dict[_InputKey, list[Tensor]] = defaultdict(list)
        moments = defaultdict(list)
        for activations in program.compute_activations(frames):
            for key in keys:
                source, kernel, stride, padding = key
                assert source is not None
                x = activations[source].permute(0, 3, 1, 2)
                windows = sample_windows(x, kernel, stride, padding * 2, (1, 1), generator)
                self._input_samples[key].append(windows.permute(0, 2, 3, 1).flatten(1).half())
            for layer in calibrated:
                moments[layer].append(_compute_moments(activations[layer]))
        self._moments = {layer: torch.cat(parts).mean(dim=0) for layer, parts in moments.items()}

    def find_offset(self, layer: FloatLayer) -> Tensor | None:
        """Return the mean per channel if the layer's result should be stored minus that mean.

        A map that is mostly its mean would otherwise spend its 8 bits on a constant.
        """
        if layer.op == "maximum":
            assert layer.source is not None
            return self.find_offset(layer.source)
        if layer not in self._moments:
            return None
        mean, energy, _ = self._moments[layer]
        return mean if mean.square().sum() > _MIN_MEAN_ENERGY_FRACTION * energy.sum() else None

    def is_sparse(self, layer: FloatLayer | None) -> bool:
        if layer is None or layer not in self._moments:
            return False
        return bool(self._moments[layer][2].mean() < _MAX_NONZERO_WORD_FRACTION)

    def get_map_kind(self, layer: FloatLayer) -> str:
        is_unsigned = layer.is_rectified and self.find_offset(layer) is None
        return layer.map_kind or ("unsigned" if is_unsigned else "signed")

    def quantize_weights(self, layer: FloatLayer) -> dict[str, Tensor]:
        """Return the arrays of a `product` layer. The bias corrects the mean error."""
        assert layer.source is not None
        weights = layer.weight.permute(0, 2, 3, 1).flatten(1)
        inputs = torch.cat(self._input_samples[_get_input_key(layer)]).float()
        mean, limit = inputs.mean(dim=0), _WEIGHT_LIMITS[self.get_map_kind(layer.source)]
        gptq = GptqQuantizer(inputs - mean)
        scales = (_compute_min_scales(weights, limit) * _SCALE_MARGIN).clamp(min=1e-20)
        quantized, pending = torch.empty_like(weights), torch.ones(len(weights), dtype=torch.bool)
        while pending.any():  # GPTQ can push a block past its bound; its scale then increases
            pending_scales = scales[pending].repeat_interleave(BLOCK_SIZE, dim=1)
            quantized[pending] = gptq.quantize(weights[pending], pending_scales, limit)
            excess = _compute_min_scales(quantized, limit)
            scales = torch.where(excess > 1, scales * excess * _SCALE_MARGIN, scales)
            pending = (excess > 1).any(dim=1)

        stored_mean = mean
        if (offset := self.find_offset(layer.source)) is not None:
            stored_mean = mean - offset.repeat(layer.kernel[0] * layer.kernel[1])
        dequantized = quantized * scales.repeat_interleave(BLOCK_SIZE, dim=1)
        bias = layer.bias + weights @ mean - dequantized @ stored_mean
        if layer.other and (offset := self.find_offset(layer.other)) is not None:
            bias = bias + offset
        return {"weights": quantized.to(torch.int8), "steps": scales, "bias": bias}


def _get_input_key(layer: FloatLayer) -> _InputKey:
    """Layers with equal keys multiply their weights with the same vectors."""
    return layer.source, layer.kernel, layer.stride, layer.padding


def _compute_moments(x: Tensor) -> Tensor:
    """Return [batch, 3, channels]: the mean, the mean square and the nonzero fraction of words."""
    words = x.unflatten(3, (-1, 4, 16)).ne(0).any(dim=4).flatten(3)  # channel 16 j + i is in word i
    nonzero_fraction = words.float().mean(dim=(1, 2)).repeat(1, 4)
    return torch.stack([x.mean(dim=(1, 2)), x.square().mean(dim=(1, 2)), nonzero_fraction], dim=1)


def _compute_min_scales(weights: Tensor, limit: int) -> Tensor:
    """Return the smallest scale per block that keeps it within both `limit` and the norm bound."""
    blocks = weights.unflatten(1, (-1, BLOCK_SIZE))
    norms = blocks.unflatten(-1, (2, -1)).square().sum(dim=-1).amax(dim=-1).sqrt()
    return torch.maximum(norms / MAX_HALF_BLOCK_NORM, blocks.abs().amax(dim=-1) / limit)
