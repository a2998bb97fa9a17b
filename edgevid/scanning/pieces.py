"""A worker's side of a scan: cut a recording into pieces, and score one.

A piece starts at the first key frame of a period, where a stream drops all that it reuses, and on
the grid of the whole file. One window later its predictions are those of a single pass. The piece
before it runs on to that key frame, so each join has a prediction from both sides to compare.
"""

import contextlib
import copy
import functools
import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgevid.errors import Error, VideoError
from edgevid.inputs import create_modalities
from edgevid.runtime import Camera, Model, load
from edgevid.runtime.feature_queue import FeatureQueue, step_feature_queues
from edgevid.runtime.feeds import FileFeed
from edgevid.runtime.frame_sampler import FrameSampler, create_grid
from edgevid.video.file import VideoFile
from edgevid.video.frame import Part
from edgevid.video.sampling import PERIOD_S, Grid, period_of
from edgevid.video.seeking import Index

MIN_PIECE_S = 2 * PERIOD_S
MAX_PIECE_S = 20 * PERIOD_S
_MIN_WINDOWS = 10  # in a piece, one of which is computed twice
_MAX_WARNINGS = 20


class Setup(NamedTuple):
    model: str  # a path on the worker's machine
    device: str
    threads: int
    exact: bool
    rate: float | None
    fps: float | None
    event_labels: tuple[tuple[str, ...], ...]  # of each tuned output; they change `event_scores`


class Piece(NamedTuple):
    part: Part
    grid: Grid  # as the frames before the part leave it


class Task(NamedTuple):
    path: str
    pieces: int = 0  # how many to aim for, if the file is long; 0 scores it whole
    piece: Piece | None = None


@dataclass
class Scores:
    """One row a prediction. After an error, those that came before it."""

    times: NDArray[np.float64] = field(default_factory=lambda: np.zeros(0))
    ready: NDArray[np.bool_] = field(default_factory=lambda: np.zeros(0, bool))
    restarts: NDArray[np.bool_] = field(default_factory=lambda: np.zeros(0, bool))
    values: NDArray[np.float32] = field(default_factory=lambda: np.zeros((0, 0), np.float32))
    error: str | None = None
    warnings: list[str] = field(default_factory=list)


Answer = list[Piece] | Scores | Error  # the last is a fault of the model or device, not the file


def work(setup: Setup, task: Task) -> Answer:
    try:
        model = _model(setup)
    except Error as error:
        return error
    try:
        if task.pieces and (pieces := _cut(model, setup, task)):
            return pieces
        with _warnings() as heard:
            scores = _score(model, setup, task)
        scores.warnings = list(heard)
    except Exception as error:  # which must not end the rest of the archive
        return Scores(error=f"{task.path} failed with {type(error).__name__}: {error}")
    return scores


@functools.lru_cache(maxsize=1)
def _model(setup: Setup) -> Model:
    model = load(setup.model, setup.device, setup.threads, setup.exact)
    pairs = zip(model.spec.outputs, setup.event_labels, strict=True)
    outputs = tuple(replace(output, event_labels=labels) for output, labels in pairs)
    model.spec = replace(model.spec, outputs=outputs)
    return model


def _cut(model: Model, setup: Setup, task: Task) -> list[Piece]:
    """No pieces for a file that is short, or that cannot be read from its middle."""
    shortest = max(MIN_PIECE_S, _MIN_WINDOWS * model.window)
    if any(modality.needs_every_frame for modality in create_modalities(model.spec)):
        return []
    try:
        with VideoFile(task.path, 1, setup.fps) as video:
            seconds = (video.container.duration or 0) / 1e6
            length = max(min(seconds / task.pieces, MAX_PIECE_S), shortest)
            if seconds < 1.5 * length or not (index := Index(video)).can_start_anywhere:
                return []
            periods, grid = round(length / PERIOD_S), create_grid(model.spec, setup.rate)
            starts, joins = _starts(index.times, grid, periods, index.times[-1] - length / 3)
            ends = [*joins, math.inf]
            return [
                Piece(index.part(place, end), before)
                for (place, before), end in zip(starts, ends, strict=False)
            ]
    except VideoError:  # which the whole pass will report, after what can be read
        return []


def _starts(
    times: NDArray[np.float64], grid: Grid, periods: int, latest: float
) -> tuple[list[tuple[int, Grid]], list[float]]:
    """Each piece's first frame with the grid before it, and the time of each join."""
    starts, joins = [(0, copy.copy(grid))], []
    piece, joins_at = 0, None
    for place, time in enumerate(map(float, times)):
        if grid.due(time):
            if joins_at is not None and time >= joins_at:
                joins.append(time)
                joins_at = None
            elif joins_at is None and period_of(time) // periods > piece and time < latest:
                starts.append((place, copy.copy(grid)))
                joins_at = time + grid.window
            piece = period_of(time) // periods
        grid.advance(time)
    return starts, joins


def _score(model: Model, setup: Setup, task: Task) -> Scores:
    part, grid = task.piece or (None, create_grid(model.spec, setup.rate))
    camera = Camera(task.path, fps=setup.fps)
    sampler = FrameSampler(copy.copy(grid), create_modalities(model.spec), camera.name)
    feed = FileFeed(camera, sampler, setup.threads, part=part)
    rows: list[tuple[float, bool, bool]] = []
    values, error = bytearray(), None
    with contextlib.closing(FeatureQueue(model.spec, model.engine, setup.rate)) as queue:
        try:
            for frame in iter(feed.take, None):
                frame = frame if rows else frame._replace(restarts=True, point_count=1)
                (prediction,) = step_feature_queues([(queue, frame)])
                rows.append((frame.time, prediction.ready, frame.restarts))
                own = prediction.event_scores
                for output in own.values() if isinstance(own, dict) else [own]:
                    values += np.asarray(output, np.float32).tobytes()
        except VideoError as fault:
            error = str(fault)
        finally:
            feed.stop()
    times, ready, restarts = np.array(rows, np.float64).reshape(-1, 3).T
    table = np.frombuffer(values, np.float32).reshape(-1, model.spec.classes)
    return Scores(times.copy(), ready > 0, restarts > 0, table, error)


@contextlib.contextmanager
def _warnings() -> Iterator[dict[str, None]]:
    """What `run` would log, such as that a recording is black, which explains a lack of events."""
    heard: dict[str, None] = {}

    class Listener(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if len(heard) < _MAX_WARNINGS:
                heard[record.getMessage()] = None

    logger, listener = logging.getLogger("edgevid"), Listener(logging.WARNING)
    logger.addHandler(listener)
    try:
        yield heard
    finally:
        logger.removeHandler(listener)
