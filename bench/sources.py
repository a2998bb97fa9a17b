"""The video that the speed matrix runs on, made from ../shared/data with the ffmpeg command.

    python bench/sources.py WORK_DIR

There are two sets with no footage in common: edgevid's shortcuts are tuned on one, and checked on
the other. Every frame gets fresh sensor noise before it is encoded.
"""

import argparse
import random
import subprocess
from pathlib import Path
from typing import NamedTuple

from harness import SHARED

SECONDS = 30
NOISE = "noise=alls=4:allf=t:all_seed=7"  # a deviation of about 2 grey levels
CAMERA_H264 = ["-c:v", "libx264", "-preset", "veryfast", "-bf", "0", "-g", "60", "-b:v", "4M"]
USB_MJPEG = ["-c:v", "mjpeg", "-pix_fmt", "yuvj422p", "-q:v", "5"]
FILE_H264 = ["-c:v", "libx264", "-preset", "veryfast", "-crf", "21", "-pix_fmt", "yuv420p"]
STREAMS = SHARED / "data/streams"


class Footage(NamedTuple):
    full_hd: str  # a few seconds, played forwards and backwards in turn
    visits_from_s: int
    skate: str  # hand-held clips, one after another


SETS = {
    "tuning": Footage("no_fight_1080p_nofi011.mp4", 0, "train"),
    "check": Footage("fight_1080p_fi077.mp4", 78, "val"),
}


class Source(NamedTuple):
    name: str
    path: Path
    pushed: bool = False  # an app decodes it, at its own cost, and pushes BGR frames


def sources(folder: Path, which: str) -> list[Source]:
    """One set's five sources. Files that `folder` lacks are made."""
    footage, folder = SETS[which], folder / which
    folder.mkdir(parents=True, exist_ok=True)
    to_and_fro = (
        "setpts=N/30/TB,split[a][b];[b]trim=start_frame=1,reverse,trim=start_frame=1[back];"
        "[a][back]concat,loop=-1:1000,setpts=N/30/TB"
    )
    full_hd = ["-i", STREAMS / footage.full_hd]
    visits = ["-ss", footage.visits_from_s, "-i", STREAMS / "one-by-one-person-detection.mp4"]
    skate = sorted((SHARED / "data/skate" / footage.skate).rglob("*.mp4"))
    skate = random.Random(0).sample(skate, 24)
    fitted = "".join(f"[{i}]scale=640:360,setsar=1[s{i}];" for i in range(len(skate)))
    joined = "".join(f"[s{i}]" for i in range(len(skate))) + f"concat={len(skate)},setpts=N/15/TB"
    hand_held = [part for clip in skate for part in ("-i", clip)]

    mjpeg = _encode(folder / "1080p.avi", full_hd, to_and_fro, 30, USB_MJPEG)
    return [
        Source("1080p H.264", _encode(folder / "1080p.mp4", full_hd, to_and_fro, 30, CAMERA_H264)),
        Source("1080p MJPEG", mjpeg),
        Source("1080p BGR, pushed", mjpeg, pushed=True),
        Source("432p, people come and go", _encode(folder / "432p.mp4", visits, "null", 10)),
        Source("360p, moving", _encode(folder / "360p.mp4", hand_held, fitted + joined, 15)),
    ]


def _encode(path: Path, inputs: list, filters: str, fps: int, codec: list[str] = FILE_H264) -> Path:
    if not path.exists():
        partial = path.with_stem(f"{path.stem}.partial")
        command = ["ffmpeg", "-v", "error", "-y", *inputs, "-filter_complex", f"{filters},{NOISE}"]
        command += ["-r", fps, "-frames:v", SECONDS * fps, "-an", "-threads", 1, *codec, partial]
        subprocess.run([str(part) for part in command], check=True)
        partial.replace(path)
    return path


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="WORK_DIR")
    work = parser.parse_args().folder
    for name in SETS:
        print(*{source.path: None for source in sources(work, name)}, sep="\n")
