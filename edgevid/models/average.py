"""The TRN paper's baseline, TSN: classify each frame and average. It cannot see order."""

from torch import Tensor

from edgevid.bundle import HeadSpec
from edgevid.models.head import Head


class AverageHead(Head):
    """A frame's embedding is its logits."""

    sees_order = False

    @classmethod
    def default_spec(cls, kind: str, classes: int) -> HeadSpec:
        return HeadSpec(kind, width=classes)

    def combine(self, embeddings: Tensor) -> Tensor:
        return embeddings.mean(dim=1)
