"""`make gpu-check`: every GPU test and benchmark, in one report, within eight minutes.

The most important checks run first, and the report keeps their output if a later one is stopped.
It installs nothing and needs no network or video. `--rehearse` runs it on a simulated driver.
"""

import argparse
import contextlib
import os
import platform
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import TextIO

ROOT = Path(__file__).resolve().parents[1]
REQUIRED_MODULES = "torch timm onnx onnxruntime triton cuda av typer pytest xdist hypothesis"
MAX_TEST_PROCESSES = 6
BENCHMARKS = {
    "Cameras": ["bench/gpu_cameras.py"],
    "TRN kernels": ["bench/gpu_step.py", "trn"],
    "The whole step, and ReT kernels": ["bench/gpu_step.py", "step", "tensorrt", "ret"],
}
ENVIRONMENT = os.environ | {
    "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
    "PYTHONUNBUFFERED": "1",
}


def run_check(report: TextIO, title: str, command: list[str], deadline: float) -> bool:
    """Output goes to the report as it comes, so a step that is stopped keeps what it had."""

    def write(text: str) -> None:
        for file in (sys.stdout, report):
            print(text, end="", file=file, flush=True)

    write(f"\n## {title}\n\n```\n")
    started = time.monotonic()
    with subprocess.Popen(
        command,
        cwd=ROOT,
        env=ENVIRONMENT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,  # so that its compilers end with it
    ) as child:
        timer = threading.Timer(deadline - started, os.killpg, (child.pid, signal.SIGKILL))
        timer.start()
        try:
            for line in child.stdout:
                write(line)
        except KeyboardInterrupt:
            os.killpg(child.pid, signal.SIGKILL)
            raise
        finally:
            timer.cancel()
    failure = "Stopped at the time limit" if time.monotonic() >= deadline else "FAILED"
    write(
        f"```\n\n{failure if child.returncode else 'Passed'}, {time.monotonic() - started:.0f} s.\n"
    )
    return not child.returncode


def is_runnable(code: str) -> bool:
    command = [sys.executable, "-c", code]
    return not subprocess.run(command, cwd=ROOT, env=ENVIRONMENT, capture_output=True).returncode


def list_build_commands() -> dict[str, list[str]]:
    """For a checkout that was never installed: the C++ module goes beside its sources."""
    import pybind11

    build_directory = f"build/gpu-check/{sys.implementation.cache_tag}"
    settings = [
        "-DCMAKE_CXX_FLAGS=-w",
        f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
        f"-DPython_EXECUTABLE={sys.executable}",
    ]
    return {
        "Configure the C++ kernels": [
            "cmake",
            "-B",
            build_directory,
            "-DCMAKE_BUILD_TYPE=Release",
            *settings,
        ],
        "Build them": ["cmake", "--build", build_directory, "--parallel", str(os.cpu_count())],
        "Put them in the checkout": ["cmake", "--install", build_directory, "--prefix", str(ROOT)],
    }


@contextlib.contextmanager
def precompile_peers(deadline: float) -> Iterator[None]:
    """Fill torch.compile's cache on the idle cores, and wait for that before anything is timed."""
    commands = [["bench/gpu_step.py", "--compile-only", str(streams)] for streams in (1, 8, 64)]
    commands.append(["bench/gpu_cameras.py", "--compile-only"])
    children = [
        subprocess.Popen(
            [sys.executable, *command],
            cwd=ROOT,
            env=ENVIRONMENT,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,  # the benchmark itself reports any failure
        )
        for command in commands
    ]
    try:
        yield
        with contextlib.suppress(subprocess.TimeoutExpired):
            for child in children:
                child.wait(deadline - time.monotonic())
    finally:
        for child in children:
            child.kill()
            child.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--report", type=Path, default=ROOT / "gpu-report.md")
    parser.add_argument("--seconds", type=float, default=470, help="the time limit")
    options = parser.parse_args()
    started = time.monotonic()
    deadline, python = started + options.seconds, sys.executable
    if missing := [name for name in REQUIRED_MODULES.split() if not find_spec(name)]:
        sys.exit(f'{python} lacks {", ".join(missing)}. Run: pip install ".[dev,gpu]"')
    with options.report.open("w", encoding="utf-8") as report:
        title = "A rehearsal of the GPU check, on no GPU" if options.rehearse else "GPU check"
        report.write(f"# {title}\n\n{time.ctime()}, Python {platform.python_version()}\n")
        built_here = any(ROOT.glob(f"build/gpu-check/{sys.implementation.cache_tag}"))
        if built_here or not is_runnable("import edgevid.kernels"):
            for title, command in list_build_commands().items():
                if not run_check(report, title, command, deadline):
                    sys.exit(1)
        passed = [run_check(report, "This machine", [python, "-m", "edgevid", "doctor"], deadline)]
        has_gpu = is_runnable("from edgevid.runtime.cuda.driver import Device; Device()")
        if has_gpu == options.rehearse:
            sys.exit(
                "This machine has a GPU. Run: make gpu-check"
                if has_gpu
                else "There is no GPU to check. To try the steps without one: make gpu-rehearsal"
            )
        tests = [python, "-m", "pytest", "tests/gpu", "-q", "-m", "device", "--tb=short"]
        tests += ["--numprocesses", str(min((os.cpu_count() or 2) // 2, MAX_TEST_PROCESSES))]
        tests_deadline = started + 0.45 * options.seconds
        with contextlib.nullcontext() if options.rehearse else precompile_peers(tests_deadline):
            passed.append(run_check(report, "Parity with torch and FFmpeg", tests, tests_deadline))
        benchmarks = (
            {"Benchmarks": ["-m", "tests.gpu.rehearsal"]} if options.rehearse else BENCHMARKS
        )
        for title, arguments in benchmarks.items():
            if time.monotonic() < deadline:
                passed.append(run_check(report, title, [python, *arguments], deadline))
            else:
                report.write(f"\n## {title}\n\nNot run: the time limit was reached.\n")
                passed.append(False)
    print(f"\nWrote {options.report}.")
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
