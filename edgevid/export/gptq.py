"""GPTQ: quantize a layer's weights so that its output on calibration data changes least.

Each weight's rounding error is compensated in the weights that are not yet quantized, according
to the correlation of their inputs.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from edgevid.errors import ModelError

# x86 without VNNI adds pairs of products in 16 bits, and 255 × 64 × 2 is the most that fits.
# Within this limit every processor computes the same sums.
WEIGHT_LIMIT = 64
SAMPLES_PER_FRAME = 96
_UPDATE_BLOCK_SIZE = 128
_DAMPING = 0.05  # added to the Hessian's diagonal, as a fraction of its mean


def sample_windows(
    x: Tensor,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    generator: torch.Generator,
) -> Tensor:
    """Sample a convolution's input windows [count, C, *kernel] from `x` [batch, C, H, W].

    `padding` is top, left, bottom and right, as in ONNX.
    """
    top, left, bottom, right = padding
    if any(padding):
        x = torch.nn.functional.pad(x, (left, right, top, bottom))
    for axis in (0, 1):
        extent = (kernel[axis] - 1) * dilation[axis] + 1
        x = x.unfold(2 + axis, extent, stride[axis])[..., :: dilation[axis]]
    windows = x.permute(0, 2, 3, 1, 4, 5)
    indices = torch.randperm(windows.shape[:3].numel(), generator=generator)
    return windows[torch.unravel_index(indices[: SAMPLES_PER_FRAME * len(x)], windows.shape[:3])]


class GptqQuantizer:
    """Quantizes one input column at a time, in order of decreasing input energy."""

    def __init__(self, inputs: Tensor) -> None:
        """`inputs` [samples, inputs] are vectors that the layer's weights multiply."""
        if not inputs.isfinite().all():
            raise ModelError(
                "No int8: the backbone's activations exceed the fp16 range on the calibration "
                "clips. Use --precision fp32."
            )
        order = inputs.square().sum(dim=0).argsort(stable=True)  # reversed below, with the factor
        inputs = inputs[:, order]
        hessian = inputs.T @ inputs
        hessian.diagonal().add_(_DAMPING * hessian.diagonal().mean() + 1e-6)
        # Column j holds the coefficients with which earlier rounding errors correct input j.
        factor = torch.linalg.cholesky(hessian).flip(0, 1)
        self._factor, self._order = (factor / factor.diagonal()).numpy(), order.flip(0)

    def quantize(self, weight: Tensor, scales: Tensor, limit: int) -> Tensor:
        """Return integers in ±`limit` that, times `scales`, replace `weight` [outputs, inputs]."""
        exact, scale = (x.T[self._order].numpy() for x in (weight, scales.expand_as(weight)))
        factor, errors, quantized = self._factor, np.zeros_like(exact), np.empty_like(exact)
        for start in range(0, len(exact), _UPDATE_BLOCK_SIZE):
            block = slice(start, start + _UPDATE_BLOCK_SIZE)
            targets = exact[block] + factor[:start, block].T @ errors[:start]
            for j, target in enumerate(targets, start):
                target = target + factor[start:j, j] @ errors[start:j]
                quantized[j] = np.rint(target / scale[j]).clip(-limit, limit)
                errors[j] = exact[j] - quantized[j] * scale[j]
        return torch.from_numpy(quantized)[self._order.argsort()].T
