"""The recordings to scan, and the folder that has one result for each."""

import dataclasses
import json
import logging
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from edgevid.datasets.folders import VIDEO
from edgevid.errors import VideoError
from edgevid.files import PathLike, atomic, digest
from edgevid.video.folder import is_visible
from edgevid.video.passwords import redact

_NAME_BYTES = 150
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Result:
    source: str
    seconds: float  # the time of the last prediction
    events: list[dict[str, Any]]  # as `run --events` gives them when they are over
    warnings: list[str]
    error: str | None  # the events are then those in what could be read
    made_from: str  # a digest of the model, the settings, and the file's size and time of change
    reused: bool = False  # read back from an earlier scan


def recordings_in(paths: Iterable[PathLike]) -> list[Path]:
    """The files named, and the videos anywhere in the folders named, each once."""
    found: dict[str, Path] = {}
    for path in paths:
        if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises for a name that is too long)
            raise VideoError(
                f"{redact(path)} does not exist. Give video files, or folders of them."
            )
        videos = list(_videos_below(Path(path))) if Path(path).is_dir() else [Path(path)]
        if not videos:
            raise VideoError(f"{path} has no videos. Name a file to scan it whatever its suffix.")
        for video in videos:
            found.setdefault(os.path.realpath(video), video)
    return list(found.values())


def _videos_below(root: Path) -> Iterator[Path]:
    seen, others = set(), Counter[str]()
    for parent, folders, names in os.walk(root, onerror=_unreadable, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:  # through a link
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if is_visible(name) and name != "lost+found")
        for path in (Path(parent, name) for name in sorted(names) if is_visible(name)):
            if (suffix := path.suffix.lower()) in VIDEO:
                yield path
            elif suffix != ".json":  # as results are
                others[suffix or "with no suffix"] += 1
    if others:
        kinds = ", ".join(f"{count} {suffix}" for suffix, count in others.most_common(5))
        log.info("Files left out of %s: %s. Name any that are videos.", root, kinds)


def _unreadable(error: OSError) -> NoReturn:
    raise VideoError(
        f"{error.filename} cannot be read ({error.strerror}). Allow it, or name the other folders."
    )


class Results:
    """`settings` is a digest of all that the events depend on, apart from the recording."""

    def __init__(self, folder: Path, settings: str) -> None:
        self._folder, self._settings = folder, settings
        with atomic(probe := folder / f".{os.getpid()}.probe"):  # fail before the work
            pass
        probe.unlink()

    def stamp(self, video: Path) -> str:
        try:
            found = video.stat()
        except OSError:  # which its worker will report
            return ""
        return digest(self._settings, found.st_size, found.st_mtime_ns)

    def earlier(self, video: Path) -> Result | None:
        """A file that failed is tried again: the fault may have been the network's."""
        try:
            result = Result(**json.loads(self._path(video).read_bytes()), reused=True)
        except (OSError, ValueError, TypeError):
            return None
        if result.error or result.made_from != self.stamp(video):
            return None
        # The path as it was given then may not lead to the video from here.
        events = [event | {"source": str(video)} for event in result.events]
        return dataclasses.replace(result, source=str(video), events=events)

    def write(self, video: Path, result: Result) -> None:
        values = dataclasses.asdict(result)
        del values["reused"]
        with atomic(self._path(video)) as scratch:
            scratch.write_text(json.dumps(values, indent=1) + "\n")

    def _path(self, video: Path) -> Path:
        real = Path(os.path.realpath(video))
        name = os.fsencode(real.name)[:_NAME_BYTES].decode(errors="ignore")
        return self._folder / f"{name}.{digest(real)[:12]}.json"
