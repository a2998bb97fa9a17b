"""TensorRT and torch's CUDA calls, played on the simulated driver."""

import contextlib
import enum
import json
import time
import types

import numpy as np
import onnxruntime


def tensorrt_module(driver, version="10.3.0"):
    """A `tensorrt` whose plan is the ONNX graph, run on the addresses that it is given.

    It has only the names that `version` has, and only those that edgevid uses: test_tensorrt.py
    holds its classes against the real bindings. `module.knobs` makes it misbehave.
    """
    major = int(version.partition(".")[0])
    knobs = types.SimpleNamespace(
        builds=[],
        refuses=set(),
        garbles=set(),
        garbled_batch=None,
        format=1,
        build_s=0,
        min_workspace_bytes=0,
        run_ms={"int8": 1.0, "fp16": 2.0, "fp32": 4.0},
    )
    flags = {
        10: ["EXPLICIT_BATCH", "STRONGLY_TYPED"],
        11: ["STRONGLY_TYPED"],
    }
    NetworkDefinitionCreationFlag = enum.Enum(
        "NetworkDefinitionCreationFlag", flags[major], start=0
    )
    NetworkDefinitionCreationFlag.__int__ = lambda self: self.value
    BuilderFlag = enum.Enum("BuilderFlag", ["TF32"])
    MemoryPoolType = enum.Enum("MemoryPoolType", ["WORKSPACE"])
    TensorIOMode = enum.Enum("TensorIOMode", ["INPUT", "OUTPUT"])
    DataType = enum.Enum("DataType", ["FLOAT"])

    class ILogger:
        Severity = enum.IntEnum("Severity", ["ERROR", "WARNING"])

    class ITensor:
        name = shape = None

    class INetworkDefinition:
        def get_input(self, index):
            tensor, source = ITensor(), self._model.graph.input[index]
            tensor.name = source.name
            tensor.shape = [dim.dim_value or -1 for dim in source.type.tensor_type.shape.dim]
            return tensor

    class OnnxParser:
        num_errors = 0

        def __init__(self, network, logger):
            self._network = network

        def parse_from_file(self, path):
            import onnx

            try:
                self._network._model = onnx.load(path)
            except Exception as error:
                self.num_errors, self._error = 1, error
            return not self.num_errors

        def get_error(self, index):
            return self._error

    class IOptimizationProfile:
        def set_shape(self, name, least, usual, most):
            assert least == usual == most
            self._shape = list(usual)

    class ITimingCache:
        def serialize(self):
            return memoryview(self._data + b".")

    class IBuilderConfig:
        def __init__(self):
            self._flags, self._profiles = {BuilderFlag.TF32}, []

        def set_memory_pool_limit(self, pool, size):
            assert pool is MemoryPoolType.WORKSPACE
            self._workspace_bytes = size

        def clear_flag(self, flag):
            self._flags.discard(flag)

        def add_optimization_profile(self, profile):
            self._profiles.append(profile._shape)

        def create_timing_cache(self, data):
            self._timings = ITimingCache()
            self._timings._data = data
            return self._timings

        def set_timing_cache(self, cache, ignore_mismatch):
            return True

    class Builder:
        def __init__(self, logger):
            self._logger = logger

        def create_network(self, bits):
            assert bits == 1 << len(flags[major]) - 1
            return INetworkDefinition()

        def create_builder_config(self):
            return IBuilderConfig()

        def create_optimization_profile(self):
            return IOptimizationProfile()

        def build_serialized_network(self, network, config):
            graph, chosen = network._model.graph, {flag.name for flag in config._flags}
            assert chosen <= {"TF32"}, "a strongly typed network takes no such flag"
            precision = "fp16" if any(t.data_type == 10 for t in graph.initializer) else "fp32"
            if any(node.op_type == "QuantizeLinear" for node in graph.node):
                precision = "int8"
            knobs.builds.append((precision, chosen, config._timings._data))
            time.sleep(knobs.build_s)
            if precision in knobs.refuses or config._workspace_bytes < knobs.min_workspace_bytes:
                return self._logger.log(ILogger.Severity.ERROR, "Could not find any implementation")
            facts = [knobs.format, config._profiles, precision in knobs.garbles, precision]
            return memoryview(
                f"{json.dumps(facts)}\n".encode() + network._model.SerializeToString()
            )

    class Runtime:
        def __init__(self, logger):
            self._logger = logger

        def deserialize_cuda_engine(self, plan):
            facts, _, graph = plan.partition(b"\n")
            engine = ICudaEngine()
            written_by, engine._profiles, engine._garbled, engine._precision = json.loads(facts)
            if written_by != knobs.format:
                return self._logger.log(ILogger.Severity.ERROR, "Version tag does not match")
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads, options.log_severity_level = 1, 4
            if b"QuantizeLinear" in graph:  # fused, it would saturate on some CPUs
                options.graph_optimization_level = (
                    onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
                )
            engine._session = session = onnxruntime.InferenceSession(graph, options)
            engine._names = [session.get_outputs()[0].name, session.get_inputs()[0].name]
            return engine

    class ICudaEngine:
        num_io_tensors = 2

        def get_tensor_name(self, index):
            return self._names[index]

        def get_tensor_mode(self, name):
            return TensorIOMode.INPUT if name == self._names[1] else TensorIOMode.OUTPUT

        def get_tensor_dtype(self, name):
            return DataType.FLOAT

        def create_execution_context(self):
            context = IExecutionContext()
            context._engine, context._profile, context._addresses = self, 0, {}
            return context

    class IExecutionContext:
        def set_optimization_profile_async(self, profile, stream):
            self._profile = profile
            return profile < len(self._engine._profiles)

        def set_input_shape(self, name, shape):
            self._shape = list(shape)
            return self._shape == self._engine._profiles[self._profile]

        def get_tensor_shape(self, name):
            return self._run(np.zeros(self._shape, np.float32)).shape

        def set_tensor_address(self, name, address):
            self._addresses[name] = address
            return address % 256 == 0

        def execute_async_v3(self, stream):
            target, source = (self._addresses[name] for name in self._engine._names)

            def run():
                driver.clock_ms += knobs.run_ms[self._engine._precision]
                result = self._run(driver.view(source, self._shape))
                wrong = self._engine._garbled or len(result) == knobs.garbled_batch
                driver.view(target, result.shape)[:] = result[..., ::-1] if wrong else result

            driver.enqueue(stream, run)
            return True

        def _run(self, batch):
            return self._engine._session.run(None, {self._engine._names[1]: batch})[0]

    module = types.ModuleType("tensorrt")
    vars(module).update({k: v for k, v in locals().items() if isinstance(v, type)})
    module.__version__, module.knobs = version, knobs
    return module


