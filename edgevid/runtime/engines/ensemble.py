"""A model with several branches, as one engine that averages an ordinary engine per branch."""

from collections.abc import Sequence

import numpy as np

from edgevid.bundle import ModelSpec, Output
from edgevid.runtime.engines.base import Engine, Floats, State, Work
from edgevid.runtime.prediction import split_logits


def mean_logits(outputs: Sequence[Output], branches: Floats) -> Floats:
    """[branches, ..., classes] → the logits of the mean of the branches' probabilities."""
    parts = []
    for output, logits in zip(outputs, split_logits(outputs, branches), strict=True):
        if output.activation == "sigmoid":
            total = np.logaddexp(logits, 0)
        else:
            total = np.logaddexp.reduce(logits, axis=-1, keepdims=True)
            total = np.logaddexp(total, 0) if output.gated else total
        # Where a logit of 0 stands for "no", the result is again measured from that.
        against_zero = output.activation == "sigmoid" or output.gated
        zero = np.logaddexp.reduce(-total) if against_zero else np.log(len(logits))
        parts.append(np.logaddexp.reduce(logits - total) - zero)
    return np.concatenate(parts, axis=-1).astype(np.float32)


class EnsembleEngine(Engine):
    def __init__(self, spec: ModelSpec, engines: Sequence[Engine]) -> None:
        self._spec, self.engines = spec, engines
        for attribute in ("name", "device", "precision", "identity"):
            setattr(
                self, attribute, "+".join(dict.fromkeys(getattr(e, attribute) for e in engines))
            )
        self.gpu = engines[0].gpu
        self.batches = any(engine.batches for engine in engines)
        self.cores = engines[0].cores
        self.max_batch_size = min(engine.max_batch_size for engine in engines)

    @property
    def backbone_runtime(self) -> str:
        return "+".join(dict.fromkeys(engine.backbone_runtime for engine in self.engines))

    def new_state(self, slots: int) -> State:
        state = State([engine.new_state(slots) for engine in self.engines])
        for branch_state in state.ring:
            branch_state.stage_s = state.stage_s
        return state

    def step(self, batch: Sequence[Work]) -> list[Floats]:
        results = []
        for index, engine in enumerate(self.engines):
            requests = [
                work._replace(state=work.state.ring[index], inputs=work.inputs[index : index + 1])
                for work in batch
            ]
            results.append(engine.step(requests))
        outputs = self._spec.outputs
        return [mean_logits(outputs, np.stack(each)) for each in zip(*results, strict=True)]

    def close(self) -> None:
        for engine in self.engines:
            engine.close()
