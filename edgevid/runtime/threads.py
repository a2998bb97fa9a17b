"""Two ways to use more cores.

Neither uses an executor, which takes no more work once an app's main thread has returned and none
at all after a fork.
"""

import math
import os
import queue
import threading
from collections.abc import Callable, Generator, Sequence
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")
_QUOTA = Path("/sys/fs/cgroup/cpu.max")


def usable_cores() -> int:
    """What `threads=None` stands for. A container may be given less than the cores it sees."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    try:
        quota, period = map(int, _QUOTA.read_bytes().split())
    except (OSError, ValueError):  # no such file, or "max"
        return cores or 1
    return min(cores or 1, math.ceil(quota / period))


def side_by_side(function: Callable[[T], R], items: Sequence[T], threads: int) -> list[R]:
    """`function` of each item. Even after an error, no call is still running when this ends."""
    results: dict[int, R] = {}
    errors: list[BaseException] = []
    turns = enumerate(items)

    def work(done: threading.Event) -> None:
        try:
            for index, item in turns:
                results[index] = function(item)
        except BaseException as error:
            errors.append(error)
        done.set()

    others: list[tuple[threading.Thread, threading.Event]] = []
    try:
        for _ in range(min(threads, len(items)) - 1):
            done = threading.Event()
            thread = threading.Thread(target=work, args=[done], name="edgevid step", daemon=True)
            thread.start()
            others.append((thread, done))
        work(threading.Event())
    finally:
        for thread, done in others:
            # Ctrl-C must wait too: a process that exits with a thread in a kernel aborts.
            while not done.is_set():
                try:
                    done.wait()
                except BaseException as error:
                    errors.append(error)
            thread.join()
    if errors:
        raise errors.pop(0)
    return [results[index] for index in range(len(items))]


def ahead(items: Generator[T, None, None], name: str) -> Generator[T, None, None]:
    """The same items and then the same error, made up to two early by a thread of their own."""
    made: queue.SimpleQueue[tuple[T] | BaseException] = queue.SimpleQueue()
    go_on: queue.SimpleQueue[bool] = queue.SimpleQueue()

    def make() -> None:
        try:
            while go_on.get():
                made.put((next(items),))
        except BaseException as error:
            made.put(error)
        finally:
            items.close()

    thread = threading.Thread(target=make, name=name, daemon=True)
    thread.start()
    try:
        go_on.put(True)
        go_on.put(True)
        while isinstance(result := made.get(), tuple):
            yield result[0]
            go_on.put(True)
        if not isinstance(result, StopIteration):
            raise result
    finally:
        go_on.put(False)
        if thread is not threading.current_thread():  # where the garbage collector may call this
            thread.join()
