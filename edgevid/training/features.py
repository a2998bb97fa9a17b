"""A frozen backbone's features for each clip, computed once and read from the disk when needed.

A cache entry is one clip's features as bare float16, one tap after another. Little of that is kept
in memory, so training takes as much of it for a large dataset as for a small one.
"""

import contextlib
import math
import zlib
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from edgevid.datasets import Clip, readable
from edgevid.errors import UsageError, VideoError
from edgevid.files import atomic, cache_dir, digest
from edgevid.kernels import Preprocessor
from edgevid.models.backbone import POOLED, Tap, TimmBackbone
from edgevid.models.checkpoint import fingerprint
from edgevid.progress import track
from edgevid.training.examples import Cut
from edgevid.training.ranks import share_out
from edgevid.video.clip import clip_identity, sample_clip
from edgevid.video.sampling import segment_centres

Floats = NDArray[np.float32]
# The rows that follow a clip's frames: its scene with nothing moving in it, and the same under
# sensor noise and in dimmer light.
EMPTY, NOISY, DIMMED = -3, -2, -1
_NOISE_LEVELS, _DIMMING = 2.0, 0.85
_USUAL_FRAMES = (2, 4, 8, 20)  # windows of these lengths share their features
_BATCH_PIXELS = 4 * 224 * 224  # more only leaves the processor's cache
_LAYOUT = 2  # of a cache entry; raise it when decoding or preprocessing changes the pixels


def candidate_taps(stages: Sequence[int], stripes: tuple[int, int] = (4, 4)) -> list[Tap]:
    """Cheapest first. Grids keep where things are, which pooling the whole picture loses."""
    if not stages:
        return [POOLED]
    early, both = tuple(stages[:1]), tuple(stages)
    taps = [
        Tap(early, (2, 2)),  # how much moves, and what it looks like
        Tap(early, stripes, stripes=True),  # which way it moves, and how fast
        Tap(both, (2, 2)),
        Tap(both, (4, 1)),  # posture, wherever the person stands
        POOLED,  # what is in the picture
    ]
    return list(dict.fromkeys(taps))


class Features:
    """`dense` takes all the frames that training draws from; otherwise just one window's."""

    def __init__(
        self, backbone: TimmBackbone, taps: Sequence[Tap], frames: int, dense: bool = False
    ) -> None:
        self.backbone, self.taps, self.frames = backbone, list(taps), frames
        self._dense = dense
        self._whole = self._around = segment_centres(frames)
        if dense:
            self._whole = sorted({p for n in (frames, *_USUAL_FRAMES) for p in segment_centres(n)})
            steps = frames * math.ceil(16 / frames)
            moments = (
                Fraction(1, 2 * frames) + Fraction(k, steps) for k in range(-steps, 2 * steps)
            )
            self._around = [moment for moment in moments if abs(moment - 0.5) < 1]
        self._preprocess = Preprocessor(backbone.preprocess())
        backbone.to(memory_format=torch.channels_last)
        blank = self._run(np.zeros((1, *self._preprocess.shape), np.float32))
        self.widths = {tap: values.shape[1] for tap, values in zip(taps, blank, strict=True)}
        named = [tap if tap.stripes else tap[:2] for tap in taps]
        key = digest(_LAYOUT, fingerprint(backbone), self._preprocess.spec, named)
        self._folder = cache_dir() / "features" / key
        self._names: dict[Clip, str] = {}

    def positions(self, clip: Clip) -> list[Fraction]:
        """Where its frames lie, as shares of its length. A cut has those around it too."""
        return self._around if isinstance(clip, Cut) else self._whole

    def compute(self, clips: Sequence[Clip]) -> list[Clip]:
        """Fill the cache, and return the clips that decode."""
        share_out(self._entry, clips)
        title = "Features at {}×{}".format(*self._preprocess.spec.size)
        return [clip for clip, _ in readable(track(clips, title, len(clips)), self._entry)]

    def read(self, clip: Clip, tap: Tap) -> NDArray[np.float16]:
        """[positions, features]; if dense, with the rows EMPTY, NOISY and DIMMED after them."""
        rows, widths = self._rows(clip), list(self.widths.values())
        offset, count = 2 * rows * sum(widths[: self.taps.index(tap)]), rows * self.widths[tap]
        try:
            values = np.fromfile(self._folder / self._names[clip], np.float16, count, offset=offset)
        except (KeyError, OSError):  # the cache may be emptied at any time
            values = np.fromfile(self._entry(clip), np.float16, count, offset=offset)
        return values.reshape(rows, -1)

    def window(self, clip: Clip, tap: Tap) -> Floats:
        """[frames, features], from the frames that `predict` takes."""
        values = self.read(clip, tap)
        if self._dense:
            values = values[[*map(self.positions(clip).index, segment_centres(self.frames))]]
        return values.astype(np.float32)

    def _rows(self, clip: Clip) -> int:
        return len(self.positions(clip)) - EMPTY * self._dense

    def _entry(self, clip: Clip) -> Path:
        if not clip.path.exists():
            raise VideoError(f"{clip.path} is gone. Put it back, or train again without it.")
        changes = [numbers for _, *numbers in clip_identity(clip)]
        self._names[clip] = digest(clip.path.resolve(), changes, self.positions(clip), self._dense)
        path = self._folder / self._names[clip]
        with contextlib.suppress(OSError):
            if path.stat().st_size == 2 * self._rows(clip) * sum(self.widths.values()):
                return path
        values = self._compute(clip)
        try:
            with atomic(path) as scratch:
                scratch.write_bytes(b"".join(tap.tobytes() for tap in values))
        except UsageError as error:
            raise UsageError(
                f"Cannot keep features in {cache_dir()} ({error}). Set EDGEVID_CACHE to a folder "
                "that can be written and has room."
            ) from error
        return path

    def _compute(self, clip: Clip) -> list[NDArray[np.float16]]:
        sample = sample_clip(clip, self.positions(clip), self._preprocess, threads=None)
        frames, order = sample.items, sample.order
        if self._dense:
            frames, order = [*frames, *self._idle(frames)], [*order, EMPTY, NOISY, DIMMED]
        return [values[order] for values in self._run(np.stack(frames))]

    def _idle(self, frames: Sequence[Floats]) -> list[Floats]:
        """Each pixel's median over time is the scene without whatever moves through it."""
        some = torch.from_numpy(np.stack(frames[:: math.ceil(len(frames) / 7)]))
        empty = some.median(dim=0).values.numpy()
        rng = np.random.default_rng(zlib.crc32(empty.tobytes()))
        level, black = self._preprocess.scale[:, None, None], self._preprocess.shift[:, None, None]
        noise = rng.standard_normal((1, *empty.shape[1:]), np.float32) * _NOISE_LEVELS * level
        return [empty, empty + noise, black + (empty - black) * np.float32(_DIMMING)]

    @torch.inference_mode()
    def _run(self, frames: Floats) -> list[NDArray[np.float16]]:
        count = math.ceil(frames[:, 0].size / _BATCH_PIXELS)
        batches = torch.from_numpy(frames).tensor_split(min(count, len(frames)))
        taps = (
            self.backbone.taps(batch.contiguous(memory_format=torch.channels_last), self.taps)
            for batch in batches
        )
        return [torch.cat(parts).half().numpy() for parts in zip(*taps, strict=True)]
