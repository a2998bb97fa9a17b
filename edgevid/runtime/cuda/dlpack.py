"""Take a frame that another library holds on the GPU, without copying it."""

import ctypes
from typing import Any

from edgevid.errors import FrameError
from edgevid.runtime.cuda.driver import Device
from edgevid.video.device_image import DeviceImage, wrap_device_array

_DLPACK_CUDA = (2, 13)  # device and managed memory
_DLPACK_UINT8 = (1, 8, 1)  # code, bits, lanes
_DEFAULT_STREAM = 1

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


def _has_cuda_dlpack(frame: Any) -> bool:
    return hasattr(frame, "__dlpack_device__") and frame.__dlpack_device__()[0] in _DLPACK_CUDA


def is_on_gpu(frame: Any) -> bool:
    return _has_cuda_dlpack(frame) or hasattr(frame, "__cuda_array_interface__")


def wrap_foreign_frame(device: Device, frame: Any, layout: str) -> DeviceImage:
    """Work that the frame's library has queued on it is done before the device's stream reads."""
    if _has_cuda_dlpack(frame):
        # The capsule is left unconsumed, so dropping it releases the frame.
        owner = frame.__dlpack__(stream=device.stream)
        tensor = _DLTensor.from_address(_capsule_pointer(owner, b"dltensor"))
        is_bytes = (tensor.code, tensor.bits, tensor.lanes) == _DLPACK_UINT8
        address, shape = tensor.data + tensor.byte_offset, tensor.shape[: tensor.ndim]
        strides = tensor.strides[: tensor.ndim] if tensor.strides else None
    else:
        owner, interface = frame, frame.__cuda_array_interface__
        is_bytes = interface["typestr"][1:] == "u1"
        address, shape, strides = interface["data"][0], interface["shape"], interface.get("strides")
        if (stream := interface.get("stream", _DEFAULT_STREAM)) is not None:
            device.wait_for_stream(stream)
    if not is_bytes:
        dtype = getattr(frame, "dtype", "another type")
        raise FrameError(f"A frame on the GPU must hold uint8, from 0 to 255; got {dtype}.")
    image = wrap_device_array(address, shape, strides, layout, owner, device)
    if not device.holds(address):
        raise FrameError(
            f"This frame is not in the memory of the model's GPU, {device.name}. Move it there, "
            "or choose the GPU with CUDA_VISIBLE_DEVICES."
        )
    return image
