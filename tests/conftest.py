import os
from pathlib import Path

import pytest
from hypothesis import settings

from tests import support
from tests.model_cache import get_model_files

GPU_TEST_DIRECTORY = Path(__file__).resolve().parent / "gpu"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--model-cache",
        type=Path,
        metavar="DIRECTORY",
        help="use the models that `python -m tests.model_cache DIRECTORY` exported",
    )


def pytest_configure(config):
    os.environ["PYTHONWARNINGS"] = ",".join(config.getini("filterwarnings"))
    if config.getoption("numprocesses", None):
        # The workers inherit this. There is one per core, so more threads would only compete.
        os.environ["OMP_NUM_THREADS"] = "1"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return fail_skip_in_ci((yield), item.path)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return fail_skip_in_ci((yield), collector.path)


def fail_skip_in_ci(report, test_path):
    """CI installs everything except a GPU, so any other skip there is a test that never runs."""
    is_skip = report.skipped and not hasattr(report, "wasxfail")
    if is_skip and os.environ.get("CI") and not test_path.is_relative_to(GPU_TEST_DIRECTORY):
        report.outcome = "failed"
        report.longrepr = f"Only tests/gpu may skip in CI. {report.longrepr[2]}"
    return report


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["EDGEVID_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def shared():
    """The public video and conformance cases that lie beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not folder.is_dir():
        support.missing("../shared, with the public video, is not beside this checkout")
    return folder


@pytest.fixture(scope="session")
def models(request, tmp_path_factory):
    """models(head) gives the checkpoint and the fp32 bundle of a small random model."""
    run_directory = tmp_path_factory.getbasetemp()
    if hasattr(request.config, "workerinput"):  # each xdist worker has its own subdirectory
        run_directory = run_directory.parent
    cache_directory = (
        request.config.getoption("model_cache") or run_directory / "models"
    ).resolve()
    cache_directory.mkdir(exist_ok=True)
    return lambda head="trn": get_model_files(cache_directory, head)


@pytest.fixture(scope="session")
def bundle(models):
    return models("trn").bundle


@pytest.fixture(scope="session")
def clip(tmp_path_factory):
    """Four seconds at 10 frames a second."""
    path = tmp_path_factory.mktemp("clip") / "clip.mp4"
    support.write_video(path, support.moving_frames(40), 10)
    return path
