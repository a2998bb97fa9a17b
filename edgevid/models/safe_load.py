"""Read a `torch.save` file, zip or legacy, without running any code from it.

`torch.load` is not used: with `weights_only=True` it rejects the legacy format, in which the
published TRN checkpoints are saved, and it allocates whatever size a file declares. Here each
declared size is compared with the file's size before memory is allocated.
"""

import io
import mmap
import sys
import zipfile
import zlib
from pathlib import Path
from typing import IO, Any, cast

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from edgevid.errors import ModelError
from edgevid.models.tensor_pickle import SystemCallError, read_tensor_pickle

# Compression, tied weights and broadcast tensors make a file's content larger than the file.
# It may be MAX_EXPANSION_RATIO times the file's size, plus EXPANSION_MARGIN_BYTES.
MAX_EXPANSION_RATIO = 16
EXPANSION_MARGIN_BYTES = 32 << 20

_ZIP_MAGIC = b"PK\x03\x04"
_LEGACY_MAGIC = b"\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19"  # torch's magic number, as pickle encodes it
_LEGACY_PROTOCOL_VERSION = 1001
_LEGACY_COUNT_BYTES = 8  # the element count before each storage's data
_CHUNK_BYTES = 1 << 22
# torch raises RuntimeError for a shape that overflows, and zipfile for an encrypted member.
_PARSE_ERRORS = (
    ValueError,
    EOFError,
    OverflowError,
    RuntimeError,
    zipfile.BadZipFile,
    zlib.error,
    safetensors.SafetensorError,
)


def read_torch_file(path: Path) -> Any:
    """Return the content of a `torch.save` or safetensors file, with its tensors on the CPU."""
    try:
        with path.open("rb") as file:
            if path.suffix.lower() == ".safetensors":
                return safetensors.torch.load_file(path)
            header = file.read(32)
            max_bytes = MAX_EXPANSION_RATIO * path.stat().st_size + EXPANSION_MARGIN_BYTES
            if header.startswith(_ZIP_MAGIC):
                with zipfile.ZipFile(file) as archive:
                    return _read_zip_format(archive, path, max_bytes)
            if _LEGACY_MAGIC in header:
                # Unlike a file's, an mmap's read(n) allocates no more than the bytes that remain.
                with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped_file:
                    return _read_legacy_format(mapped_file, max_bytes)
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror or error}.") from error
    except SystemCallError as error:
        raise ModelError(
            f"{path} calls {error} when it is unpickled, which weights never require. Nothing in "
            "it was run. Get the model from a source that you trust."
        ) from error
    except _PARSE_ERRORS as error:
        raise ModelError(
            f"{path} is corrupt or truncated: {str(error)[:300].rstrip('.')}. Copy or download it "
            "again."
        ) from error
    raise _create_format_error(path)


def _create_format_error(path: Path) -> ModelError:
    return ModelError(
        f"{path} is not a checkpoint: it has neither of the formats that torch.save writes. Give "
        "the .pt, .pth or .pth.tar file that training wrote, unmodified. If this is a download, "
        "fetch it again."
    )


def _read_zip_format(archive: zipfile.ZipFile, path: Path, max_bytes: int) -> Any:
    """The archive holds ROOT/data.pkl, and ROOT/data/KEY for each storage."""
    members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
    if "constants.pkl" in members:
        raise ModelError(
            f"{path} is a TorchScript program, and edgevid runs no code from a file. "
            "Give the checkpoint that training wrote."
        )
    if "data.pkl" not in members:
        raise _create_format_error(path)
    _check_zip_members(list(members.values()), path.stat().st_size, max_bytes)

    def read_member(name: str) -> bytes:
        buffer = bytearray(members[name].file_size)
        _read_zip_member(archive, members[name], memoryview(buffer))
        return bytes(buffer)

    byte_order = read_member("byteorder").decode() if "byteorder" in members else "little"
    if byte_order not in ("little", "big"):
        raise ValueError(f"its byte order is {byte_order!r}")

    def read_storage(key: str, dtype: torch.dtype, element_count: int) -> Tensor:
        member = members.get(f"data/{key}")
        if member is None:
            raise ValueError(f"storage {key} has no data")
        if element_count * dtype.itemsize != member.file_size:
            raise ValueError(
                f"storage {key} declares {element_count * dtype.itemsize:,} bytes, and its zip "
                f"member has {member.file_size:,}"
            )
        elements = torch.empty(element_count, dtype=dtype, device="cpu")
        _read_zip_member(archive, member, _get_byte_view(elements))
        if byte_order != sys.byteorder:
            elements.untyped_storage().byteswap(dtype)
        return elements

    return read_tensor_pickle(io.BytesIO(read_member("data.pkl")), read_storage, max_bytes)


