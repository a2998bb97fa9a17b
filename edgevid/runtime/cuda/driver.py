"""Every call that edgevid makes to the CUDA driver. Addresses are plain integers."""

import contextlib
import ctypes
import gc
import logging
import platform
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgevid.errors import DeviceError
from edgevid.kernels.gpu.binaries import Binary
from edgevid.runtime.cuda import has_driver
from edgevid.runtime.jetson import read
from edgevid.video.device_image import DevicePlane, get_address
from edgevid.video.picture import Pixels

Action = Callable[[], None]
_DEFAULT_SHARED_BYTES = 48 * 1024
# torch's allocator remembers the streams it has worked on, so they are reused and never destroyed.
_idle_streams: list[int] = []
_capture_lock = threading.RLock()
_LEGACY_STREAM = 1  # CU_STREAM_LEGACY
_TIMED_RUNS, _TIMING_ROUNDS = 10, 3
log = logging.getLogger(__name__)


class Function(NamedTuple):
    handle: Any
    binary: Binary


class Device:
    """The first GPU that CUDA_VISIBLE_DEVICES leaves, with two streams.

    Methods are called inside `with device.current()`. One thread at a time queues work on `stream`,
    and host memory that it reads or writes is not to be touched until `synchronize` returns. Any
    thread may allocate memory and queue copies on `transfer_stream`.
    """

    def __init__(self) -> None:
        if not has_driver():
            raise DeviceError("This machine has no NVIDIA driver.")
        try:
            from cuda.bindings import driver
        except ImportError as error:
            raise DeviceError("cuda-bindings, from the gpu extra, is not installed.") from error
        self._cu = cu = driver
        self._call("cuInit", 0)
        self._handle = gpu = self._call("cuDeviceGet", 0)

        def attribute(name: str) -> int:
            kind = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return self._call("cuDeviceGetAttribute", kind, gpu)

        self.name: str = self._call("cuDeviceGetName", 256, gpu).partition(b"\0")[0].decode()
        self.sm = 10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR")
        self.integrated = bool(attribute("INTEGRATED"))
        version = self._call("cuDriverGetVersion")
        self.driver: tuple[int, int] = version // 1000, version % 1000 // 10
        self.identity = (
            f"{self.name}, SM {self.sm} × {attribute('MULTIPROCESSOR_COUNT')}, CUDA {version}, "
            f"{platform.machine()}, {read('proc/driver/nvidia/version')}"
        )
        # The primary context is the one that torch, TensorRT and the app's own code use too.
        self._context = self._call("cuDevicePrimaryCtxRetain", gpu)
        self._owned: dict[int, str] = {}  # a handle, and the call that frees it
        with self.current():
            self.stream, self.transfer_stream = self._acquire_stream(), self._acquire_stream()
            self._transfer_event = self._create_event("DISABLE_TIMING")
            self._completion_event = self._create_event("DISABLE_TIMING", "BLOCKING_SYNC")
        self.closed = False

    def _acquire_stream(self) -> int:
        try:
            return _idle_streams.pop()
        except IndexError:
            return int(self._call("cuStreamCreate", self._cu.CUstream_flags.CU_STREAM_NON_BLOCKING))

    def _create_event(self, *flag_names: str) -> int:
        flags = sum(int(getattr(self._cu.CUevent_flags, f"CU_EVENT_{name}")) for name in flag_names)
        return self._own(self._call("cuEventCreate", flags), "cuEventDestroy")

    def _destroy_handle(self, handle: int) -> None:
        self._call(self._owned.pop(handle), handle)

    def _call(self, name: str, *arguments: Any) -> Any:
        try:
            status, *results = getattr(self._cu, name)(*arguments)
        except RuntimeError as error:  # the driver lacks the function
            raise DeviceError(f"The NVIDIA driver does not suit cuda-bindings: {error}") from error
        if status:
            raise DeviceError(f"The GPU failed in {name}: {status.name}.")
        return results[0] if results else None

    def bus_id(self) -> str:
        return self._call("cuDeviceGetPCIBusId", 32, self._handle).partition(b"\0")[0].decode()

    def _own(self, handle: Any, free: str) -> int:
        self._owned[int(handle)] = free
        return int(handle)

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        self._call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            self._cu.cuCtxPopCurrent()

    def allocate_uninitialized(self, size: int) -> int:
        return self._own(self._call("cuMemAlloc", size), "cuMemFree")

    def allocate(self, size: int) -> int:
        """Return zeroed bytes, aligned to 256."""
        address = self.allocate_uninitialized(size)
        self._call("cuMemsetD8Async", address, 0, size, self.stream)
        return address

    def allocate_pinned(self, size: int) -> NDArray[np.uint8]:
        """Return page-locked host memory, which the GPU can access without the CPU."""
        flags = self._cu.CU_MEMHOSTALLOC_DEVICEMAP
        address = self._own(self._call("cuMemHostAlloc", size, flags), "cuMemFreeHost")
        return np.frombuffer(memoryview((ctypes.c_uint8 * size).from_address(address)), np.uint8)

    def get_free_bytes(self) -> int:
        return self._call("cuMemGetInfo")

    def get_mapped_address(self, pinned_address: int) -> int:
        """Return the address at which kernels read memory from `allocate_pinned`."""
        return int(self._call("cuMemHostGetDevicePointer", pinned_address, 0))

    def free(self, address: int) -> None:
        self.synchronize()
        self._destroy_handle(address)

    def put(self, array: NDArray[Any]) -> int:
        array = np.ascontiguousarray(array)
        address = self.allocate(array.nbytes)
        self.upload(address, get_address(array), array.nbytes)
        self.synchronize()
        return address

    def upload(self, address: int, host: int, size: int, stream: int | None = None) -> None:
        self._call("cuMemcpyHtoDAsync", address, host, size, stream or self.stream)

    def download(self, host: int, address: int, size: int) -> None:
        self._call("cuMemcpyDtoHAsync", host, address, size, self.stream)

    def download_plane(self, plane: DevicePlane) -> Pixels:
        """Copy `plane` to the host, without the rows that its strides skip. Thread-safe."""
        start, end = plane.get_extent()
        outer = int(abs(plane.strides[1]) > abs(plane.strides[0]))
        pitch, row_count = abs(plane.strides[outer]), plane.shape[outer]
        row_bytes = end - start - pitch * (row_count - 1)
        strides, offset = list(plane.strides), plane.address - start
        if row_bytes > pitch:  # the rows overlap, as in a broadcast view
            pitch = row_bytes = end - start
            row_count = 1
        elif strides[outer] < 0:
            strides[outer], offset = -row_bytes, offset - (pitch - row_bytes) * (row_count - 1)
        else:
            strides[outer] = row_bytes
        rows = np.empty(row_count * row_bytes, np.uint8)
        copy, memory_types = self._cu.CUDA_MEMCPY2D(), self._cu.CUmemorytype
        copy.srcMemoryType, copy.srcDevice = memory_types.CU_MEMORYTYPE_DEVICE, start
        copy.dstMemoryType, copy.dstHost = memory_types.CU_MEMORYTYPE_HOST, get_address(rows)
        copy.srcPitch, copy.dstPitch = pitch, row_bytes
        copy.WidthInBytes, copy.Height = row_bytes, row_count
        with self.current():
            self._call("cuMemcpy2DAsync", copy, self.transfer_stream)
            self.wait_for_stream(self.transfer_stream)
        return np.ndarray(plane.shape, np.uint8, rows, offset, strides)

    def wait_for_transfers(self) -> None:
        """Make `stream` wait for the work that is on `transfer_stream` now. The CPU does not."""
        self._call("cuEventRecord", self._transfer_event, self.transfer_stream)
        self._call("cuStreamWaitEvent", self.stream, self._transfer_event, 0)

    def wait_for_stream(self, stream: int = _LEGACY_STREAM) -> None:
        """Block until `stream` is idle. FFmpeg writes decoded frames on the default one."""
        self._call("cuStreamSynchronize", stream)

    def synchronize(self) -> None:
        """Sleep until `stream` is idle. cuStreamSynchronize would spin on a core."""
        self._call("cuEventRecord", self._completion_event, self.stream)
        self._call("cuEventSynchronize", self._completion_event)

    def holds(self, address: int) -> bool:
        """Whether kernels may read this address. One that they may not would end the context."""
        ordinal = self._cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        status, gpu = self._cu.cuPointerGetAttribute(ordinal, address)
        return not status and gpu == 0

    def load(self, binary: Binary) -> Function:
        module = self._own(self._call("cuModuleLoadData", binary.cubin), "cuModuleUnload")
        handle = self._call("cuModuleGetFunction", module, binary.name.encode())
        if binary.shared_bytes > _DEFAULT_SHARED_BYTES:
            limit = self._cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            self._call("cuFuncSetAttribute", handle, limit, binary.shared_bytes)
        return Function(handle, binary)

    def launch(self, function: Function, grid: tuple[int, int], addresses: Sequence[int]) -> None:
        values = (*addresses, 0, 0)  # Triton adds two pointers to scratch memory, here unused
        shape = *grid, 1, function.binary.threads, 1, 1, function.binary.shared_bytes
        arguments = values, (ctypes.c_void_p,) * len(values)
        self._call("cuLaunchKernel", function.handle, *shape, self.stream, arguments, 0)

    def capture(self, enqueue: Action) -> Action:
        """Record what `enqueue` queues, once it has run, as a graph; return what replays it."""
        mode = self._cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL

        def create_graph() -> Action:
            self._call("cuStreamBeginCapture", self.stream, mode)
            try:
                enqueue()
            finally:
                graph = self._own(self._call("cuStreamEndCapture", self.stream), "cuGraphDestroy")
            executable = self._own(self._call("cuGraphInstantiate", graph, 0), "cuGraphExecDestroy")
            return lambda: self._call("cuGraphLaunch", executable, self.stream)

        return capture_or_fall_back(create_graph, enqueue)

    def measure_seconds(self, enqueue: Action) -> float:
        """Return the GPU time of what `enqueue` queues, without the CPU's time to queue it."""

        def enqueue_repeatedly() -> None:
            for _ in range(_TIMED_RUNS):
                enqueue()

        replay = self.capture(enqueue_repeatedly)
        start, end = self._create_event(), self._create_event()
        milliseconds = []
        for _ in range(_TIMING_ROUNDS):
            self._call("cuEventRecord", start, self.stream)
            replay()
            self._call("cuEventRecord", end, self.stream)
            self.synchronize()
            milliseconds.append(self._call("cuEventElapsedTime", start, end))
        return min(milliseconds) / 1000 / _TIMED_RUNS

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        with contextlib.suppress(DeviceError), self.current():  # a lost context has freed it all
            self.wait_for_transfers()
            self.synchronize()
            while self._owned:
                handle, free = self._owned.popitem()
                self._call(free, handle)
            _idle_streams.extend([self.transfer_stream, self.stream])


def capture_or_fall_back(create_graph: Callable[[], Action], enqueue: Action) -> Action:
    """Return the graph's replay function, or `enqueue` if the capture fails twice.

    A device synchronization in any thread invalidates a capture, and so does a finalizer that
    frees device memory in this one.
    """
    with _capture_lock:
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            with contextlib.suppress(DeviceError):
                return create_graph()
            return create_graph()
        except DeviceError as error:
            log.warning("This model runs without a CUDA graph, and so more slowly. %s", error)
            return enqueue
        finally:
            if was_enabled:
                gc.enable()
