"""An explanation as one picture."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from PIL import Image, ImageDraw

from edgevid.analysis.strips import GAP, film_strip
from edgevid.errors import require_suffix
from edgevid.files import atomic
from edgevid.video.draw import PLATE, WHITE, caption

if TYPE_CHECKING:
    from edgevid.analysis.explanation import Explanation

SUFFIXES = (".png", ".jpg", ".jpeg", ".webp")
_MARGIN, _LINE, _MIN_WIDTH = 12, 22, 620
_GREY, _FOR, _AGAINST, _ATTENTION = (175, 180, 190), (40, 110, 190), (190, 80, 20), (25, 130, 85)


def save_sheet(explanation: "Explanation", path: Path) -> None:
    require_suffix(path, SUFFIXES)
    times = [f"{time:.2f} s" for time in explanation.times]
    rows = [_words(f"{explanation.label}  {explanation.confidence:.0%}", 22, WHITE)]
    for size, (best, *_) in explanation.tuples.items():
        rows.append(_words(f"The best {size} frames: score {best.score:+.2f}"))
        images = [explanation.images[frame] for frame in best.frames]
        rows.append(film_strip(images, [times[frame] for frame in best.frames]))

    key = "Each key frame, with the evidence lost without it"
    rows.append(_words(key + ", and its share of attention" * bool(explanation.attention)))
    across = 4 if len(times) <= 8 else 5 if len(times) <= 25 else 8
    for first in range(0, len(times), across):
        part, width = slice(first, first + across), explanation.images[0].width
        rows.append(film_strip(explanation.images[part], times[part]))
        rows.append(_bars(explanation.importance, part, width, "{:+.2f}", _FOR))
        if explanation.attention:
            rows.append(_bars(explanation.attention, part, width, "{:.0%}", _ATTENTION))

    width = max(row.width for row in rows) + 2 * _MARGIN
    height = sum(row.height + GAP for row in rows) + 2 * _MARGIN
    sheet, top = Image.new("RGB", (width, height), PLATE), _MARGIN
    for row in rows:
        sheet.paste(row, (_MARGIN, top))
        top += row.height + GAP
    with atomic(path) as scratch:
        sheet.save(scratch)


def _words(text: str, size: int = 15, colour: tuple[int, int, int] = _GREY) -> Image.Image:
    row = Image.new("RGB", (_MIN_WIDTH, 2 * size), PLATE)
    caption(row, text, (0, size // 2), size, colour)
    return row


def _bars(
    values: Sequence[float], part: slice, width: int, form: str, colour: tuple[int, int, int]
) -> Image.Image:
    """A bar under each frame of one row, on the scale of all `values`."""
    largest, text = max(*map(abs, values), 0.2), 48  # so that noise does not fill a bar
    row = Image.new("RGB", (len(values[part]) * (width + GAP) - GAP, _LINE), PLATE)
    for index, value in enumerate(values[part]):
        left = index * (width + GAP)
        right = left + text + max(width - text, 0) * abs(value) / largest
        ImageDraw.Draw(row).rectangle(
            (left + text, 3, right, 15), colour if value > 0 else _AGAINST
        )
        caption(row, form.format(value), (left, 0), 12)
    return row
