import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from edgevid.datasets import synthetic
from tests import support
from tests.install import routes

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


@pytest.fixture(scope="package")
def place(tmp_path_factory):
    if not routes.OLDEST_PYTHON.exists():
        support.missing("build/pythons is not there: .ci/install-for-packaging fetches it")
    return tmp_path_factory.mktemp("installs")


@pytest.fixture(scope="package")
def source(place):
    return routes.snapshot(place / "source")


@pytest.fixture(scope="package")
def sdist(source, place):
    return routes.build_sdist(source, place / "dist")


@pytest.fixture(scope="package")
def installs(source, sdist, place):
    """installs(route) gives its environment. All three are made at once, to keep the cores busy."""
    settings = tomllib.loads((source / "pyproject.toml").read_text("utf-8"))
    with ThreadPoolExecutor(3) as pool:
        started = {
            "wheel": pool.submit(routes.from_wheel, source, place / "wheel"),
            "sdist": pool.submit(routes.from_sdist, sdist, settings, place / "sdist"),
            "git": pool.submit(routes.from_git, source, place / "git"),
        }
        yield lambda route: started[route].result()


@pytest.fixture(scope="package")
def job(installs, place):
    """A folder of clips, ckpt.pt and ckpt.edgevid, as the wheel's install leaves it."""
    folder, rng = place / "job", np.random.default_rng(0)
    synthetic.write_clips(folder / "clips" / "train", 6, rng)
    synthetic.write_clips(folder / "clips" / "val", 1, rng)
    shown = synthetic.performance(synthetic.draw_scene(rng), ["left", "up"], rng)
    support.write_video(folder / "new.mp4", shown.frames, synthetic.FPS)
    tiny = "--backbone", "test_resnet", "--weights", "random", "--features", "pooled", "--size", 96
    installs("wheel").edgevid("train", "clips", "-o", "ckpt.pt", *tiny, cwd=folder)
    installs("wheel").edgevid("export", "ckpt.pt", cwd=folder)
    return folder
