"""Processes on this machine that take one task at a time.

Each has a pipe of its own, so one that dies takes only its own task with it. An executor would
fail them all, and could not say which file was the cause.
"""

import contextlib
import multiprocessing
import signal
import sys
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Protocol

from edgevid.errors import UsageError
from edgevid.scanning.pieces import Answer, Setup, Task, work

_DYING_S = 5
_MOST = 60 if sys.platform == "win32" else 1024  # pipes that `wait` takes


class Workers(Protocol):
    @property
    def slots(self) -> int:
        """How many tasks to have out at once."""

    def submit(self, ticket: int, task: Task) -> None: ...

    def collect(self) -> tuple[int, Answer | None]:
        """Wait for a task's answer, which is None if its worker died."""

    def close(self) -> None: ...


class Processes:
    def __init__(self, setup: Setup, count: int) -> None:
        self.slots, self._setup = min(count, _MOST), setup
        self._processes: dict[Connection, BaseProcess] = {}
        self._busy: dict[Connection, int] = {}

    def submit(self, ticket: int, task: Task) -> None:
        pipe = next((p for p in self._processes if p not in self._busy), None) or self._start()
        self._busy[pipe] = ticket
        with contextlib.suppress(OSError):  # `collect` will find it dead
            pipe.send(task)

    def collect(self) -> tuple[int, Answer | None]:
        ready = wait(list(self._busy))
        pipe = next(pipe for pipe in self._busy if pipe in ready)
        ticket = self._busy.pop(pipe)
        try:
            return ticket, pipe.recv()
        except (EOFError, OSError):
            (process := self._processes[pipe]).join(_DYING_S)
            self._end(pipe)
        if process.exitcode == 1:  # Python's own error, which `work` never lets a file cause
            return ticket, UsageError(
                "A worker could not start; its error is above. In a script, call scan under "
                '`if __name__ == "__main__":`.'
            )
        return ticket, None

    def close(self) -> None:
        for pipe in list(self._processes):
            self._end(pipe)

    def _start(self) -> Connection:
        context = multiprocessing.get_context("spawn")  # a fork would copy an engine's threads dead
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(self._setup, theirs), daemon=True)
        process.start()
        theirs.close()
        self._processes[ours] = process
        return ours

    def _end(self, pipe: Connection) -> None:
        process = self._processes.pop(pipe)
        process.kill()
        process.join()
        pipe.close()


def _serve(setup: Setup, pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the scan, which then ends us
    with contextlib.suppress(EOFError, OSError):
        while True:
            pipe.send(work(setup, pipe.recv()))
