"""Read and write bundles: an uncompressed zip of a manifest and parts named by their SHA-256.

Naming a part by its content is the checksum, and stores equal tensors once. Nothing is unpickled.
"""

import contextlib
import copy
import dataclasses
import hashlib
import io
import json
import math
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgevid.bundle.manifest import FORMAT_VERSION, HALVED_SUFFIX, Graph, Manifest
from edgevid.bundle.schema import UnknownFieldError, get_required_version, parse, serialize
from edgevid.errors import ModelError, UsageError

_MANIFEST = "edgevid.json"
_MALFORMED = (
    zipfile.BadZipFile,
    OSError,
    EOFError,
    RuntimeError,
    LookupError,
    ValueError,
    TypeError,
    OverflowError,
)


def is_bundle(path: Path) -> bool:
    """Tell a bundle, even a damaged or renamed one, from a checkpoint."""
    try:
        with path.open("rb") as file:
            start = file.read(64)
    except OSError as error:
        raise ModelError(f"Cannot read the model {path}: {error.strerror}.") from error
    if not start:
        raise ModelError(f"{path} is empty. Copy or export the model again.")
    return _MANIFEST.encode() in start or path.suffix.lower() == ".edgevid"


class Bundle(contextlib.AbstractContextManager["Bundle"]):
    """An open bundle. A part is read, and checked, only when asked for."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self.reading(), contextlib.ExitStack() as on_failure:
            self._zip = on_failure.enter_context(zipfile.ZipFile(path))
            text = self._entry(_MANIFEST)
            data = json.loads(text)
            if data["format_version"] > FORMAT_VERSION:
                raise ModelError(
                    f"{path} has format version {data['format_version']}, and this edgevid reads "
                    f"up to {FORMAT_VERSION}. Upgrade edgevid on this device."
                )
            try:
                self.manifest = parse(Manifest, data)
            except UnknownFieldError as error:
                raise ModelError(f"{path} has {error}. Upgrade edgevid on this device.") from error
            self.parts = self.manifest.branches[0]
            self.exact_variant = self.parts.variants[-1]
            on_failure.pop_all()
        self.spec = self.manifest.model
        self.digest = hashlib.sha256(text).hexdigest()  # covers every part

    def branch(self, index: int) -> "Bundle":
        """One branch as a model of its own, read through this open file."""
        view = copy.copy(self)
        with self.reading():
            view.spec = dataclasses.replace(self.spec, branches=(self.spec.branches[index],))
            view.parts = self.manifest.branches[index]
            view.exact_variant = view.parts.variants[-1]
        view.digest = f"{self.digest} {index}"
        return view

    def read(self, part: str) -> bytes:
        with self.reading():
            data = self._entry(part)
            if hashlib.sha256(data).hexdigest() != part.partition(".")[0]:
                raise ValueError("a part fails its checksum")
        return data

    def array(self, part: str) -> NDArray[Any]:
        """A read-only view of a part's bytes, where `np.load` would copy them."""
        data = self.read(part)
        with self.reading():
            header = io.BytesIO(data)
            np.lib.format.read_magic(header)
            shape, _, dtype = np.lib.format.read_array_header_1_0(header)
            return np.frombuffer(data, dtype, math.prod(shape), header.tell()).reshape(shape)

    def head_weights(self) -> dict[str, NDArray[Any]]:
        return {name: self.array(part) for name, part in self.parts.head_weights.items()}

    def unpack(self, graph: Graph, folder: Path) -> Path:
        """Write a graph and its tensors as files that any ONNX reader opens; return the graph's."""
        files = {graph.onnx: (graph.onnx, False)}
        for name, part in graph.tensors.items():
            halved = name in graph.halved
            files[part + HALVED_SUFFIX * halved] = part, halved
        for name, (part, halved) in files.items():
            with self.reading():
                if not re.fullmatch(r"[0-9a-f]{64}\.[a-z]+", part):
                    raise ValueError("a part's name is not its checksum")
            data = self.array(part).astype(np.float16).tobytes() if halved else self.read(part)
            try:
                (folder / name).write_bytes(data)
            except OSError as error:
                raise UsageError(f"Cannot write in {folder}: {error.strerror}.") from error
        return folder / graph.onnx

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Report whatever malformed content raises as damage to this file."""
        try:
            yield
        except _MALFORMED as error:
            raise ModelError(
                f"{self.path} is damaged, cut short or not a bundle ({error}). "
                "Copy it again, or make a new one with: edgevid export ckpt.pt"
            ) from error

    def _entry(self, name: str) -> bytes:
        if self._zip.getinfo(name).compress_type != zipfile.ZIP_STORED:
            raise ValueError("a part is compressed")
        return self._zip.read(name)

    def __exit__(self, *_: object) -> None:
        self._zip.close()


class BundleWriter:
    """Collects parts, then writes those that a manifest names. Equal input gives equal bytes."""

    def __init__(self) -> None:
        self._parts: dict[str, bytes] = {}

    def add(self, data: bytes, suffix: str) -> str:
        name = hashlib.sha256(data).hexdigest() + suffix
        self._parts[name] = data
        return name

    def add_array(self, array: NDArray[Any]) -> str:
        buffer = io.BytesIO()
        np.lib.format.write_array(buffer, np.ascontiguousarray(array), (1, 0), allow_pickle=False)
        return self.add(buffer.getvalue(), ".npy")

    def size(self, part: str) -> int:
        return len(self._parts[part])

    def write(self, path: Path, manifest: Manifest) -> None:
        data = serialize(manifest) | {"format_version": get_required_version(manifest)}
        text = json.dumps(data, indent=1)
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr(zipfile.ZipInfo(_MANIFEST), text)
            for name in sorted(self._parts):
                if name in text:
                    archive.writestr(zipfile.ZipInfo(name), self._parts[name])