def _check_zip_members(members: list[zipfile.ZipInfo], file_bytes: int, max_bytes: int) -> None:
    for member in members:
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError(f"{member.filename} has compression method {member.compress_type}")
        is_stored = member.compress_type == zipfile.ZIP_STORED
        stored_bytes = member.file_size if is_stored else member.compress_size
        if not 0 <= member.header_offset <= file_bytes - stored_bytes:
            raise ValueError(
                f"{member.filename} declares {stored_bytes:,} bytes at offset "
                f"{member.header_offset:,}, and the file has {file_bytes:,}"
            )
    total_bytes = sum(member.file_size for member in members)
    if total_bytes > max_bytes:
        raise ValueError(
            f"its zip members declare {total_bytes:,} bytes, and the limit for a file of this "
            f"size is {max_bytes:,}"
        )


def _read_zip_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo, buffer: memoryview) -> None:
    if member.CRC == 0:
        # torch writes 0 after set_crc32_options(False). zipfile skips its check without a CRC.
        del member.CRC
    with archive.open(member) as file:
        _read_exactly(file, buffer)


def _read_legacy_format(mapped_file: mmap.mmap, max_bytes: int) -> Any:
    """The format before PyTorch 1.6: five pickles, then each storage's count and elements.

    The pickles are a magic number, a version, a description of the machine, the content, and the
    storages' keys in the order of their data. That data is little-endian on every machine.
    """
    file = cast(IO[bytes], mapped_file)
    storages: dict[str, Tensor] = {}
    declared_bytes = 0

    def allocate_storage(key: str, dtype: torch.dtype, element_count: int) -> Tensor:
        nonlocal declared_bytes
        declared_bytes += _LEGACY_COUNT_BYTES + element_count * dtype.itemsize
        if declared_bytes > len(mapped_file):
            raise ValueError(
                f"its storages declare at least {declared_bytes:,} bytes, and the file has "
                f"{len(mapped_file):,}"
            )
        storages[key] = torch.empty(element_count, dtype=dtype, device="cpu")
        return storages[key]

    _, version, _, content, keys = (
        read_tensor_pickle(file, allocate_storage, max_bytes) for _ in range(5)
    )
    if type(version) is not int or version != _LEGACY_PROTOCOL_VERSION:
        raise ValueError(f"its format version is not {_LEGACY_PROTOCOL_VERSION}")
    are_strings = isinstance(keys, list) and all(isinstance(key, str) for key in keys)
    if not are_strings or sorted(keys) != sorted(storages):
        raise ValueError("its list of storages differs from the storages that its tensors use")
    for key in keys:
        elements = storages[key]
        stored_count = int.from_bytes(file.read(_LEGACY_COUNT_BYTES), "little")
        if stored_count != len(elements):
            raise ValueError(
                f"storage {key} declares {len(elements):,} elements, and has {stored_count:,}"
            )
        _read_exactly(file, _get_byte_view(elements))
    return content


def _get_byte_view(elements: Tensor) -> memoryview:
    return elements.view(torch.uint8).numpy().data


def _read_exactly(file: IO[bytes], buffer: memoryview) -> None:
    for start in range(0, len(buffer), _CHUNK_BYTES):
        destination = buffer[start : start + _CHUNK_BYTES]
        chunk = file.read(len(destination))
        if len(chunk) < len(destination):
            raise EOFError(f"only {start + len(chunk):,} of {len(buffer):,} bytes could be read")
        destination[:] = chunk
