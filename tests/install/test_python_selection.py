"""The Makefile uses the Python that .python-version names, whatever `python3` is."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.install.routes import ROOT

THIS_VERSION = "{}.{}".format(*sys.version_info)
BASE_PYTHON = Path(sys.base_prefix, "bin", f"python{THIS_VERSION}")


def write_script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)  # a symlink's target must not be overwritten
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


@pytest.fixture
def checkout(tmp_path):
    """The build scripts, and a PATH whose `python3` is another version and whose shim fails."""
    shutil.copytree(ROOT / ".ci", tmp_path / ".ci")
    shutil.copy(ROOT / "Makefile", tmp_path)
    (tmp_path / ".python-version").write_text(f"{THIS_VERSION}\n")
    other_version = "import sys; sys.version_info = (3, 99);"
    run_code = f'code=$2; shift 2; exec "{BASE_PYTHON}" -c "{other_version}$code" "$@"'
    write_script(tmp_path / "bin" / "python3", run_code)
    write_script(tmp_path / "bin" / f"python{THIS_VERSION}", "exit 127")
    for command in ("cat", "dirname", "sh"):
        (tmp_path / "bin" / command).symlink_to(shutil.which(command))
    return tmp_path


def run_command(checkout, *command):
    environment = {"PATH": str(checkout / "bin"), "HOME": str(checkout / "home")}
    return subprocess.run(
        command, cwd=checkout, env=environment, capture_output=True, text=True, timeout=120
    )


def run_make(checkout, *arguments):
    return run_command(checkout, shutil.which("make"), *arguments)


def install_python(path):
    write_script(path, f'exec "{BASE_PYTHON}" "$@"')


@pytest.mark.parametrize(
    "location",
    [
        f"bin/python{THIS_VERSION}",
        "bin/python3",
        f"home/.local/bin/python{THIS_VERSION}",
        f"home/.pyenv/versions/{THIS_VERSION}.1/bin/python",
        f"build/pythons/{THIS_VERSION}/bin/python",
    ],
)
def test_find_python_finds_the_version_in_each_install_location(checkout, location):
    assert run_command(checkout, ".ci/find-python").returncode == 1
    install_python(checkout / location)
    assert run_command(checkout, ".ci/find-python").stdout == f"{BASE_PYTHON}\n"


@pytest.mark.parametrize(
    ("installer", "expected_command"),
    [
        ("uv", "    uv python install "),
        ("pyenv", "    pyenv install "),
        ("brew", "    brew install python@"),
        ("none", "build/uv/bin/uv python install "),
    ],
)
def test_make_prints_the_install_command_if_python_is_missing(
    checkout, installer, expected_command
):
    write_script(checkout / "bin" / installer, "exit 1")
    result = run_make(checkout, ".venv/pyvenv.cfg")
    assert result.returncode != 0
    assert f"{expected_command}{THIS_VERSION}\n" in result.stderr
    assert not (checkout / ".venv").exists()


def test_make_replaces_a_venv_of_another_python_and_keeps_a_current_one(checkout):
    venv, stamp_path = checkout / ".venv", checkout / ".venv" / ".has-dev"
    write_script(venv / "bin" / "python", "echo 3.99")
    write_script(venv / "bin" / "pip", "")
    (venv / "pyvenv.cfg").touch()
    stamp_path.touch()
    assert run_make(checkout, ".venv/pyvenv.cfg").returncode != 0
    assert stamp_path.exists()  # kept while there is no Python to replace it with

    install_python(checkout / "bin" / f"python{THIS_VERSION}")
    assert run_make(checkout, ".venv/pyvenv.cfg").returncode == 0
    assert not stamp_path.exists()
    assert THIS_VERSION in run_command(checkout, venv / "bin" / "python", "--version").stdout

    stamp_path.touch()
    assert run_make(checkout, ".venv/pyvenv.cfg").returncode == 0
    assert stamp_path.exists()


def test_gpu_check_runs_on_python3_without_the_pinned_version(checkout):
    # Like a pyenv shim, this fails where .python-version names a version that it lacks.
    shim = f'[ ! -e .python-version ] && exec "{BASE_PYTHON}" "$@"'
    write_script(checkout / "bin" / "python3", shim)
    write_script(checkout / "bench" / "gpu_check.py", "print('checked')")
    assert run_command(checkout, "python3", "--version").returncode != 0
    assert run_make(checkout, "--silent", "gpu-check").stdout == "checked\n"
