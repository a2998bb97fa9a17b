"""Time a model on this machine."""

from edgevid.bench.timing import Benchmark, benchmark, benchmark_cameras

__all__ = ["Benchmark", "benchmark", "benchmark_cameras"]
