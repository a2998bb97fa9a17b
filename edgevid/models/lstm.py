"""The ViT-ReT paper's baseline: an LSTM over the window, read at its last frame."""

from torch import Tensor, nn

from edgevid.bundle import HeadSpec
from edgevid.models.head import Head


class LstmHead(Head):
    default_frames = 20
    options = ("width", "hidden", "layers")

    def __init__(self, spec: HeadSpec, features: int, frames: int, classes: int) -> None:
        super().__init__(spec, features, frames, classes)
        self.lstm = nn.LSTM(spec.width, spec.hidden, spec.layers, batch_first=True)
        self.classifier = nn.Linear(spec.hidden, classes)

    @classmethod
    def default_spec(cls, kind: str, classes: int) -> HeadSpec:
        return HeadSpec(kind, width=256, hidden=256)

    def combine(self, embeddings: Tensor) -> Tensor:
        states, _ = self.lstm(self.centre(embeddings))
        return self.classifier(states[:, -1])
