"""From FFmpeg's frames to upright pictures."""

import dataclasses

import av
import numpy as np
from av.sidedata.sidedata import SideDataContainer
from numpy.typing import NDArray

from edgevid.errors import VideoError
from edgevid.video.picture import BT601, BT709, BT2020, Picture, Pixels, from_channels, yuv_to_rgb

_PLANAR = {f"yuv{j}{layout}p" for j in ("", "j") for layout in ("420", "422", "444", "440")}
# More bits or another arrangement. FFmpeg's quick conversion of these to RGB is two levels dark.
_OTHER_YUV = ("yuv", "yuyv", "uyvy", "nv12", "nv21", "p010")
_LUMA = {1: BT709, 9: BT2020, 10: BT2020}  # by AVColorSpace; FFmpeg takes the rest as BT.601
_FULL_RANGE = 2

Orientation = tuple[bool, int, int]  # transpose, then the step along rows and along columns


def orientation(frame: av.VideoFrame) -> Orientation:
    """What the frame's display matrix asks for, to the nearest quarter turn."""
    # `frame.side_data` ties the frame into a reference cycle in some versions of PyAV.
    matrix = SideDataContainer(frame).get("DISPLAYMATRIX")  # type: ignore[call-arg]
    if matrix is None:
        return False, 1, 1
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    if abs(b) > abs(a):
        return True, -1 if b < 0 else 1, -1 if c < 0 else 1
    return False, -1 if d < 0 else 1, -1 if a < 0 else 1


def to_picture(frame: av.VideoFrame, turn: Orientation, pixel_aspect: float) -> Picture:
    """View the frame's own planes where the kernel reads them; FFmpeg converts the others."""
    name = frame.format.name
    if name in _PLANAR or name.startswith(_OTHER_YUV):
        to_rgb = get_color_matrix(frame)
        if name not in _PLANAR:
            chroma = next((c for c in ("444", "422") if c in name), "420")
            frame = _converted(frame, f"yuv{'j' * name.startswith('yuvj')}{chroma}p")
        planes = tuple(_view(plane) for plane in frame.planes)
    else:
        to_rgb = None
        planes = from_channels(np.asarray(_converted(frame, "rgb24").to_ndarray(), np.uint8)).planes
    return apply_orientation(Picture(planes, to_rgb), turn, pixel_aspect)


def get_color_matrix(frame: av.VideoFrame) -> NDArray[np.float32]:
    """Return the YUV to RGB matrix for `frame`'s color space and range."""
    is_full_range = frame.color_range == _FULL_RANGE or frame.format.name.startswith("yuvj")
    return yuv_to_rgb(_LUMA.get(frame.colorspace, BT601), is_full_range)


def apply_orientation(
    image: Picture, stored_orientation: Orientation, pixel_aspect: float
) -> Picture:
    """Return an upright view of `image`. `pixel_aspect` is that of the stored frame."""
    transpose, row_step, column_step = stored_orientation
    planes = tuple((p.T if transpose else p)[::row_step, ::column_step] for p in image.planes)
    pixel_aspect = 1 / pixel_aspect if transpose else pixel_aspect
    return dataclasses.replace(image, planes=planes, pixel_aspect=pixel_aspect)


def _converted(frame: av.VideoFrame, layout: str) -> av.VideoFrame:
    try:
        return frame.reformat(format=layout, threads=1)
    except av.FFmpegError as error:
        raise VideoError(
            f"FFmpeg cannot turn this video's {frame.format.name} pixels into {layout} "
            f"({error.strerror}). Save it as H.264."
        ) from error


def _view(plane: av.video.plane.VideoPlane) -> Pixels:
    rows = np.frombuffer(memoryview(plane), np.uint8).reshape(plane.height, -1)
    return rows[:, : plane.width]
