"""A frame's pixels where they lie: one strided view a channel, with nothing copied or converted."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgevid.errors import FrameError, require_choice

Pixels = NDArray[np.uint8]
MAX_SIDE = 8192
LAYOUTS = {
    "rgb": "[H, W, 3]",
    "bgr": "[H, W, 3]",
    "nv12": "[H * 3 / 2, W] with H and W even",
    "yuyv": "[H, W, 2] or [H, W * 2] with W even",
}
# The shares of red and blue in luma.
BT601, BT709, BT2020 = (0.299, 0.114), (0.2126, 0.0722), (0.2627, 0.0593)


@dataclass(frozen=True, slots=True)
class Picture:
    """R, G and B, or Y, U and V with chroma at full, half or quarter size. Always upright."""

    planes: tuple[Pixels, ...]
    to_rgb: NDArray[np.float32] | None = None  # [3, 4], for YUV: rgb = to_rgb @ (y, u, v, 1)
    pixel_aspect: float = 1.0  # a pixel's displayed width over its height

    @property
    def height(self) -> int:
        return self.planes[0].shape[0]

    @property
    def width(self) -> int:
        return self.planes[0].shape[1]

    def read_plane(self, index: int, row_step: int = 1, column_step: int = 1) -> Pixels:
        """Return a subsampled plane in host memory, wherever the image is."""
        return self.planes[index][::row_step, ::column_step]


@functools.cache
def yuv_to_rgb(luma: tuple[float, float], full_range: bool) -> NDArray[np.float32]:
    red, blue = luma
    green = 1 - red - blue
    matrix = np.array(
        [
            [1, 0, 2 * (1 - red)],
            [1, -2 * blue * (1 - blue) / green, -2 * red * (1 - red) / green],
            [1, 2 * (1 - blue), 0],
        ]
    )
    if not full_range:
        matrix *= (255 / 219, 255 / 224, 255 / 224)
    offset = -(matrix * (0 if full_range else 16, 128, 128)).sum(axis=1)
    return np.column_stack([matrix, offset]).astype(np.float32)


def from_channels(array: Pixels) -> Picture:
    """Wrap [H, W, C] whose channels are already the model's input, in order."""
    return Picture(tuple(array.transpose(2, 0, 1)))


def from_array(frame: Any, layout: str) -> Picture:
    """Wrap an app's frame. YUV is taken as limited-range BT.601, as cameras and OpenCV have it."""
    require_choice("The pixel layout", layout, LAYOUTS)
    if not isinstance(frame, np.ndarray) or frame.dtype != np.uint8:
        found = f"{frame.dtype} values" if isinstance(frame, np.ndarray) else type(frame).__name__
        raise FrameError(f"A frame must be a numpy array of uint8, from 0 to 255; got {found}.")
    planes = _planes(frame, layout) if frame.size else None
    if planes is None:
        raise FrameError(
            f"A frame in the {layout} layout has the shape {LAYOUTS[layout]}; "
            f"got {list(frame.shape)}." + " Push frame[..., :3]." * (frame.shape[2:] == (4,))
        )
    if max(planes[0].shape) > MAX_SIDE:
        raise FrameError(f"A frame of {list(frame.shape)} is past the limit of {MAX_SIDE} a side.")
    return Picture(planes, None if layout in ("rgb", "bgr") else yuv_to_rgb(BT601, False))


def _planes(frame: Pixels, layout: str) -> tuple[Pixels, ...] | None:
    match layout, frame.shape:
        case "rgb", (_, _, 3):
            return frame[..., 0], frame[..., 1], frame[..., 2]
        case "bgr", (_, _, 3):
            return frame[..., 2], frame[..., 1], frame[..., 0]
        case "nv12", (rows, width) if rows % 3 == 0 and width % 2 == 0:
            height = rows // 3 * 2
            return frame[:height], frame[height:, ::2], frame[height:, 1::2]
        case "yuyv", (_, width, 2) if width % 2 == 0:
            return frame[..., 0], frame[:, ::2, 1], frame[:, 1::2, 1]
        case "yuyv", (_, row) if row % 4 == 0:
            return frame[:, ::2], frame[:, 1::4], frame[:, 3::4]
    return None
