"""Every command and public call, on a usual input and on ten times that.

    python bench/commands.py WORK_DIR

Each runs in a process of its own, with the defaults and an empty cache. The usual inputs are 80
generated clips of 2 s, and 140 s of a 768×432 camera.
"""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
from harness import SHARED, Targets

from edgevid.datasets.synthetic import write_clips

CAMERA = SHARED / "data/streams/one-by-one-person-detection.mp4"
CAMERA_S = 139
LOAD = "import edgevid, numpy; m = edgevid.load('../1/m.edgevid', 'cpu'); "
NOISE = "x = numpy.random.default_rng(0).integers(0, 256, (16, 720, 1280, 3), 'u1'); "
# The model is the one trained on the usual clips. {n} is 1 or 10, SOME stands for 10 n clips, and
# FEW for 2 or 16, the most that `align` takes.
JOBS = {
    "--help": "--help",
    "doctor": "doctor",
    "train": "train clips -o m.pt --force",
    "export": "export m.pt",
    "info": "info m.edgevid",
    "predict, many clips": "predict MODEL SOME",
    "predict, a recording": "predict MODEL long.mp4",
    "run": "run MODEL long.mp4 --events",
    "run --save": "run MODEL long.mp4 --save saved.mp4",
    "scan": "scan MODEL long.mp4 -o scanned",
    "eval --report": "eval MODEL clips --report report.html",
    "eval, alerts": "eval MODEL long.csv",
    "explain, a recording": "explain MODEL long.mp4 -o explained.png",
    "align": "align MODEL FEW -o aligned.mp4",
    "record, from a file": "record takes long.mp4 --label wave --takes {n}0",
    "compare, one model": "compare clips --backbone resnet18 --head trn --seconds 1 --force",
    "bench": "bench MODEL --seconds {n}",
}
CALLS = {
    "load": LOAD,
    "watch": LOAD + "sum(1 for _ in m.watch('long.mp4'))",
    "predict, 720p arrays": LOAD + NOISE + "[m.predict(x, 'rgb') for _ in range({n}0)]",
    "push and stats, 720p": LOAD + NOISE + "s = m.stream('rgb'); "
    "sum(bool(s.push(x[i % 15], i / 30) and s.stats()) for i in range({n}000))",
}


def write_inputs(folder: Path, times: int) -> None:
    if (folder / "long.csv").exists():
        return
    write_clips(folder / "clips", 20 * times, np.random.default_rng(times))
    loop = ["-stream_loop", str(times - 1), "-i", CAMERA, "-an", "-c", "copy", folder / "long.mp4"]
    subprocess.run(["ffmpeg", "-v", "error", "-y", *loop], check=True)
    rows = (f"long.mp4,{t},{t + 2},left\n" for t in range(5, CAMERA_S * times - 5, 20))
    (folder / "long.csv").write_text("file,start,end,label\n" + "".join(rows))


def cost(name: str, folder: Path, times: int) -> tuple[float, float]:
    """CPU seconds with its children's, and the largest process's peak in MB."""
    some = [f"clips/left/{index:03}.mp4" for index in range(10 * times)]
    line = (JOBS | CALLS)[name].format(n=times).replace("SOME", " ".join(some))
    line = line.replace("FEW", " ".join(some[: min(2 * times, 16)]))
    words = ["-m", "edgevid", *line.replace("MODEL", "../1/m.edgevid").split()]
    shutil.rmtree(folder / "scanned", ignore_errors=True)
    if name == "train":
        shutil.rmtree(folder / "cache", ignore_errors=True)
    with (folder / "output.txt").open("w") as output:
        child = subprocess.Popen(
            [sys.executable, *(["-c", line] if name in CALLS else words)],
            cwd=folder,
            env=os.environ | {"EDGEVID_CACHE": str(folder / "cache")},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"{name} failed:\n{(folder / 'output.txt').read_text()[-2000:]}")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="WORK_DIR")
    parser.add_argument("--only", nargs="+", choices=JOBS | CALLS, default=JOBS | CALLS)
    options, targets, found = parser.parse_args(), Targets(), {}
    folders = {times: options.folder.resolve() / str(times) for times in (1, 10)}
    for times, folder in folders.items():
        write_inputs(folder, times)
    print("| | CPU s | at 10× | peak MB | at 10× |\n|---|---|---|---|---|")
    for name in options.only:
        found[name] = (s, mb), (s10, mb10) = [cost(name, f, n) for n, f in folders.items()]
        print(f"| {name} | {s:.2f} | {s10:.2f} | {mb:.0f} | {mb10:.0f} |", flush=True)
    for index, (what, most) in enumerate((("time", 12), ("memory", 2))):
        growth = {name: large[index] / usual[index] for name, (usual, large) in found.items()}
        worst = max(growth, key=growth.get)
        targets.at_most(f"the most that {what} grows ({worst})", growth[worst], most)
    if "--help" in found:
        targets.at_most("--help, s", found["--help"][0][0], 0.3)
    targets.exit()
