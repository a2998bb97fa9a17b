"""Start-up time and peak memory of an app that embeds a bundle.

    python bench/footprint.py BUNDLE [--python INTERPRETER]

Give the interpreter of a base install to measure with no torch present.
"""

import argparse
import statistics
import subprocess
import sys

from harness import SHARED, Targets

START = """
import sys, time
started = time.perf_counter()
import edgevid
edgevid.load(sys.argv[1])
print(time.perf_counter() - started)
"""
STREAM = """
import sys, edgevid
model = edgevid.load(sys.argv[1])
for prediction in model.watch(sys.argv[2]):
    pass
print(model.stream("rgb").stats().memory_mb)
"""

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle")
    parser.add_argument("--python", default=sys.executable)
    parser.add_argument("--video", default=SHARED / "data/streams/one-by-one-person-detection.mp4")
    options = parser.parse_args()

    def run(program: str) -> float:
        command = [options.python, "-I", "-c", program, options.bundle, options.video]
        return float(subprocess.check_output(command))

    targets = Targets()
    print(f"import and first load: {run(START):.2f} s")
    targets.at_most("import and load, s", statistics.median(run(START) for _ in range(7)), 0.5)
    targets.at_most("peak memory while streaming, MB", run(STREAM), 150)
    targets.exit()
