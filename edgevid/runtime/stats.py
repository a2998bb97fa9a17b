"""How fast a stream runs and what it holds."""

import sys
from collections import deque
from dataclasses import dataclass
from pathlib import Path

import numpy as np


@dataclass(frozen=True, slots=True)
class Stats:
    fps: float  # key frames per second of processing
    latency_ms: float  # from frame in to prediction out: the median over recent key frames
    latency_p99_ms: float
    memory_mb: float  # the whole process's peak resident memory
    frames: int  # source frames seen
    key_frames: int
    dropped: int  # key frames lost because inference fell behind
    state: str = "ok"  # or "lost", "dark", "frozen" or "overloaded"
    reconnects: int = 0
    decoder: str | None = None  # "software" or "nvdec"; None for frames that the app pushes


def peak_memory_mb() -> float:
    if sys.platform == "linux":
        # getrusage would count the peak of the process that started this one.
        status = Path("/proc/self/status").read_bytes()
        return int(status.partition(b"VmHWM:")[2].split()[0]) * 1024 / 1e6
    if sys.platform == "win32":
        import psutil

        return psutil.Process().memory_info().peak_wset / 1e6
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


class Meter:
    """Counts a stream's frames, and keeps the latencies of the last `history` key frames."""

    def __init__(self, history: int | None = 1000) -> None:
        self.frames = self.key_frames = self.dropped = self.reconnects = 0
        self.decoder: str | None = None
        self._work_s: deque[float] = deque(maxlen=history)
        self._latency_s: deque[float] = deque(maxlen=history)

    def record(self, seconds: float, latency: float | None = None) -> None:
        """Count a key frame that took `seconds` of work. Its `latency` includes any wait."""
        self.key_frames += 1
        self._work_s.append(seconds)
        self._latency_s.append(seconds if latency is None else latency)

    def pop_history(self) -> tuple[list[float], list[float]]:
        """Return and clear the recorded work times and latencies, in seconds."""
        history = list(self._work_s), list(self._latency_s)
        self._work_s.clear()
        self._latency_s.clear()
        return history

    def stats(self, state: str = "ok") -> Stats:
        work = list(self._work_s)
        p50, p99 = (np.percentile(list(self._latency_s) or [0], (50, 99)) * 1000).tolist()
        fps = len(work) / sum(work) if work else 0.0
        counts = self.frames, self.key_frames, self.dropped
        return Stats(fps, p50, p99, peak_memory_mb(), *counts, state, self.reconnects, self.decoder)
