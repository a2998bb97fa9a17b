"""The GPU kernels. Only `jit`, `compiler` and `tensors` import Triton, and only the last torch."""
