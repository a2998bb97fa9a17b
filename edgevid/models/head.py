"""What every head is: a linear embedding of each frame, then a function of the window."""

from typing import Any, ClassVar

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from edgevid.bundle import HeadSpec


class Head(nn.Module):
    """The embedding depends on one frame alone, so a bundle computes it with the backbone."""

    default_frames: ClassVar[int] = 8
    sees_order: ClassVar[bool] = True
    options: ClassVar[tuple[str, ...]] = ()  # the fields of its spec that a user may set

    def __init__(self, spec: HeadSpec, features: int, frames: int, classes: int) -> None:
        super().__init__()
        self.spec = spec
        self.frames = frames
        self.embed: nn.Module = nn.Linear(features, spec.width)

    @classmethod
    def default_spec(cls, kind: str, classes: int) -> HeadSpec:
        raise NotImplementedError

    def forward(self, features: Tensor) -> Tensor:
        """[batch, frames, features] → [batch, classes]"""
        return self.combine(self.embed(features))

    def combine(self, embeddings: Tensor) -> Tensor:
        """[batch, frames, width] → [batch, classes]"""
        raise NotImplementedError

    def kernel_weights(self) -> dict[str, NDArray[Any]]:
        """The weights of `combine` as a fused kernel reads them; empty if there is none."""
        return {}

    def centre(self, x: Tensor) -> Tensor:
        """Take the window's mean from the centred channels, leaving change without appearance."""
        if not self.spec.centred:
            return x
        mask = (torch.arange(self.spec.width, device=x.device) < self.spec.centred).to(x.dtype)
        return x - x.mean(dim=1, keepdim=True) * mask


def to_numpy(tensors: dict[str, Tensor]) -> dict[str, NDArray[Any]]:
    return {name: tensor.detach().cpu().contiguous().numpy() for name, tensor in tensors.items()}
