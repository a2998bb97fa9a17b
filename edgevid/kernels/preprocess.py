"""The one preprocessing that training, `predict` and streams share."""

import functools

import numpy as np
from numpy.typing import NDArray

from edgevid.bundle import Preprocess
from edgevid.errors import FrameError
from edgevid.kernels import _native
from edgevid.kernels.taps import plane_taps
from edgevid.video.picture import Picture

_MAX_UNCROPPED_SIDE = 2048


@functools.lru_cache(maxsize=64)
def _filters(
    spec: Preprocess, picture: tuple[int, int], plane: tuple[int, int], pixel_aspect: float
) -> tuple[_native.Filter, ...]:
    return tuple(_native.Filter(*taps) for taps in plane_taps(spec, picture, plane, pixel_aspect))


def get_uncropped_size(spec: Preprocess, image: Picture) -> tuple[int, int]:
    """Return the height and width that `image` is resized to before the crop, up to 2048."""
    if spec.short_side is None:
        return spec.size
    displayed = image.height, image.width * image.pixel_aspect
    height, width = (round(side * spec.short_side / min(displayed)) for side in displayed)
    return min(height, _MAX_UNCROPPED_SIDE), min(width, _MAX_UNCROPPED_SIDE)


def require_channels(spec: Preprocess, picture: Picture) -> None:
    if len(picture.planes) != len(spec.mean):
        raise FrameError(
            f"This model takes {len(spec.mean)} channels; got {len(picture.planes)}. A flow model "
            "reads optical flow, not RGB: give predict a folder of flow images."
        )


class Preprocessor:
    """Turns a picture into float32 [C, H, W]. Safe to call from several threads."""

    def __init__(self, spec: Preprocess, isa: str = "") -> None:
        self.spec = spec
        self.shape = (len(spec.mean), *spec.size)
        self.scale = (1 / np.array(spec.std)).astype(np.float32)
        self.shift = (-np.array(spec.mean) / spec.std).astype(np.float32)
        self._isa = isa

    def __call__(self, picture: Picture) -> NDArray[np.float32]:
        planes, colour = picture.planes, picture.to_rgb
        require_channels(self.spec, picture)
        if self.spec.channels == "bgr":
            planes, colour = (planes[::-1], None) if colour is None else (planes, colour[::-1])
        size = picture.height, picture.width
        filters = [_filters(self.spec, size, p.shape, picture.pixel_aspect) for p in planes]
        down, across = zip(*filters, strict=True)
        out = np.empty(self.shape, np.float32)
        _native.preprocess(planes, down, across, colour, self.scale, self.shift, out, self._isa)
        return out
