"""Fit a head to cached features."""

import copy
import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from edgevid.bundle import HeadSpec, Output
from edgevid.datasets import Clip
from edgevid.models.backbone import Tap
from edgevid.models.head import Head
from edgevid.models.network import build_head, head_class
from edgevid.training.examples import Cut
from edgevid.training.features import DIMMED, EMPTY, NOISY, Features, Floats
from edgevid.training.loss import clip_weights, losses, targets_of
from edgevid.training.split import Indices
from edgevid.training.windows import Take, Times

BATCH, IDLE_BATCH = 32, 24  # windows that show their clip's labels, and that show nothing
LEARNING_RATES = 1e-3, 3e-3  # of the widest heads, and of narrow ones
WEIGHT_DECAY = 0.05
DROPOUT = 0.1
CONTRAST = 0.5, 1.4  # the range of factors on what changes in a window
LOOKS_SPREAD = 0.7  # the deviation of the logarithm of a further factor, for each channel
AVERAGING = 0.15  # the share of the steps that the running average of the weights spans
_SAMPLE = 256  # clips that give the features' statistics
_REMEMBERED = 4096  # clips whose progress is kept
_REMEMBERED_BYTES = 48 << 20  # of features
_SMALL = 1_000_000  # weights: threads mostly wait for each other, and far longer on a busy machine
_CLASS_SAMPLE = 16  # clips that show whether a class moves
_MOVES = 0.3  # of `Task.motion`; still scenes from a noisy camera give up to 0.2


@dataclass(frozen=True)
class Task:
    """What a head is fitted to. With `shuffle`, it never sees a window's frames in order."""

    features: Features
    tap: Tap
    output: Output
    shuffle: bool = False

    def frames_of(self, clip: Clip) -> Floats:
        return torch.from_numpy(self.features.read(clip, self.tap)).float().numpy()

    @torch.no_grad()
    def logits(self, head: Head, clips: Sequence[Clip]) -> Tensor:
        """On the frames that `predict` takes."""
        rng, found = np.random.default_rng(0), []
        for start in range(0, len(clips), BATCH):
            x = np.stack([self.features.window(c, self.tap) for c in clips[start : start + BATCH]])
            x = np.stack([rng.permutation(window) for window in x]) if self.shuffle else x
            found.append(head(torch.from_numpy(x)))
        return torch.cat(found)

    def progress(self, clip: Clip) -> Times:
        """The share of the clip's motion that is over at each of its frames."""
        steps = np.linalg.norm(np.diff(self.frames_of(clip)[:EMPTY], axis=0), axis=1)
        total = np.cumsum([0, *(steps + 1e-6)], dtype=np.float64)
        return total / total[-1]

    def motion(self, clip: Clip) -> float:
        """The clip's deviation over time, as a multiple of what noise does to its scene."""
        rows = self.frames_of(clip)
        noise = np.linalg.norm(rows[NOISY] - rows[EMPTY])
        return float(np.linalg.norm(rows[:EMPTY].std(axis=0)) / (noise + 1e-6))

    def moving(self, clips: Sequence[Clip]) -> list[Clip]:
        """The clips whose stills show nothing. A pose or a place is as much there in a still."""
        of_class = defaultdict(list)
        for clip in clips:
            of_class[clip.label].append(clip)
        moves = dict.fromkeys(self.output.background_labels, True)
        for label, own in of_class.items():
            motions = [self.motion(clip) for clip in own[:: math.ceil(len(own) / _CLASS_SAMPLE)]]
            moves.setdefault(label, bool(np.quantile(motions, 0.75) > _MOVES))
        return [clip for clip in clips if not clip.labels or moves[clip.label]]


