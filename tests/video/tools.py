"""The ffmpeg command, as a maker of files and as a second opinion."""

import shlex
import shutil
import struct
import subprocess

import numpy as np

from edgevid.bundle import Preprocess
from edgevid.kernels import Preprocessor
from tests.support import missing

X264 = "-c:v libx264 -preset veryfast -crf 10 -pix_fmt yuv420p"


def ffmpeg(arguments, *paths, **options):
    """Run ffmpeg with each {} replaced by the next of `paths`, and return its output."""
    if not shutil.which("ffmpeg"):
        missing("the ffmpeg command is not installed")
    paths = iter(paths)
    words = [str(next(paths)) if word == "{}" else word for word in shlex.split(arguments)]
    command = ["ffmpeg", "-v", "error", "-y", *words]
    result = subprocess.run(command, capture_output=True, timeout=120, **options)
    assert result.returncode == 0, result.stderr.decode()
    return result.stdout


def encode(frames, path, options=X264, fps=10):
    height, width = frames.shape[1:3]
    source = f"-f rawvideo -pix_fmt rgb24 -s {width}x{height} -r {fps} -i -"
    ffmpeg(f"{source} {options} -threads 1 {{}}", path, input=frames.tobytes())
    return path


def set_matrix(path, a, b, c, d):
    """Write an MP4's display matrix: a stored (x, y) is shown at (ax + cy, bx + dy)."""
    data = bytearray(path.read_bytes())
    start = data.rindex(b"tkhd") + 44
    data[start : start + 20] = struct.pack(">5i", *(value << 16 for value in (a, b, 0, c, d)))
    path.write_bytes(data)
    return path


def rgb(picture, size=None):
    """A picture as the model's preprocessing reads it: [H, W, 3], from 0 to 255."""
    spec = Preprocess(size or (picture.height, picture.width), (0.0,) * 3, (1.0,) * 3)
    return Preprocessor(spec)(picture).transpose(1, 2, 0)


def pixels(picture):
    return b"".join(np.ascontiguousarray(plane).tobytes() for plane in picture.planes)
