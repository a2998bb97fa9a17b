"""The resampling filters of each image geometry, kept on the device."""

from collections.abc import Sequence

from edgevid.bundle import Preprocess
from edgevid.kernels.gpu.preprocess import Geometry, create_plan, create_source_row, get_geometry
from edgevid.runtime.cuda.driver import Device
from edgevid.video.device_image import DeviceImage

MAX_GEOMETRIES = 1024  # of about 60 kB each; above one per camera of a watch


class FilterCache:
    def __init__(self, device: Device, spec: Preprocess) -> None:
        self._device, self._spec = device, spec
        self._plan_addresses: dict[Geometry, int] = {}

    def create_source_rows(self, images: Sequence[DeviceImage]) -> list[list[int]]:
        """Return the rows of the table "sources". They are valid until the next call."""
        if len(self._plan_addresses) >= MAX_GEOMETRIES:
            while self._plan_addresses:
                self._device.free(self._plan_addresses.popitem()[1])
        return [
            create_source_row(self._spec, self._get_plan_address(image), image.device_planes)
            for image in images
        ]

    def _get_plan_address(self, image: DeviceImage) -> int:
        geometry = get_geometry(image)
        if geometry not in self._plan_addresses:
            self._plan_addresses[geometry] = self._device.put(create_plan(self._spec, image))
        return self._plan_addresses[geometry]
