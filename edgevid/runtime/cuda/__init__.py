"""What the GPU engines share: the driver, loaded kernels, and frames on their way to the device."""

import ctypes
import sys


def has_driver() -> bool:
    """Quick enough for every `load`: it imports nothing and does not wake the GPU."""
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return True
