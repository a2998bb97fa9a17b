"""Which frames made a model give a clip its label.

A tuple of frames is scored by showing the model a clip of those frames alone. The TRN paper asks
only the relation of that size, but the relations are trained as a sum, and one of them alone often
answers to frames that decide nothing.
"""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from edgevid.analysis.inside import Inside, increasing
from edgevid.errors import UsageError, require_range
from edgevid.files import PathLike
from edgevid.video.clip import Excerpt

if TYPE_CHECKING:
    from PIL.Image import Image

SIZES = (2, 3, 4)
_CANDIDATES = 12  # frames, the most important: each of their 781 tuples is a pass through the head


@dataclass(frozen=True)
class Relation:
    frames: tuple[int, ...]  # places among the key frames
    times: tuple[float, ...]
    score: float  # its evidence for the label, in logits


@dataclass(frozen=True)
class Explanation:
    label: str
    confidence: float
    head: str
    times: list[float]  # of the key frames, which are those that `predict` takes
    importance: list[float]  # of each: the evidence lost without it, in logits
    tuples: dict[int, list[Relation]]  # by size, the best first
    attention: list[float] | None  # a ReT's: the share that each frame receives
    images: list["Image"] = field(repr=False)

    def as_dict(self) -> dict[str, Any]:
        """Values that JSON can hold."""
        tuples = {str(size): list(map(asdict, best)) for size, best in self.tuples.items()}
        return {k: v for k, v in vars(self).items() if k != "images"} | {"tuples": tuples}

    def save(self, path: PathLike) -> None:
        """Draw it, as a .png, .jpg or .webp file."""
        from edgevid.analysis.sheet import save_sheet

        save_sheet(self, Path(path))


def explain(
    model: PathLike,
    video: PathLike | Excerpt,
    *,
    label: str | None = None,
    top: int = 3,
    by_relation: bool = False,
    device: str = "auto",
    threads: int | None = None,
) -> Explanation:
    """Explain `label`, by default the model's answer, with the `top` tuples of each size.

    `by_relation` ranks a TRN's tuples as its paper does, by the one relation of their size.
    """
    require_range("top", top, 1, 100)
    inside = Inside(model, device, threads)
    with inside.model:
        frames, kind = inside.spec.frames, inside.head.kind
        sizes = list(filter(inside.has_relation, SIZES) if by_relation else SIZES)
        if not sizes:
            raise UsageError(
                f"The labels of {model} do not come from relations of 2, 3 or 4 frames. "
                "Explain it without --by-relation."
            )
        seen = inside.look(video, frames)
        (logits,) = inside.logits(seen.embeddings, [range(frames)])
        target = inside.target(logits, label)
        importance = inside.importance(seen.embeddings, target)
        distinct = np.unique(seen.times, return_index=True)[1]  # a short clip repeats its frames
        ranked = distinct[np.argsort(-np.abs(importance[distinct]), kind="stable")]
        candidates = np.sort(ranked if by_relation else ranked[:_CANDIDATES])
        rank = inside.relation if by_relation else inside.held
        best = {}
        for size in (size for size in sizes if size <= len(candidates)):
            tuples = candidates[increasing(len(candidates), size)]
            scores = rank(seen.embeddings, tuples, target)
            order = np.argsort(-scores, kind="stable")[:top]
            best[size] = [_relation(tuples[i].tolist(), seen.times, scores[i]) for i in order]
        attention = inside.attention(seen.embeddings) if kind == "ret" else None
        return Explanation(
            label=target.label,
            confidence=inside.score(logits, target),
            head=kind,
            times=seen.times,
            importance=importance.tolist(),
            tuples=best,
            attention=None if attention is None else attention.mean(axis=(0, 1, 2)).tolist(),
            images=seen.images,
        )


def _relation(frames: list[int], times: list[float], score: float) -> Relation:
    return Relation(tuple(frames), tuple(times[frame] for frame in frames), float(score))
