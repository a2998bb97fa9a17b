"""BN-Inception and InceptionV3 as TSN and TRN use them, for imported weights.

Neither is torchvision's or timm's network of that name: convolutions have a bias, and kernels
and pools differ. Each is written as a plan, in which a list runs in turn and a `Fork` side by side.
"""

from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Conv:
    name: str  # in checkpoints
    outputs: int
    kernel: tuple[int, int] = (1, 1)
    stride: int = 1
    padded: bool = True


@dataclass(frozen=True)
class Pool:
    """Always 3×3."""

    average: bool = False
    stride: int = 1


class Fork:
    def __init__(self, *branches: "Plan") -> None:
        self.branches = branches


Plan: TypeAlias = "Conv | Pool | Fork | list[Plan]"
SQUARE, TALL, WIDE = (3, 3), (7, 1), (1, 7)
HALVE, AVERAGE, MAX = Pool(stride=2), Pool(average=True), Pool()


def _bn_block(
    block: str, single: int, a: int, b: int, c: int, d: int, pool: Pool, proj: int
) -> Fork:
    """`a` → `b` is the 3×3 branch and `c` → `d` → `d` the double one."""
    name, stride = f"inception_{block}_", pool.stride
    middle: list[Plan] = [
        [Conv(f"{name}3x3_reduce", a), Conv(f"{name}3x3", b, SQUARE, stride)],
        [
            Conv(f"{name}double_3x3_reduce", c),
            Conv(f"{name}double_3x3_1", d, SQUARE),
            Conv(f"{name}double_3x3_2", d, SQUARE, stride),
        ],
    ]
    if stride > 1:
        return Fork(*middle, pool)
    return Fork(Conv(f"{name}1x1", single), *middle, [pool, Conv(f"{name}pool_proj", proj)])


BN_INCEPTION: list[Plan] = [
    Conv("conv1_7x7_s2", 64, (7, 7), 2),
    HALVE,
    Conv("conv2_3x3_reduce", 64),
    Conv("conv2_3x3", 192, SQUARE),
    HALVE,
    _bn_block("3a", 64, 64, 64, 64, 96, AVERAGE, 32),
    _bn_block("3b", 64, 64, 96, 64, 96, AVERAGE, 64),
    _bn_block("3c", 0, 128, 160, 64, 96, HALVE, 0),
    _bn_block("4a", 224, 64, 96, 96, 128, AVERAGE, 128),
    _bn_block("4b", 192, 96, 128, 96, 128, AVERAGE, 128),
    _bn_block("4c", 160, 128, 160, 128, 160, AVERAGE, 128),
    _bn_block("4d", 96, 128, 192, 160, 192, AVERAGE, 128),
    _bn_block("4e", 0, 128, 192, 192, 256, HALVE, 0),
    _bn_block("5a", 352, 192, 320, 160, 224, AVERAGE, 128),
    _bn_block("5b", 352, 192, 320, 192, 224, MAX, 128),
]


def _tower(name: str, first: int, *rest: tuple[int, tuple[int, int]]) -> list[Plan]:
    """A 1×1 convolution, then others given as (outputs, kernel)."""
    later = (Conv(f"{name}_conv_{i}", *conv) for i, conv in enumerate(rest, 1))
    return [Conv(f"{name}_conv", first), *later]


def _shrink(name: str, outputs: int) -> Conv:
    return Conv(name, outputs, SQUARE, 2, padded=False)


def _block_a(name: str, proj: int) -> Fork:
    return Fork(
        Conv(f"{name}_conv", 64),
        _tower(f"{name}_tower", 48, (64, (5, 5))),
        _tower(f"{name}_tower_1", 64, (96, SQUARE), (96, SQUARE)),
        [AVERAGE, Conv(f"{name}_tower_2_conv", proj)],
    )


def _block_b(name: str) -> Fork:
    return Fork(
        _shrink(f"{name}_conv", 384),
        [_tower(f"{name}_tower", 64, (96, SQUARE)), _shrink(f"{name}_tower_conv_2", 96)],
        HALVE,
    )


def _block_c(name: str, c: int) -> Fork:
    return Fork(
        Conv(f"{name}_conv", 192),
        _tower(f"{name}_tower", c, (c, TALL), (192, WIDE)),
        _tower(f"{name}_tower_1", c, (c, WIDE), (c, TALL), (c, WIDE), (192, TALL)),
        [AVERAGE, Conv(f"{name}_tower_2_conv", 192)],
    )


