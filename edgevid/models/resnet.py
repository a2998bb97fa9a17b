"""ResNets of any depth and width, with torchvision's layer names, for imported weights."""

import dataclasses
from dataclasses import dataclass

from torch import Tensor, nn

from edgevid.errors import require_range

MAX_BLOCK_COUNT = 1024  # ResNet-1202 has 600


@dataclass(frozen=True)
class Stage:
    blocks: int
    inner: int  # channels inside a block
    outer: int  # channels between blocks
    stride: int
    dilation: int = 1


@dataclass(frozen=True)
class ResNetShape:
    channels: int  # of the input
    stem: int
    stages: tuple[Stage, ...]
    bottleneck: bool
    groups: int = 1  # of a bottleneck's 3×3 convolution, as in ResNeXt
    stride_first: bool = False  # a bottleneck strides on its first 1×1 convolution, as in Caffe
    eps: float = 1e-5

    def __post_init__(self) -> None:
        block_count = sum(max(stage.blocks, 1) for stage in self.stages)
        require_range("The ResNet's block count", block_count, 1, MAX_BLOCK_COUNT)

    @property
    def depth(self) -> int:
        return 2 + (3 if self.bottleneck else 2) * sum(stage.blocks for stage in self.stages)


def _conv(
    inputs: int, outputs: int, kernel: int, stride: int = 1, dilation: int = 1, groups: int = 1
) -> nn.Conv2d:
    padding = kernel // 2 * dilation
    return nn.Conv2d(inputs, outputs, kernel, stride, padding, dilation, groups, bias=False)


class Block(nn.Module):
    def __init__(self, shape: ResNetShape, stage: Stage, inputs: int) -> None:
        super().__init__()
        inner, outer, stride = stage.inner, stage.outer, stage.stride
        if shape.bottleneck:
            first, second = (stride, 1) if shape.stride_first else (1, stride)
            convs = [
                _conv(inputs, inner, 1, first),
                _conv(inner, inner, 3, second, stage.dilation, shape.groups),
                _conv(inner, outer, 1),
            ]
        else:
            convs = [_conv(inputs, inner, 3, stride, stage.dilation), _conv(inner, outer, 3)]
        self.count = len(convs)
        for index, conv in enumerate(convs, 1):
            self.add_module(f"conv{index}", conv)
            self.add_module(f"bn{index}", nn.BatchNorm2d(conv.out_channels, shape.eps))
        self.downsample = nn.Sequential()
        if stride != 1 or inputs != outer:
            self.downsample.extend(
                [_conv(inputs, outer, 1, stride), nn.BatchNorm2d(outer, shape.eps)]
            )

    def forward(self, x: Tensor) -> Tensor:
        y = x
        for index in range(1, self.count + 1):
            y = getattr(self, f"conv{index}")(y.relu() if index > 1 else y)
            y = getattr(self, f"bn{index}")(y)
        return (y + self.downsample(x)).relu()


class ResNet(nn.Sequential):
    """[batch, C, H, W] → [batch, features]"""

    def __init__(self, shape: ResNetShape) -> None:
        super().__init__()
        self.conv1 = _conv(shape.channels, shape.stem, 7, 2)
        self.bn1 = nn.BatchNorm2d(shape.stem, shape.eps)
        self.relu = nn.ReLU()
        self.maxpool = nn.MaxPool2d(3, 2, 1)
        inputs = shape.stem
        for index, stage in enumerate(shape.stages, 1):
            later = dataclasses.replace(stage, stride=1)
            rest = (Block(shape, later, stage.outer) for _ in range(stage.blocks - 1))
            self.add_module(f"layer{index}", nn.Sequential(Block(shape, stage, inputs), *rest))
            inputs = stage.outer
        self.avgpool = nn.AdaptiveAvgPool2d(1)
        self.flatten = nn.Flatten()
