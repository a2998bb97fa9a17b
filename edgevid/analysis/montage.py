"""Aligned videos as one video. Each is decoded once, as the result is written."""

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from edgevid.errors import UsageError, require_suffix
from edgevid.files import PathLike
from edgevid.progress import track
from edgevid.video.draw import PLATE, WHITE, caption, thumbnail
from edgevid.video.frame import Frame
from edgevid.video.picture import Pixels
from edgevid.video.source import open_source
from edgevid.video.write import bears_comment, write_video

if TYPE_CHECKING:
    from edgevid.analysis.alignment import Aligned, Alignment

FPS = 25
_MARK = "Aligned by edgevid"
_HEIGHT, _BAR, _GAP = 216, 20, 4  # pixels, all even
_ANCHOR, _TRACK = (255, 190, 60), (90, 95, 105)


def require_free(path: Path, videos: Iterable[PathLike]) -> None:
    require_suffix(path, [".mp4"])
    if path.exists() and any(Path(video).exists() and path.samefile(video) for video in videos):
        raise UsageError(f"{path} is one of the videos to align. Write to another file, with -o.")
    if path.exists() and not bears_comment(path, _MARK):
        raise UsageError(f"{path} exists, and align did not write it. Give another name with -o.")


def save_montage(alignment: "Alignment", path: Path) -> None:
    require_free(path, (video.source for video in alignment.videos))
    count = max(round(alignment.videos[0].seconds * FPS), 1)
    with contextlib.ExitStack() as stack:
        columns = []
        for index, video in enumerate(alignment.videos):
            source = stack.enter_context(open_source(video.source))
            times = [alignment.time_in(index, tick / FPS) for tick in range(count)]
            columns.append(_cells(video, source.frames(), times))
        write_video(
            path, track(map(_grid, zip(*columns, strict=True)), "Writing", count), FPS, _MARK
        )


def _cells(
    video: "Aligned", source: Iterable[Frame], times: Sequence[float]
) -> Iterator[Image.Image]:
    """The picture on show at each of the rising `times`, over a bar with the anchors."""
    frames = iter(source)
    shown, coming, image = next(frames), next(frames, None), None
    first = shown.picture()
    aspect = min(max(first.width * first.pixel_aspect / first.height, 0.5), 2.5)
    width = round(_HEIGHT * aspect / 2) * 2
    for time in times:
        while coming and coming.time <= time + 1e-3:
            shown, coming, image = coming, next(frames, None), None
        image = image or ImageOps.pad(thumbnail(shown.picture(), _HEIGHT), (width, _HEIGHT))
        cell = Image.new("RGB", (width, _HEIGHT + _BAR), PLATE)
        cell.paste(image)
        caption(cell, f"{time:.2f} s  {Path(video.source).name}", (0, 0), 13)
        draw, y = ImageDraw.Draw(cell), _HEIGHT + _BAR // 2
        draw.line((8, y, width - 8, y), _TRACK, 2)
        *anchors, now = (8 + (width - 16) * t / video.seconds for t in (*video.anchors, time))
        for x in anchors:
            draw.line((x, y - 7, x, y + 7), _ANCHOR, 2)
        draw.ellipse((now - 4, y - 4, now + 4, y + 4), WHITE)
        yield cell


def _grid(cells: Sequence[Image.Image]) -> Pixels:
    across = len(cells) if len(cells) <= 3 else math.ceil(math.sqrt(len(cells)))
    width, height = max(cell.width for cell in cells) + _GAP, cells[0].height + _GAP
    size = across * width - _GAP, math.ceil(len(cells) / across) * height - _GAP
    grid = Image.new("RGB", size, PLATE)
    for index, cell in enumerate(cells):
        grid.paste(cell, (index % across * width, index // across * height))
    return np.asarray(grid)
