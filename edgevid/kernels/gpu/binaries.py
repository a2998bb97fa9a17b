"""Machine code for this GPU: compiled on first use by a child process, then kept in the cache."""

import base64
import hashlib
import json
import logging
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from edgevid.errors import DeviceError
from edgevid.files import digest
from edgevid.kernels.gpu import cache
from edgevid.kernels.gpu.launch import KernelSignature

# With -m, the child would import from the working folder, which this process may not.
_CHILD = (
    "import sys; sys.path[:] = sys.argv[1:]; from edgevid.kernels.gpu.compiler import main; main()"
)
log = logging.getLogger(__name__)


class Binary(NamedTuple):
    name: str
    threads: int
    shared_bytes: int
    cubin: bytes
    ptxas: str  # the release that made it


def spare_assemblers() -> list[Path]:
    """Where a ptxas other than Triton's may be: from pip, in the CUDA toolkit, or on the PATH."""
    return [
        *(Path(folder, "nvidia/cuda_nvcc/bin/ptxas") for folder in sys.path if folder),
        Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin/ptxas"),
        *map(Path, filter(None, [shutil.which("ptxas")])),
    ]


def compiler_identity() -> str:
    """Changes whenever the machine code might."""
    try:
        version = metadata.version("triton")
    except metadata.PackageNotFoundError:
        raise DeviceError("Triton is not installed. For the command, run: edgevid doctor") from None
    here = Path(__file__).parent
    files = [here / "compiler.py", *sorted(here.glob("jit/*.py"))]
    sources = hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
    chosen = [os.environ.get(f"TRITON_PTXAS{kind}_PATH") for kind in ("", "_BLACKWELL")]
    spares = [path for path in spare_assemblers() if path.exists()]
    return digest(version, sources, chosen, [(path, path.stat().st_size) for path in spares])


def binaries(
    kernels: Iterable[KernelSignature], sm: int, driver: tuple[int, int]
) -> dict[KernelSignature, Binary]:
    """`driver` is the newest CUDA release that the driver knows, such as (12, 6)."""
    identity = compiler_identity()
    names = {kernel: f"{digest(identity, kernel, sm, driver)}.kernel" for kernel in kernels}
    found = {kernel: data for kernel, name in names.items() if (data := cache.read(name))}
    if missing := [kernel for kernel in names if kernel not in found]:
        log.info("Compiling %d kernel(s) for this GPU. This happens once.", len(missing))
        for kernel, line in zip(missing, _compile(missing, sm, driver), strict=True):
            found[kernel] = line
            cache.write(names[kernel], line)
    return {kernel: _parse(line) for kernel, line in found.items()}


def _parse(line: bytes) -> Binary:
    fields = json.loads(line)
    return Binary(**fields | {"cubin": base64.b64decode(fields["cubin"])})


def _compile(kernels: Sequence[KernelSignature], sm: int, driver: tuple[int, int]) -> list[bytes]:
    job = json.dumps({"kernels": kernels, "sm": sm, "driver": driver}).encode()
    try:
        with tempfile.TemporaryDirectory() as folder:
            child = subprocess.run(
                [sys.executable, "-c", _CHILD, *sys.path],
                input=job,
                capture_output=True,
                env=os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": folder},
            )
    except OSError as error:
        raise DeviceError(f"Cannot start Triton's compiler: {error}.") from error
    lines = [line for line in child.stdout.splitlines() if line.startswith(b'{"name"')]
    if child.returncode or len(lines) != len(kernels):
        report = child.stderr.decode(errors="replace").strip()
        log.debug("%s", report)
        cause = report.rpartition("\n")[2] or f"exit status {child.returncode}"
        raise DeviceError(
            f"Triton cannot compile the kernels for SM {sm} ({cause}). "
            "Upgrade it: pip install --upgrade triton"
        )
    return lines
