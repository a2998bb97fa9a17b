"""Change when a bundle's scores become events, and nothing else in it."""

import dataclasses
import os
import shutil
import zipfile
from collections.abc import Sequence
from pathlib import Path

from edgevid.bundle.file import Bundle, BundleWriter, is_bundle
from edgevid.bundle.spec import Output
from edgevid.errors import UsageError
from edgevid.files import PathLike, atomic


def require_amendable(path: Path) -> None:
    """Fail before the work whose result is to be stored."""
    if not is_bundle(path):
        raise UsageError(
            f"{path} is a checkpoint, and thresholds are stored in a bundle. "
            f"Make one with: edgevid export {path}"
        )
    if not all(os.access(place, os.W_OK) for place in (path, path.resolve().parent)):
        raise UsageError(f"{path} or its folder is read-only. Store the thresholds in a copy.")


def store_outputs(path: PathLike, outputs: Sequence[Output]) -> None:
    """Replace the bundle, whole or not at all, by one with these thresholds and background."""
    require_amendable(Path(path))
    path, writer = Path(path).resolve(), BundleWriter()  # a link stays a link
    with Bundle(path) as bundle, bundle.reading(), zipfile.ZipFile(path) as archive:
        if [o.labels for o in outputs] != [o.labels for o in bundle.spec.outputs]:
            raise UsageError(f"{path} has other labels than the model that was measured.")
        for part in archive.namelist()[1:]:
            writer.add(bundle.read(part), part[part.index(".") :])
    spec = dataclasses.replace(bundle.spec, outputs=tuple(outputs))
    with atomic(path) as scratch:
        writer.write(scratch, dataclasses.replace(bundle.manifest, model=spec))
        shutil.copymode(path, scratch)
