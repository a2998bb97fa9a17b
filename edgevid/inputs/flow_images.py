"""Stacks of optical flow from a folder of images that another tool computed.

TSN's and mmaction2's tools write two grey images a step, `x` and `y`. TRN-pytorch reads one colour
image a step, with x in red, y in green and blue blank, and takes every fifth number from 1.
"""

import os
import re
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path

import numpy as np

from edgevid.errors import VideoError
from edgevid.files import PathLike
from edgevid.video.clip import Excerpt, Sample
from edgevid.video.frame import DEFAULT_FPS
from edgevid.video.picture import Picture, Pixels

_NAME = re.compile(r"(?:(?<![a-z])(?:flow)?([xy])_?)?(\d+)\.(?:jpe?g|png)$", re.IGNORECASE)
_PACKED_STEP = 5
_BLANK_SPREAD = 6  # grey levels: JPEG leaves a blank channel this flat, and no scene is
_DARK = 32


def sample_flow(
    clip: PathLike | Excerpt, positions: Sequence[Fraction], pairs: int
) -> Sample[Picture] | None:
    """At each position, the planes x, y, x, y, … of `pairs` consecutive steps.

    None if the clip is not a folder of flow.
    """
    clip = Excerpt.of(clip)
    if not (steps := _steps(folder := clip.path)):
        return None

    def stack(first: int) -> Picture:
        chosen = (steps[min(first + i, len(steps) - 1)] for i in range(pairs))
        planes = tuple(plane for files in chosen for plane in _planes(files))
        if len({plane.shape for plane in planes}) > 1:
            raise VideoError(f"The flow images in {folder} differ in size. Write them again.")
        return Picture(planes)

    times = np.arange(max(len(steps) - pairs + 1, 1)) / (clip.fps or DEFAULT_FPS)
    return clip.sample(times, clip.frames_at(times, positions), stack)


def _steps(folder: Path) -> list[tuple[Path, ...]]:
    """Each step's x and y images, or its one packed image."""
    if not os.path.isdir(folder):  # noqa: PTH112 (Path.is_dir raises for a name that is too long)
        return []
    found: dict[str, dict[int, Path]] = {"x": {}, "y": {}, "": {}}
    for path in folder.glob("[!.]*"):
        if match := _NAME.search(path.name):
            found[(match[1] or "").lower()][int(match[2])] = path
    x, y, packed = found.values()
    if lone := sorted(x.keys() ^ y.keys()):
        raise VideoError(
            f"{(x | y)[lone[0]]} has no partner: flow needs an x and a y image for each step."
        )
    if x:
        return [(x[number], y[number]) for number in sorted(x)]
    files = [packed[number] for number in sorted(packed) if number % _PACKED_STEP == 1]
    if not files or not all(map(_is_packed, {files[0], files[len(files) // 2], files[-1]})):
        return []
    return [(file,) for file in files]


def _is_packed(path: Path) -> bool:
    """A dark frame has a flat blue too, but flow's red and green lie around the middle grey."""
    picture = _decode(path, "rgb24")
    return bool(picture[..., 2].std() <= _BLANK_SPREAD and picture[..., :2].mean() > _DARK)


def _planes(files: tuple[Path, ...]) -> list[Pixels]:
    if len(files) == 2:
        return [_decode(path, "gray") for path in files]
    return list(_decode(files[0], "rgb24").transpose(2, 0, 1)[:2])


def _decode(path: Path, layout: str) -> Pixels:
    import av

    try:
        with path.open("rb") as file, av.open(file, "r") as image:
            return np.asarray(next(image.decode(video=0)).to_ndarray(format=layout), np.uint8)
    except (av.FFmpegError, OSError, LookupError, StopIteration) as error:
        raise VideoError(f"{path} is not a picture that decodes. Write it again.") from error
