"""A clip's frames as small uint8 pictures, decoded once while the disk has room for them.

A clip that is not stored is decoded whenever it is drawn, to the same pixels.
"""

import contextlib
import dataclasses
import shutil
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgevid.bundle import ModelSpec, Preprocess
from edgevid.datasets import Clip
from edgevid.errors import UsageError
from edgevid.files import atomic, digest
from edgevid.inputs import create_modality
from edgevid.inputs.flow_stack import STILL
from edgevid.kernels import Preprocessor
from edgevid.kernels.preprocess import get_uncropped_size
from edgevid.training.examples import Cut
from edgevid.video.picture import Picture, Pixels
from edgevid.video.sampling import segment_centres

MAX_STORED_BYTES = 20e9  # and at most a quarter of the disk's free space
_POSITIONS = 32  # in a clip, at least
_ENLARGED = 8 / 7  # so that a crop is seldom stretched
_MOVES = 4.0  # grey levels: what sensor noise and compression leave in a small picture stays below


class Motion(NamedTuple):
    progress: NDArray[np.float32]  # the share of a clip's motion that is over at each position
    amount: float  # above 1 where something moves


def motion_of(pictures: Pixels, is_flow: bool) -> Motion:
    """From [frames, C, H, W]. The busiest hundredth of the picture counts, as a hand is small."""
    some = pictures[..., ::2, ::2].astype(np.float32)
    if is_flow:
        change, busy = some[1:] - STILL, np.sqrt(np.square(some - STILL).mean(axis=(0, 1))) * 2
    else:
        change, busy = np.diff(some, axis=0), some.std(axis=0).mean(axis=0)
    progress = np.r_[0, np.cumsum(np.sqrt(np.square(change).mean(axis=(1, 2, 3))) + 1e-3)]
    share = (progress / (progress[-1] or 1)).astype(np.float32)
    return Motion(share, float(np.quantile(busy, 0.99)) / _MOVES)


class Frames:
    """Pictures are [frames, C, H, W], in the model's order of channels."""

    def __init__(self, spec: ModelSpec, folder: Path | None) -> None:
        self._branch = spec.branch
        self._centres = segment_centres(spec.frames)
        self._whole = segment_centres(spec.frames * max(-(-_POSITIONS // spec.frames), 3))
        self._around = [2 * position - Fraction(1, 2) for position in self._whole]
        channels = len(spec.branch.preprocess.mean)
        self._exact = dataclasses.replace(
            spec.branch.preprocess, mean=(0.0,) * channels, std=(1.0,) * channels
        )
        self._folder = folder
        free = self._free()
        self._spared = free - min(free / 4, MAX_STORED_BYTES)

    def positions(self, clip: Clip) -> list[Fraction]:
        """As shares of its length. A cut of a longer video has the frames around it too."""
        return self._around if isinstance(clip, Cut) else self._whole

    def as_predicted(self, clip: Clip) -> Pixels:
        """The very pixels that `predict` gives the model."""
        return self._take(clip, self._centres, range(len(self._centres)), exact=True)

    def uncropped(self, clip: Clip, indices: Sequence[int]) -> Pixels:
        """The whole picture at some of its `positions`."""
        return self._take(clip, self.positions(clip), indices, exact=False)

    def motion(self, clip: Clip) -> Motion:
        pictures = self.uncropped(clip, range(len(self._whole)))
        return motion_of(pictures, self._branch.input == "flow")

    def _take(
        self, clip: Clip, positions: Sequence[Fraction], indices: Sequence[int], exact: bool
    ) -> Pixels:
        if self._folder is not None:
            name = digest(clip.path.absolute(), clip.span, type(clip).__name__, exact)
            path = self._folder / f"{name}.npy"
            with contextlib.suppress(OSError, ValueError, EOFError):
                return np.asarray(np.load(path, mmap_mode="r")[list(indices)])
            if self._free() > self._spared:
                pictures = self._decode(clip, positions, exact)
                with contextlib.suppress(UsageError), atomic(path) as scratch:
                    np.save(scratch, pictures)
                return pictures[list(indices)]
        return self._decode(clip, [positions[index] for index in indices], exact)

    def _free(self) -> int:
        if self._folder is not None:
            with contextlib.suppress(OSError):
                self._folder.mkdir(parents=True, exist_ok=True)
                return shutil.disk_usage(self._folder).free
        return 0

    def _decode(self, clip: Clip, positions: Sequence[Fraction], exact: bool) -> Pixels:
        resize = Preprocessor(self._exact) if exact else None

        def keep(picture: Picture) -> Pixels:
            nonlocal resize
            resize = resize or Preprocessor(self._uncropped(picture))
            return resize(picture).astype(np.uint8)

        sample = create_modality(self._branch).sample_clip_or_stored_input(clip, positions, keep)
        return np.stack([sample.items[index] for index in sample.order])

    def _uncropped(self, picture: Picture) -> Preprocess:
        height, width = get_uncropped_size(self._exact, picture)
        if self._exact.short_side is None:
            height, width = (min(round(side * _ENLARGED), 2048) for side in (height, width))
        return dataclasses.replace(self._exact, size=(height, width), short_side=None)
