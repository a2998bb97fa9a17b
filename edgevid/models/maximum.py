"""TSN with the other consensus that EPIC-KITCHENS' models offer: each class's best frame."""

from torch import Tensor

from edgevid.models.average import AverageHead


class MaximumHead(AverageHead):
    def combine(self, embeddings: Tensor) -> Tensor:
        return embeddings.amax(dim=1)
