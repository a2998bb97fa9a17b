"""How much faster two workers scan one long recording than one does. Needs two idle cores.

    python bench/scan.py BUNDLE VIDEO [--minutes 60]

The video is repeated to that length, without encoding it again.
"""

import argparse
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import av
from harness import Targets


def timed(bundle, video, output, workers):
    """The events, and the seconds of the whole command on the clock and on the processor."""
    command = [sys.executable, "-m", "edgevid", "scan", bundle, video, "-o", output, "--json"]
    wall, cpu = time.perf_counter(), sum(os.times()[2:4])
    options = [f"--workers={workers}", "--device=cpu"]
    events = subprocess.run([*command, *options], check=True, capture_output=True).stdout
    return events, time.perf_counter() - wall, sum(os.times()[2:4]) - cpu


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle")
    parser.add_argument("video")
    parser.add_argument("--minutes", type=float, default=60)
    options, targets = parser.parse_args(), Targets()
    with av.open(options.video) as source:
        seconds = source.duration / av.time_base
    repeats = math.ceil(options.minutes * 60 / seconds)
    with tempfile.TemporaryDirectory() as name:
        video = Path(name, "long.mp4")
        loop = ["-stream_loop", str(repeats - 1), "-i", options.video, "-an", "-c", "copy", video]
        subprocess.run(["ffmpeg", "-v", "error", *loop], check=True)
        runs = [timed(options.bundle, video, Path(name, str(count)), count) for count in (1, 2)]
    for count, (events, wall, cpu) in enumerate(runs, 1):
        hours = repeats * seconds / 3600
        figures = (
            f"{wall:.1f} s, {cpu:.1f} s of CPU, {cpu / hours:.0f} core-seconds an hour of video"
        )
        print(f"--workers {count}: {figures}, {len(events.splitlines())} events")
    targets.at_least("the same events", runs[0][0] == runs[1][0], 1)
    targets.at_least("two workers against one", runs[0][1] / runs[1][1], 1.7)
    targets.exit()


if __name__ == "__main__":
    main()
