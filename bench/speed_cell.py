"""One model on one source: CPU time, work reused and accuracy, for edgevid and the tuned peer."""

import dataclasses
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from sources import SECONDS, Source
from tuned import Deployed, key_frames

import edgevid
from edgevid.bundle import ModelSpec, Output
from edgevid.export.budget import Cost, compare
from edgevid.models.network import Network
from edgevid.runtime.events import Event, Tracker
from edgevid.runtime.prediction import make_prediction

PUSHED_FPS = 30
CLEAR_EVENT = 0.2  # by how much an event's peak passes its threshold, to count as clear


class Pass(NamedTuple):
    cpu_s: list[float]  # from each prediction to the next
    embeddings: np.ndarray
    logits: np.ndarray


class Side(NamedTuple):
    ms: float  # of CPU time for a second of video
    worst_ms: float  # for one prediction, with the decoding before it
    cost: Cost  # with the trained head
    probe: Cost  # with a head whose label is sure to change
    events_wrong: int  # clear events lost or added, with both heads


class Cell(NamedTuple):
    ours: Side
    peer: Side
    frozen: Cost  # of never computing again, with the probe: this must break the budget
    events: int
    reused: float


class _Spy:
    """A head that notes each embedding."""

    def __init__(self, head: object) -> None:
        self.slot_size, self.predict, self._head = head.slot_size, head.predict, head

    def project(self, ring: np.ndarray, slot: int, embedding: np.ndarray) -> None:
        self.embedding = embedding
        self._head.project(ring, slot, embedding)


def _timed(results: Iterator[tuple[np.ndarray, np.ndarray]]) -> Pass:
    marks, found = [time.process_time()], []
    for result in results:
        marks.append(time.process_time())
        found.append(result)
    marks[-1] = time.process_time()
    return Pass(np.diff(marks).tolist(), *map(np.array, zip(*found, strict=True)))


def _ours(model: edgevid.Model, source: Source, pushed: list[np.ndarray]) -> tuple[Pass, float]:
    engine, states = model.engine, []
    head, new_state = engine.head, engine.new_state
    engine.head = spy = _Spy(head)
    engine.new_state = lambda slots: states.append(new_state(slots)) or states[-1]

    def pushes() -> Iterator[edgevid.Prediction]:
        # Every frame is pushed, but only key frames are held: nothing reads the others' pixels.
        stream, taken = model.stream("bgr"), 0
        for index in range(SECONDS * PUSHED_FPS):
            if prediction := stream.push(pushed[min(taken, len(pushed) - 1)], index / PUSHED_FPS):
                taken += 1
                yield prediction

    predictions = pushes() if source.pushed else model.watch(source.path)
    result = _timed((spy.embedding, prediction.logits) for prediction in predictions)
    engine.head, engine.new_state = head, new_state
    return result, 1 - states[0].work / len(result.logits)


def _windows(embeddings: np.ndarray, frames: int) -> np.ndarray:
    return embeddings[(np.arange(len(embeddings))[:, None] - np.arange(frames)[::-1]).clip(0)]


def _probe(exact: np.ndarray, frames: int) -> Callable[[np.ndarray], np.ndarray]:
    """An average head on the direction in which this video's windows differ most.

    Its label is one on half of the windows and the other on the rest, and its log odds have a
    deviation of 2.
    """
    means = _windows(exact, frames).mean(axis=1)
    direction = np.linalg.svd(means - means.mean(axis=0), full_matrices=False)[2][0]
    middle, spread = np.median(means @ direction), (means @ direction).std()
    return lambda embeddings: np.outer(
        (_windows(embeddings, frames).mean(axis=1) @ direction - middle) / spread, [1, -1]
    )


def events_of(spec: ModelSpec, logits: np.ndarray) -> list[Event]:
    tracker, events = Tracker(spec), []
    for index, row in enumerate(logits.astype(np.float32)):
        scores = make_prediction(spec.outputs, row).event_scores
        events += tracker.update(
            index * spec.window / spec.frames, scores, index + 1 >= spec.frames
        )
    return [event for event in (*events, *tracker.flush()) if event.end is not None]


def wrong_events(spec: ModelSpec, exact: np.ndarray, other: np.ndarray) -> int:
    """Clear events of either side that no event of the same label on the other side overlaps."""
    thresholds = spec.outputs[0].event_thresholds()
    a, b = events_of(spec, exact), events_of(spec, other)
    return sum(
        not any(o.label == e.label and o.start <= e.end and e.start <= o.end for o in others)
        for own, others in ((a, b), (b, a))
        for e in own
        if e.confidence >= thresholds[e.label] + CLEAR_EVENT * (1 - thresholds[e.label])
    )


def measure(network: Network, bundle: Path, peer: Deployed, source: Source, rounds: int) -> Cell:
    spec = network.spec

    def decoded() -> Iterator[np.ndarray]:
        return key_frames(source.path, peer.spacing, SECONDS, read_all=False)

    pushed = list(decoded()) if source.pushed else []
    kept = source.path.with_name(f"{source.name} {bundle.stem} {bundle.stat().st_mtime:.0f}.npz")
    if not kept.exists():
        with edgevid.load(bundle, "cpu", threads=1, exact=True) as model:
            np.savez(kept, *_ours(model, source, pushed)[0])
    exact = Pass(*np.load(kept).values())

    ours, theirs = [], []
    with edgevid.load(bundle, "cpu", threads=1) as model:
        for _ in range(rounds):
            result, reused = _ours(model, source, pushed)
            ours.append(result)
            theirs.append(_timed(peer.predictions(pushed or decoded())))

    probe = _probe(exact.embeddings, spec.frames)
    probed = dataclasses.replace(spec, outputs=(Output("probe", ("a", "b")),))
    expected = probe(exact.embeddings)

    def side(passes: list[Pass], logits: np.ndarray) -> Side:
        found = probe(passes[0].embeddings)
        return Side(
            1000 * statistics.median(sum(p.cpu_s) for p in passes) / SECONDS,
            1000 * np.min([p.cpu_s for p in passes], axis=0)[1:].max(),
            compare(spec.outputs, exact.logits, logits),
            compare(probed.outputs, expected, found),
            wrong_events(spec, exact.logits, logits) + wrong_events(probed, expected, found),
        )

    # The peer is timed with its 19 tuples, but judged with all, as if that cost it nothing.
    with torch.inference_mode():
        windows = torch.from_numpy(_windows(theirs[0].embeddings, spec.frames))
        peer_logits = network.head.combine(windows).numpy()
    frozen = compare(probed.outputs, expected, expected[np.zeros(len(expected), int)])
    events = len(events_of(spec, exact.logits)) + len(events_of(probed, expected))
    return Cell(side(ours, ours[0].logits), side(theirs, peer_logits), frozen, events, reused)
