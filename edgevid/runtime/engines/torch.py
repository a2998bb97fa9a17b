"""The reference engine: a checkpoint's own torch modules."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from edgevid.kernels import Preprocessor
from edgevid.models.checkpoint import load_checkpoint
from edgevid.models.network import Network
from edgevid.runtime.engines.base import Floats
from edgevid.runtime.engines.host import HostEngine, PlainHead


class _ThreadLimit:
    """torch's thread count belongs to the whole app, so it is changed only during a call."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._active_count = self._app_thread_count = 0

    @contextlib.contextmanager
    def apply(self, thread_count: int) -> Iterator[None]:
        with self._lock:
            if not self._active_count:
                self._app_thread_count = torch.get_num_threads()
            self._active_count += 1
            torch.set_num_threads(thread_count)
        try:
            yield
        finally:
            with self._lock:
                self._active_count -= 1
                torch.set_num_threads(self._app_thread_count)


_thread_limit = _ThreadLimit()


def _wrap_for_arrays(
    function: Callable[[torch.Tensor], torch.Tensor], threads: int | None
) -> Callable[[Floats], Floats]:
    def call(array: Floats) -> Floats:
        limit = _thread_limit.apply(threads) if threads else contextlib.nullcontext()
        with torch.inference_mode(), limit:
            return function(torch.from_numpy(array)).numpy()

    return call


class TorchEngine(HostEngine):
    name = "torch"
    precision = "fp32"
    identity = str(torch.__version__)

    def __init__(self, model: Network | Path, threads: int | None = None) -> None:
        network = load_checkpoint(model) if isinstance(model, Path) else model
        self.network = network
        self.spec = network.spec
        branch = network.spec.branch
        head = PlainHead(_wrap_for_arrays(network.head.combine, threads), branch.head.width)
        super().__init__(
            Preprocessor(branch.preprocess), _wrap_for_arrays(network.embed, threads), head
        )
