"""Rebuild the tensors in the pickle of a `torch.save` file, checking each declared size.

Training code leaves many other objects in a checkpoint (options, log buffers, NumPy scalars).
None is needed, so each becomes a `StubObject`, as do sparse, quantized and meta tensors.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Any

import torch
from torch import Tensor

from edgevid.models.pickle_reader import GlobalName, StubObject, create_dict, read_pickle

MAX_NESTING_DEPTH = 100
_MAX_DIMENSION_COUNT = 64
_MAX_INT64 = 2**63 - 1
_POINTER_BYTES = 8
_STORAGE_DTYPES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "ComplexDoubleStorage": torch.complex128,
    "ComplexFloatStorage": torch.complex64,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
    "UntypedStorage": torch.uint8,
    # Only the element size of these matters, since quantized tensors become stubs.
    "QInt32Storage": torch.int32,
    "QInt8Storage": torch.int8,
    "QUInt8Storage": torch.uint8,
    "QUInt4x2Storage": torch.uint8,
    "QUInt2x4Storage": torch.uint8,
}
_DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}
_SYSTEM_MODULES = ("os.", "posix.", "nt.", "sys.", "subprocess.")

# (key, dtype, element_count) → the one-dimensional tensor that holds that storage's elements.
# It must check element_count against the file before it allocates.
StorageAllocator = Callable[[str, torch.dtype, int], Tensor]


class SystemCallError(Exception):
    """The pickle calls an operating system function, whose name is the message."""


@dataclass(frozen=True)
class _Storage:
    elements: Tensor


def read_tensor_pickle(file: IO[bytes], allocate_storage: StorageAllocator, max_bytes: int) -> Any:
    """Read one pickle. Its tensors are views of the storages that `allocate_storage` returns.

    Raises ValueError if it is malformed, or if a deep copy of it would exceed `max_bytes`.
    """
    storages: dict[str, Tensor] = {}

    def load_persistent_id(persistent_id: Any) -> Any:
        match persistent_id:
            case ("module", module_class, *_):  # the legacy format stores each module's source
                return module_class
            case ("storage", GlobalName(type_name), str(key), _device, int(count), *view):
                dtype = _STORAGE_DTYPES.get(type_name.rpartition(".")[2])
                if dtype is None or count < 0:
                    raise ValueError(f"storage {key} has type {type_name} and {count} elements")
                if key not in storages:
                    storages[key] = allocate_storage(key, dtype, count)
                return _create_storage_view(storages[key], dtype, view[0] if view else None)
        raise ValueError("a persistent ID is neither a storage nor a module")

    content = read_pickle(file, _call_global, load_persistent_id)
    expanded_bytes = _measure_expanded_bytes(content, {}, 0)
    if expanded_bytes > max_bytes:
        raise ValueError(
            f"its tensors and containers declare {expanded_bytes:,} bytes, and the limit for a "
            f"file of this size is {max_bytes:,}"
        )
    return content


def _create_storage_view(elements: Tensor, dtype: torch.dtype, view: Any) -> _Storage:
    """`view` is None, or (key, offset, element_count) in a file from PyTorch 0.4 or earlier."""
    elements = elements.view(dtype)
    if view is None:
        return _Storage(elements)
    _, offset, element_count = view
    return _Storage(_create_tensor_view(elements, offset, (element_count,), (1,)))


def _create_tensor_view(elements: Tensor, offset: Any, shape: Any, strides: Any) -> Tensor:
    if not len(shape) == len(strides) <= _MAX_DIMENSION_COUNT or not all(
        type(value) is int and 0 <= value <= _MAX_INT64 for value in (offset, *shape, *strides)
    ):
        raise ValueError("a tensor has an invalid offset, shape or strides")
    if 0 in shape:
        return elements.new_empty(shape)
    last_index = offset + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
    if last_index >= len(elements):
        raise ValueError(
            f"a tensor with shape={list(shape)}, strides={list(strides)} and offset={offset} "
            f"exceeds its storage of {len(elements)} elements"
        )
    return elements[offset:].as_strided(shape, strides)


def _call_global(dotted_name: str, arguments: tuple[Any, ...]) -> Any:
    """Return the value of a call in the pickle, without making that call."""
    if dotted_name.startswith(_SYSTEM_MODULES):
        raise SystemCallError(dotted_name)
    match dotted_name, arguments:
        case "collections.OrderedDict", ():
            return {}
        case "collections.OrderedDict", (list(items),):  # as Python 2 pickles it
            result = create_dict([x for key, value in items for x in (key, value)])
            items.clear()  # or a pickle could copy one long list for every few bytes of file
            return result
        case "torch.Size", (tuple(sizes),):
            return sizes
        # The last argument of v2 and v3 is optional. It marks a lazily negated or conjugated view.
        case (
            "torch._utils._rebuild_tensor" | "torch._utils._rebuild_tensor_v2",
            (_Storage(elements), offset, shape, strides, *flags),
        ) if not any(flags[2:]):
            return _create_tensor_view(elements, offset, shape, strides)
        case (
            "torch._utils._rebuild_tensor_v3",
            (_Storage(elements), offset, shape, strides, _, _, GlobalName(dtype_name), *flags),
        ) if dtype_name in _DTYPES and not any(flags):
            return _create_tensor_view(elements.view(_DTYPES[dtype_name]), offset, shape, strides)
        case (
            "torch._utils._rebuild_parameter"
            | "torch._utils._rebuild_parameter_with_state"
            | "torch._utils._rebuild_device_tensor_from_cpu_tensor"
            | "torch.nn.parameter.Parameter",
            (Tensor() as tensor, *_),
        ):
            return tensor
        case (  # a subclass of Tensor, or a tensor with attributes
            "torch._tensor._rebuild_from_type_v2"
            | "torch._tensor._rebuild_from_type"
            | "torch.tensor._rebuild_from_type",
            (GlobalName(function_name), _, tuple(function_arguments), _),
        ) if function_name.startswith("torch._utils."):
            return _call_global(function_name, function_arguments)
    return StubObject()


def _measure_expanded_bytes(value: Any, sizes_by_id: dict[int, int], depth: int) -> int:
    """Return the size of `value` if every shared reference and zero stride were copied out."""
    if isinstance(value, Tensor):
        return value.numel() * value.element_size()
    if isinstance(value, str | bytes | bytearray):
        return len(value)
    if not isinstance(value, dict | list | tuple):
        return 0
    if depth > MAX_NESTING_DEPTH:
        raise ValueError(f"its containers are cyclic or nested over {MAX_NESTING_DEPTH} deep")
    if id(value) not in sizes_by_id:
        items = [*value, *value.values()] if isinstance(value, dict) else value
        sizes_by_id[id(value)] = sum(
            _POINTER_BYTES + _measure_expanded_bytes(item, sizes_by_id, depth + 1) for item in items
        )
    return sizes_by_id[id(value)]
