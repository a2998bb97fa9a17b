"""Tell a backbone from its keys and shapes, and name the file's layer for each of its own."""

import dataclasses
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from edgevid.bundle import BackboneSpec
from edgevid.errors import ModelError
from edgevid.importers.state_dict import Sources, StateDictReader, listed
from edgevid.models.inception import Inception, Unit
from edgevid.models.resnet import ResNet, ResNetShape, Stage

# name → its first unit, and what follows a unit's name in its convolution and its batch norm
_INCEPTIONS = {
    "BNInception": ("conv1_7x7_s2", "", "_bn"),
    "InceptionV3": ("conv", "_Conv2D", "_batchnorm"),
}
_BLOCKS = {
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
}


@dataclass(frozen=True)
class ImportedBackbone:
    spec: BackboneSpec
    channels: int  # of its input
    sources: Sources


@dataclass(frozen=True)
class ResNetHints:
    """What shapes do not show."""

    depth: int | None = None  # as stated, which tells a lost block from a shallower network
    strides: Sequence[int] = (1, 2, 2, 2)
    dilations: Sequence[int] = (1, 1, 1, 1)
    stride_first: bool = False
    eps: float = 1e-5


def find_backbone(weights: StateDictReader, root: str, hints: ResNetHints) -> ImportedBackbone:
    """`root` starts the backbone's keys."""
    for name, (first, conv, norm) in _INCEPTIONS.items():
        if {f"{root}{first}{conv}", f"{root}{first}{norm}"} & weights.layers:
            channels = weights.shape(f"{root}{first}{conv}", 4)[1]
            with torch.device("meta"):  # only its layer names are used
                module = Inception(name, channels)
            sources: Sources = {
                f"{path}.{part}": [f"{root}{unit.name}{ending}"]
                for path, unit in module.named_modules()
                if isinstance(unit, Unit)
                for part, ending in (("conv", conv), ("bn", norm))
            }
            spec = BackboneSpec(name, module.features, "inception", options={"channels": channels})
            return ImportedBackbone(spec, channels, sources)
    if weights.has(rf"{root}layer1\.\d+\.conv1\."):
        return _resnet(weights, root, hints)
    keys = [key for key in weights.tensors if key.startswith(root)]
    raise unknown_backbone(weights, f"with the keys {listed(keys, 3)}")


def unknown_backbone(weights: StateDictReader, which: str) -> ModelError:
    return ModelError(
        f"The backbone of {weights.path}, {which}, is not one that edgevid imports: ResNet, "
        "ResNeXt, BN-Inception or TRN's InceptionV3. If it sees one frame at a time, build it in "
        "Python and export it with edgevid.export.export_module."
    )


def _resnet(weights: StateDictReader, root: str, hints: ResNetHints) -> ImportedBackbone:
    wrapped = weights.has(rf"{root}layer1\.\d+\.conv1\.conv\.")

    def source(layer: str) -> str:
        return root + (_mmaction_name(layer) if wrapped else layer)

    shape = _resnet_shape(weights, source, root, hints)
    with torch.device("meta"):  # only its layer names are used
        module = ResNet(shape)
    name = f"resnext{shape.depth}" if shape.groups > 1 else f"resnet{shape.depth}"
    spec = BackboneSpec(name, shape.stages[-1].outer, "resnet", options=dataclasses.asdict(shape))
    sources: Sources = {layer: [source(layer)] for layer, _ in module.named_modules()}
    return ImportedBackbone(spec, shape.channels, sources)


def _mmaction_name(layer: str) -> str:
    """mmaction2 keeps each convolution with its batch norm in one module."""
    layer = re.sub(r"conv\d$", r"\g<0>.conv", layer)
    layer = re.sub(r"bn(\d)$", r"conv\1.bn", layer)
    return layer.replace("downsample.0", "downsample.conv").replace("downsample.1", "downsample.bn")


def _resnet_shape(
    weights: StateDictReader, source: Callable[[str], str], root: str, hints: ResNetHints
) -> ResNetShape:
    blocks = tuple(
        max(len(weights.numbers(rf"{root}layer{stage}\.(\d{{1,3}})\.")), 1)
        for stage in range(1, len(hints.strides) + 1)
    )
    if blocks not in _BLOCKS.values():
        blocks = _BLOCKS.get(hints.depth or 0, blocks)[: len(blocks)]
    bottleneck = weights.has(rf"{root}layer1\.\d+\.conv3\.")

    def conv(stage: int, number: int) -> Sequence[int]:
        """Any block of the stage will do, so that a missing weight is listed with the others."""
        layers = [source(f"layer{stage}.{b}.conv{number}") for b in range(blocks[stage - 1])]
        return weights.shape(
            next((x for x in layers if f"{x}.weight" in weights.tensors), layers[0]), 4
        )

    stages = tuple(
        Stage(count, conv(index, 1)[0], conv(index, 3 if bottleneck else 2)[0], stride, dilation)
        for index, (count, stride, dilation) in enumerate(
            zip(blocks, hints.strides, hints.dilations, strict=False), 1
        )
    )
    groups = max(stages[0].inner // conv(1, 2)[1], 1)
    if any(stage.inner % groups for stage in stages):
        groups = 1  # no ResNeXt: `create_state_dict` then names the weights that do not fit
    stem, channels, *_ = weights.shape(source("conv1"), 4)
    return ResNetShape(channels, stem, stages, bottleneck, groups, hints.stride_first, hints.eps)
