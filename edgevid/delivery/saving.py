"""Put videos among a user's own without replacing any, or showing one that is half written."""

import contextlib
import os
import re
import secrets
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from edgevid.errors import DeliveryError

_FORBIDDEN = re.compile(r'[/\\:*?"<>|]|^\.|[. ]$' if sys.platform == "win32" else r"/|^\.")
_MAX_BYTES = 120  # of a name, which leaves room for additions within a file system's 255
_ABANDONED_S = 3600


def folder_name(label: str) -> str:
    """The label itself wherever a visible folder can have that name."""
    name = "".join(c if c.isprintable() else "_" for c in _FORBIDDEN.sub("_", label))
    return name.encode()[: 2 * _MAX_BYTES].decode(errors="ignore") or "_"


def slug(name: str) -> str:
    """A source's name as part of a file's: its last letters and digits, with dashes between."""
    words = re.sub(r"[\W_]+", "-", name)
    return words.encode()[-_MAX_BYTES:].decode(errors="ignore").strip("-") or "source"


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DeliveryError(
            f"Cannot write to {path}: {error.strerror or error}. Make room, or give another place."
        ) from error


def prepare(folder: Path) -> None:
    """Fail now if `folder` cannot be written, and remove what a killed process left half done."""
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with scratch_in(folder) as scratch:
            scratch.touch()
        for path in folder.glob(".edgevid-*.partial"):
            with contextlib.suppress(FileNotFoundError):
                if time.time() - path.stat().st_mtime > _ABANDONED_S:
                    path.unlink()


@contextlib.contextmanager
def scratch_in(folder: Path) -> Iterator[Path]:
    """A hidden name, whose file is removed afterwards unless `keep` has moved it."""
    folder.mkdir(parents=True, exist_ok=True)
    scratch = folder / f".edgevid-{secrets.token_hex(6)}.partial"
    try:
        yield scratch
    finally:
        scratch.unlink(missing_ok=True)


def keep(scratch: Path, path: Path) -> bool:
    """Move a finished file to `path`. False, with nothing changed, if that name is taken."""
    with scratch.open("rb+") as file:
        os.fsync(file.fileno())
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        path.touch(exist_ok=False)  # a hard link would be one step, but a card's FAT has none
    except FileExistsError:
        return False
    scratch.replace(path)
    return True
