"""Take chosen frames from a clip. Training, `predict` and `eval` all come through here."""

import contextlib
import math
import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Generic, NamedTuple, TypeVar

import numpy as np

from edgevid.errors import UsageError, VideoError
from edgevid.files import PathLike
from edgevid.video.folder import FrameFolder, is_picture
from edgevid.video.picture import Picture
from edgevid.video.sampling import Times, clip_length, frames_at, frames_shown

if TYPE_CHECKING:
    from edgevid.video.file import VideoFile
    from edgevid.video.seeking import Index

T = TypeVar("T")
_KEPT_FRAMES = 6_000_000  # in the indexes of recordings: two days of video, about 250 MB
_indexes: dict[object, "Index"] = {}  # least recently used first
_indexes_lock = threading.Lock()


class Span(NamedTuple):
    start: float  # seconds since the file's first frame
    end: float


@dataclass(frozen=True, slots=True)
class Excerpt:
    """A video or a folder of frames, or a span of one."""

    path: Path
    _: KW_ONLY
    span: Span | None = None
    fps: float | None = None  # of a folder of frames, where it is known

    def __post_init__(self) -> None:
        if self.span and not 0 <= self.span[0] < self.span[1]:
            raise UsageError(f"A span of {self.path} must start from 0 and end later: {self.span}.")

    def __str__(self) -> str:
        return str(self.path) + (" from {:g} to {:g} s".format(*self.span) if self.span else "")

    @staticmethod
    def of(clip: "PathLike | Excerpt") -> "Excerpt":
        return clip if isinstance(clip, Excerpt) else Excerpt(Path(clip))

    def frames_at(self, times: Times, positions: Sequence[Fraction]) -> list[int]:
        """The frame at each position, given the times of all the file's frames.

        A span's positions may be below 0 or above 1, for the frames around it.
        """
        if self.span is None:
            return frames_at(times, positions)
        moments = self.span[0] + np.array(positions, np.float64) * max(self._seconds(times), 0)
        return frames_shown(times, moments)

    def sample(self, times: Times, indices: Sequence[int], take: Callable[[int], T]) -> "Sample[T]":
        if (seconds := self._seconds(times)) <= 0 and self.span:
            raise VideoError(
                f"There is no {self}: it lasts {clip_length(times):.1f} s. Give an earlier span."
            )
        return sample_indices(indices, take, seconds)

    def _seconds(self, times: Times) -> float:
        start, end = self.span or (0, math.inf)
        return min(end, clip_length(times)) - start


@dataclass(frozen=True)
class Sample(Generic[T]):
    items: list[T]  # one for each distinct frame taken, in time order
    order: list[int]  # for each position asked for, an index into `items`
    seconds: float  # the clip's length


def sample_indices(indices: Sequence[int], take: Callable[[int], T], seconds: float) -> Sample[T]:
    places = {index: place for place, index in enumerate(sorted(set(indices)))}
    return Sample([take(index) for index in places], [places[index] for index in indices], seconds)


def sample_clip(
    clip: PathLike | Excerpt,
    positions: Sequence[Fraction],
    keep: Callable[[Picture], T],
    threads: int | None = 1,
) -> Sample[T]:
    """Call `keep` once on each frame at one of `positions`, shares of the clip's length."""
    return sample_frames(
        clip, partial(Excerpt.of(clip).frames_at, positions=positions), keep, threads
    )


def sample_frames(
    clip: PathLike | Excerpt,
    choose: Callable[[Times], Sequence[int]],
    keep: Callable[[Picture], T],
    threads: int | None = 1,
) -> Sample[T]:
    """Call `keep` once on each frame that `choose` picks, given the times of the file's frames.

    Those are first the container's. Where decoding shows them to be wrong, `choose` is asked again
    with the real ones, which may stop short of the file's end but not of the span's.
    """
    path, clip = clip.path if isinstance(clip, Excerpt) else clip, Excerpt.of(clip)
    if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises for a name that is too long)
        folder = FrameFolder(path, clip.fps)
        return clip.sample(folder.times, choose(folder.times), lambda i: keep(folder.picture(i)))

    from edgevid.video.file import VideoFile
    from edgevid.video.seeking import Index, Surprise

    kept: dict[int, T] = {}
    with VideoFile(path, threads) as video:
        index = _recording_index(video) if clip.span else Index(video)
        times: Times = index.times
        with contextlib.suppress(Surprise):
            chosen = set(choose(times))
            kept = {place: keep(picture()) for place, picture in index.pictures(video, chosen)}
    while missing := set(choose(times)) - kept.keys():
        real: list[float] = []
        until = max(clip.span[1], times[max(missing)]) + 1 if clip.span else math.inf
        with VideoFile(path, threads) as video:
            for place, frame in enumerate(video):
                real.append(frame.time)
                if place in missing:
                    kept[place] = keep(frame.picture())
                if frame.time > until:
                    break
        times = real
    return clip.sample(times, choose(times), kept.__getitem__)


def _recording_index(video: "VideoFile") -> "Index":
    """Kept between spans, since making it reads every packet of the file."""
    from edgevid.video.seeking import Index

    found = video.path.stat()
    key = (video.path.absolute(), found.st_ino, found.st_size, found.st_mtime_ns)
    index = _indexes.get(key) or Index(video)
    with _indexes_lock:
        _indexes.pop(key, None)
        frames = sum(len(other.times) for other in (index, *_indexes.values()))
        while _indexes and frames > _KEPT_FRAMES:
            frames -= len(_indexes.pop(next(iter(_indexes))).times)
        _indexes[key] = index
    return index


def clip_seconds(path: PathLike, fps: float | None = None) -> float:
    """How long a video or a folder of frames lasts, with nothing decoded."""
    if os.path.isdir(path):  # noqa: PTH112
        return clip_length(FrameFolder(path, fps).times)

    from edgevid.video.file import VideoFile

    with VideoFile(path) as video:
        # Other containers state only the longest stream's length, or an estimate.
        if video.stream.duration and "mp4" in video.container.format.name:
            return round(video.stream.duration * video.tick, 6)
        return clip_length(_recording_index(video).times)


def clip_identity(clip: PathLike | Excerpt) -> list[tuple[str, float, float]]:
    """For a cache key: the name, size and time of change of each file of a clip, then its span."""
    clip = Excerpt.of(clip)
    files: Sequence[Path | os.DirEntry[str]] = [clip.path]
    if clip.path.is_dir():
        with os.scandir(clip.path) as listing:
            files = sorted((e for e in listing if is_picture(e.name)), key=lambda e: e.name)
    parts: list[tuple[str, float, float]] = [
        (file.name, (found := file.stat()).st_size, found.st_mtime_ns) for file in files
    ]
    if clip.fps:
        parts.append(("fps", clip.fps, 0))
    if clip.span:
        parts.append(("span", *clip.span))
    return parts
