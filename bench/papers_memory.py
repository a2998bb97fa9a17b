"""A bundle's memory in MB, in a process of its own: python bench/papers_memory.py FILE"""

import json
import os
import sys
from pathlib import Path

import numpy as np

import edgevid
from edgevid.runtime.stats import peak_memory_mb


def resident_mb() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


if __name__ == "__main__":
    import onnxruntime  # noqa: F401

    import edgevid.runtime.engines.onnxruntime  # the libraries are no part of the model

    before = resident_mb()
    model = edgevid.load(sys.argv[1], "cpu", threads=1, exact=True)
    grown, stream = resident_mb() - before, model.stream("rgb")
    for index in range(3):
        stream.push(np.zeros((240, 320, 3), np.uint8), index * model.window / model.frames)
    print(json.dumps({"grown": grown, "peak": peak_memory_mb()}))
