"""One line of `edgevid doctor`."""

from importlib import metadata
from typing import NamedTuple


class Finding(NamedTuple):
    name: str
    status: str  # "ok"; "absent", for what this machine can do without; or "problem"
    found: str
    fix: str | None = None  # a command


def version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None
