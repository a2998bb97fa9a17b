"""The kernels' Arm build, cross-compiled and run under QEMU: its results, not its speed."""

import json
import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests import support

ROOT = Path(__file__).resolve().parents[2]
TOOLS = ROOT / "build" / "neon"


def run(*command, **options):
    result = subprocess.run(
        list(map(str, command)), cwd=ROOT, capture_output=True, text=True, timeout=1800, **options
    )
    assert result.returncode == 0, (result.stdout + result.stderr)[-8000:]
    return result.stdout


def cross_compile():
    """With the project's own CMakeLists.txt. The binding is left unoptimised, to build quickly."""
    settings = {
        "CMAKE_SYSTEM_NAME": "Linux",
        "CMAKE_SYSTEM_PROCESSOR": "aarch64",
        "CMAKE_CXX_COMPILER": "aarch64-linux-gnu-g++",
        "CMAKE_BUILD_TYPE": "None",
        "pybind11_DIR": TOOLS / "packages/pybind11/share/cmake/pybind11",
        "PYBIND11_USE_CROSSCOMPILING": "ON",
        "Python_INCLUDE_DIR": TOOLS / "python/include/python3.10",
        "PYTHON_MODULE_EXTENSION": ".so",
        "PYTHON_MODULE_DEBUG_POSTFIX": "",
        "PYTHON_IS_DEBUG": "OFF",
    }
    run("cmake", "-B", TOOLS / "cmake", *(f"-D{name}={value}" for name, value in settings.items()))
    run(
        "cmake",
        "--build",
        TOOLS / "cmake",
        "--parallel",
        os.cpu_count(),
    )
    return TOOLS / "cmake" / "_native.so"


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="on Arm, tests/kernels run as they are")
def test_the_kernels_tests_pass_on_arm():
    if not (TOOLS / "packages").is_dir():
        support.missing(f"{TOOLS} is not there: .ci/install-for-neon fetches it")
    server = [
        *("qemu-aarch64", "-cpu", "max", "-L", "/usr/aarch64-linux-gnu"),
        *("-E", f"PYTHONPATH={TOOLS / 'packages'}", "-E", "OPENBLAS_NUM_THREADS=1"),
        *(TOOLS / "python/bin/python3.10", Path(__file__).with_name("remote.py"), cross_compile()),
    ]
    output = run(
        *(sys.executable, "-m", "pytest", "-v", "-p", "tests.neon.remote", "tests/kernels"),
        env=os.environ | {"EDGEVID_REMOTE_KERNELS": json.dumps(list(map(str, server)))},
    )
    assert re.search(r"\[neon.* PASSED", output)
    assert "sse2" not in output
