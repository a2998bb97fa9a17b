"""Copy host images to the device as the bytes they are, from any thread."""

import contextlib
import ctypes
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from edgevid.errors import UsageError
from edgevid.kernels.gpu.launch import round_up_to_power_of_two
from edgevid.runtime.cuda.driver import Device
from edgevid.runtime.threads import side_by_side, usable_cores
from edgevid.video.device_image import DeviceImage, DevicePlane, describe_plane, get_address
from edgevid.video.picture import Picture, Pixels

CHUNK_BYTES = 1 << 20  # the GPU reads one chunk while the CPU copies the next
BYTES_PER_THREAD = 4 << 20  # below this, starting a thread costs more than it saves
MAX_THREADS = 8  # more are limited by memory bandwidth
# A strided gather costs about as much per byte as a contiguous copy of this many bytes.
_GATHER_COST = 8


class _ByteLayout:
    """The address ranges that hold an image's planes, and each plane's offset once packed."""

    def __init__(self, arrays: Sequence[Pixels]) -> None:
        self._arrays = arrays  # keeps the ranges valid
        self.planes = [describe_plane(array) for array in arrays]
        self.ranges: list[list[int]] = []  # [start, end); interleaved planes share one
        self.offsets = [0] * len(arrays)
        self.size = range_offset = 0
        extents = [plane.get_extent() for plane in self.planes]
        for index in sorted(range(len(arrays)), key=extents.__getitem__):
            start, end = extents[index]
            if not self.ranges or start > self.ranges[-1][1]:
                range_offset = self.size
                self.ranges.append([start, end])
            current = self.ranges[-1]
            current[1] = max(current[1], end)
            self.size = range_offset + current[1] - current[0]
            self.offsets[index] = range_offset + self.planes[index].address - current[0]


class _Buffer(NamedTuple):
    host_address: int
    device_address: int


class _BufferLease:
    """Returns its buffer to the pool when the last image that uses it is dropped."""

    def __init__(self, buffer: _Buffer, pool: list[_Buffer]) -> None:
        self.buffer, self._pool = buffer, pool

    def __del__(self) -> None:
        self._pool.append(self.buffer)


class Uploader:
    """Uploads go on the device's transfer stream, so they overlap a step that is running.

    Call `device.wait_for_transfers` before a kernel reads the images. With unified memory there
    is no transfer: the kernel reads the page-locked host buffer.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        self._pools: defaultdict[int, list[_Buffer]] = defaultdict(list)  # by capacity
        self._idle_condition = threading.Condition()
        self._active_count = 0
        self._is_closed = False

    def upload(self, image: Picture) -> DeviceImage:
        """Return `image` on the device. Its host memory may be reused once this returns."""
        if isinstance(image, DeviceImage):
            return image
        layout = _ByteLayout(image.planes)
        if layout.size > _GATHER_COST * sum(plane.size for plane in image.planes):
            layout = _ByteLayout([np.ascontiguousarray(plane) for plane in image.planes])
        with self._track_active_upload(), self._device.current():
            lease = self._lease_buffer(layout.size)
            self._copy_ranges(layout, lease.buffer)
        planes = [
            DevicePlane(lease.buffer.device_address + offset, plane.shape, plane.strides)
            for offset, plane in zip(layout.offsets, layout.planes, strict=True)
        ]
        return DeviceImage.from_planes(planes, image, lease, self._device)

    def upload_batch(self, images: Sequence[Picture]) -> list[DeviceImage]:
        host_images = [image for image in images if not isinstance(image, DeviceImage)]
        byte_count = sum(plane.size for image in host_images for plane in image.planes)
        thread_count = min(byte_count // BYTES_PER_THREAD, MAX_THREADS, len(host_images))
        if thread_count < 2:
            return list(map(self.upload, images))
        return side_by_side(self.upload, images, min(thread_count, usable_cores()))

    def close(self) -> None:
        """Wait for uploads in other threads, whose buffers the device is about to free."""
        with self._idle_condition:
            self._is_closed = True
            self._idle_condition.wait_for(lambda: not self._active_count)

    @contextlib.contextmanager
    def _track_active_upload(self) -> Iterator[None]:
        with self._idle_condition:
            if self._is_closed:
                raise UsageError("This model has been closed. Load it again.")
            self._active_count += 1
        try:
            yield
        finally:
            with self._idle_condition:
                self._active_count -= 1
                self._idle_condition.notify_all()

    def _lease_buffer(self, size: int) -> _BufferLease:
        device, capacity = self._device, round_up_to_power_of_two(size, 4096)
        pool = self._pools[capacity]
        try:
            return _BufferLease(pool.pop(), pool)
        except IndexError:
            host_address = get_address(device.allocate_pinned(capacity))
        if device.integrated:
            device_address = device.get_mapped_address(host_address)
        else:
            device_address = device.allocate_uninitialized(capacity)
        return _BufferLease(_Buffer(host_address, device_address), pool)

    def _copy_ranges(self, layout: _ByteLayout, buffer: _Buffer) -> None:
        device, offset = self._device, 0
        for start, end in layout.ranges:
            for source in range(start, end, CHUNK_BYTES):
                size = min(CHUNK_BYTES, end - source)
                staging = buffer.host_address + offset
                ctypes.memmove(staging, source, size)
                if not device.integrated:
                    device.upload(
                        buffer.device_address + offset, staging, size, device.transfer_stream
                    )
                offset += size
