"""One source's window of computed frames, and the step from sampled frames to predictions."""

import dataclasses
import time
from collections import deque
from collections.abc import Sequence

from edgevid.bundle import ModelSpec
from edgevid.errors import UsageError
from edgevid.runtime.engines.base import Engine, Floats, State, Work
from edgevid.runtime.events import Event, Tracker
from edgevid.runtime.frame_sampler import SampledFrame, get_interleave_count
from edgevid.runtime.prediction import Prediction, make_prediction
from edgevid.runtime.stats import Meter
from edgevid.video.picture import Picture
from edgevid.video.sampling import period_of


class FeatureQueue:
    """Maps grid points to the slots of a ring buffer in the engine, and tracks events.

    `rate` interleaves several queues. They share one history on a finer grid, of which a window
    takes every `interleave_count`-th point, so its spacing stays the one that was trained.
    `is_live` makes event ids unique across runs, where a recording's are reproducible.
    """

    def __init__(
        self,
        spec: ModelSpec,
        engine: Engine,
        rate: float | None = None,
        name: str | None = None,
        meter: Meter | None = None,
        is_live: bool = False,
    ) -> None:
        self.meter = meter or Meter()
        self._spec, self._name, self._is_live = spec, name, is_live
        self._interleave_count = get_interleave_count(spec, rate)
        self._capacity = (spec.frames - 1) * self._interleave_count + 1
        self._slots: deque[int] = deque(maxlen=self._capacity)  # of each grid point, oldest first
        self._filled_count = self._period = 0
        self._resources: tuple[Engine, State] | None = engine, engine.new_state(self._capacity)
        self._tracker: Tracker | None = None
        self._latest: Prediction | None = None

    @property
    def engine(self) -> Engine:
        return self._require_open()[0]

    @property
    def state(self) -> State:
        return self._require_open()[1]

    def flush(self) -> tuple[Event, ...]:
        """End the open events and return them. No end is returned twice."""
        return self._tracker.flush() if self._tracker else ()

    def flush_as_prediction(self) -> Prediction | None:
        """As `flush`, in a copy of the last prediction that is not ready. None if none is open."""
        if not (events := self.flush()) or self._latest is None:
            return None
        return dataclasses.replace(self._latest, ready=False, events=events)

    def close(self) -> None:
        self._resources = None

    def create_request(self, frame: SampledFrame) -> Work:
        """Return the engine's request for `frame`, without changing the queue."""
        slot = ((self._slots[-1] if self._slots else 0) + 1) % self._capacity
        slots = self._slots.copy()
        slots.extend(self._list_new_slots(frame, slot))
        window = list(slots)[:: self._interleave_count]
        afresh = frame.restarts or period_of(frame.time) != self._period
        return Work(self.state, self._compute_inputs(frame), slot, window, afresh)

    def commit_frame(self, frame: SampledFrame, request: Work, logits: Floats) -> Prediction:
        """Append `frame`, whose `request` gave `logits`, and return its prediction."""
        self._slots.extend(self._list_new_slots(frame, request.slot))
        self._period = period_of(frame.time)
        self._filled_count = 1 if frame.restarts else self._filled_count + frame.point_count
        is_ready = self._filled_count >= self._capacity
        prediction = make_prediction(self._spec.outputs, logits, frame.time, is_ready, self._name)
        if self._tracker is None:
            self._tracker = Tracker(self._spec, self._name, unique=self._is_live)
        events = self._tracker.flush() if frame.restarts else ()
        events += self._tracker.update(frame.time, prediction.event_scores, is_ready, frame.utc)
        if frame.is_last:
            events += self._tracker.flush()
        self._latest = prediction
        return dataclasses.replace(prediction, events=events) if events else prediction

    def _list_new_slots(self, frame: SampledFrame, slot: int) -> list[int]:
        return [slot] * (self._capacity if frame.restarts else frame.point_count)

    def _compute_inputs(self, frame: SampledFrame) -> tuple[Picture, ...]:
        images = []
        for branch, branch_input in zip(self._spec.branches, frame.inputs, strict=True):
            if callable(branch_input):
                started = time.perf_counter()
                images.append(branch_input())
                self.state.spent(branch.input, started)
            else:
                images.append(branch_input)
        return tuple(images)

    def _require_open(self) -> tuple[Engine, State]:
        if (resources := self._resources) is None:
            raise UsageError("This stream, or its model, is closed. Start another.")
        return resources


def step_feature_queues(
    batch: Sequence[tuple[FeatureQueue, SampledFrame]], started: float | None = None
) -> list[Prediction]:
    """Run one frame for each of several queues of one model, in one call to its engine.

    The caller must have exclusive use of the queues. They are unchanged if the step fails.
    `started` is the `perf_counter` reading from which the work is timed; by default, now.
    """
    started = time.perf_counter() if started is None else started
    requests = [queue.create_request(frame) for queue, frame in batch]
    results = batch[0][0].engine.step(requests)
    predictions = []
    for (queue, frame), request, logits in zip(batch, requests, results, strict=True):
        predictions.append(queue.commit_frame(frame, request, logits))
        now = time.perf_counter()
        queue.meter.record((now - started) / len(batch), now - frame.arrival)
    return predictions
