"""A folder of numbered pictures as a clip."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

from edgevid.errors import VideoError
from edgevid.files import PathLike
from edgevid.video.frame import DEFAULT_FPS, Frame
from edgevid.video.picture import Picture

PICTURES = {".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".ppm", ".pgm"}
_FLOW = re.compile(r"(flow_)?[xy]_\d+\.")


def is_visible(name: str) -> bool:
    """False for what file managers leave behind, such as .DS_Store and ._clip.mp4."""
    return not name.startswith((".", "__MACOSX", "@eaDir"))


def frame_names(names: Iterable[str]) -> list[str]:
    """The pictures among `names`, with 2.jpg before 10.jpg.

    mmaction2 keeps a clip's optical flow beside its frames, and that is left out.
    """
    pictures = list(filter(is_picture, names))
    return sorted([name for name in pictures if not _FLOW.match(name)] or pictures, key=_natural)


def is_picture(name: str) -> bool:
    return is_visible(name) and name[name.rfind(".") :].lower() in PICTURES


def _natural(name: str) -> tuple[list[float | str], str]:
    stem = name.rpartition(".")[0].casefold()
    if re.fullmatch(r"\d+\.\d+", stem):  # a time in seconds, where 1.25 comes before 1.5
        return ["", float(stem), ""], name
    parts = re.split(r"(\d+)", stem)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name


class FrameFolder:
    """Pictures carry no times, so they are taken to be `fps` apart. Each is read only if wanted."""

    def __init__(self, path: PathLike, fps: float | None = None) -> None:
        try:
            names = frame_names(os.listdir(path))  # noqa: PTH208
        except OSError as error:
            raise VideoError(f"{path} cannot be read ({error.strerror}).") from error
        self._path, self._names = path, names
        if not names:
            raise VideoError(
                f"{path} is a folder with no pictures. Give a video file, or a folder of frames "
                "such as 1.jpg and 2.jpg."
            )
        self.times = [round(index / (fps or DEFAULT_FPS), 6) for index in range(len(names))]

    def __iter__(self) -> Iterator[Frame]:
        return (Frame(time, partial(self.picture, i)) for i, time in enumerate(self.times))

    def frames(
        self, wanted: Callable[[float], object] | None = None, past_damage: bool = False
    ) -> Iterator[Frame]:
        """As a `Source`. Each image is decoded on demand, so the arguments change nothing."""
        return iter(self)

    def picture(self, index: int) -> Picture:
        from edgevid.video.file import VideoFile

        with VideoFile(Path(self._path, self._names[index])) as image:
            return next(iter(image)).picture()
