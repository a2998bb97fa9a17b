"""What each of `run`'s outlets costs, on a 720p H.264 camera at 30 fps on loopback.

    python bench/delivery.py [SECONDS]

The model is a stand-in that costs nothing, so each row is decoding plus the outlet. Needs ffmpeg
and mediamtx, as the camera tests do.
"""

import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from edgevid.delivery import AnnotatedVideo, Clips, Page
from tests.events.scripted import FALL, IDLE, ROWS, scripted_model
from tests.live import rig

VIDEO = "-f lavfi -i testsrc2=1280x720:30:4 -preset veryfast -bf 0 -g 60 -b:v 3M -threads 1"
WARM_S = 4


def look_at(page, stop):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    while not stop.wait(0.2):
        for path in ("state.json", "picture/0.jpg"):
            opener.open(page.url + path).read()


def measure(url, row, outlets, seconds):
    """The share of a core, and the resident MB at the start and the end."""
    model, stop = scripted_model(lambda _: np.log(ROWS[row])), threading.Event()
    with model.watch(url, outlets=outlets) as watch:
        next(p for p in watch if p.time > WARM_S)
        pages = [outlet for outlet in outlets if isinstance(outlet, Page)]
        viewers = [threading.Thread(target=look_at, args=(page, stop)) for page in pages]
        for viewer in viewers:
            viewer.start()
        wall, cpu, before = time.monotonic(), time.process_time(), rig.resources()[0]
        next(p for p in watch if p.time > WARM_S + seconds)
        share = (time.process_time() - cpu) / (time.monotonic() - wall)
        stop.set()
        for viewer in viewers:
            viewer.join()
        return share, before, rig.resources()[0]


def main(seconds):
    with tempfile.TemporaryDirectory() as name, rig.RtspServer(folder := Path(name)) as server:
        subprocess.run(["ffmpeg", "-v", "error", *VIDEO.split(), folder / "a.mp4"], check=True)
        cases = {
            "no outlet": (IDLE, [], seconds),
            "--clips, no event": (IDLE, [Clips(folder)], seconds),
            "--serve, one viewer": (IDLE, [Page(0)], seconds),
            "--save": (IDLE, [AnnotatedVideo(folder / "out.mp4")], seconds),
            "--clips, one long event": (FALL, [Clips(folder)], 15 * seconds),
        }
        with rig.Publisher(server, "a", file=folder / "a.mp4"):
            for title, case in cases.items():
                share, before, after = measure(server.url("a"), *case)
                print(
                    f"{title:24} {share:4.0%} of a core  {before:.0f} → {after:.0f} MB", flush=True
                )


if __name__ == "__main__":
    main(float(sys.argv[1]) if sys.argv[1:] else 10)
