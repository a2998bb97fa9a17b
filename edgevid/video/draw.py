"""Pictures for people to look at. A model's input never comes through here."""

import functools
import io

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from edgevid.video.picture import Picture

Colour = tuple[int, int, int]
WHITE, PLATE = (255, 255, 255), (20, 22, 26)


def thumbnail(picture: Picture, height: int) -> Image.Image:
    """An RGB copy at about `height`, in its displayed shape, with even sides as video needs."""
    width = height * picture.width * picture.pixel_aspect / picture.height
    size = max(round(width / 2), 1) * 2, max(round(height / 2), 1) * 2
    planes = []
    for index, plane in enumerate(picture.planes):
        # Two rows per output row are enough to antialias, and a GPU sends only those.
        rows = picture.read_plane(index, max(plane.shape[0] // (2 * size[1]), 1))
        resized = Image.fromarray(np.ascontiguousarray(rows)).resize(
            size, Image.Resampling.BILINEAR
        )
        planes.append(resized)
    if len(planes) != 3:  # optical flow
        return planes[0].convert("RGB")
    image = Image.merge("RGB", planes)
    if picture.to_rgb is None:
        return image
    return image.convert("RGB", tuple(picture.to_rgb.ravel().tolist()))


@functools.cache
def font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    """DejaVu Sans or Arial where the system has one; Pillow's own font has few letters."""
    for name in ("DejaVuSans.ttf", "Arial Unicode.ttf", "arial.ttf"):
        try:
            return ImageFont.truetype(name, size)
        except OSError:
            continue
    return ImageFont.load_default(size)


def fitted(text: str, size: int, width: float) -> str:
    """`text` on one line, cut short with dots if it is wider than `width` pixels."""
    text = "".join(c if c.isprintable() else " " for c in text[:300])
    if font(size).getlength(text) <= width:
        return text
    while text and font(size).getlength(f"{text}...") > width:
        text = text[:-1]
    return f"{text}..."


def caption(
    image: Image.Image, text: str, xy: tuple[int, int], size: int = 14, colour: Colour = WHITE
) -> None:
    """Write one line on a dark plate, whose top left corner is `xy`, within the image."""
    (left, top), margin = xy, size // 4
    text = fitted(text, size, image.width - left - 2 * margin)
    draw = ImageDraw.Draw(image)
    right = left + font(size).getlength(text) + 2 * margin
    draw.rectangle((left, top, right, top + size + 2 * margin), PLATE)
    draw.text((left + margin, top + margin + size / 2), text, colour, font(size), "lm")


def jpeg(image: Image.Image, quality: int = 80) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=quality)
    return buffer.getvalue()