def patch_torch(monkeypatch, driver):
    """Let the torch engine's tensors, which stay on the CPU, pass for the simulated device's."""
    import torch
    from cuda.bindings import driver as cu

    from edgevid.runtime.engines import torch_cuda

    current, recording_pools = [], set()

    @contextlib.contextmanager
    def stream(handle):
        current.append(handle)
        try:
            yield
        finally:
            current.pop()

    class CUDAGraph:
        def capture_begin(self, pool, capture_error_mode):
            assert capture_error_mode == "thread_local"
            if pool in recording_pools:
                raise RuntimeError("beginAllocateToPool: already recording to mempool_id")
            recording_pools.add(pool)
            self._pool = pool
            cu.cuStreamBeginCapture(current[-1], cu.CUstreamCaptureMode(1))

        def capture_end(self):
            status, graph = cu.cuStreamEndCapture(current[-1])
            if status:
                raise RuntimeError(f"CUDA error: {status.name}")
            recording_pools.remove(self._pool)
            self._executable = cu.cuGraphInstantiate(graph, 0)[1]

        def replay(self):
            cu.cuGraphLaunch(self._executable, current[-1])

    def bind(self, size, real=torch_cuda.TorchBackbone.bind):
        bound = real(self, size)
        shapes = (size, 3, *self._branch.preprocess.size), (size, self._branch.head.width)
        for address, shape in zip(bound, shapes, strict=False):
            driver.memory[address] = types.SimpleNamespace(nbytes=4 * int(np.prod(shape)), _=bound)
        return bound._replace(enqueue=lambda: driver.enqueue(self._stream, bound.enqueue))

    monkeypatch.setattr(torch_cuda, "TORCH_DEVICE", "cpu")
    monkeypatch.setattr(torch_cuda, "BATCH_SIZES", (1, 2, 4))
    monkeypatch.setattr(torch_cuda.TorchBackbone, "bind", bind)
    calls = types.SimpleNamespace(
        is_available=lambda: True,
        ExternalStream=lambda handle, device: handle,
        current_stream=lambda device: types.SimpleNamespace(synchronize=lambda: None),
        graph_pool_handle=object,
        empty_cache=lambda: None,
        CUDAGraph=CUDAGraph,
        stream=stream,
    )

    class Torch:
        cuda = calls

        def __getattr__(self, name):
            return getattr(torch, name)

    monkeypatch.setattr(torch_cuda, "torch", Torch())


def skip_tile_tuning(monkeypatch, driver):
    """Compile only the default tile sizes."""
    from edgevid.kernels.gpu import heads, preprocess

    for module, name in (
        (heads, "PROJECTION_TILES"),
        (heads, "RELATION_TILES"),
        (preprocess, "PREPROCESS_TILES"),
    ):
        monkeypatch.setattr(module, name, getattr(module, name)[:1])
    skip_warm_up(monkeypatch, driver)


def skip_warm_up(monkeypatch, driver):
    """Do not interpret the launches at load, which read a 1080p frame."""
    from edgevid.runtime.engines.cuda import CudaEngine

    def capture_steps(engine, capture=CudaEngine._capture_steps):
        previous, driver.interprets = driver.interprets, False
        try:
            return capture(engine)
        finally:
            driver.interprets = previous

    monkeypatch.setattr(CudaEngine, "_capture_steps", capture_steps)
