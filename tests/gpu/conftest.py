"""These tests run on the GPU where there is one, and on a simulated driver where there is none."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests import support
from tests.gpu import standins
from tests.gpu.simulator import Driver

_PROBE = "from edgevid.runtime.cuda.driver import Device; Device()"
HAS_GPU = not subprocess.run([sys.executable, "-c", _PROBE], capture_output=True).returncode
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(scope="session", autouse=True)
def installed_driver(private_cache):
    for module in ("triton", "cuda.bindings"):
        try:
            __import__(module)
        except ImportError:
            support.missing(f"{module}, from the gpu extra, is not installed")
    if HAS_GPU:
        return None
    import torch

    torch.cuda.is_available()  # torch keeps the answer, and so never meets the simulated driver
    from tests.gpu import interpreter  # noqa: F401

    return Driver().install()


@pytest.fixture
def driver(installed_driver, monkeypatch, request):
    """The simulated driver, or None on a GPU."""
    if installed_driver:
        installed_driver.reset()
        if "all_tiles" not in request.fixturenames:
            standins.skip_tile_tuning(monkeypatch, installed_driver)
    yield installed_driver
    assert not installed_driver or not installed_driver.faults


@pytest.fixture
def all_tiles():
    """Keep every candidate tile size, which `driver` otherwise drops to save compile time."""


@pytest.fixture
def simulator(driver):
    """For a test that makes the driver misbehave or looks inside it."""
    return driver or pytest.skip("needs the simulated driver, which runs only without a GPU")


@pytest.fixture(scope="session")
def installed_nvdec(installed_driver):
    pytest.importorskip("av")
    from tests.gpu.fake_nvdec import FakeNvdec

    return installed_driver and FakeNvdec(installed_driver)


@pytest.fixture
def nvdec(driver, installed_nvdec, monkeypatch):
    """The fake NVDEC, or None on a GPU that has a real one."""
    from edgevid.runtime.decoders import require_nvdec
    from edgevid.video.hardware_decoder import HardwareDecoderError
    from tests.gpu.fake_nvdec import free_frames_while_decoding

    if installed_nvdec:
        installed_nvdec.reset()
        free_frames_while_decoding(monkeypatch)
    try:
        require_nvdec()
    except HardwareDecoderError as error:
        pytest.skip(str(error))
    return installed_nvdec


@pytest.fixture
def torch_device():
    return "cuda" if HAS_GPU else "cpu"


@pytest.fixture
def trt(driver, monkeypatch):
    if not driver:
        return pytest.importorskip("tensorrt")
    from edgevid.runtime.engines import tensorrt

    monkeypatch.setattr(tensorrt, "BATCH_SIZES", (1, 4))  # the interpreter is slow
    monkeypatch.setattr(tensorrt, "JETSON_BATCH_SIZES", (1,))
    monkeypatch.setitem(sys.modules, "tensorrt", module := standins.tensorrt_module(driver))
    return module


@pytest.fixture(params=["tensorrt", "torch"])
def load(request, driver, monkeypatch):
    """load(files) puts a bundle on TensorRT, or its checkpoint on torch."""
    import edgevid

    if request.param == "tensorrt":
        request.getfixturevalue("trt")
        return lambda files: edgevid.load(files.bundle, "cuda", exact=True)
    if driver:
        standins.patch_torch(monkeypatch, driver)
    return lambda files: edgevid.load(files.checkpoint, "cuda")


@pytest.fixture
def no_plans():
    """Forget the engines and checks, and keep the kernels, which are slow to compile."""
    cache = Path(os.environ["EDGEVID_CACHE"])
    for pattern in ("gpu/*.plan", "gpu/*.timings", "gpu/*.precision", "checks/*"):
        for path in cache.glob(pattern):
            path.unlink()
    return cache


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """tiny(head) gives the checkpoint and the plain export of a model that interprets quickly."""
    from tests.gpu.models import small_references, tiny_network

    folder, made = tmp_path_factory.mktemp("tiny"), {}

    def get(head="trn"):
        if head not in made:
            with small_references():
                network = tiny_network(head)
                made[head] = support.save_and_export(network, folder / head, precision="auto")
        return made[head]

    return get
