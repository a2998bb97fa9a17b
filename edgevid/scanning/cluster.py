"""A Ray cluster as a scan's workers. The model travels to them; the recordings must be there."""

import contextlib
import logging
import os
import socket
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from edgevid.errors import Error, UsageError
from edgevid.files import atomic, cache_dir
from edgevid.scanning.pieces import Answer, Setup, Task, work

log = logging.getLogger(__name__)

_CONNECT_S = 5
_RECOUNT_S = 1.0
_GPU_SHARE = 0.25  # of a GPU for each worker, where one is asked for by name


class Cluster:
    """Uses the app's own connection to Ray where it has one, and leaves that open."""

    def __init__(self, setup: Setup, address: str, model_digest: str) -> None:
        if address != "auto":
            with _joining(address):
                _knock(address)
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        import ray

        self._ray: Any = ray
        self._connected_here = not ray.is_initialized()
        if self._connected_here:
            with _joining(address):
                ray.init(address, log_to_driver=False, logging_level="error")
        self._address, self._threads = address, setup.threads
        self._tickets: dict[Any, int] = {}
        self._counted, self._slots = -_RECOUNT_S, 0
        gpus = _GPU_SHARE if setup.device in ("cuda", "jetson") else 0
        needs = {"num_cpus": setup.threads, "num_gpus": gpus}
        self._work = ray.remote(**needs, max_calls=0, max_retries=0)(_work_there)
        try:
            self._require_a_node(gpus)
            path = Path(setup.model)
            self._shared = setup, f"{model_digest}{path.suffix}", [ray.put(path.read_bytes())]
        except BaseException:
            self.close()
            raise

    @property
    def slots(self) -> int:
        """Twice the workers, so that none waits for a task and an autoscaler sees the demand."""
        if time.monotonic() - self._counted >= _RECOUNT_S:  # nodes come and go
            workers = sum(int(node.get("CPU", 0)) // self._threads for node in self._nodes())
            self._counted, self._slots = time.monotonic(), 2 * max(workers, 1)
        return self._slots

    def submit(self, ticket: int, task: Task) -> None:
        self._tickets[self._work.remote(*self._shared, task)] = ticket

    def collect(self) -> tuple[int, Answer | None]:
        ray = self._ray
        while not (ready := ray.wait(list(self._tickets), timeout=1)[0]):
            pass  # so that signals are heard
        ticket = self._tickets.pop(ready[0])
        try:
            return ticket, ray.get(ready[0])
        except ray.exceptions.RayTaskError as error:  # `work` raises nothing, so it never began
            cause = str(error).strip().splitlines()[-1]
            return ticket, UsageError(
                f"A Ray worker cannot run edgevid ({cause}). Install this version on every node."
            )
        except ray.exceptions.RayError:
            return ticket, None

    def close(self) -> None:
        if self._connected_here:
            self._ray.shutdown()  # which ends this job's tasks
            return
        for reference in self._tickets:
            self._ray.cancel(reference, force=True)

    def _nodes(self) -> list[dict[str, float]]:
        return [node["Resources"] for node in self._ray.nodes() if node["Alive"]]

    def _require_a_node(self, gpus: float) -> None:
        """Ray would keep a task that fits no node waiting for ever."""
        if not (nodes := [node for node in self._nodes() if node.get("CPU")]):
            log.warning("The Ray cluster at %s has no workers yet. Waiting.", self._address)
        elif not (cores := [node["CPU"] for node in nodes if node.get("GPU", 0) >= gpus]):
            raise UsageError(f"The Ray cluster at {self._address} has no GPU. Use --device cpu.")
        elif max(cores) < self._threads:
            raise UsageError(
                f"No node of the Ray cluster at {self._address} has {self._threads} cores. "
                f"Give --threads {int(max(cores))} or fewer."
            )


@contextlib.contextmanager
def _joining(address: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, RuntimeError) as error:
        cause = getattr(error, "strerror", None) or str(error).partition(". ")[0]
        raise UsageError(
            f"Cannot join a Ray cluster at {address} ({cause}). Give the address that "
            "`ray start --head` printed, and have the cluster's token on this machine."
        ) from error


def _knock(address: str) -> None:
    """Ray itself would go on trying a wrong address for minutes."""
    place = urlsplit(address if "://" in address else f"//{address}")
    if not (place.hostname and place.port):
        raise ValueError("it is neither HOST:PORT nor auto")
    socket.create_connection((place.hostname, place.port), _CONNECT_S).close()


def _work_there(setup: Setup, name: str, model: list[Any], task: Task) -> Answer:
    """The model's bytes are in a list, which keeps Ray from fetching them for every task."""
    import ray

    if not (path := cache_dir() / "models" / name).exists():
        try:
            with atomic(path) as scratch:
                scratch.write_bytes(ray.get(model[0]))
        except Error as error:
            return error
    return work(setup._replace(model=str(path)), task)
