"""The C++ module in another process, so that its tests can stay in this one.

As a script, this serves the module at the path given, and needs only numpy. As a pytest plugin, it
starts the command in EDGEVID_REMOTE_KERNELS and stands in for `edgevid.kernels._native`. The tests
and their references (torch, OpenCV) then run at full speed, and only the kernels are emulated.
An array crosses with its strides and its alignment, and comes back if the call wrote to it.
"""

import functools
import importlib.util
import io
import json
import os
import pickle
import subprocess
import sys
import threading
import types

import numpy as np

CACHE_LINE = 64  # a kernel may lay its memory out from the first whole one


def spanned_bytes(array):
    """The memory from an array's lowest byte to its highest, and its first item's place there."""
    if not array.size:
        return np.empty(0, np.uint8), 0
    steps = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
    low, high = sum(min(s, 0) for s in steps), sum(max(s, 0) for s in steps) + array.itemsize
    address, read_only = array.__array_interface__["data"]
    layout = {"data": (address + low, read_only), "shape": (high - low,), "typestr": "|u1"}
    return np.asarray(types.SimpleNamespace(__array_interface__=layout, owner=array)), -low


class Channel:
    """Pickles that numpy 1 and 2 both read. `arrays` is the memory that the last one carried."""

    def __init__(self, incoming, outgoing, resolve):
        self._incoming, self._outgoing, self._resolve = incoming, outgoing, resolve
        self.arrays = []

    def send(self, message):
        self.arrays = []
        pickler = pickle.Pickler(data := io.BytesIO())
        pickler.persistent_id = self._pack
        pickler.dump(message)
        pickle.dump(data.getvalue(), self._outgoing)
        self._outgoing.flush()

    def receive(self):
        self.arrays = []
        unpickler = pickle.Unpickler(io.BytesIO(pickle.load(self._incoming)))
        unpickler.persistent_load = self._unpack
        return unpickler.load()

    def _pack(self, value):
        if isinstance(value, np.ndarray):
            memory, offset = spanned_bytes(value)
            self.arrays.append(memory)
            layout = value.shape, value.dtype.str, offset, value.strides
            skew = memory.ctypes.data % CACHE_LINE
            return "array", (memory.tobytes(), skew, value.flags.writeable, *layout)
        if isinstance(value, np.generic):
            return "number", value.item()
        return ("object", value.handle) if isinstance(value, Remote) else None

    def _unpack(self, packed):
        kind, value = packed
        if kind != "array":
            return self._resolve(value) if kind == "object" else value
        data, skew, writeable, shape, dtype, offset, strides = value
        room = np.empty(len(data) + CACHE_LINE, np.uint8)
        self.arrays.append(memory := room[(skew - room.ctypes.data) % CACHE_LINE :][: len(data)])
        memory[:] = np.frombuffer(data, np.uint8)
        array = np.ndarray(shape, dtype, memory, offset, strides)
        array.flags.writeable = writeable
        return array


class Remote:
    """An object of the other process: the module, a class, an instance or a method."""

    def __init__(self, handle, ask=None):
        self.handle, self._ask = handle, ask

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return self._ask(getattr, self, name)

    def __call__(self, *arguments, **options):
        return self._ask(self, *arguments, **options)

    def __or__(self, other):  # a class in an annotation
        return self


def serve(path):
    spec = importlib.util.spec_from_file_location("_native", path)
    objects = [importlib.util.module_from_spec(spec)]
    spec.loader.exec_module(objects[0])
    channel = Channel(sys.stdin.buffer, sys.stdout.buffer, objects.__getitem__)
    while sys.stdin.buffer.peek(1):
        function, arguments, options = channel.receive()
        before = [memory.tobytes() for memory in channel.arrays]
        try:
            result = function(*arguments, **options)
        except Exception as error:
            result = error
        if callable(result) or type(result).__module__ == "_native":
            objects.append(result)
            result = Remote(len(objects) - 1)
        after = [memory.tobytes() for memory in channel.arrays]
        channel.send((result, {i: data for i, data in enumerate(after) if data != before[i]}))


def pytest_configure(config):
    command = json.loads(os.environ["EDGEVID_REMOTE_KERNELS"])
    child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    config.add_cleanup(functools.partial(child.communicate, timeout=60))
    channel, lock = Channel(child.stdout, child.stdin, lambda h: Remote(h, ask)), threading.Lock()

    def ask(function, /, *arguments, **options):
        with lock:
            channel.send((function, arguments, options))
            sent = channel.arrays
            result, written = channel.receive()
        for index, data in written.items():
            sent[index][:] = np.frombuffer(data, np.uint8)
        if isinstance(result, Exception):
            raise result
        return result

    module = sys.modules["edgevid.kernels._native"] = types.ModuleType("edgevid.kernels._native")
    module.__getattr__ = Remote(0, ask).__getattr__


if __name__ == "__main__":
    serve(sys.argv[1])
