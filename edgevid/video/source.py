"""Read a recording from start to end, whether it is a video file or an image sequence."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Protocol

from edgevid.files import PathLike
from edgevid.video.folder import FrameFolder
from edgevid.video.frame import Frame

if TYPE_CHECKING:
    from edgevid.video.hardware_decoder import DecoderSelector


class Source(Protocol):
    def frames(
        self, wanted: Callable[[float], object] | None = None, past_damage: bool = False
    ) -> Iterator[Frame]:
        """Yield every frame in display order. `VideoFile.frames` describes the arguments."""


def open_source(
    path: PathLike,
    threads: int | None = 1,
    fps: float | None = None,
    decoders: "DecoderSelector | None" = None,
) -> contextlib.AbstractContextManager[Source]:
    """`fps` is the rate of a source that has no timestamps. `decoders` defaults to software."""
    if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises for a name that is too long)
        return contextlib.nullcontext(FrameFolder(path, fps))
    from edgevid.video.file import VideoFile

    return VideoFile(path, threads, fps, decoders)
