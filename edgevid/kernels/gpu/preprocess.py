"""Describe frames to the preprocessing kernel."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgevid.bundle import Preprocess
from edgevid.kernels.gpu.launch import Launch, LaunchSequence, divide_up
from edgevid.kernels.preprocess import require_channels
from edgevid.kernels.taps import plane_taps
from edgevid.video.device_image import DevicePlane
from edgevid.video.picture import Picture

# The candidates, with the default first: output rows and columns, source rows and columns, warps.
PREPROCESS_TILES = ((16, 16, 32, 32, 4), (16, 16, 64, 128, 8), (32, 32, 32, 64, 4))


class Geometry(NamedTuple):
    """Everything that an image's plan depends on."""

    plane_shapes: tuple[tuple[int, int], ...]
    to_rgb: bytes | None
    pixel_aspect: float


def create_preprocess_sequence(spec: Preprocess) -> LaunchSequence:
    """The table "sources" → "frames" [items, C, H, W]."""
    height, width = spec.size
    shape = {"CHANNELS": len(spec.mean), "HEIGHT": height, "WIDTH": width}
    candidates = tuple(
        Launch(
            "preprocess_frames",
            ("sources", "normalization", "frames"),
            shape | {"BLOCK_M": m, "BLOCK_N": n, "BLOCK_ROWS": rows, "BLOCK_COLUMNS": columns},
            divide_up(height, m) * divide_up(width, n),
            warp_count=warp_count,
        )
        for m, n, rows, columns, warp_count in PREPROCESS_TILES
    )
    normalization = [(1 / std, -mean / std) for mean, std in zip(spec.mean, spec.std, strict=True)]
    return LaunchSequence((candidates,), {"normalization": np.array(normalization, np.float32)})


def get_geometry(image: Picture) -> Geometry:
    to_rgb = None if image.to_rgb is None else image.to_rgb.tobytes()
    return Geometry(tuple(plane.shape for plane in image.planes), to_rgb, image.pixel_aspect)


def create_plan(spec: Preprocess, image: Picture) -> NDArray[np.int32]:
    """Return a color matrix [3, 4], each plane's filter offsets and tap counts, then the filters.

    A filter is the first source index of each output, then their weights. Floats keep their bits.
    """
    require_channels(spec, image)
    color_matrix = np.eye(3, 4) if image.to_rgb is None else image.to_rgb
    if spec.channels == "bgr":
        color_matrix = color_matrix[::-1]
    header: list[int] = []
    filters: list[NDArray[np.int32]] = []
    offset = 12 + 4 * len(image.planes)
    for plane in image.planes:
        size = image.height, image.width
        for first, weights in plane_taps(spec, size, plane.shape, image.pixel_aspect):
            header += offset, weights.shape[1]
            filters += first, weights.ravel().view(np.int32)
            offset += first.size + weights.size
    matrix_bits = color_matrix.astype(np.float32).ravel().view(np.int32)
    return np.concatenate([matrix_bits, np.array(header, np.int32), *filters])


def create_source_row(
    spec: Preprocess, plan_address: int, planes: Sequence[DevicePlane], offset: int = 0
) -> list[int]:
    """Return a row of the table "sources". `offset` is added to each plane's address."""
    if spec.channels == "bgr" and len(planes) != 3:  # the color matrix reorders three planes
        planes = planes[::-1]
    row = [plan_address]
    for plane in planes:
        row += plane.address + offset, *plane.strides
    return row
