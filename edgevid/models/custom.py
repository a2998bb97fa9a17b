"""A user's own module as a head. It has no kernel, and runs through its ONNX graph."""

from torch import Tensor, nn

from edgevid.bundle import HeadSpec
from edgevid.models.head import Head


class CustomHead(Head):
    """`module` takes [batch, frames, features], so the ring holds the features as they are."""

    def __init__(self, module: nn.Module, features: int, frames: int) -> None:
        super().__init__(HeadSpec("custom", features), 1, frames, 1)
        self.embed = nn.Identity()
        self.module = module

    def combine(self, embeddings: Tensor) -> Tensor:
        return self.module(embeddings)
