"""Write files whole or not at all, and keep the local cache."""

import contextlib
import hashlib
import json
import logging
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from edgevid.errors import UsageError

PathLike = str | os.PathLike[str]
log = logging.getLogger(__name__)


def require_new(path: Path, force: bool) -> None:
    if os.path.lexists(path) and not force:
        raise UsageError(f"{path} exists. Choose another name with -o, or replace it with --force.")


@contextlib.contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Give a scratch file beside `path` that takes its place if the block succeeds.

    The file is created on entry, so a destination that cannot be written fails before the work.
    """
    if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises where it may not look)
        raise UsageError(f"{path} is a folder. Give the name of a file to write.")
    scratch = path.with_name(f".{secrets.token_hex(6)}.partial{path.suffix}")
    is_created = False
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        scratch.touch()
        is_created = True
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    except OSError as error:
        # The block may do a whole job, so the error can be about one of its inputs.
        is_other_file = is_created and error.filename and scratch.name not in str(error.filename)
        action = f"access {error.filename}" if is_other_file else f"write {path}"
        raise UsageError(f"Cannot {action}: {error.strerror or error}.") from error
    finally:
        with contextlib.suppress(OSError):
            scratch.unlink()


def cache_dir() -> Path:
    """Where features, device checks and data locations are kept. All of it can be deleted."""
    if chosen := os.environ.get("EDGEVID_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path("~/.cache").expanduser()) / "edgevid"


def digest(*parts: object) -> str:
    """A cache key for values that JSON can hold, or whose `str` identifies them."""
    return hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()[:32]


def recall(kind: str, key: str) -> Any:
    """What `remember` stored, or None."""
    try:
        return json.loads((cache_dir() / kind / f"{key}.json").read_bytes())
    except (OSError, ValueError):
        return None


def remember(kind: str, key: str, value: object) -> None:
    """Store a small value. A read-only cache, usual on devices, only costs repeated work."""
    try:
        with atomic(cache_dir() / kind / f"{key}.json") as scratch:
            scratch.write_text(json.dumps(value))
    except UsageError as error:
        log.debug("%s", error)
