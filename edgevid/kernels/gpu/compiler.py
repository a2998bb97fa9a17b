"""The child process that turns kernels into machine code. It needs neither a GPU nor torch."""

import base64
import contextlib
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import triton
from triton.backends.compiler import GPUTarget

from edgevid.kernels.gpu import jit
from edgevid.kernels.gpu.binaries import spare_assemblers
from edgevid.kernels.gpu.launch import KernelSignature


def _release(tool: Any) -> tuple[int, ...]:
    return tuple(map(int, tool.version.split(".")))


def choose_ptxas(sm: int, driver: tuple[int, ...]) -> str:
    """A driver may refuse code from a newer ptxas than itself, as Triton's is on JetPack 6."""
    knobs = triton.knobs.nvidia
    name = "ptxas_blackwell" if sm >= 100 else "ptxas"
    if _release(getattr(knobs, name)) > driver:
        for path in spare_assemblers():
            tool = triton.knobs.NvidiaTool.from_path(str(path))
            if tool and (driver[0], 0) <= _release(tool) <= driver:
                setattr(knobs, name, tool.path)
                break
    return getattr(knobs, name).version


def compile_kernel(kernel: KernelSignature, sm: int) -> dict[str, Any]:
    function, constants = getattr(jit, kernel.name), dict(kernel.constants)
    signature = dict(zip(function.arg_names, kernel.pointer_types, strict=False))
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(len(signature))}
    source = triton.compiler.ASTSource(
        function, signature | dict.fromkeys(constants, "constexpr"), constants, aligned
    )
    options = {"num_warps": kernel.warp_count, "enable_fp_fusion": True}
    compiled = triton.compile(source, GPUTarget("cuda", sm, 32), options)
    facts = compiled.metadata
    if facts.global_scratch_size or facts.profile_scratch_size:
        raise RuntimeError(f"{kernel.name} asks for scratch memory, which no launch gives it")
    return {
        "name": facts.name,
        "threads": 32 * facts.num_warps,
        "shared_bytes": facts.shared,
        "cubin": base64.b64encode(compiled.asm["cubin"]).decode(),
    }


def main() -> None:
    """Read one job from standard input, and write a line for each of its kernels."""
    job = json.load(sys.stdin)
    ptxas = choose_ptxas(job["sm"], tuple(job["driver"]))
    kernels = [KernelSignature(*fields) for fields in job["kernels"]]
    # Triton prints its failures, and releases the GIL in its compiler passes.
    with contextlib.redirect_stdout(sys.stderr), ThreadPoolExecutor(os.cpu_count()) as pool:
        binaries = list(pool.map(compile_kernel, kernels, [job["sm"]] * len(kernels)))
    for binary in binaries:
        print(json.dumps(binary | {"ptxas": ptxas}), flush=True)
