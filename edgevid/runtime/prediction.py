"""From a head's logits to a result."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgevid.bundle import Output
from edgevid.runtime.events import Event

Floats = NDArray[np.float32]


@dataclass(frozen=True, slots=True, eq=False)
class Prediction:
    """The result for one window. Safe to keep after the next frame arrives.

    With several outputs, the first four fields and `activity` are each a dict keyed by output.
    """

    label: Any  # str
    confidence: Any  # float: the label's score
    scores: Any  # float32 probabilities, in the order of `model.labels`
    logits: Any
    time: float | None = None  # of the newest frame, in seconds; None for a whole clip
    ready: bool = True  # False while the queue is still filling
    source: str | None = None  # the name of the camera, file or stream
    events: tuple[Event, ...] = ()  # that this prediction ended or confirmed
    activity: Any = 1.0  # the chance that anything is happening, where no label stands for nothing
    _outputs: Sequence[Output] = field(default=(), repr=False)

    @property
    def event_scores(self) -> Any:
        """What events are formed from: each label's score, times `activity`.

        A background label that was given a threshold keeps its score, because it describes a scene
        with no activity.
        """
        if isinstance(self.scores, dict):
            outputs = {output.name: output for output in self._outputs}
            return {
                name: _apply_gate(scores, self.activity[name], outputs.get(name))
                for name, scores in self.scores.items()
            }
        return _apply_gate(self.scores, self.activity, next(iter(self._outputs), None))


def _apply_gate(scores: Floats, activity: float, output: Output | None) -> Floats:
    if activity == 1:
        return scores
    gated_scores = scores * activity
    if output and output.event_labels:
        indices = [output.labels.index(label) for label in output.event_labels]
        gated_scores[indices] = scores[indices]
    return gated_scores


def by_output(outputs: Sequence[Output], value: Callable[[int], Any]) -> Any:
    """The one output's value, or a dict of them all."""
    if len(outputs) == 1:
        return value(0)
    return {output.name: value(index) for index, output in enumerate(outputs)}


def split_logits(outputs: Sequence[Output], logits: Floats) -> list[Floats]:
    """[..., classes] → one array an output."""
    parts, start = [], 0
    for output in outputs:
        parts.append(logits[..., start : (start := start + len(output.labels))])
    return parts


def to_scores(output: Output, logits: Floats) -> Floats:
    if output.activation == "sigmoid":
        return np.exp(-np.logaddexp(0, -logits))
    return softmax(logits)


def softmax(logits: Floats) -> Floats:
    powers = np.exp(logits - logits.max(axis=-1, keepdims=True))
    powers /= powers.sum(axis=-1, keepdims=True)
    return powers


def make_prediction(
    outputs: Sequence[Output],
    logits: Floats,
    time: float | None = None,
    ready: bool = True,
    source: str | None = None,
) -> Prediction:
    parts = split_logits(outputs, logits)
    scores = [to_scores(output, part) for output, part in zip(outputs, parts, strict=True)]
    best = [int(part.argmax()) for part in parts]
    return Prediction(
        label=by_output(outputs, lambda i: outputs[i].labels[best[i]]),
        confidence=by_output(outputs, lambda i: float(scores[i][best[i]])),
        scores=by_output(outputs, scores.__getitem__),
        logits=by_output(outputs, parts.__getitem__),
        time=time,
        ready=ready,
        source=source,
        activity=by_output(outputs, lambda i: _activity(outputs[i], parts[i], scores[i], best[i])),
        _outputs=outputs,
    )


def _activity(output: Output, logits: Floats, scores: Floats, best: int) -> float:
    if not output.gated or output.activation != "softmax":
        return 1.0
    odds = float(logits[best]) - math.log(scores[best])  # the log of the sum of exp(logits)
    return 0.5 + 0.5 * math.tanh(odds / 2)
