"""Temporal Relation Networks (Zhou et al., 2018), laid out as the published code has them.

Training draws three tuples a scale, as that code does. It draws at test time too; here
evaluation returns the exact expectation of the draw.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from edgevid.bundle import HeadSpec
from edgevid.errors import UsageError
from edgevid.models.head import Head, to_numpy

DRAWS = 3
MAX_TUPLES = 256


def scale_tuples(frames: int, size: int) -> list[list[int]]:
    """All increasing tuples, in order; or MAX_TUPLES of them, evenly spread through that order."""
    total = math.comb(frames, size)
    count = min(total, MAX_TUPLES)
    return [_unrank((2 * i + 1) * total // (2 * count), frames, size) for i in range(count)]


def _unrank(rank: int, frames: int, size: int) -> list[int]:
    chosen: list[int] = []
    for frame in range(frames):
        if len(chosen) < size:
            with_frame = math.comb(frames - frame - 1, size - len(chosen) - 1)
            if rank < with_frame:
                chosen.append(frame)
            else:
                rank -= with_frame
    return chosen


class KernelScale(NamedTuple):
    """Adds (Σ over tuples of ReLU(bias + Σ over k of frame[tuple[k]] @ first[k])) @ last."""

    first: Tensor  # [size, width, hidden]
    bias: Tensor  # [hidden]
    last: Tensor  # [hidden, classes]
    tuples: Tensor  # [count, size]


class Relation(nn.Module):
    """One scale: a two-layer MLP on `size` ordered frames, summed over tuples."""

    tuples: Tensor

    def __init__(self, spec: HeadSpec, frames: int, size: int, classes: int) -> None:
        super().__init__()
        self.first = nn.Linear(size * (spec.width - spec.direct), spec.hidden)
        self.last = nn.Linear(spec.hidden, classes)
        self.register_buffer("tuples", torch.tensor(scale_tuples(frames, size)), persistent=False)
        self.size = size
        self.draws = min(DRAWS, len(self.tuples))

    def blocks(self) -> Tensor:
        """The first layer as [size, width, hidden]: one block for each position in a tuple."""
        return self.first.weight.T.reshape(self.size, -1, self.first.out_features)

    def forward(self, x: Tensor) -> Tensor:
        if self.training:
            drawn = self.tuples[torch.randperm(len(self.tuples))[: self.draws]]
            hidden = self.first(x[:, drawn].flatten(2))
        else:
            # The layer is linear in each frame: project each once, then add up each tuple's terms.
            terms = (x.unsqueeze(1) @ self.blocks()).flatten(1, 2)  # [batch, size * frames, hidden]
            rows = self.tuples + torch.arange(self.size, device=x.device) * x.shape[1]
            # index_select exports as one Gather; terms[:, rows] would be a transposed GatherND.
            selected = terms.index_select(1, rows.flatten()).unflatten(1, rows.shape)
            hidden = selected.sum(dim=2) + self.first.bias
        return self.draws * self.last(hidden.relu().mean(dim=1))

    def kernel_scale(self, width: int) -> KernelScale:
        first = self.blocks()
        first = nn.functional.pad(first, (0, 0, 0, width - first.shape[1]))
        last = self.last.weight.T * self.draws / len(self.tuples)
        return KernelScale(first, self.first.bias, last, self.tuples)


class Direct(nn.Module):
    """A linear function of each channel's mean, and of how much it changes from frame to frame.

    It knows nothing of order, and so needs far fewer clips than the relations do.
    """

    def __init__(self, channels: int, classes: int) -> None:
        super().__init__()
        self.mean = nn.Linear(channels, classes)
        self.change = nn.Linear(channels, classes, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.mean(x.mean(dim=1)) + self.change((x[:, 1:] - x[:, :-1]).abs().mean(dim=1))

    def kernel_scales(self, spec: HeadSpec, frames: int) -> Iterator[KernelScale]:
        """The same, but for the bias, as relations: v = ReLU(v) - ReLU(-v), and |v| their sum."""
        mean, change = self.mean.weight.T.cpu(), self.change.weight.T.cpu()
        classes, channels = torch.eye(mean.shape[1]), torch.eye(spec.direct)
        singles = torch.arange(frames)[:, None]
        neighbours = torch.cat([singles[:-1], singles[1:]], dim=1)
        both_ways = torch.cat([neighbours, neighbours.flip(1)])
        for first, last, tuples in (
            (torch.cat([mean, -mean], 1)[None], torch.cat([classes, -classes]) / frames, singles),
            (torch.stack([-channels, channels]), change / (frames - 1), both_ways),
        ):
            spare = -len(last) % spec.hidden
            first = nn.functional.pad(first, (0, spare, spec.width - spec.direct, 0))
            last = nn.functional.pad(last, (0, 0, 0, spare))
            for part, out in zip(first.split(spec.hidden, 2), last.split(spec.hidden), strict=True):
                yield KernelScale(part, torch.zeros(spec.hidden), out, tuples)


class RelationHead(Head):
    """`trn` sums the scales from all frames down to pairs; `trn-single` has the first alone.

    The last `spec.direct` channels of the embedding pass the relations by, and go to `Direct`.
    """

    options = ("width", "hidden")

    def __init__(self, spec: HeadSpec, features: int, frames: int, classes: int) -> None:
        super().__init__(spec, features, frames, classes)
        if frames < 2:
            raise UsageError("A TRN relates two frames or more. Use --head avg for one frame.")
        sizes = range(frames, 1, -1) if spec.kind == "trn" else [frames]
        self.scales = nn.ModuleList(Relation(spec, frames, size, classes) for size in sizes)
        self.direct = Direct(spec.direct, classes) if spec.direct else None

    @classmethod
    def default_spec(cls, kind: str, classes: int) -> HeadSpec:
        return HeadSpec(kind, width=256, hidden=256 if kind == "trn" else 512)

    def combine(self, embeddings: Tensor) -> Tensor:
        x = self.centre(embeddings.relu())
        terms = []
        if self.direct:
            x, rest = x.split([self.spec.width - self.spec.direct, self.spec.direct], dim=2)
            terms.append(self.direct(rest))
        return torch.stack([*(scale(x) for scale in self.scales), *terms]).sum(dim=0)

    def kernel_weights(self) -> dict[str, NDArray[Any]]:
        """logits = last_bias + Σ over scales s of (Σ over tuples of ReLU(hidden)) @ last[s].

        first       [blocks, width, hidden]  each scale's blocks, in the order of the scales
        first_bias  [scales, hidden]
        last        [scales, hidden, classes]  times draws / tuples
        last_bias   [classes]  the sum of each scale's, times its draws
        tuples.s    [count, size] int32

        `Direct` adds scales of its own after the relations'.
        """
        relations = [scale for scale in self.scales if isinstance(scale, Relation)]
        scales = [relation.kernel_scale(self.spec.width) for relation in relations]
        biases = [relation.last.bias * relation.draws for relation in relations]
        if self.direct:
            scales += self.direct.kernel_scales(self.spec, self.frames)
            biases.append(self.direct.mean.bias)
        return to_numpy(
            {
                "first": torch.cat([s.first.cpu() for s in scales]),
                "first_bias": torch.stack([s.bias.cpu() for s in scales]),
                "last": torch.stack([s.last.cpu() for s in scales]),
                "last_bias": torch.stack(biases).sum(dim=0),
                **{f"tuples.{index}": s.tuples.int() for index, s in enumerate(scales)},
            }
        )
