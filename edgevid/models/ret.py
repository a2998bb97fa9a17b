"""ReT (Wensel et al., 2023): a transformer encoder over the frames, averaged over time."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from edgevid.bundle import HeadSpec
from edgevid.models.head import Head, to_numpy


def sinusoids(frames: int, width: int) -> Tensor:
    channel = torch.arange(width)
    angle = torch.arange(frames)[:, None] / 10000 ** (channel // 2 * 2 / width)
    return torch.where(channel % 2 == 0, angle.sin(), angle.cos())


class EncoderLayer(nn.Module):
    def __init__(self, spec: HeadSpec) -> None:
        super().__init__()
        self.heads, self.width = spec.heads, spec.width
        self.qkv = nn.Linear(spec.width, 3 * spec.width)
        self.mix = nn.Linear(spec.width, spec.width)
        self.norm1 = nn.LayerNorm(spec.width)
        self.expand = nn.Linear(spec.width, spec.hidden)
        self.reduce = nn.Linear(spec.hidden, spec.width)
        self.norm2 = nn.LayerNorm(spec.width)

    def forward(self, x: Tensor) -> Tensor:
        size = self.width // self.heads
        qkv = self.qkv(x).reshape(-1, x.shape[1], 3, self.heads, size)
        q, k, v = qkv.permute(2, 0, 3, 1, 4).unbind()
        attention = (q @ k.transpose(2, 3) * size**-0.5).softmax(dim=-1)
        x = self.norm1(x + self.mix((attention @ v).transpose(1, 2).flatten(2)))
        return self.norm2(x + self.reduce(self.expand(x).relu()))

    def kernel_tensors(self) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for name in ("qkv", "mix", "expand", "reduce"):
            linear = getattr(self, name)
            tensors |= {name: linear.weight.T, f"{name}_bias": linear.bias}
        for index, norm in ((1, self.norm1), (2, self.norm2)):
            tensors |= {f"gain{index}": norm.weight, f"shift{index}": norm.bias}
        return tensors


class EncoderHead(Head):
    default_frames = 20
    options = ("width", "hidden", "layers", "heads", "positions")

    def __init__(self, spec: HeadSpec, features: int, frames: int, classes: int) -> None:
        super().__init__(spec, features, frames, classes)
        self.positions = nn.Parameter(
            sinusoids(frames, spec.width), requires_grad=spec.positions == "learned"
        )
        self.layers = nn.Sequential(*(EncoderLayer(spec) for _ in range(spec.layers)))
        self.classifier = nn.Linear(spec.width, classes)

    @classmethod
    def default_spec(cls, kind: str, classes: int) -> HeadSpec:
        return HeadSpec(kind, width=128, hidden=256, heads=8)

    def combine(self, embeddings: Tensor) -> Tensor:
        return self.classifier(self.layers(self.centre(embeddings) + self.positions).mean(dim=1))

    def kernel_weights(self) -> dict[str, NDArray[Any]]:
        """Matrices are [in, out]. Those of the layers, and their vectors, are stacked by layer.

        positions     [frames, width]
        position_qkv  [frames, 3 * width]  a position's term of the first layer, with its bias
        qkv, mix, expand, reduce, each with a _bias; gain1, shift1, gain2, shift2
        classifier, classifier_bias
        """
        layers = [x.kernel_tensors() for x in self.layers if isinstance(x, EncoderLayer)]
        return to_numpy(
            {
                "positions": self.positions,
                "position_qkv": self.positions @ layers[0]["qkv"] + layers[0]["qkv_bias"],
                **{name: torch.stack([layer[name] for layer in layers]) for name in layers[0]},
                "classifier": self.classifier.weight.T,
                "classifier_bias": self.classifier.bias,
            }
        )
