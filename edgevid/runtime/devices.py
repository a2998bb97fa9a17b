"""Which devices this machine has, and which one a model gets."""

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from edgevid.errors import DeviceError, Error, ModelError, require_choice
from edgevid.runtime.cuda import has_driver
from edgevid.runtime.engines.base import Engine
from edgevid.runtime.jetson import find_jetson

if TYPE_CHECKING:  # a machine with no GPU never pays for importing the code for one
    from edgevid.runtime.cuda.driver import Device

DEVICES = ("auto", "cpu", "cuda", "jetson")
EngineT = TypeVar("EngineT", bound=Engine)
log = logging.getLogger(__name__)


def present_devices() -> list[str]:
    from edgevid.runtime.cuda.driver import Device

    try:
        Device().close()
    except DeviceError:
        return ["cpu"]
    return ["cpu", "cuda", "jetson"] if find_jetson() else ["cpu", "cuda"]


def require_device(device: str) -> None:
    """Raise at once for a GPU that is plainly not there."""
    require_choice("The device", device, DEVICES)
    if device == "jetson" and not find_jetson():
        cause = "is not a Jetson"
    elif device in ("cuda", "jetson") and not has_driver():
        cause = "has no NVIDIA driver, so no CUDA device"
    else:
        return
    present = present_devices()
    raise DeviceError(
        f"The device {device} was asked for, and this machine {cause}. "
        f"Its devices: {', '.join(present)}. Use --device {present[-1]}."
    )


def on_gpu(create: Callable[["Device"], EngineT]) -> EngineT:
    """Give an engine a device of its own, which is freed if the engine does not come to be."""
    from edgevid.runtime.cuda.driver import Device

    gpu = Device()
    try:
        return create(gpu)
    except BaseException:
        gpu.close()
        raise


def best_engine(device: str, cpu: Callable[[], Engine], gpu: Callable[[], Engine]) -> Engine:
    """Only "auto" falls back, and says so."""
    if device == "cpu" or (device == "auto" and not has_driver()):
        return _announced(cpu(), logging.DEBUG)  # there was nothing to choose
    try:
        return _announced(gpu(), logging.INFO)
    except (DeviceError, ModelError) as error:
        failure: Error = error
    if device == "auto":
        engine = cpu()
        log.warning("Not using the GPU. %s For the remedy, run: edgevid doctor", failure)
        return _announced(engine, logging.INFO)
    if isinstance(failure, ModelError):
        raise failure
    raise DeviceError(
        f"The device {device} cannot be used. {failure} Use --device cpu, or for the remedy run: "
        "edgevid doctor"
    ) from failure


def _announced(engine: Engine, level: int) -> Engine:
    log.log(level, "Running on %s: %s, %s.", engine.device, engine.name, engine.precision)
    return engine
