"""Form one recording's events from its pieces' scores, with the tracker that a stream uses."""

import numpy as np

from edgevid.bundle import ModelSpec
from edgevid.runtime.events import Event, Tracker
from edgevid.runtime.prediction import by_output, split_logits
from edgevid.scanning.pieces import Scores

_TOLERANCE = 1e-4  # of a score at a join: another processor's floats differ in their last bits


class Joiner:
    """Takes pieces in any order, and keeps only those whose turn has not come."""

    def __init__(self, spec: ModelSpec, source: str, count: int) -> None:
        self._outputs, self._count = spec.outputs, count
        self._tracker = Tracker(spec, source)
        self._early: dict[int, Scores] = {}
        self._taken = 0
        self._last: Scores | None = None
        self.events: list[Event] = []  # that have ended
        self.warnings: dict[str, None] = {}
        self.error: str | None = None
        self.seconds = 0.0

    @property
    def done(self) -> bool:
        return self._taken == self._count

    def add(self, number: int, scores: Scores) -> bool:
        """False if the pieces cannot stand for a single pass, which then has to be made."""
        if scores.error and self._count > 1:
            return False
        self._early[number] = scores
        while (piece := self._early.pop(self._taken, None)) is not None:
            if (first := self._first_new(piece)) is None:
                return False
            self._follow(piece, first)
            self._taken, self._last, self.error = self._taken + 1, piece, piece.error
        if self.done:
            self.events += self._tracker.flush()
        return True

    def _first_new(self, piece: Scores) -> int | None:
        if (last := self._last) is None:
            return 0
        if not len(last.times):
            return None
        for row in np.flatnonzero(np.abs(piece.times - last.times[-1]) < 1e-6).tolist():
            same = np.allclose(piece.values[row], last.values[-1], 0, _TOLERANCE, equal_nan=True)
            if same and piece.ready[row] == last.ready[-1]:
                return row + 1
        return None

    def _follow(self, piece: Scores, first: int) -> None:
        tracker, outputs = self._tracker, self._outputs
        self.warnings |= dict.fromkeys(piece.warnings)
        for row in range(first, len(piece.times)):
            self.seconds = float(piece.times[row])
            scores = by_output(outputs, split_logits(outputs, piece.values[row]).__getitem__)
            events = tracker.flush() if piece.restarts[row] else ()
            events += tracker.update(self.seconds, scores, bool(piece.ready[row]))
            self.events += (event for event in events if event.end is not None)
