"""A folder of clips under a cap on their size, which deletes only what it put there.

A clip's name ends in a checksum of its full path and its size. So a clip is known again after a
restart with no list to keep or lose, and one that is moved, renamed, copied or edited is known no
more: it is neither counted nor deleted.
"""

import contextlib
import os
import stat
import threading
from pathlib import Path

from edgevid.delivery.saving import keep, prepare
from edgevid.errors import DeliveryError
from edgevid.files import digest

_LOW_WATER = 0.9  # of the cap, so that the folder is not listed again for each clip


class Shelf:
    def __init__(self, folder: Path, max_bytes: int) -> None:
        prepare(folder)
        self.folder, self.max_bytes = folder.resolve(), max_bytes
        self._lock = threading.Lock()
        self._used = sum(size for _, size, _ in self._own())

    def add(self, scratch: Path, label: str, sitting: str, stem: str) -> Path:
        """Move a finished clip in, after making room for it."""
        size = scratch.stat().st_size
        if size > self.max_bytes:
            raise DeliveryError(f"A clip of {size / 1e6:.1f} MB is above the cap. Raise the cap.")
        path = _marked(self.folder / label / sitting, stem, size)
        with self._lock:
            if not path.exists():  # else the same recording has been run before
                if self._used + size > self.max_bytes:
                    self._make_room(size)
                self._used += size * keep(scratch, path)
        return path

    def _make_room(self, needed: int) -> None:
        clips = sorted(self._own())
        self._used = sum(size for _, size, _ in clips)
        if self._used + needed <= self.max_bytes:
            return
        for _, size, path in clips:
            if self._used + needed <= _LOW_WATER * self.max_bytes:
                break
            path.unlink(missing_ok=True)
            self._used -= size
            with contextlib.suppress(OSError):  # `train` refuses a class folder with no clips
                path.parent.rmdir()
                path.parent.parent.rmdir()

    def _own(self) -> list[tuple[int, int, Path]]:
        """When each was written, its size and its path."""
        clips = []
        for path in self.folder.glob("*/*/*_*.mp4"):
            with contextlib.suppress(OSError):
                found, stem = os.lstat(path), path.stem.rpartition("_")[0]
                if stat.S_ISREG(found.st_mode) and path == _marked(
                    path.parent, stem, found.st_size
                ):
                    clips.append((found.st_mtime_ns, found.st_size, path))
        return clips


def _marked(folder: Path, stem: str, size: int) -> Path:
    return folder / f"{stem}_{digest(folder, stem, size)[:10]}.mp4"
