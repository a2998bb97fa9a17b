"""Three ways to install edgevid, each into a new environment with a Python of its own."""

import os
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from importlib.metadata import Distribution, distribution
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).resolve().parents[2]
OLDEST_PYTHON = ROOT / "build" / "pythons" / "3.10" / "bin" / "python"


def call(*command, cwd, check=True, **variables):
    """With nothing of this checkout or this Python in reach."""
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHON", "GIT_"))}
    options = {"cwd": cwd, "env": kept | variables, "capture_output": True, "text": True}
    result = subprocess.run([*map(str, command)], timeout=1200, **options)
    assert not (check and result.returncode), (command, (result.stdout + result.stderr)[-6000:])
    return result


@dataclass(frozen=True)
class Install:
    folder: Path

    @staticmethod
    def empty(python, folder):
        call(python, "-m", "venv", folder, cwd=folder.parent)
        return Install(folder)

    def python(self, *arguments, **options):
        return call(self.folder / "bin" / "python", *arguments, cwd=self.folder, **options)

    def pip_install(self, *arguments):
        self.python("-m", "pip", "install", "--no-compile", "--prefer-binary", *arguments)

    def edgevid(self, *arguments, cwd, check=True):
        command = self.folder / "bin" / "edgevid", *arguments
        return call(*command, cwd=cwd, check=check, PYTHONWARNINGS=os.getenv("PYTHONWARNINGS", ""))


def snapshot(folder):
    """A repository of the working tree as it is, with a user's own files lying about in it."""
    listed = call("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listed.stdout.split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    author = "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"
    for step in (["init"], ["add", "."], [*author, "commit", "--message", "Snapshot"]):
        call("git", *step, cwd=folder)
    for name in ("my-clips/wave/1.mp4", "cameras.toml", "edgevid/__pycache__/files.pyc"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("private")
    return folder


def build_sdist(source, folder):
    call(sys.executable, "-m", "build", "--sdist", "--outdir", folder, source, cwd=source.parent)
    return next(folder.glob("*.tar.gz"))


def from_wheel(source, folder):
    """This Python, with the train extra. Clang builds the wheel, as on macOS and Windows."""
    command = sys.executable, "-m", "build", "--wheel", "--outdir", folder.parent, source
    call(*command, cwd=folder.parent, CXX="clang++")
    (wheel,) = folder.parent.glob("*.whl")
    install = Install.empty(sys.executable, folder)
    site = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    install.pip_install("--no-deps", wheel)
    _lend(_needed(next(site.glob("edgevid-*.dist-info")), "train"), site)
    install.pip_install("--no-index", f"{wheel}[train]")  # which must find nothing missing
    return install


def from_sdist(sdist, settings, folder):
    """The oldest Python, and the oldest version of everything that pyproject.toml names."""
    named = settings["build-system"]["requires"] + settings["project"]["dependencies"]
    install = Install.empty(OLDEST_PYTHON, folder)
    install.pip_install(*(requirement.replace(">=", "==", 1) for requirement in named))
    install.pip_install("--no-index", "--no-build-isolation", sdist)
    return install


def from_git(source, folder):
    """This Python, and the latest release of every package."""
    install = Install.empty(sys.executable, folder)
    install.pip_install(f"edgevid @ git+{source.as_uri()}")
    return install


def _needed(metadata, extra):
    """The distributions of this environment that an extra asks for, and no others."""
    found, waiting = {}, [(Distribution.at(metadata), extra)]
    while waiting:
        package, extra = waiting.pop()
        for wanted in map(Requirement, package.requires or ()):
            if not wanted.marker or wanted.marker.evaluate({"extra": extra}):
                for key in {(wanted.name, e) for e in ("", *wanted.extras)} - found.keys():
                    found[key] = distribution(wanted.name)
                    waiting.append((found[key], key[1]))
    return found.values()


def _lend(packages, site):
    """Link them, because torch is several gigabytes."""
    for package in packages:
        for name in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (site / name).exists():
                (site / name).symlink_to(package.locate_file(name))
