"""Build TensorRT's plan for an ONNX graph, with any TensorRT from 10.3 to 11."""

import contextlib
import functools
import logging
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any

from edgevid.bundle import Bundle, Graph
from edgevid.errors import DeviceError, ModelError
from edgevid.files import digest
from edgevid.kernels.gpu import cache

OLDEST = (10, 3)
# Tried in turn. On a Jetson the workspace is system memory, but a large ViT needs the second.
WORKSPACE_BYTES = (1 << 29, 1 << 32)
REPORT_EVERY_S = 15.0
log = logging.getLogger(__name__)


def import_tensorrt() -> Any:
    try:
        import tensorrt
    except Exception as error:  # its libraries may not suit the driver, or numpy
        raise DeviceError(f"TensorRT does not load ({error}).") from error
    if tuple(map(int, tensorrt.__version__.split(".")[:2])) < OLDEST:
        raise DeviceError(
            f"TensorRT is {tensorrt.__version__}, and 10.3 or newer is needed. "
            "On a Jetson, upgrade to JetPack 6.1 or later."
        )
    return tensorrt


@functools.cache
def logger(trt: Any) -> Any:
    """TensorRT keeps the first logger that it is given, for as long as the process lives."""

    class Logger(trt.ILogger):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.errors: deque[str] = deque(maxlen=2)

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.Severity.WARNING):
                log.debug("TensorRT: %s", message)
            if int(severity) <= int(trt.ILogger.Severity.ERROR):
                self.errors.append(message)

    return Logger()


def last_errors(trt: Any) -> str:
    errors = logger(trt).errors
    text = " ".join(errors) or "it gave no reason"
    errors.clear()
    return text


@contextlib.contextmanager
def as_device_error(trt: Any) -> Iterator[None]:
    """The bindings raise TypeError for an object that TensorRT would not make."""
    try:
        yield
    except (RuntimeError, TypeError) as error:
        raise DeviceError(
            f"TensorRT {trt.__version__} failed ({error}; {last_errors(trt)}). "
            "Check that it was built for this driver's CUDA release."
        ) from error


def build_plan(
    trt: Any, bundle: Bundle, graph: Graph, precision: str, batch_sizes: Sequence[int], gpu: str
) -> bytes:
    """One profile of fixed shape for each batch size. `gpu` identifies the device."""

    def failure(cause: str) -> ModelError:
        return ModelError(
            f"TensorRT {trt.__version__} cannot build {bundle.path} in {precision} ({cause}). "
            "Close other programs if memory is short, or try another TensorRT or backbone."
        )

    builder = trt.Builder(logger(trt))
    # The graph's own types set each layer's precision.
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger(trt))
    with tempfile.TemporaryDirectory() as folder:
        if not parser.parse_from_file(str(bundle.unpack(graph, Path(folder)))):
            raise failure("; ".join(str(parser.get_error(i)) for i in range(parser.num_errors)))

    config = builder.create_builder_config()
    if precision == "fp32":
        config.clear_flag(trt.BuilderFlag.TF32)
    source = network.get_input(0)
    for size in batch_sizes:
        shape = size, *tuple(source.shape)[1:]
        profile = builder.create_optimization_profile()
        profile.set_shape(source.name, shape, shape, shape)
        config.add_optimization_profile(profile)

    # Most of a build is spent timing layers, which a retrained model has in common with the last.
    timings_name = f"{digest(trt.__version__, gpu)}.timings"
    timings = config.create_timing_cache(cache.read(timings_name) or b"")
    keeps_timings = timings is not None and config.set_timing_cache(timings, False)
    for workspace_bytes in WORKSPACE_BYTES:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, workspace_bytes)
        plan = _reporting(lambda: builder.build_serialized_network(network, config))
        if plan is not None:
            break
    else:
        raise failure(last_errors(trt))
    if keeps_timings and (measured := timings.serialize()) is not None:
        cache.write(timings_name, bytes(measured))
    return bytes(plan)


def _reporting(build: Callable[[], Any]) -> Any:
    """Build in a thread, so that this one can report and can be interrupted."""
    result: Future[Any] = Future()

    def run() -> None:
        try:
            result.set_result(build())
        except BaseException as error:
            result.set_exception(error)

    started = time.monotonic()
    threading.Thread(target=run, name="edgevid-tensorrt", daemon=True).start()
    while wait([result], REPORT_EVERY_S).not_done:
        log.info("Still building, after %.0f s.", time.monotonic() - started)
    return result.result()
