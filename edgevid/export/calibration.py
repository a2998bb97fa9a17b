"""What flows through a float graph on real frames, for choosing int8 ranges and rounding."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import onnx
import onnxruntime
import torch
from torch import Tensor

from edgevid.errors import ModelError
from edgevid.runtime.engines.base import Floats

_BATCH = 4
_BINS = 2048


def activations(
    model: onnx.ModelProto, names: Sequence[str], frames: Floats
) -> Iterator[dict[str, Tensor]]:
    """The named tensors, a few frames at a time."""
    probe = onnx.ModelProto()
    probe.CopyFrom(model)
    del probe.graph.output[:]
    names = list(dict.fromkeys(names))
    probe.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(
        probe.SerializeToString(), options, ["CPUExecutionProvider"]
    )
    for start in range(0, len(frames), _BATCH):
        values = session.run(names, {model.graph.input[0].name: frames[start : start + _BATCH]})
        yield {name: torch.from_numpy(value) for name, value in zip(names, values, strict=True)}


def compute_channel_peaks(
    model: onnx.ModelProto, names: Sequence[str], frames: Floats, channel_axis: int
) -> dict[str, Tensor]:
    """Return the largest magnitude of each channel of each named tensor."""
    peaks: dict[str, Tensor] = {}
    for batch in activations(model, names, frames):
        for name, x in batch.items():
            peak = x.abs().movedim(channel_axis, 0).flatten(1).amax(dim=1)
            peaks[name] = torch.maximum(peaks.get(name, peak), peak)
    return peaks


def ranges(
    model: onnx.ModelProto, names: Sequence[str], frames: Floats
) -> dict[str, tuple[float, float]]:
    """For each float tensor, the 8-bit range that best trades clipping against coarse steps."""
    peaks: dict[str, float] = {}
    for batch in activations(model, names, frames):
        for name, x in batch.items():
            if x.is_floating_point():  # the others are arithmetic on shapes
                peaks[name] = max(peaks.get(name, 1e-6), float(x.abs().max()))
    if overflowing := [name for name, peak in peaks.items() if not math.isfinite(peak)]:
        raise ModelError(
            f"No int8: the tensor {overflowing[0]} is not finite on the calibration clips. "
            "Use --precision fp32."
        )
    counts = {name: torch.zeros(_BINS, dtype=torch.float64) for name in peaks}
    for batch in activations(model, names, frames):
        for name, peak in peaks.items():
            counts[name] += torch.histc(batch[name], _BINS, -peak, peak)
    return {name: _best_range(counts[name].numpy(), peaks[name]) for name in peaks}


def _best_range(counts: Floats, peak: float) -> tuple[float, float]:
    edges = np.linspace(-peak, peak, _BINS + 1)
    centres, seen = (edges[:-1] + edges[1:]) / 2, np.flatnonzero(counts)
    shares = np.linspace(0.2, 1, 33)
    lows, highs = min(edges[seen[0]], 0) * shares, max(edges[seen[-1] + 1], 0) * shares
    below = np.maximum(lows[:, None] - centres, 0) ** 2 @ counts
    above = np.maximum(centres - highs[:, None], 0) ** 2 @ counts
    rounded = counts.sum() - counts[_BINS // 2]  # zeros, most of a ReLU's output, are exact
    rounding = rounded * ((highs - lows[:, None]) / 255) ** 2 / 12
    error = rounding + below[:, None] + above
    low, high = np.unravel_index(error.argmin(), error.shape)
    return float(lows[low]), float(highs[high])