class CellEmbedding(nn.Module):
    """One projection for every cell of the grid, so that what is learnt in one holds in all."""

    def __init__(self, features: int, width: int, cells: int) -> None:
        super().__init__()
        self.shared = nn.Linear(features // cells, math.ceil(width / cells))
        self.width, self.cells = width, cells

    def forward(self, x: Tensor) -> Tensor:
        return self.shared(x.unflatten(-1, (-1, self.cells)).mT).mT.flatten(-2)[..., : self.width]

    @torch.no_grad()
    def linear(self) -> nn.Linear:
        weight = torch.kron(self.shared.weight, torch.eye(self.cells))[: self.width]
        linear = nn.Linear(*weight.T.shape).requires_grad_(False)
        linear.weight.copy_(weight)
        linear.bias.copy_(self.shared.bias.repeat_interleave(self.cells)[: self.width])
        return linear


class Fit:
    """A head in training. It sees standardised features; `head` gives one that takes raw ones.

    Windows that show nothing are made from the `idle` clips. If `base` gives the labels' logits
    already, the head has one output, which is added to them all and so only gates them.
    """

    def __init__(
        self,
        task: Task,
        spec: HeadSpec,
        clips: Sequence[Clip],
        seed: int,
        idle: Sequence[Clip] = (),
        base: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        torch.manual_seed(seed)
        self._task, self._clips, self._idle, self._base = task, clips, idle, base
        self._output = dataclasses.replace(task.output, gated=task.output.gated and bool(idle))
        self._in_streams = head_class(spec.kind).sees_order and not task.shuffle
        self._rng = np.random.default_rng(seed)
        self._shares = clip_weights(clips, task.output).double().cumsum(0).numpy()
        self._positions: dict[bool, Times] = {}
        self._progress = functools.lru_cache(_REMEMBERED)(task.progress)
        chosen = self._rng.permutation(len(clips))[:_SAMPLE].tolist()
        sample = np.concatenate([task.features.window(clips[i], task.tap) for i in chosen])
        self._mean, self._scale = standardiser(sample)
        kept = _REMEMBERED_BYTES // task.features.read(clips[0], task.tap).nbytes
        self._read = functools.lru_cache(kept)(task.features.read)
        classes = 1 if base else len(task.output.labels)
        self._live = build_head(spec, sample.shape[1], task.features.frames, classes).train()
        if self._live.sees_order and 1 < (cells := task.tap.cells) <= spec.width // 2:
            self._live.embed = CellEmbedding(sample.shape[1], spec.width, cells)
            self._mean, self._scale = (
                values.reshape(-1, cells).mean(axis=1).repeat(cells)
                for values in (self._mean, self._scale)
            )
        # Blending hides the scene from a head that sees it, but blurs the pace of what moves.
        self._blends = spec.centred < spec.width
        self._average = copy.deepcopy(self._live).eval().requires_grad_(False)
        self._optimiser = torch.optim.AdamW(
            self._live.parameters(), _learning_rate(spec), weight_decay=WEIGHT_DECAY, fused=True
        )

    def run(self, epochs: int, track: Callable[[range], Iterable[int]] = iter) -> Head:
        """Return the running average of the weights, with the standardisation folded in."""
        each, steps = steps_an_epoch(self._clips), 0
        threads = torch.get_num_threads()
        if sum(weights.numel() for weights in self._live.parameters()) < _SMALL:
            torch.set_num_threads(1)
        try:
            for _ in track(range(epochs)):
                for batch in np.array_split(self._epoch(), each):
                    self._step(batch.tolist())
                    if (steps := steps + 1) % 4 == 0 or steps == epochs * each:
                        self._keep(min(4 / min(steps / 2, AVERAGING * epochs * each), 1))
        finally:
            torch.set_num_threads(threads)
        head = copy.deepcopy(self._average)
        if isinstance(head.embed, CellEmbedding):
            head.embed = head.embed.linear()
        assert isinstance(head.embed, nn.Linear)
        head.embed.weight.mul_(torch.from_numpy(self._scale))
        head.embed.bias.sub_(head.embed.weight @ torch.from_numpy(self._mean))
        return head

    def _epoch(self) -> Indices:
        """Each clip about as often as its weight says. Weighing the loss instead would leave a
        batch from a recording with a handful of actions.
        """
        marks = np.arange(len(self._clips)) + self._rng.uniform(0.01, 0.99)
        return self._rng.permutation(self._shares[:-1].searchsorted(marks))

    @torch.no_grad()
    def _keep(self, share: float) -> None:
        for kept, live in zip(self._average.parameters(), self._live.parameters(), strict=True):
            kept.lerp_(live, share)

    def _step(self, batch: list[int]) -> None:
        clips = [self._clips[index] for index in batch]
        x, targets = self._windows(clips, True), targets_of(clips, self._output)
        if self._blends:
            x, targets = _blend(x, targets)
        if self._idle:
            count = math.ceil(len(batch) * IDLE_BATCH / BATCH)
            indices = self._rng.integers(len(self._idle), size=count).tolist()
            idle = [self._idle[index] for index in indices]
            x = torch.cat([x, self._windows(idle, False)])
            targets = torch.cat([targets, torch.zeros(count, targets.shape[1])])
        if self._base:
            x = _transplant(x, self._task.tap.cells)
        elif self._task.tap.stripes:
            x = _displace(x, self._task.tap.grid)
        # One mask for the whole window: a mask for each frame would look like motion.
        mask = (torch.rand(len(x), 1, x.shape[2]) > DROPOUT) / (1 - DROPOUT)
        standard = (x - torch.from_numpy(self._mean)).mul_(mask * torch.from_numpy(self._scale))
        logits = self._live(standard) + (self._base(x) if self._base else 0)
        self._optimiser.zero_grad()
        losses(logits, targets, self._output).mean().backward()
        self._optimiser.step()

    def _windows(self, clips: Sequence[Clip], acting: bool) -> Tensor:
        """[clips, frames, features]"""
        rng, frames, picked = self._rng, self._task.features.frames, []
        for clip in clips:
            take, rows = self._take(clip), self._read(clip, self._task.tap)
            places = take.window(frames, acting, self._in_streams, rng)
            places = rng.permutation(places) if self._task.shuffle else places
            picked.append(rows[[*places, EMPTY, NOISY, DIMMED]])
        found = torch.from_numpy(np.stack(picked)).float()
        x = found[:, :frames]
        if not acting:  # nor does a sudden change show anything: a light goes on, a camera turns
            for index in range(1, len(x), 10):
                cut = rng.integers(frames)
                x[index, cut:] = x[index - 1, cut:]
        return _disturb(x, found[:, EMPTY], found[:, NOISY], found[:, DIMMED]) if self._idle else x

    def _take(self, clip: Clip) -> Take:
        slack = clip.slack if isinstance(clip, Cut) else None
        if (positions := self._positions.get(slack is None)) is None:
            positions = np.array(self._task.features.positions(clip), np.float64)
            self._positions[slack is None] = positions
        progress = positions if slack is not None else self._progress(clip)
        return Take(positions, progress, slack, EMPTY, ordered=not self._base)


def steps_an_epoch(clips: Sequence[Clip]) -> int:
    return math.ceil(len(clips) / BATCH)


def epochs_for(clips: Sequence[Clip], steps: int, epochs: int) -> int:
    """Whichever is longer."""
    return max(math.ceil(steps / steps_an_epoch(clips)), epochs)


def standardiser(sample: Floats) -> tuple[Floats, Floats]:
    """Each column's mean, and a factor for what is left."""
    spread = sample.std(axis=0)
    # The floor keeps a channel that hardly moves from amplifying noise, int8's above all.
    return sample.mean(axis=0), np.reciprocal(spread + 0.5 * spread.mean() + np.float32(1e-6))


def _learning_rate(spec: HeadSpec) -> float:
    low, high = LEARNING_RATES
    return float(np.clip(low * 256 / math.sqrt(spec.width * max(spec.hidden, 1)), low, high))


def _blend(x: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Blending each clip with another makes scenes that no clip has, and so harder to memorise."""
    share = 0.5 * torch.rand(len(x), 1)
    return x.lerp(x.roll(1, 0), share[:, None]), targets.lerp(targets.roll(1, 0), share)


def _transplant(x: Tensor, cells: int) -> Tensor:
    """Each window's change, elsewhere in a made-up scene. Or a gate opens only in known rooms."""
    scenes = x.mean(dim=1, keepdim=True)
    change = (x - scenes).unflatten(2, (-1, cells))[..., torch.randperm(cells)].flatten(2)
    novelty = 0.7 * scenes.std(dim=0, correction=0) * torch.randn_like(scenes)
    return change + (scenes + scenes[torch.randperm(len(x))]) / 2 + novelty


def _displace(x: Tensor, grid: tuple[int, int]) -> Tensor:
    """Windows of stripes, as if something that looks different had moved a stripe further along."""
    count, frames, _ = x.shape
    x = x.view(count, frames, -1, sum(grid))
    gains = (torch.randn(count, 1, x.shape[2], 1) * LOOKS_SPREAD - LOOKS_SPREAD**2 / 2).exp()
    x = x.mean(dim=1, keepdim=True).lerp(x, gains)
    rows, columns = (
        (torch.arange(side) + torch.randint(-1, 2, (count, 1))).clip(0, side - 1) for side in grid
    )
    places = torch.cat([rows, grid[0] + columns], dim=1)
    return x.gather(3, places[:, None, None].expand_as(x)).flatten(2)


def _disturb(x: Tensor, empty: Tensor, noisy: Tensor, dimmed: Tensor) -> Tensor:
    """Windows with more or less contrast in what moves, sensor noise, and drifting light.

    The other arguments are [clips, features], and say what noise and light do to each scene.
    """
    count, frames, _ = x.shape
    contrast = torch.empty(count, 1, 1).uniform_(*map(math.log, CONTRAST)).exp()
    x = x.mean(dim=1, keepdim=True).lerp(x, contrast)
    noise = torch.randn(count, frames, count) * torch.rand(count, 1, 1) ** 2 / math.sqrt(count)
    light = torch.randn(count, 1, 1) * torch.rand(count, 1, 1)
    light = light * torch.linspace(-0.5, 0.5, frames)[:, None]
    return x.add_(noise @ (noisy - empty)).addcmul_(light, (dimmed - empty)[:, None])
