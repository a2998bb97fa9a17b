"""A whole model in torch: its description, and the modules that the description names."""

from collections import ChainMap
from collections.abc import Callable

from torch import Tensor, nn

from edgevid.bundle import BackboneSpec, HeadSpec, ModelSpec
from edgevid.bundle.schema import parse
from edgevid.errors import ModelError, require_choice
from edgevid.models.average import AverageHead
from edgevid.models.backbone import TimmBackbone
from edgevid.models.head import Head
from edgevid.models.inception import Inception
from edgevid.models.lstm import LstmHead
from edgevid.models.maximum import MaximumHead
from edgevid.models.resnet import ResNet, ResNetShape
from edgevid.models.ret import EncoderHead
from edgevid.models.trn import RelationHead

HEADS: dict[str, type[Head]] = {
    "trn": RelationHead,
    "trn-single": RelationHead,
    "ret": EncoderHead,
    "lstm": LstmHead,
    "avg": AverageHead,
}
# "max" is imported, but never trained.
_ALL_HEADS = ChainMap[str, type[Head]](HEADS, {"max": MaximumHead})
LIBRARIES: dict[str, Callable[[BackboneSpec], nn.Module]] = {
    "timm": TimmBackbone.from_spec,
    "resnet": lambda spec: ResNet(parse(ResNetShape, spec.options)),
    "inception": lambda spec: Inception(spec.name, spec.options["channels"]),
}


def first_layer(backbone: nn.Module) -> nn.Conv2d:
    """The convolution that reads the picture."""
    for module in backbone.modules():
        if isinstance(module, nn.Conv2d):
            return module
    raise ModelError("This backbone starts with no convolution, so it cannot read flow.")


def widen_input(backbone: nn.Module, channels: int) -> None:
    """Give each of `channels` the mean of the first layer's filters for red, green and blue."""
    layer = first_layer(backbone)
    if layer.in_channels != channels:
        share = layer.weight.detach().sum(dim=1, keepdim=True) / channels
        layer.weight, layer.in_channels = nn.Parameter(share.repeat(1, channels, 1, 1)), channels


def head_class(kind: str) -> type[Head]:
    require_choice("The head", kind, HEADS)
    return HEADS[kind]


def build_head(spec: HeadSpec, features: int, frames: int, classes: int) -> Head:
    require_choice("The head", spec.kind, _ALL_HEADS)
    return _ALL_HEADS[spec.kind](spec, features, frames, classes)


class Network(nn.Module):
    """One branch of a model. Modules that are not given are built with random weights."""

    def __init__(
        self, spec: ModelSpec, backbone: nn.Module | None = None, head: Head | None = None
    ) -> None:
        super().__init__()
        self.spec = spec
        branch = spec.branch
        if backbone is None:
            require_choice("The backbone's library", branch.backbone.library, LIBRARIES)
            backbone = LIBRARIES[branch.backbone.library](branch.backbone)
            if len(branch.preprocess.mean) != 3:
                widen_input(backbone, len(branch.preprocess.mean))
        if head is None:
            head = build_head(branch.head, branch.backbone.features, spec.frames, spec.classes)
        self.backbone = backbone
        self.head = head
        self.eval()

    def embed(self, frames: Tensor) -> Tensor:
        """Normalised [batch, C, H, W] → [batch, width]: all that depends on one frame alone."""
        return self.head.embed(self.backbone(frames))

    def forward(self, clips: Tensor) -> Tensor:
        """Normalised [batch, frames, C, H, W] → logits [batch, classes]."""
        embeddings = self.embed(clips.flatten(0, 1))
        return self.head.combine(embeddings.reshape(-1, self.spec.frames, embeddings.shape[1]))
