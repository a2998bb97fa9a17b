"""The step of every engine whose ring is in host memory: preprocess, embed, project, predict."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

import numpy as np

from edgevid.kernels import Preprocessor
from edgevid.kernels.backbone import Int8Backbone
from edgevid.runtime.engines.base import Engine, Floats, State, Work
from edgevid.runtime.reuse import Cells, Computed
from edgevid.runtime.threads import side_by_side

_MOSTLY = 0.8  # of the cells: with more changed, looking for what to leave out only costs time
_SETTLING = 4  # frames


class RingHead(Protocol):
    @property
    def slot_size(self) -> int: ...
    def project(self, ring: Floats, slot: int, embedding: Floats) -> None: ...
    def predict(self, ring: Floats, window: Sequence[int]) -> Floats: ...


class PlainHead:
    """A head with no kernel: the ring holds embeddings, and `combine` reads the whole window."""

    def __init__(self, combine: Callable[[Floats], Floats], width: int) -> None:
        self._combine = combine
        self.slot_size = width

    def project(self, ring: Floats, slot: int, embedding: Floats) -> None:
        ring[slot] = embedding

    def predict(self, ring: Floats, window: Sequence[int]) -> Floats:
        return self._combine(ring[None, list(window)])[0]


class HostState(State):
    """What lets a stream's next frame skip work."""

    computed: Computed | None = None
    embedding: Floats
    memory: Cells | None = None  # the int8 kernels' feature maps
    updates = 0  # of parts of the picture, since all of it was computed
    stills = 0  # frames since anything was computed
    work = 0.0  # the backbone's, in whole frames


class HostEngine(Engine):
    device = "cpu"
    reuse, updates = 0.0, 0  # as in the bundle's variant
    kernels: Int8Backbone | None = None  # come before `embed`

    def __init__(
        self,
        preprocess: Preprocessor,
        embed: Callable[[Floats], Floats],
        head: RingHead,
        threads: int = 1,
    ) -> None:
        self.preprocess = preprocess
        self.embed = embed  # [1, C, H, W] → [1, width]
        self.head = head
        self.batches, self.cores = threads > 1, threads

    @property
    def backbone_runtime(self) -> str:
        return "edgevid" if self.kernels else self.name

    def new_state(self, slots: int) -> State:
        return HostState(np.zeros((slots, self.head.slot_size), np.float32))

    def step(self, batch: Sequence[Work]) -> list[Floats]:
        # A batch would only push activations out of the cache, so frames go one at a time. Those of
        # several streams go side by side, which uses cores better than sharing each frame does.
        if self.batches and len({id(work.state) for work in batch}) == len(batch) > 1:
            one = partial(self._step, together=len(batch) < self.cores)
            results = side_by_side(one, batch, self.cores)
        else:
            results = [self._step(work, together=True) for work in batch]
        return [logits for logits in results if logits is not None]

    def _step(self, work: Work, together: bool) -> Floats | None:
        state, now = work.state, time.perf_counter()
        assert isinstance(state, HostState)
        if work.inputs:
            frame = self.preprocess(work.inputs[0])
            now = state.spent("preprocess", now)
            self._embed(state, frame, work.afresh, together)
            now = state.spent("backbone", now)
            self.head.project(state.ring, work.slot, state.embedding)
        logits = None if work.window is None else self.head.predict(state.ring, work.window)
        state.spent("head", now)
        return logits

    def _embed(self, state: HostState, frame: Floats, afresh: bool, together: bool) -> None:
        """Bring the state's embedding up to date with a frame."""
        computed = None if afresh else state.computed
        changed = computed.changes(frame) if computed else None
        if changed is not None and not changed.any():
            state.stills += 1
            # Or what the last update left out would stay for as long as the room is empty.
            if not state.updates or state.stills < _SETTLING:
                return
            computed = changed = None
        state.stills = 0
        state.computed = None  # until the maps and the embedding agree again
        mostly = changed is not None and changed.mean() > _MOSTLY
        if self.kernels is None or state.updates >= self.updates or mostly:
            computed = changed = None
        values, share = frame[None], 1.0
        if self.kernels:
            if state.memory is None:
                state.memory = self.kernels.new_memory()
            tolerance = computed.tolerance if computed else 0.0
            values, share = self.kernels(frame, state.memory, changed, tolerance, together)
        (state.embedding,) = self.embed(values)
        state.work += share
        if computed and changed is not None:
            computed.update(frame, changed)
            state.computed, state.updates = computed, state.updates + 1
        elif self.reuse:
            state.computed, state.updates = Computed(frame, self.reuse), 0
