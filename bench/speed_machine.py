"""What the speed matrix asks of a whole process or processor: memory, cores and the peak rate."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import edgevid

HERE = Path(__file__).parent
CAMERAS = 8
FOLLOW = """
import os, sys, time
bundle, video, count, *cores = sys.argv[1:]
os.sched_setaffinity(0, map(int, cores))
import edgevid
model = edgevid.load(bundle, "cpu")
started = time.perf_counter()
for prediction in model.watch([video] * int(count)):
    pass
print(time.perf_counter() - started, model.stream("rgb").stats().memory_mb)
"""


def _follow(bundle: Path, video: Path, count: int, cores: list[int]) -> subprocess.Popen:
    command = [sys.executable, "-c", FOLLOW, bundle, video, str(count), *map(str, cores)]
    return subprocess.Popen(command, stdout=subprocess.PIPE)


def _results(process: subprocess.Popen) -> list[float]:
    return [float(word) for word in process.communicate()[0].split()]


def memory_mb(bundle: Path, peer: Path, video: Path) -> tuple[float, float]:
    """The peaks of a process that follows the video with edgevid, and of one with the peer."""
    ours = _results(_follow(bundle, video, 1, [min(os.sched_getaffinity(0))]))[1]
    return ours, float(subprocess.check_output([sys.executable, HERE / "tuned.py", peer, video]))


def two_cores(bundle: Path, video: Path, rounds: int) -> tuple[float, float]:
    """How many times as many cameras two cores follow as one, on an idle machine.

    Then the same for two processes that share nothing, which is the most that this machine gives.
    """
    cores, ratios = sorted(os.sched_getaffinity(0))[:2], []
    for _ in range(rounds):
        one, two = (_results(_follow(bundle, video, CAMERAS, cores[:n]))[0] for n in (1, 2))
        apart = [_follow(bundle, video, CAMERAS // 2, [core]) for core in cores]
        ratios.append((one / two, one / statistics.mean(_results(p)[0] for p in apart)))
    return tuple(map(statistics.median, zip(*ratios, strict=True)))


def whole_frame(bundle: Path) -> tuple[float, float]:
    """The backbone's CPU seconds for a frame with nothing to reuse, and its share of the peak."""
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "peak")
        flags = ["-std=c++17", "-O2", "-march=native", "-w"]
        subprocess.run(["c++", *flags, HERE / "peak.cpp", "-o", program], check=True)
        peak = float(subprocess.check_output(program).split()[0])
    engine = edgevid.load(bundle, "cpu", threads=1).engine
    frame = np.random.default_rng(0).normal(size=engine.preprocess.shape).astype(np.float32)
    memory, best = engine.kernels.new_memory(), float("inf")
    for _ in range(20):
        started = time.process_time()
        engine.embed(engine.kernels(frame, memory)[0])
        best = min(best, time.process_time() - started)
    return best, engine.kernels.multiply_adds / best / peak
