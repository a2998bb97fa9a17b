"""One build serves every x86 processor, and offers each only what it can run."""

import platform
import shutil
import sys
from pathlib import Path

import pytest

from edgevid.kernels import _native
from tests import support
from tests.install.routes import call

pytestmark = pytest.mark.skipif(
    (platform.system(), platform.machine()) != ("Linux", "x86_64"), reason="for x86-64 Linux"
)
NEEDS = {
    "avx512-vnni": {"avx512bw", "avx512_vnni"},
    "avx512": {"avx512bw"},
    "avx2": {"avx2", "fma"},
    "sse2": set(),
    "generic16": set(),
}


def test_it_finds_what_linux_finds():
    flags, found = set(Path("/proc/cpuinfo").read_text().split()), _native.instruction_sets()
    if "avx_vnni" in flags and "avx2-vnni" in found:  # which an older compiler does not build
        found.remove("avx2-vnni")
    assert found == [name for name, needed in NEEDS.items() if needed <= flags]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("processor", "best"),
    [("Nehalem", "sse2"), ("IvyBridge", "sse2"), ("Haswell,-xsave", "sse2"), ("Haswell", "avx2")],
)
def test_an_older_processor_gets_what_it_has(processor, best):
    if not shutil.which("qemu-x86_64"):
        support.missing("qemu-x86_64 is not installed: .ci/install-for-packaging installs it")
    code = "import _native; print(_native.instruction_sets()[0])"
    command = "qemu-x86_64", "-cpu", processor, sys.executable, "-S", "-c"
    folder = Path(_native.__file__).parent
    assert call(*command, code, cwd=folder).stdout.strip() == best
