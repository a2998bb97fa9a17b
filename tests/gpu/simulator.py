"""A CUDA driver with no GPU behind it, which the real cuda-bindings load and call.

It records each call, holds work back until its stream is synchronised, refuses what a capture
forbids, and runs each launch in Triton's interpreter on the addresses that the launch carries.
A kernel that touches a byte outside the device's allocations fails. Its clock advances only by
the durations that a test assigns.
"""

import collections
import ctypes
import re
import subprocess
import tempfile
import threading
from ctypes import POINTER, c_char_p, c_int, c_uint, c_uint64, c_void_p
from importlib.util import find_spec
from pathlib import Path

import numpy as np

_GET_PROC_ADDRESS = """
int cuGetProcAddress_v2(const char *name, void **function, int version, long flags, int *status) {
  *function = resolve(name);
  if (status) *status = !*function;
  return 0;
}
"""
_FORWARDER = """
int {symbol}(long a, long b, long c, long d, long e, long f) {{
  int (*function)(long, long, long, long, long, long) = resolve("{name}");
  return function ? function(a, b, c, d, e, f) : 801;  /* CUDA_ERROR_NOT_SUPPORTED */
}}
"""
OUT_OF_MEMORY, NO_DEVICE, INVALID_IMAGE, UNKNOWN, CAPTURE_INVALIDATED = 2, 100, 200, 999, 901
_INT, _HANDLE, _OUT = POINTER(c_int), c_uint64, POINTER(c_uint64)
_CALLS = {}
LEGACY_STREAM = 1


class Event:
    def __init__(self, is_timed):
        self.is_timed, self.record = is_timed, None


class EventRecord:
    """One cuEventRecord in a stream's queue."""

    def __init__(self, driver, stream):
        self.driver, self.stream, self.time_ms = driver, stream, None

    def __call__(self):
        self.time_ms = self.driver.clock_ms


class Memcpy2D(ctypes.Structure):
    """CUDA_MEMCPY2D, with each memory type padded to 64 bits."""

    _SIDE = "XInBytes", "Y", "MemoryType", "Host", "Device", "Array", "Pitch"
    _fields_ = (
        *((f"src{name}", c_uint64) for name in _SIDE),
        *((f"dst{name}", c_uint64) for name in _SIDE),
        ("WidthInBytes", c_uint64),
        ("Height", c_uint64),
    )


def load_shim(soname, ffmpeg_library, symbol_pattern, callbacks, source=""):
    """Load a library called `soname` that forwards to `callbacks`. Keep the result referenced.

    It exports every name in PyAV's `ffmpeg_library` that matches `symbol_pattern`, because FFmpeg
    rejects a library that lacks one.
    """
    symbols = {"cuDriverGetVersion"} if source else set()
    if av_spec := find_spec("av"):
        for library in Path(av_spec.origin).parents[1].glob(f"av.libs/{ffmpeg_library}*"):
            matches = re.findall(rb"(?<=\0)" + symbol_pattern + rb"(?=\0)", library.read_bytes())
            symbols |= set(map(bytes.decode, matches))
    forwarders = (_FORWARDER.format(symbol=s, name=s.removesuffix("_v2")) for s in symbols)
    source = "".join(["void *(*resolve)(const char *);", source, *forwarders])
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, soname)
        options = "-shared", "-fPIC", f"-Wl,-Bsymbolic,-soname,{soname}"
        command = ["gcc", *options, "-xc", "-", "-o", path]
        subprocess.run(command, input=source, text=True, check=True)
        library = ctypes.CDLL(str(path))
    resolve = ctypes.CFUNCTYPE(c_void_p, c_char_p)(
        lambda name: ctypes.cast(callbacks.get(name.decode()), c_void_p).value
    )
    c_void_p.in_dll(library, "resolve").value = ctypes.cast(resolve, c_void_p).value
    return library, resolve


def call(*types, in_context=True, in_capture=False):
    def register(method):
        _CALLS[method.__name__] = types, in_context, in_capture
        return method

    return register


