"""Every kernel becomes machine code for each GPU that edgevid names, and fits it."""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import triton

import edgevid
from edgevid.kernels.gpu import binaries, jit
from edgevid.kernels.gpu.heads import create_head_program
from edgevid.kernels.gpu.preprocess import create_preprocess_sequence
from tests.gpu.test_kernels import SPEC, random_head
from tests.gpu.tools import installed

# The most that one block may have, from the CUDA programming guide's table of compute capabilities.
SHARED_KIB = {75: 64, 86: 99, 87: 163, 89: 99, 90: 227, 110: 227, 120: 99}
PAPERS = [("trn", 8, 174, {}), ("ret", 20, 101, {"heads": 16})]
LARGEST = [("ret", 64, 400, {"width": 256, "hidden": 1024, "heads": 4, "layers": 2})]


def kernels_of(heads, size=(224, 224), channels=3):
    spec = type(SPEC)(size, (0.0,) * channels, (1.0,) * channels)
    kernels = create_preprocess_sequence(spec).list_signatures()
    for kind, frames, classes, shape in heads:
        spec, head = random_head(kind, frames, classes, **shape)
        for half in (False, True):
            program = create_head_program(
                spec.branch.head, frames, classes, head.kernel_weights(), half
            )
            kernels += program.store.list_signatures() + program.predict.list_signatures()
    return kernels


def inspect(binary, option, tmp_path):
    (path := tmp_path / "kernel.cubin").write_bytes(binary.cubin)
    return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, option, path], text=True)


def spilled_bytes(binary, tmp_path):
    usage = inspect(binary, "--dump-resource-usage", tmp_path)
    return sum(map(int, re.search(r"STACK:(\d+) SHARED:\d+ LOCAL:(\d+)", usage).groups()))


@pytest.fixture(scope="module")
def jobs(request):
    """The compilations of the cases that will run, on every core."""
    kernels, cases = (
        kernels_of(PAPERS),
        [getattr(i, "callspec", None) for i in request.session.items],
    )
    wanted = [case.params["sm"] for case in cases if case and "sm" in case.params]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return {sm: pool.submit(binaries.binaries, kernels, sm, (13, 9)) for sm in wanted}


@pytest.mark.slow
@pytest.mark.parametrize("sm", SHARED_KIB)
def test_every_kernel_compiles_inside_the_gpus_shared_memory(jobs, sm, tmp_path):
    if sm == 110 and triton.__version__.startswith(("3.6", "3.7")):
        pytest.skip("Thor needs Triton 3.8")
    compiled = jobs[sm].result()
    assert {binary.name for binary in compiled.values()} == set(jit.__all__)
    for kernel, binary in compiled.items():
        assert f"sm_{sm}" in inspect(binary, "--list-elf", tmp_path)
        assert binary.shared_bytes <= SHARED_KIB[sm] * 1024, kernel
        assert sm != 87 or not spilled_bytes(binary, tmp_path), kernel


@pytest.mark.slow
def test_the_largest_heads_and_flow_stacks_fit_an_orin(tmp_path):
    compiled = binaries.binaries(kernels_of(LARGEST, (256, 340), 10), 87, (13, 9))
    for kernel, binary in compiled.items():
        assert binary.shared_bytes <= min(SHARED_KIB.values()) * 1024, kernel
        assert not spilled_bytes(binary, tmp_path), kernel


@pytest.mark.slow
def test_an_older_driver_gets_a_ptxas_as_old_as_itself(monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_HOME", str(installed("ptxas") / "nvidia" / "cuda_nvcc"))
    kernels = kernels_of(PAPERS)
    for binary in binaries.binaries(kernels, 87, (12, 6)).values():  # JetPack 6.1
        assert binary.ptxas == "12.6"
        assert not spilled_bytes(binary, tmp_path)
    assert binaries.binaries(kernels[:1], 87, (13, 9))[kernels[0]].ptxas != "12.6"


def test_kernels_are_compiled_once_and_again_when_their_file_is_damaged(monkeypatch, tmp_path):
    monkeypatch.setenv("EDGEVID_CACHE", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "triton.py").write_text("raise SystemExit('imported from the working folder')")
    monkeypatch.setattr(sys, "path", [folder for folder in sys.path if folder])
    job = kernels_of([])[:1], 87, (12, 9)
    first = binaries.binaries(*job)
    monkeypatch.setattr(sys, "executable", "/nowhere/python")
    assert binaries.binaries(*job) == first
    (stored,) = tmp_path.glob("gpu/*")
    stored.write_bytes(stored.read_bytes()[:-1])
    with pytest.raises(edgevid.DeviceError, match="Cannot start"):
        binaries.binaries(*job)
