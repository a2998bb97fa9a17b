"""Workers that are killed in the middle of a piece: once, and always on a file named poison."""

import itertools
import os
import signal
from pathlib import Path

from edgevid.scanning import cluster, pieces, workers

_serve, _work_there = workers._serve, cluster._work_there


def work(setup, task):
    marker = Path(task.path).with_suffix(".killed")
    if "poison" in marker.name:
        os.kill(os.getpid(), signal.SIGKILL)
    if task.piece and 0 < task.piece.part.start < 90 and not marker.exists():
        steps, step = itertools.count(), pieces.step_feature_queues

        def last_steps(*arguments):
            if next(steps) == 100:
                marker.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return step(*arguments)

        pieces.step_feature_queues = last_steps
    return pieces.work(setup, task)


def serve(*arguments):
    workers.work = work
    _serve(*arguments)


def work_there(*arguments):
    cluster.work = work
    return _work_there(*arguments)
