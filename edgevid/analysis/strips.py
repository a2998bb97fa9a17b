"""Frames of a clip with their times, and rows of them to look at."""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import TYPE_CHECKING, TypeVar

from edgevid.files import PathLike
from edgevid.video.clip import Excerpt, sample_frames
from edgevid.video.picture import Picture
from edgevid.video.sampling import Times

if TYPE_CHECKING:
    from PIL.Image import Image

T = TypeVar("T")
GAP = 4  # pixels between pictures


def timed_frames(
    clip: PathLike | Excerpt,
    positions: Sequence[Fraction],
    keep: Callable[[Picture], T],
    threads: int | None = 1,
) -> tuple[list[float], list[T], float]:
    """For each position, its frame's time and what `keep` made of it; then the clip's length."""
    times: list[float] = []

    def choose(every: Times) -> list[int]:
        indices = Excerpt.of(clip).frames_at(every, positions)
        times[:] = (round(float(every[index]), 6) for index in indices)
        return indices

    sample = sample_frames(clip, choose, keep, threads)
    return times, [sample.items[index] for index in sample.order], sample.seconds


def small(picture: Picture, height: int) -> "Image":
    """A thumbnail as large as a 16:9 one of `height`, whatever its shape."""
    from edgevid.video.draw import thumbnail

    aspect = picture.width * picture.pixel_aspect / picture.height
    return thumbnail(picture, round(height * math.sqrt(16 / 9 / min(max(aspect, 0.5), 50))))


def film_strip(images: Sequence["Image"], captions: Sequence[str], size: int = 12) -> "Image":
    """The pictures in a row, each with its caption in a corner."""
    from PIL import Image

    from edgevid.video.draw import PLATE, caption

    width = sum(image.width + GAP for image in images) - GAP
    strip, left = Image.new("RGB", (width, max(image.height for image in images)), PLATE), 0
    for image, text in zip(images, captions, strict=True):
        caption(cell := image.copy(), text, (0, 0), size)
        strip.paste(cell, (left, 0))
        left += image.width + GAP
    return strip
