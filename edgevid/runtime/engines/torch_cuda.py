"""A checkpoint on a GPU: its own backbone in torch, between the Triton kernels."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from edgevid.errors import DeviceError
from edgevid.kernels.gpu.heads import create_head_program
from edgevid.models.network import Network
from edgevid.runtime.check import reference_logits, relative_error
from edgevid.runtime.cuda.driver import Action, Device, capture_or_fall_back
from edgevid.runtime.cuda.step import BackboneBinding
from edgevid.runtime.engines.cuda import CudaEngine
from edgevid.runtime.engines.torch import TorchEngine

TORCH_DEVICE = "cuda:0"
BATCH_SIZES = (1, 2, 4, 8, 16, 32, 64)
JETSON_BATCH_SIZES = (1, 2, 4, 8)


@contextlib.contextmanager
def disable_tf32() -> Iterator[None]:
    """Turn TF32 off, which torch's convolutions use by default, then restore the app's choice."""
    backends: Any = torch.backends
    owners = [backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul]
    previous = [owner.fp32_precision for owner in owners]
    for owner in owners:
        owner.fp32_precision = "ieee"
    try:
        yield
    finally:
        for owner, precision in zip(owners, previous, strict=True):
            owner.fp32_precision = precision


@contextlib.contextmanager
def _as_device_error() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise DeviceError(f"torch failed on the GPU ({cause}).") from error


class TorchBackbone:
    identity = str(torch.__version__)

    @_as_device_error()
    def __init__(self, gpu: Device, network: Network, half: bool = False) -> None:
        if not torch.cuda.is_available():
            raise DeviceError(
                f"torch {torch.__version__} cannot use this GPU. Export the checkpoint, and run "
                "the bundle, or install a torch built for this driver."
            )
        self.batch_sizes: tuple[int, ...] = JETSON_BATCH_SIZES if gpu.integrated else BATCH_SIZES
        self._precision = contextlib.nullcontext if half else disable_tf32
        self._branch = network.spec.branch
        self._stream = torch.cuda.ExternalStream(gpu.stream, TORCH_DEVICE)
        self._tensor_format: dict[str, Any] = {
            "dtype": torch.float16 if half else torch.float32,
            "memory_format": torch.channels_last,
        }
        self._network = copy.deepcopy(network).to(TORCH_DEVICE, **self._tensor_format)
        self.embed = self._network.embed
        self._memory_pool = torch.cuda.graph_pool_handle()  # the graphs never run concurrently
        # Failed ones too: destroying a graph frees cuBLAS's workspace, which the others address.
        self._graphs: list[torch.cuda.CUDAGraph] = []

    @_as_device_error()
    def bind(self, size: int) -> BackboneBinding:
        preprocess = self._branch.preprocess
        where: dict[str, Any] = {"dtype": torch.float32, "device": TORCH_DEVICE}
        with torch.inference_mode(False):  # the caller's mode must not stick to the buffers
            frames = torch.zeros(size, len(preprocess.mean), *preprocess.size, **where)
            embeddings = torch.zeros(size, self._branch.head.width, **where)
        torch.cuda.current_stream(TORCH_DEVICE).synchronize()

        @_as_device_error()
        def enqueue() -> None:
            plain = torch.autocast("cuda", enabled=False)
            with torch.cuda.stream(self._stream), torch.no_grad(), plain, self._precision():
                embeddings.copy_(self.embed(frames.to(**self._tensor_format)))

        return BackboneBinding(frames.data_ptr(), embeddings.data_ptr(), enqueue)

    def capture(self, enqueue: Action) -> Action:
        """Capture through torch, so that it reserves the memory which the captured layers use."""

        @_as_device_error()
        def create_graph() -> Action:
            # torch.cuda.graph would synchronize the device, and break other threads' captures.
            torch.cuda.empty_cache()  # the warm-up's activations, which the graph cannot reuse
            self._graphs.append(graph := torch.cuda.CUDAGraph())
            # A failed capture can leave its pool recording, so the pool is kept only on success.
            pool, self._memory_pool = self._memory_pool, torch.cuda.graph_pool_handle()
            with torch.cuda.stream(self._stream):
                graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    enqueue()
                finally:
                    graph.capture_end()
            self._memory_pool = pool

            def replay() -> None:
                with torch.cuda.stream(self._stream):
                    graph.replay()

            return replay

        return capture_or_fall_back(create_graph, enqueue)

    def close(self) -> None:
        self._graphs.clear()
        self._network.to("meta")


class TorchCudaEngine(CudaEngine):
    """Always fp32, since only `export` measures what less would cost."""

    name = "torch"
    precision = "fp32"
    identity = TorchBackbone.identity

    def __init__(self, gpu: Device, reference: TorchEngine) -> None:
        network, spec = reference.network, reference.spec
        weights = network.head.kernel_weights()
        head = create_head_program(spec.branch.head, spec.frames, spec.classes, weights, half=False)
        super().__init__(
            gpu, spec, lambda: TorchBackbone(gpu, network), head, lambda: reference.head
        )
        # A checkpoint has no reference outputs, so the CPU gives some.
        preprocess = spec.branch.preprocess
        shape = 2, *preprocess.size, len(preprocess.mean)
        pictures = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
        logits = (reference_logits(engine, pictures, spec.frames) for engine in (self, reference))
        if (error := relative_error(*logits)) > 1e-3:
            raise DeviceError(f"{gpu.name} gives results {error:.2g} from the CPU's.")
