"""Keep what was built for this GPU. A driver runs these bytes, so each file has a checksum."""

import hashlib
import logging

from edgevid.errors import UsageError
from edgevid.files import atomic, cache_dir

log = logging.getLogger(__name__)


def read(name: str) -> bytes | None:
    """None where the file is missing or damaged."""
    try:
        with (cache_dir() / "gpu" / name).open("rb", buffering=0) as file:
            checksum, data = file.read(32), file.read()
    except OSError:
        return None
    return data if hashlib.sha256(data).digest() == checksum else None


def write(name: str, data: bytes) -> None:
    try:
        with atomic(cache_dir() / "gpu" / name) as scratch, scratch.open("wb") as file:
            file.writelines([hashlib.sha256(data).digest(), data])
    except UsageError as error:
        log.warning(
            "%s Each start will build it again; set EDGEVID_CACHE to another folder.", error
        )
