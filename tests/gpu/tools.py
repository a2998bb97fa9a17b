"""The real tools that .ci/install-for-gpu-checks fetches. Each runs in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

from tests import support

ROOT = Path(__file__).resolve().parents[2]


def installed(name, cache_tag=sys.implementation.cache_tag):
    folder = ROOT / "build" / "gpu-checks" / cache_tag / name
    if not folder.is_dir():
        support.missing(f"{folder} is not there: .ci/install-for-gpu-checks fetches it")
    return folder


def run_python(*arguments, path=(), python=sys.executable, **options):
    search = os.pathsep.join(map(str, [ROOT, *path]))
    return subprocess.run(
        [python, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=600,
        env=os.environ | {"PYTHONPATH": search} | options.pop("env", {}),
        **options,
    )
