"""The processes that `torchrun` started for one run, or this process alone."""

import contextlib
import datetime
import os
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from edgevid.errors import DeviceError, Error, require_choice
from edgevid.progress import track

T = TypeVar("T")
DEVICES = ("auto", "cpu", "cuda")
_PATIENCE = datetime.timedelta(days=1)  # the others wait while the first rank fits the head


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    index: int = 0
    count: int = 1

    @property
    def leads(self) -> bool:
        return self.index == 0

    def share(self, items: Sequence[T]) -> Sequence[T]:
        return items[self.index :: self.count]

    def gather(self, own: Sequence[T]) -> list[T]:
        """The results for each rank's `share`, in the order of the whole."""
        if self.count == 1:
            return list(own)
        parts: list[Any] = [None] * self.count
        distributed.all_gather_object(parts, own)
        return [parts[i % self.count][i // self.count] for i in range(sum(map(len, parts)))]

    def sum(self, tensor: Tensor) -> Tensor:
        """Over all ranks. Gradients flow through it."""
        return tensor if self.count == 1 else _Sum.apply(tensor)

    def once(self, job: Callable[[], T]) -> T:
        """Run `job` on the first rank, with the others at hand for `share_out`.

        All get its result, or raise its error.
        """
        if self.count == 1:
            return job()
        if self.leads:
            token = _helpers.set(self)
            try:
                outcome: Any = job()
            except Error as error:
                outcome = error
            finally:
                _helpers.reset(token)
            _broadcast(outcome)
        else:
            while isinstance(outcome := _broadcast(None), _Request):
                outcome.serve(self)
        if isinstance(outcome, Error):
            raise outcome
        return outcome


_helpers: ContextVar[Ranks | None] = ContextVar("helpers", default=None)


@dataclass(frozen=True)
class _Request:
    job: Callable[[Any], object]
    items: Sequence[Any]

    def serve(self, ranks: Ranks) -> None:
        own = ranks.share(self.items)
        for item in track(own, "This rank's share", len(own) * ranks.leads):
            with contextlib.suppress(Error):  # the first rank meets it again, and reports it
                self.job(item)
        distributed.barrier()


def share_out(job: Callable[[T], object], items: Sequence[T]) -> None:
    """Within `Ranks.once`, have all ranks fill a cache with `job`. Elsewhere, do nothing."""
    if ranks := _helpers.get():
        _broadcast(request := _Request(job, items))
        request.serve(ranks)


def _broadcast(value: Any) -> Any:
    distributed.broadcast_object_list(box := [value])
    return box[0]


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, tensor: Tensor) -> Tensor:
        distributed.all_reduce(total := tensor.clone(memory_format=torch.contiguous_format))
        return total

    @staticmethod
    def backward(_: Any, gradient: Tensor) -> Tensor:
        return _Sum.apply(gradient)


@contextlib.contextmanager
def joined(device: str) -> Iterator[Ranks]:
    """Join the other processes, if the environment names any. Each takes its own GPU."""
    require_choice("The device to train on", device, DEVICES)
    local, count = int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    gpus = torch.cuda.device_count() if device != "cpu" and torch.cuda.is_available() else 0
    if (gpus or device == "cuda") and local >= gpus:
        raise DeviceError(
            f"Training needs {local + 1} CUDA device(s) here, and torch finds {gpus}. "
            "Start one process a GPU, or use --device cpu."
        )
    chosen = torch.device("cuda", local) if gpus else torch.device("cpu")
    if gpus:
        torch.cuda.set_device(chosen)
    if count == 1 or "RANK" not in os.environ:
        yield Ranks(chosen)
        return
    with contextlib.ExitStack() as stack:
        if not distributed.is_initialized():
            distributed.init_process_group("nccl" if gpus else "gloo", timeout=_PATIENCE)
            stack.callback(distributed.destroy_process_group)
        yield Ranks(chosen, distributed.get_rank(), distributed.get_world_size())
