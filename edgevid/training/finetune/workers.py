"""Run a job on many clips in worker processes."""

import multiprocessing
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset

from edgevid.datasets import Clip, readable
from edgevid.errors import Error, VideoError
from edgevid.progress import track
from edgevid.runtime.threads import usable_cores

T = TypeVar("T")
_MOST_WORKERS = 8


def default_workers(device: torch.device) -> int:
    """A CPU that also runs the backbone has little to spare, and needs little."""
    cores = usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return max(min(cores - 1 if device.type == "cuda" else cores // 8, _MOST_WORKERS), 0)


def load(items: Dataset[T], keys: Iterable[int], workers: int) -> Generator[T, None, None]:
    """In order, with two items a worker loaded ahead."""
    if workers and multiprocessing.get_all_start_methods()[0] == "forkserver":
        # That is Linux's default from Python 3.14. Without this, every worker of every loader
        # spends seconds importing torch and holds its own copy.
        multiprocessing.set_forkserver_preload(["__main__", __name__])
    # Its own generator: the loader would otherwise draw from the one that picks a TRN's tuples.
    loader = DataLoader(
        items,
        batch_size=None,
        sampler=keys,
        num_workers=workers,
        collate_fn=_as_it_is,
        generator=torch.Generator(),
    )
    yield from loader


def each_clip(
    job: Callable[[Clip], T], clips: Sequence[Clip], workers: int
) -> Iterator[T | VideoError]:
    """Each clip's result, or why it would not decode."""
    for result in load(_Job(job, clips), range(len(clips)), min(workers, len(clips) // 8)):
        if isinstance(result, Error) and not isinstance(result, VideoError):
            raise result
        yield result


def for_each(
    job: Callable[[Clip], T], clips: Sequence[Clip], workers: int, title: str = ""
) -> Iterator[tuple[Clip, T]]:
    """As `readable`, in workers. Progress is shown if it has a `title`."""
    results = iter(track(each_clip(job, clips, workers), title, len(clips) * bool(title)))

    def following(_: Clip) -> T:
        if isinstance(result := next(results), VideoError):
            raise result
        return result

    yield from readable(clips, following)
    next(results, None)  # which ends the workers and the display


def _as_it_is(item: Any) -> Any:
    return item


class _Job(Dataset[T | Error], Generic[T]):
    """Returns its errors: one raised in a worker would come back with its traceback as text."""

    def __init__(self, job: Callable[[Clip], T], clips: Sequence[Clip]) -> None:
        self._job, self._clips = job, clips

    def __getitem__(self, index: int) -> T | Error:
        try:
            return self._job(self._clips[index])
        except Error as error:
            return error
