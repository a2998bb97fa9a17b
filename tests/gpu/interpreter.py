"""Run a kernel in Triton's interpreter on raw addresses, checking every load and store."""

import threading
from types import SimpleNamespace

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from edgevid.kernels.gpu import jit

_TYPES = {"*fp16": tl.float16, "*fp32": tl.float32, "*i32": tl.int32, "*i64": tl.int64}
_one_at_a_time = threading.Lock()  # the interpreter's grid position is global

# The interpreter patches the language at every call, which is most of its time. Once will do.
for _function in (jit.project_embeddings, tl.sum):
    interpreter._patch_lang(_function.fn)
interpreter._patch_lang = lambda _: SimpleNamespace(restore=lambda: None)


def interpret(kernel, grid, addresses, check):
    def load(pointers, mask, other, dtype):
        check(pointers[np.broadcast_to(mask, pointers.shape)], np.dtype(dtype).itemsize)
        return real.load(pointers, mask, other, dtype)

    def store(pointers, values, mask):
        check(pointers[np.broadcast_to(mask, pointers.shape)], values.itemsize)
        return real.store(pointers, values, mask)

    pointers = []
    for address, name in zip(addresses, kernel.pointer_types, strict=True):
        kind = tl.pointer_type(_TYPES[name])
        handle = interpreter.TensorHandle(np.array([address], np.uint64), kind)
        pointers.append(tl.tensor(handle, kind))
    with _one_at_a_time:
        real = interpreter._interpreter
        interpreter._interpreter = SimpleNamespace(load=load, store=store)
        try:
            getattr(jit, kernel.name)[grid](*pointers, **dict(kernel.constants))
        finally:
            interpreter._interpreter = real
