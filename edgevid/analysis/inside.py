"""A model opened up: a clip's embeddings, and its head as a function of them.

A stream never forms a single relation's output or an attention matrix, so those are worked out
here, in numpy, from the weights that the kernels read.
"""

import itertools
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from edgevid.analysis.strips import small, timed_frames
from edgevid.bundle import Bundle, Output, is_bundle
from edgevid.errors import ModelError, require_choice
from edgevid.files import PathLike
from edgevid.runtime import Model, load
from edgevid.runtime.engines.ensemble import EnsembleEngine
from edgevid.runtime.engines.host import HostEngine
from edgevid.runtime.prediction import Floats, softmax, split_logits, to_scores
from edgevid.video.clip import Excerpt
from edgevid.video.sampling import segment_centres

if TYPE_CHECKING:
    from PIL.Image import Image

_CHUNK = 4096  # tuples at a time
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Seen:
    """Evenly spaced frames of a clip."""

    times: list[float]
    embeddings: Floats  # [frames, width]
    images: list["Image"]
    seconds: float


@dataclass(frozen=True)
class Target:
    """The label to be explained."""

    output: Output
    label: str
    index: int  # among all the logits
    direction: Floats  # logits @ direction is its evidence: its logit less its rivals' mean


class Inside:
    """Runs in fp32 on the CPU: only a few frames are ever needed."""

    def __init__(self, path: PathLike, device: str = "auto", threads: int | None = None) -> None:
        require_choice("The device for looking inside a model", device, ("auto", "cpu"))
        self.model = _rgb_stream(load(path, "cpu", threads, exact=True), path)
        self.spec, engine = self.model.spec, self.model.engine
        assert isinstance(engine, HostEngine)
        self._engine, self.head = engine, self.spec.branch.head
        self._weights: dict[str, NDArray[Any]]
        if is_bundle(Path(path)):
            with Bundle(Path(path)) as bundle:
                self._weights = bundle.head_weights()
        else:
            self._weights = engine.network.head.kernel_weights()  # type: ignore[attr-defined]

    def look(self, clip: PathLike | Excerpt, count: int, height: int = 120) -> Seen:
        times, kept, seconds = timed_frames(
            clip,
            segment_centres(count),
            lambda p: (self._engine.embed(self._engine.preprocess(p)[None])[0], small(p, height)),
            self.model.threads,
        )
        return Seen(times, np.stack([k[0] for k in kept]), [k[1] for k in kept], seconds)

    def logits(self, embeddings: Floats, windows: Sequence[Sequence[int]]) -> Floats:
        """[windows, classes], each window being `frames` rows of `embeddings`."""
        head = self._engine.head
        ring = np.zeros((len(embeddings), head.slot_size), np.float32)
        for slot, embedding in enumerate(embeddings):
            head.project(ring, slot, embedding)
        return np.stack([head.predict(ring, list(window)) for window in windows])

    def target(self, logits: Floats, label: str | None) -> Target:
        """`label`, or the best one of the first output."""
        outputs = self.spec.outputs
        if label is None:
            label = outputs[0].labels[int(split_logits(outputs, logits)[0].argmax())]
        label = self.spec.labels_called(label)[0]
        place = next(i for i, output in enumerate(outputs) if label in output.labels)
        output, direction = outputs[place], np.zeros(len(logits), np.float32)
        if output.activation == "softmax":
            split_logits(outputs, direction)[place][:] = -1 / (len(output.labels) + output.gated)
        index = sum(len(other.labels) for other in outputs[:place]) + output.labels.index(label)
        direction[index] += 1
        return Target(output, label, index, direction)

    def score(self, logits: Floats, target: Target) -> float:
        own = split_logits(self.spec.outputs, logits)[self.spec.outputs.index(target.output)]
        return float(to_scores(target.output, own)[target.output.labels.index(target.label)])

    def importance(self, embeddings: Floats, target: Target) -> Floats:
        """The evidence lost when each frame gives way to the mean of the others."""
        count = len(embeddings)
        others = (embeddings.sum(axis=0) - embeddings) / max(count - 1, 1)
        windows = [[i + count * (i == gone) for i in range(count)] for gone in range(-1, count)]
        evidence = self.logits(np.concatenate([embeddings, others]), windows) @ target.direction
        return evidence[0] - evidence[1:]

    def held(self, embeddings: Floats, tuples: NDArray[Any], target: Target) -> Floats:
        """The evidence in a clip of each tuple's frames alone, each held for an equal time."""
        windows = tuples[:, np.arange(self.spec.frames) * tuples.shape[1] // self.spec.frames]
        return self.logits(embeddings, windows.tolist()) @ target.direction

    def has_relation(self, size: int) -> bool:
        """Whether the label's evidence is a sum over tuples, some of them of `size` frames."""
        scales = range(2, self.spec.frames + 1) if self.head.kind == "trn" else [self.spec.frames]
        return self.head.kind in ("trn", "trn-single") and not self.head.direct and size in scales

    def relation(self, embeddings: Floats, tuples: NDArray[Any], target: Target) -> Floats:
        """The evidence that a TRN's scale would give, were all of its tuples this one."""
        weights, size = self._weights, tuples.shape[1]
        sizes = [weights[f"tuples.{s}"].shape[1] for s in range(len(weights["last"]))]
        scale = sizes.index(size)
        terms = (
            self._centred(np.maximum(embeddings, 0)) @ weights["first"][sum(sizes[:scale]) :][:size]
        )
        last = weights["last"][scale] @ target.direction * len(weights[f"tuples.{scale}"])
        parts = (
            sum(terms[k, chunk[:, k]] for k in range(size)) + weights["first_bias"][scale]
            for chunk in np.split(tuples, range(_CHUNK, len(tuples), _CHUNK))
        )
        return np.concatenate([np.maximum(hidden, 0) @ last for hidden in parts])

    def attention(self, embeddings: Floats) -> Floats:
        """A ReT's [layers, heads, frame that looks, frame looked at]. Each row sums to one."""
        weights = self._weights
        x, layers = self._centred(embeddings) + weights["positions"], []

        def linear(name: str, x: Floats) -> Floats:
            return x @ weights[name][layer] + weights[f"{name}_bias"][layer]

        def norm(index: int, x: Floats) -> Floats:
            x = (x - x.mean(axis=1, keepdims=True)) / np.sqrt(x.var(axis=1, keepdims=True) + 1e-5)
            return x * weights[f"gain{index}"][layer] + weights[f"shift{index}"][layer]

        for layer in range(self.head.layers):  # noqa: B007 (the two functions read it)
            q, k, v = linear("qkv", x).reshape(len(x), 3, self.head.heads, -1).transpose(1, 2, 0, 3)
            layers.append(softmax(q @ k.transpose(0, 2, 1) * q.shape[2] ** -0.5))
            x = norm(1, x + linear("mix", (layers[-1] @ v).transpose(1, 0, 2).reshape(x.shape)))
            x = norm(2, x + linear("reduce", np.maximum(linear("expand", x), 0)))
        return np.stack(layers)

    def _centred(self, x: Floats) -> Floats:
        return x - x.mean(axis=0) * (np.arange(x.shape[1]) < self.head.centred)


def _rgb_stream(model: Model, path: PathLike) -> Model:
    """Only a model that reads single frames can say which of them matter."""
    if model.spec.branches[0].input != "rgb":
        model.close()
        raise ModelError(f"{path} reads optical flow, and no single frames. Use an RGB model.")
    if not isinstance(both := model.engine, EnsembleEngine):
        return model
    log.info("Looking at the RGB stream alone, whose answer may not be the pair's.")
    rgb, flow = both.engines
    flow.close()
    return Model(replace(model.spec, branches=model.spec.branches[:1]), rgb, model.threads)


def increasing(count: int, size: int, gap: int = 1) -> NDArray[np.intp]:
    """[tuples, size]: all rising tuples of numbers below `count` that are at least `gap` apart."""
    packed = itertools.combinations(range(count - (size - 1) * (gap - 1)), size)
    flat = np.fromiter(itertools.chain.from_iterable(packed), np.intp)
    return flat.reshape(-1, size) + np.arange(size) * (gap - 1)