def _block_d(name: str) -> Fork:
    return Fork(
        [_tower(f"{name}_tower", 192), _shrink(f"{name}_tower_conv_1", 320)],
        [
            _tower(f"{name}_tower_1", 192, (192, TALL), (192, WIDE)),
            _shrink(f"{name}_tower_1_conv_3", 192),
        ],
        HALVE,
    )


def _block_e(name: str, pool: Pool) -> Fork:
    def both(tower: str) -> Fork:
        unit = f"{name}_{tower}_mixed_conv"
        return Fork(Conv(unit, 384, (3, 1)), Conv(f"{unit}_1", 384, (1, 3)))

    return Fork(
        Conv(f"{name}_conv", 320),
        [_tower(f"{name}_tower", 384), both("tower")],
        [_tower(f"{name}_tower_1", 448, (384, SQUARE)), both("tower_1")],
        [pool, Conv(f"{name}_tower_2_conv", 192)],
    )


INCEPTION_V3: list[Plan] = [
    _shrink("conv", 32),
    Conv("conv_1", 32, SQUARE, padded=False),
    Conv("conv_2", 64, SQUARE),
    HALVE,
    Conv("conv_3", 80),
    Conv("conv_4", 192, SQUARE, padded=False),
    HALVE,
    _block_a("mixed", 32),
    _block_a("mixed_1", 64),
    _block_a("mixed_2", 64),
    _block_b("mixed_3"),
    _block_c("mixed_4", 128),
    _block_c("mixed_5", 160),
    _block_c("mixed_6", 160),
    _block_c("mixed_7", 192),
    _block_d("mixed_8"),
    _block_e("mixed_9", AVERAGE),
    _block_e("mixed_10", MAX),
]
PLANS = {"BNInception": BN_INCEPTION, "InceptionV3": INCEPTION_V3}


class Unit(nn.Sequential):
    def __init__(self, plan: Conv, inputs: int) -> None:
        super().__init__()
        self.name = plan.name
        padding = (plan.kernel[0] // 2, plan.kernel[1] // 2) if plan.padded else 0
        self.conv = nn.Conv2d(inputs, plan.outputs, plan.kernel, plan.stride, padding)
        self.bn = nn.BatchNorm2d(plan.outputs)
        self.relu = nn.ReLU()


class AveragedUnit(Unit):
    """An average pool and then a 1×1 unit, with the pool moved behind the convolution.

    Both are linear, so the result is the same, and there the pool has a fifth of the channels.
    Written as a depthwise convolution, it also takes in the batch norm and the ReLU.
    """

    box: Tensor

    def __init__(self, plan: Conv, inputs: int) -> None:
        super().__init__(plan, inputs)
        self.register_buffer("box", torch.full((plan.outputs, 1, 3, 3), 1 / 9), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        x = nn.functional.conv2d(x, self.conv.weight)
        x = nn.functional.conv2d(
            x, self.box, self.conv.bias, padding=1, groups=self.conv.out_channels
        )
        return self.relu(self.bn(x))


class Concatenate(nn.ModuleList):
    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([branch(x) for branch in self], dim=1)


def _build(plan: Plan, channels: int) -> tuple[nn.Module, int]:
    """The module, and the channels that leave it."""
    match plan:
        case Conv():
            return Unit(plan, channels), plan.outputs
        case [Pool(average=True), Conv() as conv]:
            return AveragedUnit(conv, channels), conv.outputs
        case Pool(stride=2):
            return nn.MaxPool2d(3, 2, ceil_mode=True), channels
        case Pool():  # every average pool is taken above, with its convolution
            return nn.MaxPool2d(3, 1, 1), channels
        case Fork():
            branches, widths = zip(*(_build(b, channels) for b in plan.branches), strict=True)
            return Concatenate(branches), sum(widths)
    steps = nn.Sequential()
    for step in plan:
        module, channels = _build(step, channels)
        steps.append(module)
    return steps, channels


class Inception(nn.Sequential):
    """[batch, C, H, W] → [batch, features]"""

    def __init__(self, name: str, channels: int) -> None:
        body, self.features = _build(PLANS[name], channels)
        super().__init__(body, nn.AdaptiveAvgPool2d(1), nn.Flatten())