class Driver:
    def __init__(self):
        self.memory, self.pinned, self.handles = {}, {}, {LEGACY_STREAM: "stream"}
        self.clock_ms, self._lock = 0.0, threading.RLock()
        self.kernels = {}  # machine code → what it was compiled from
        self._queues, self._captures = collections.defaultdict(collections.deque), {}
        self._thread = threading.local()
        self._counter = iter(range(16, 1 << 30))
        self.reset()

    def reset(self):
        self.calls, self.call_order = collections.Counter(), []
        self.launches, self.downloads = [], []  # as they run
        self.signatures = []  # of the launches
        self.get_launch_ms = lambda signature: 0.0
        self.free_bytes = 4 << 30
        self.failing = {}  # a call's name → the status it gives
        self.faults = []  # what a real driver would refuse or crash on
        self.integrated, self.name, self.interprets = False, b"Simulated GPU", True

    def install(self):
        """Load the shim under the driver's name, so that whoever asks for the driver gets it."""
        callbacks = {
            name: ctypes.CFUNCTYPE(c_int, *types)(
                self.guard_call(name, getattr(self, name), *rules)
            )
            for name, (types, *rules) in _CALLS.items()
        }
        self._shim = load_shim(
            "libcuda.so.1", "libavutil", rb"cu[A-Z]\w+", callbacks, _GET_PROC_ADDRESS
        )

        from edgevid.runtime.cuda import kernels

        def noting(*arguments, compile_all=kernels.binaries):
            compiled = compile_all(*arguments)
            self.kernels |= {binary.cubin: (kernel, binary) for kernel, binary in compiled.items()}
            return compiled

        kernels.binaries = noting
        return self

    def guard_call(self, name, function, in_context=True, in_capture=False):
        def guarded(*arguments):
            self.calls[name] += 1
            self.call_order.append(name)
            try:
                assert not in_context or getattr(self._thread, "depth", 0), "no current context"
                assert in_capture or not getattr(self._thread, "capturing", 0), "during a capture"
                with self._lock:
                    return self.failing.get(name) or function(*arguments) or 0
            except Exception as error:
                self.faults.append(f"{name}: {error!r}")
                return UNKNOWN

        return guarded

    def _new(self, out, value):
        out[0] = handle = next(self._counter)
        self.handles[handle] = value

    def enqueue(self, stream, action):
        stream = stream or LEGACY_STREAM
        assert self.handles[stream] == "stream"
        self._captures.get(stream, self._queues[stream]).append(action)

    def check(self, addresses, size, pool=None):
        """Each run of `size` bytes lies inside one allocation."""
        pool = self.memory if pool is None else pool
        starts = np.array(sorted(pool), np.uint64)
        ends = starts + np.array([pool[start].nbytes for start in starts.tolist()], np.uint64)
        addresses = np.asarray(addresses, np.uint64)
        index = np.searchsorted(starts, addresses, "right") - 1
        assert np.all((index >= 0) & (addresses + np.uint64(size) <= ends[index])), "out of bounds"

    def view(self, address, shape, dtype=np.float32):
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        self.check(address, size)
        return np.frombuffer((ctypes.c_char * size).from_address(address), dtype).reshape(shape)

    @staticmethod
    def _allocate(pool, out, size):
        assert size
        block = np.full(size + 256, 0xFF, np.uint8)  # NaN, for whoever reads before writing
        block = block[-block.ctypes.data % 256 :][:size]
        out[0] = block.ctypes.data
        pool[out[0]] = block

    @call(c_uint, in_context=False)
    def cuInit(self, flags):
        assert flags == 0

    @call(_INT, in_context=False)
    def cuDriverGetVersion(self, out):
        out[0] = 12090

    @call(_INT, c_int, in_context=False)
    def cuDeviceGet(self, out, ordinal):
        out[0] = ordinal

    @call(c_void_p, c_int, c_int, in_context=False)
    def cuDeviceGetName(self, out, size, device):
        ctypes.memmove(out, self.name.ljust(size, b"\0"), size)

    @call(c_void_p, c_int, c_int, in_context=False)
    def cuDeviceGetPCIBusId(self, out, size, device):
        ctypes.memmove(out, b"0000:41:00.0".ljust(size, b"\0"), size)

    @call(_INT, c_int, c_int, in_context=False)
    def cuDeviceGetAttribute(self, out, attribute, device):
        out[0] = {14: 512, 16: 8, 18: self.integrated, 75: 8, 76: 7}[
            attribute
        ]  # numbered as in cuda.h

    @call(_OUT, c_int, in_context=False)
    def cuDevicePrimaryCtxRetain(self, out, device):
        out[0] = 1

    @call(_HANDLE, in_context=False)
    def cuCtxPushCurrent(self, context):
        assert context == 1
        self._thread.depth = getattr(self._thread, "depth", 0) + 1

    @call(_OUT)
    def cuCtxGetCurrent(self, out):
        out[0] = 1

    @call(_INT)
    def cuCtxGetDevice(self, out):
        out[0] = 0

    @call(_OUT)
    def cuCtxPopCurrent(self, out):
        self._thread.depth -= 1

    @call(_OUT, c_uint)
    def cuStreamCreate(self, out, flags):
        self._new(out, "stream")

    @call(_HANDLE)
    def cuStreamSynchronize(self, stream):
        stream = stream or LEGACY_STREAM
        assert stream not in self._captures
        while self._queues[stream]:
            self._queues[stream].popleft()()

    def _run_until(self, record):
        while record.time_ms is None:
            self._queues[record.stream].popleft()()

    @call(_OUT, c_uint)
    def cuEventCreate(self, out, flags):
        self._new(out, Event(is_timed=not flags & 2))

    @call(_HANDLE, _HANDLE)
    def cuEventRecord(self, event, stream):
        self.handles[event].record = record = EventRecord(self, stream)
        self.enqueue(stream, record)

    @call(_HANDLE)
    def cuEventSynchronize(self, event):
        self._run_until(self.handles[event].record)

    @call(_HANDLE, _HANDLE, c_uint)
    def cuStreamWaitEvent(self, stream, event, flags):
        record = self.handles[event].record
        self.enqueue(stream, lambda: self._run_until(record))

    @call(POINTER(ctypes.c_float), _HANDLE, _HANDLE)
    def cuEventElapsedTime(self, out, start, end):
        start, end = self.handles[start], self.handles[end]
        assert start.is_timed and end.is_timed
        out[0] = end.record.time_ms - start.record.time_ms

    @call(_OUT, _OUT)
    def cuMemGetInfo(self, free, total):
        free[0], total[0] = self.free_bytes, 8 << 30

    @call(_OUT, c_uint64)
    def cuMemAlloc(self, out, size):
        self._allocate(self.memory, out, size)

    @call(_OUT, c_uint64, c_uint)
    def cuMemHostAlloc(self, out, size, flags):
        assert flags == 2  # mapped into the device's address space
        self._allocate(self.pinned, out, size)

    @call(_OUT, _HANDLE, c_uint)
    def cuMemHostGetDevicePointer(self, out, address, flags):
        out[0] = address
        self.memory[address] = self.pinned[address]

    @call(_HANDLE)
    def cuMemFree(self, address):
        self.cuStreamSynchronize(LEGACY_STREAM)
        del self.memory[address]

    @call(_HANDLE)
    def cuMemFreeHost(self, address):
        del self.pinned[address]
        self.memory.pop(address, None)

    @call(_INT, c_int, _HANDLE)
    def cuPointerGetAttribute(self, out, attribute, address):
        assert attribute == 9  # the device's ordinal
        out[0] = 0
        return int(not any(0 <= address - at < block.nbytes for at, block in self.memory.items()))

    @call(_HANDLE, ctypes.c_ubyte, c_uint64, _HANDLE, in_capture=True)
    def cuMemsetD8Async(self, address, value, size, stream):
        self.enqueue(stream, lambda: self.view(address, size, np.uint8).fill(value))

    @call(_HANDLE, _HANDLE, c_uint64, _HANDLE, in_capture=True)
    def cuMemcpyHtoDAsync(self, address, host, size, stream):
        if stream in self._captures:
            self.check(host, size, self.pinned)
        self.check(address, size)
        self.enqueue(stream, lambda: ctypes.memmove(address, host, size))

    @call(_HANDLE, _HANDLE, c_uint64, _HANDLE, in_capture=True)
    def cuMemcpyDtoHAsync(self, host, address, size, stream):
        def copy():
            self.check(host, size, self.pinned)
            self.check(address, size)
            self.downloads.append(size)
            ctypes.memmove(host, address, size)

        self.enqueue(stream, copy)

    @call(POINTER(Memcpy2D), _HANDLE)
    def cuMemcpy2DAsync(self, pointer, stream):
        copy = Memcpy2D.from_buffer_copy(pointer[0])
        assert copy.srcMemoryType == 2  # the device
        is_download = copy.dstMemoryType == 1
        target = copy.dstHost if is_download else copy.dstDevice
        assert min(copy.srcPitch, copy.dstPitch) >= copy.WidthInBytes

        def copy_rows():
            sources = copy.srcDevice + (copy.srcY + np.arange(copy.Height)) * copy.srcPitch
            self.check(sources, copy.WidthInBytes)
            if is_download:
                self.downloads.append(copy.WidthInBytes * copy.Height)
            for row, source in enumerate(sources.tolist() if self.interprets else ()):
                ctypes.memmove(target + row * copy.dstPitch, source, copy.WidthInBytes)

        self.enqueue(stream, copy_rows)

    @call(_OUT, c_void_p)
    def cuModuleLoadData(self, out, image):
        assert ctypes.string_at(image, 4) == b"\x7fELF"
        for cubin, source in self.kernels.items():
            if all(  # in two steps, so as not to read far past a shorter image
                ctypes.string_at(image, n) == cubin[:n] for n in (64, len(cubin))
            ):
                return self._new(out, source)
        return INVALID_IMAGE

    @call(_OUT, _HANDLE, c_char_p)
    def cuModuleGetFunction(self, out, module, name):
        assert name.decode() == self.handles[module][0].name
        out[0] = module

    @call(_HANDLE, c_int, c_int)
    def cuFuncSetAttribute(self, function, attribute, value):
        assert attribute == 8  # the most dynamic shared memory
        self.handles[function] = (*self.handles[function][:2], value)

    @call(_HANDLE, *[c_uint] * 7, _HANDLE, POINTER(_OUT), c_void_p, in_capture=True)
    def cuLaunchKernel(self, function, x, y, z, *rest):
        *block, shared, stream, parameters, extra = rest
        kernel, binary, *allowed = self.handles[function]
        assert (block, extra) == ([32 * kernel.warp_count, 1, 1], None)
        assert binary.shared_bytes == shared <= max([48 * 1024, *allowed])
        *addresses, scratch, profile = (
            parameters[i][0] for i in range(len(kernel.pointer_types) + 2)
        )
        assert not scratch and not profile
        assert not any(address % 16 for address in addresses), "compiled for aligned arguments"
        self.enqueue(stream, lambda: self._run(kernel, (x, y, z), addresses))

    def _run(self, kernel, grid, addresses):
        self.launches.append(kernel.name)
        self.signatures.append(kernel)
        self.clock_ms += self.get_launch_ms(kernel)
        if self.interprets:
            from tests.gpu.interpreter import interpret

            interpret(kernel, grid, addresses, self.check)

    @call(_HANDLE, c_int)
    def cuStreamBeginCapture(self, stream, mode):
        assert mode == 1  # local to this thread
        self._captures[stream], self._thread.capturing = [], True

    @call(_HANDLE, _OUT, in_capture=True)
    def cuStreamEndCapture(self, stream, out):
        actions, self._thread.capturing = self._captures.pop(stream), False
        return self.failing.get("capture") or self._new(out, actions)

    @call(_OUT, _HANDLE, c_uint64)
    def cuGraphInstantiateWithFlags(self, out, graph, flags):
        self._new(out, tuple(self.handles[graph]))

    @call(_HANDLE, _HANDLE)
    def cuGraphLaunch(self, graph, stream):
        assert isinstance(self.handles[graph], tuple)
        for action in self.handles[graph]:
            self.enqueue(stream, action)

    def _destroy(self, handle):
        del self.handles[handle]

    cuModuleUnload = cuGraphDestroy = cuGraphExecDestroy = cuEventDestroy = _destroy


_CALLS |= dict.fromkeys(
    ("cuModuleUnload", "cuGraphDestroy", "cuGraphExecDestroy", "cuEventDestroy"),
    ((_HANDLE,), True, False),
)
