"""Hand an archive's files and pieces to workers, and write each file's result when it is whole."""

import contextlib
import hashlib
import itertools
import logging
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from edgevid.bundle import ModelSpec
from edgevid.bundle.schema import serialize
from edgevid.errors import Error, UsageError, require_extra, require_range
from edgevid.files import PathLike, digest
from edgevid.progress import track
from edgevid.runtime import Camera, load
from edgevid.runtime.frame_sampler import get_interleave_count
from edgevid.runtime.threads import usable_cores
from edgevid.scanning.archive import Result, Results, recordings_in
from edgevid.scanning.cluster import Cluster
from edgevid.scanning.joining import Joiner
from edgevid.scanning.pieces import Answer, Scores, Setup, Task
from edgevid.scanning.workers import Processes, Workers

log = logging.getLogger(__name__)

ATTEMPTS = 3  # at a task whose worker dies
_PIECES_A_SLOT = 4  # over the whole archive, so that the workers finish together
_GPU_WORKERS = 4  # each has an engine of its own in the GPU's memory


def scan(
    model: PathLike,
    paths: PathLike | Sequence[PathLike],
    output: PathLike,
    *,
    workers: int | None = None,
    ray: str | None = None,
    rate: float | None = None,
    fps: float | None = None,
    exact: bool = False,
    device: str = "auto",
    threads: int = 1,
    tune: Callable[[ModelSpec], ModelSpec] = lambda spec: spec,
) -> list[Result]:
    """The events of each video in `paths`, which are also written to a file each in `output`.

    Files whose results are there already are left out of the work, and one that is bad has an
    `error`. `ray` is a cluster's address. `tune` may change the model's thresholds. The workers
    import the app's main module, which therefore needs `if __name__ == "__main__":`.
    """
    if ray is not None:
        require_extra("Scanning on a cluster", "ray", ["ray"])
        if workers is not None:
            raise UsageError("A Ray cluster has its own number of workers. Leave out --workers.")
    require_range("workers", 1 if workers is None else workers, 1, 1024)
    videos = recordings_in([paths] if isinstance(paths, str | os.PathLike) else paths)
    if not videos:
        raise UsageError("There is nothing to scan. Give at least one file or folder.")
    Camera(videos[0], fps=fps)  # checks the rate
    with load(model, "cpu" if ray else device, threads, exact) as loaded:
        spec, on_cpu = tune(loaded.spec), loaded.engine.device == "cpu"
    model_digest = hashlib.sha256(Path(model).read_bytes()).hexdigest()
    settings = digest(model_digest, serialize(spec), exact, get_interleave_count(spec, rate), fps)
    results = Results(Path(output), settings)
    found = {video: results.earlier(video) for video in videos}
    if missing := [video for video, result in found.items() if result is None]:
        event_labels = tuple(o.event_labels for o in spec.outputs)
        setup = Setup(str(Path(model).absolute()), device, threads, exact, rate, fps, event_labels)
        count = max(usable_cores() // threads, 1)
        count = workers or (count if on_cpu else min(count, _GPU_WORKERS))
        pool = Processes(setup, count) if ray is None else Cluster(setup, ray, model_digest)
        with contextlib.closing(pool):
            finished = _Scan(spec, pool, results, missing).run()
            found |= track(finished, "Scanning", len(missing))
    return [result for result in found.values() if result]


@dataclass(eq=False)
class _File:
    path: Path
    stamp: str  # taken first, so that a file which grows meanwhile is scanned again
    joiner: Joiner | None  # None once it is given up for another attempt, or is done


@dataclass
class _Job:
    file: _File
    task: Task
    number: int = 0
    attempts: int = 0


class _Scan:
    def __init__(
        self, spec: ModelSpec, workers: Workers, results: Results, videos: Sequence[Path]
    ) -> None:
        self._spec, self._workers, self._results = spec, workers, results
        self._unopened = deque(videos)
        self._jobs: deque[_Job] = deque()  # of open files, which go first, so that few are open
        self._out: dict[int, _Job] = {}
        self._tickets = itertools.count()

    def run(self) -> Iterator[tuple[Path, Result]]:
        self._hand_out()
        while self._out:
            ticket, answer = self._workers.collect()
            job = self._out.pop(ticket)
            whole = self._take(job, answer)
            self._hand_out()
            if whole:
                yield job.file.path, self._finish(job.file, whole)

    def _hand_out(self) -> None:
        while len(self._out) < (slots := self._workers.slots) and (self._jobs or self._unopened):
            if self._jobs:
                job = self._jobs.popleft()
            else:
                pieces = -(-_PIECES_A_SLOT * slots // len(self._unopened))
                job = self._open(self._unopened.popleft(), pieces if slots > 1 else 0)
            if job.file.joiner:
                self._out[ticket := next(self._tickets)] = job
                self._workers.submit(ticket, job.task)

    def _open(self, path: Path, pieces: int) -> _Job:
        file = _File(path, self._results.stamp(path), Joiner(self._spec, str(path), 1))
        return _Job(file, Task(str(path.absolute()), pieces))

    def _take(self, job: _Job, answer: Answer | None) -> Joiner | None:
        """The file's joiner, if it now has everything."""
        file = job.file
        if isinstance(answer, Error):
            raise answer
        if file.joiner is None:
            return None
        if answer is None:
            job.attempts += 1
            if job.attempts < ATTEMPTS:
                log.warning("A worker died on %s. Trying again.", file.path)
                self._jobs.appendleft(job)
                return None
            answer = Scores(error=f"{file.path} ended its worker {ATTEMPTS} times. Check it plays.")
        if isinstance(answer, list):
            file.joiner = Joiner(self._spec, str(file.path), len(answer))
            tasks = (Task(job.task.path, piece=piece) for piece in answer)
            self._jobs += (_Job(file, task, number) for number, task in enumerate(tasks))
        elif not file.joiner.add(job.number, answer):
            log.info("%s cannot be scanned in pieces, so one worker reads it all.", file.path)
            file.joiner = None
            self._jobs.appendleft(self._open(file.path, 0))
        elif file.joiner.done:
            return file.joiner
        return None

    def _finish(self, file: _File, joiner: Joiner) -> Result:
        events, warnings = [event.as_dict() for event in joiner.events], list(joiner.warnings)
        result = Result(str(file.path), joiner.seconds, events, warnings, joiner.error, file.stamp)
        self._results.write(file.path, result)
        for warning in warnings:
            log.warning("%s", warning)
        if result.error:
            log.error("%s", result.error)
        return result
