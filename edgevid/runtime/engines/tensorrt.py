"""The engine for bundles on a GPU: the backbone in TensorRT, between the Triton kernels."""

import contextlib
import logging
import math
import zlib
from typing import Any

from edgevid.bundle import Bundle, Graph, Variant
from edgevid.errors import DeviceError, ModelError
from edgevid.files import digest
from edgevid.kernels.gpu import cache
from edgevid.kernels.gpu.binaries import compiler_identity
from edgevid.kernels.gpu.heads import create_head_program
from edgevid.runtime.cuda import plans
from edgevid.runtime.cuda.driver import Action, Device
from edgevid.runtime.cuda.step import BackboneBinding
from edgevid.runtime.engines.cuda import CudaEngine
from edgevid.runtime.engines.onnxruntime import host_head

# Each size adds to the build's time, and the largest sets the memory of every context.
BATCH_SIZES = (1, 8, 32)
JETSON_BATCH_SIZES = (1, 8)
log = logging.getLogger(__name__)


def get_platform_identity() -> str:
    """Return a value that changes with the GPU, its driver or TensorRT's version."""
    with contextlib.closing(Device()) as gpu:
        return digest(gpu.identity, plans.import_tensorrt().__version__)


class TensorRtBackbone:
    def __init__(self, trt: Any, gpu: Device, bundle: Bundle, variant: Variant) -> None:
        self.batch_sizes: tuple[int, ...] = JETSON_BATCH_SIZES if gpu.integrated else BATCH_SIZES
        self._trt, self._gpu, self._path = trt, gpu, bundle.path
        branch = bundle.spec.branch
        self._frame = len(branch.preprocess.mean), *branch.preprocess.size
        self._width = branch.head.width
        self.identity = ""  # of the plans
        with plans.as_device_error(trt):
            self._runtime = trt.Runtime(plans.logger(trt))
            self._engines = [self._engine(bundle, g, variant.precision) for g in variant.graphs]

    def _engine(self, bundle: Bundle, graph: Graph, precision: str) -> Any:
        trt, job = self._trt, (graph, precision, self.batch_sizes, self._gpu.identity)
        name = f"{digest(trt.__version__, *job)}.plan"  # a graph names its parts by their content
        if stored := cache.read(name):
            if (engine := self._deserialise(stored)) is not None:
                return engine
            log.warning("TensorRT refuses the cached engine (%s).", plans.last_errors(trt))
        log.info(
            "Building a TensorRT engine in %s for %s. This happens once, and can take minutes.",
            precision,
            self._gpu.name,
        )
        plan = plans.build_plan(trt, bundle, *job)
        cache.write(name, plan)
        return self._require(self._deserialise(plan), "load its own engine")

    def _deserialise(self, plan: bytes) -> Any:
        engine = self._runtime.deserialize_cuda_engine(plan)
        if engine is not None:
            self.identity += f"{zlib.crc32(plan):08x}"
        return engine

    def _require(self, result: Any, action: str) -> Any:
        """TensorRT fails by returning None or False."""
        if result is None or result is False:
            raise DeviceError(f"TensorRT cannot {action} ({plans.last_errors(self._trt)}).")
        return result

    def bind(self, size: int) -> BackboneBinding:
        with plans.as_device_error(self._trt):
            return self._bind(size)

    def _bind(self, size: int) -> BackboneBinding:
        """A graph freezes the context that it captured, so each size has contexts of its own."""
        trt, gpu, contexts = self._trt, self._gpu, []
        shape: tuple[int, ...] = (size, *self._frame)
        frames = address = gpu.allocate(4 * math.prod(shape))
        for engine in self._engines:
            context = self._require(engine.create_execution_context(), "create a context")
            if profile := self.batch_sizes.index(size):
                chosen = context.set_optimization_profile_async(profile, gpu.stream)
                self._require(chosen, f"take batches of {size}")
            names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
            names.sort(key=lambda name: engine.get_tensor_mode(name) != trt.TensorIOMode.INPUT)
            floats = [engine.get_tensor_dtype(name) == trt.DataType.FLOAT for name in names]
            if floats != [True, True] or not context.set_input_shape(names[0], shape):
                raise self._misfit()
            self._require(context.set_tensor_address(names[0], address), "bind its input")
            shape = tuple(context.get_tensor_shape(names[1]))
            if min(shape) < 1:
                raise self._misfit()
            address = gpu.allocate(4 * math.prod(shape))
            self._require(context.set_tensor_address(names[1], address), "bind its output")
            contexts.append(context)
        if shape != (size, self._width):
            raise self._misfit()

        def enqueue() -> None:
            for context in contexts:
                self._require(context.execute_async_v3(self._gpu.stream), "run the backbone")

        return BackboneBinding(frames, address, enqueue)

    def capture(self, enqueue: Action) -> Action:
        return self._gpu.capture(enqueue)

    def _misfit(self) -> ModelError:
        return ModelError(
            f"The backbone in {self._path} does not fit its manifest. Export it again."
        )

    def close(self) -> None:
        self._engines.clear()


class TensorRtEngine(CudaEngine):
    name = "tensorrt"

    def __init__(self, gpu: Device, bundle: Bundle, variant: Variant) -> None:
        trt, spec = plans.import_tensorrt(), bundle.spec
        self.precision = variant.precision
        with bundle.reading():
            weights = bundle.head_weights()
            shape = spec.branch.head, spec.frames, spec.classes
            head = create_head_program(*shape, weights, variant.half_head) if weights else None
        super().__init__(
            gpu,
            spec,
            lambda: TensorRtBackbone(trt, gpu, bundle, variant),
            head,
            lambda: host_head(bundle, variant.half_head),
        )
        kernels = compiler_identity() if "preprocess" in self.stages_on_gpu else None
        # Two builds of one graph may choose different kernels, so a new plan is checked anew.
        self.identity = digest(trt.__version__, gpu.identity, kernels, self._backbone.identity)
