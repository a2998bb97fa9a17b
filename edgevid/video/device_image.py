"""An image in GPU memory: the addresses and strides of its planes, and what keeps them valid."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, cast

import numpy as np
from numpy.typing import NDArray

from edgevid.video.picture import Picture, Pixels, from_array


@dataclass(frozen=True, slots=True)
class DevicePlane:
    """A strided 2-D view of bytes. It is not an array, so that the CPU cannot try to read it."""

    address: int
    shape: tuple[int, int]
    strides: tuple[int, int]

    def __getitem__(self, slices: tuple[slice, slice]) -> "DevicePlane":
        rows, columns = range(self.shape[0])[slices[0]], range(self.shape[1])[slices[1]]
        row_stride, column_stride = self.strides
        return DevicePlane(
            self.address + rows.start * row_stride + columns.start * column_stride,
            (len(rows), len(columns)),
            (rows.step * row_stride, columns.step * column_stride),
        )

    def get_extent(self) -> tuple[int, int]:
        """Return the lowest address of the plane's bytes, and one past the highest."""
        start = end = self.address
        for count, stride in zip(self.shape, self.strides, strict=True):
            start += min(stride, 0) * (count - 1)
            end += max(stride, 0) * (count - 1)
        return start, end + 1

    @property
    def T(self) -> "DevicePlane":
        return DevicePlane(self.address, self.shape[::-1], self.strides[::-1])


class DeviceMemory(Protocol):
    """The GPU that holds an image. Any thread may call this."""

    def download_plane(self, plane: DevicePlane) -> Pixels: ...


@dataclass(frozen=True, slots=True)
class DeviceImage(Picture):
    """A Picture whose planes are DevicePlanes, which stay valid for as long as `owner` lives."""

    owner: object = None
    memory: DeviceMemory | None = None

    @classmethod
    def from_planes(
        cls,
        planes: Sequence[DevicePlane],
        template: Picture,
        owner: object,
        memory: DeviceMemory | None,
    ) -> "DeviceImage":
        """Return an image with these `planes`, and the colors and pixel aspect of `template`."""
        return cls(cast(Any, tuple(planes)), template.to_rgb, template.pixel_aspect, owner, memory)

    @property
    def device_planes(self) -> Sequence[DevicePlane]:
        return cast(Sequence[DevicePlane], self.planes)

    def read_plane(self, index: int, row_step: int = 1, column_step: int = 1) -> Pixels:
        assert self.memory
        return self.memory.download_plane(self.device_planes[index][::row_step, ::column_step])


class _UnreadableArray(np.ndarray[Any, Any]):
    """A view of device memory that can only be sliced. A traceback must not print its values."""

    def __repr__(self) -> str:
        return f"<{list(self.shape)} on the GPU>"


class _ArrayInterface:
    def __init__(self, interface: dict[str, Any]) -> None:
        self.__array_interface__ = interface


def wrap_device_array(
    address: int,
    shape: Sequence[int],
    strides: Sequence[int] | None,
    layout: str,
    owner: object,
    memory: DeviceMemory | None = None,
) -> DeviceImage:
    """Wrap a uint8 frame that is on the GPU, with the validation that a host frame gets."""
    interface = {
        "version": 3,
        "typestr": "|u1",
        "data": (address or 1, True),  # an empty array has no address
        "shape": tuple(shape),
        "strides": strides and tuple(strides),
    }
    image = from_array(np.asarray(_ArrayInterface(interface)).view(_UnreadableArray), layout)
    return DeviceImage.from_planes(list(map(describe_plane, image.planes)), image, owner, memory)


def get_address(array: NDArray[Any]) -> int:
    return array.__array_interface__["data"][0]


def describe_plane(plane: Pixels) -> DevicePlane:
    (row_count, column_count), (row_stride, column_stride) = plane.shape, plane.strides
    return DevicePlane(get_address(plane), (row_count, column_count), (row_stride, column_stride))
