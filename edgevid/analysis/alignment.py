"""Bring several videos of one action into step.

The anchors are the first video's most representative frames, as in the TRN paper. The paper picks
them in each video apart. Here the others are matched to the first by dynamic time warping of their
embeddings, since a video has many tuples that score almost the same, and its best often shows
other moments of the action than another video's best.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgevid.analysis.inside import Inside, Target, increasing
from edgevid.errors import UsageError, VideoError, require_range
from edgevid.files import PathLike
from edgevid.progress import track
from edgevid.runtime.prediction import Floats

MAX_VIDEOS = 16
FRAMES = 48  # looked at in each video, which sets how finely anchors are placed
_DETOUR = 0.02  # the cost of a change of pace, so that a still stretch is crossed evenly


@dataclass(frozen=True)
class Aligned:
    source: str
    seconds: float
    anchors: list[float]  # times in this video; the same moments of the action in each
    confidence: float  # the whole video's score for the label


@dataclass(frozen=True)
class Alignment:
    label: str
    videos: list[Aligned]

    def time_in(self, index: int, time: float) -> float:
        """The time in video `index` that goes with `time` in the first."""
        first, other = ([0, *v.anchors, v.seconds] for v in (self.videos[0], self.videos[index]))
        return float(np.interp(time, first, other))

    def save(self, path: PathLike) -> None:
        """Write an .mp4 of the videos side by side, at the pace of the first."""
        from edgevid.analysis.montage import save_montage

        save_montage(self, Path(path))


def align(
    model: PathLike,
    videos: Sequence[PathLike],
    *,
    label: str | None = None,
    anchors: int = 5,
    device: str = "auto",
    threads: int | None = None,
) -> Alignment:
    """Find the same `anchors` moments of `label`, by default the first video's, in each video."""
    if isinstance(videos, str | Path) or not 2 <= len(videos) <= MAX_VIDEOS:
        raise UsageError(f"Give from 2 to {MAX_VIDEOS} videos of one action to align.")
    require_range("anchors", anchors, 2, 8)
    inside = Inside(model, device, threads)
    with inside.model:
        looks = [_look(inside, video, anchors) for video in track(videos, "Reading", len(videos))]
        embeddings, target = looks[0].embeddings, inside.target(looks[0].logits, label)
        chosen = _representative(inside, embeddings, target, anchors)
        aligned: list[Aligned] = []
        for video, (own_times, own, seconds, logits) in zip(videos, looks, strict=True):
            path = _warp(_motion(embeddings), _motion(own))
            matched = np.array([path[path[:, 0] == frame, 1].mean() for frame in chosen])
            places = _apart(matched, len(own)) if aligned else chosen
            found = np.interp(places, range(len(own)), own_times).round(3).tolist()
            aligned.append(Aligned(str(video), seconds, found, inside.score(logits, target)))
    return Alignment(target.label, aligned)


class _Look(NamedTuple):
    times: NDArray[np.float64]  # of distinct frames
    embeddings: Floats
    seconds: float
    logits: Floats  # of the whole video


def _look(inside: Inside, video: PathLike, anchors: int) -> _Look:
    seen = inside.look(video, FRAMES, height=2)
    times, distinct = np.unique(seen.times, return_index=True)
    if len(times) < anchors:
        raise VideoError(f"{video} has fewer frames than the {anchors} anchors. Give a longer one.")
    logits = inside.model.predict(video).logits
    whole = np.concatenate(list(logits.values())) if isinstance(logits, dict) else logits
    return _Look(times, seen.embeddings[distinct], seen.seconds, whole)


def _representative(inside: Inside, embeddings: Floats, target: Target, count: int) -> NDArray[Any]:
    """A TRN's best tuple. For other heads, frames with equal amounts of change between them."""
    frames = len(embeddings)
    if inside.has_relation(count):
        # About as far apart as the key frames that the relation was trained on, or further.
        tuples = increasing(frames, count, max(frames // max(count + 1, 8), 1))
        return tuples[inside.relation(embeddings, tuples, target).argmax()]
    change = _change(embeddings).cumsum()
    return _apart(change.searchsorted((np.arange(count) + 0.5) / count * change[-1]), frames)


def _apart(places: NDArray[Any], frames: int) -> NDArray[Any]:
    """Rising places among `frames`, moved where needed to lie at least one frame apart."""
    steps = np.arange(len(places))
    return np.maximum.accumulate((places - steps).clip(0, frames - len(places))) + steps


def _change(embeddings: Floats) -> Floats:
    gradient = np.gradient(embeddings, axis=0)
    return np.asarray(np.linalg.norm(gradient, axis=1) + 1e-9, np.float32)


def _motion(embeddings: Floats) -> Floats:
    """Each frame's direction from the scene's usual look.

    That mean is weighted by change, so it is the same however long the video lingers anywhere.
    """
    centred = embeddings - np.average(embeddings, axis=0, weights=_change(embeddings))
    directions = centred / (np.linalg.norm(centred, axis=1, keepdims=True) + 1e-9)
    return directions.astype(np.float32, copy=False)


def _warp(a: Floats, b: Floats) -> NDArray[np.intp]:
    """[steps, 2]: the cheapest way through both, as pairs of frames, by dynamic time warping."""
    cost = (1 - a @ b.T).tolist()
    best: dict[tuple[int, int], tuple[float, tuple[int, int]]] = {(-1, -1): (0.0, (-1, -1))}
    for i, j in np.ndindex(len(a), len(b)):
        ways = ((i - 1, j - 1), 0.0), ((i - 1, j), _DETOUR), ((i, j - 1), _DETOUR)
        best[i, j] = min((best[w][0] + extra + cost[i][j], w) for w, extra in ways if w in best)
    path = [(len(a) - 1, len(b) - 1)]
    while path[-1] != (0, 0):
        path.append(best[path[-1]][1])
    return np.array(path[::-1])
