"""Split clips so that those of one scene or sitting stay on one side.

Otherwise a model that has only learnt the room scores well on clips that it has in effect seen.
"""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from edgevid.datasets import Clip
from edgevid.training.examples import Cut

Indices = NDArray[np.intp]
_ALIKE = 0.6  # the correlation above which two clips are taken to show one scene
_NEIGHBOURS = 8
_BLOCK = 512
_FOLDS = 5
_RARE = 0.1  # of the classes: a sample of many has some that are too small to divide
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Split:
    """Indices into the training clips."""

    fitted: Indices
    reserved: Indices  # for stopping a longer training in time
    held_out: Indices  # only ever reports
    labels: Indices  # of every clip
    scenes: Indices
    files: Indices

    def folds(self, clips: Sequence[Clip], among: Indices, seed: int) -> list[Indices]:
        """For making choices. Too few scenes give way to files, and too few of those to time."""
        rng = np.random.default_rng(seed)
        groupings = [self.scenes, self.files]
        if any(isinstance(clip, Cut) for clip in clips):
            # Cuts are listed in order of time, so these are stretches of the recordings.
            groupings.append(np.arange(len(clips)) * 4 * _FOLDS // len(clips))
        found = (folds(among, self.labels, groups, _FOLDS, rng, _RARE) for groups in groupings)
        return next(filter(None, found), [])


def split_clips(
    clips: Sequence[Clip],
    looks: NDArray[np.float32],
    seed: int,
    hold_out: bool = True,
    reserve: bool = False,
) -> Split:
    """Set about a fifth of the clips aside for each purpose that asks. No file is ever parted.

    `looks` [clips, values] shows where each was shot, such as its features' mean over time.
    """
    labels = np.unique([clip.label for clip in clips], return_inverse=True)[1]
    files = np.unique([str(clip.path) for clip in clips], return_inverse=True)[1]
    scenes, rng = scene_groups(clips, looks), np.random.default_rng(seed)
    rest, aside = np.arange(len(clips)), []
    for wanted in (hold_out, reserve):
        parts = folds(rest, labels, scenes, _FOLDS, rng) if wanted else []
        if wanted and not parts and (parts := folds(rest, labels, files, _FOLDS, rng)):
            log.warning(
                "The clips show too few scenes to hold a whole one out, so scores will flatter. "
                "Record in three or more sittings."
            )
        aside.append(parts[0] if parts else rest[:0])
        rest = np.setdiff1d(rest, aside[-1])
    return Split(rest, aside[1], aside[0], labels, scenes, files)


def scene_groups(clips: Sequence[Clip], scenes: NDArray[np.float32]) -> Indices:
    """A number for each clip's scene: by subfolder where it has one, and else by likeness.

    The most alike are joined first, and no group grows past a third of the clips: a chain of
    resemblances would otherwise leave nothing to split.
    """
    groups = np.arange(len(clips))
    first: dict[str, int] = {}
    for index, clip in enumerate(clips):
        if clip.scene is not None:
            groups[index] = first.setdefault(clip.scene, index)

    members = {index: [index] for index, clip in enumerate(clips) if clip.scene is None}
    loose = np.array(list(members), np.intp)
    for a, b in loose[_alike_pairs(scenes[loose] - scenes.mean(axis=0))]:
        small, large = sorted((groups[a], groups[b]), key=lambda group: len(members[group]))
        if small != large and len(members[small]) + len(members[large]) <= len(clips) / 3:
            groups[members[small]] = large
            members[large] += members.pop(small)
    return groups


def _alike_pairs(vectors: NDArray[np.float32]) -> Indices:
    """[pairs, 2], most alike first, from each vector's nearest neighbours."""
    unit = vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-6)
    found = []
    for start in range(0, len(unit), _BLOCK):
        for a, likeness in enumerate(unit[start : start + _BLOCK] @ unit.T, start):
            alike = np.flatnonzero(likeness > _ALIKE)
            if len(alike) > _NEIGHBOURS:
                alike = alike[np.argpartition(-likeness[alike], _NEIGHBOURS)[:_NEIGHBOURS]]
            found += [(-likeness[b], a, b) for b in alike]
    return np.array([pair for _, *pair in sorted(found)], np.intp).reshape(-1, 2)


def _deal(labels: Indices, groups: Indices, count: int, rng: np.random.Generator) -> Indices:
    """Deal whole groups into `count` folds, each as near an equal share of each class as may be."""
    totals = np.bincount(labels)
    filled = np.zeros((count, len(totals)))
    fold = np.empty(len(labels), np.intp)
    members_of = defaultdict(list)
    for index, group in enumerate(groups.tolist()):
        members_of[group].append(index)
    shuffled = [members_of[group] for group in rng.permutation(list(members_of))]
    for members in sorted(shuffled, key=len, reverse=True):
        share = np.bincount(labels[members], minlength=len(totals)) / np.maximum(totals, 1)
        fold[members] = emptiest = int((filled @ share + 1e-6 * filled.sum(axis=1)).argmin())
        filled[emptiest] += share
    return fold


def folds(
    clips: Indices,
    labels: Indices,
    groups: Indices,
    count: int,
    rng: np.random.Generator,
    spared: float = 0.0,
) -> list[Indices]:
    """Disjoint parts of `clips` to hold out, most even first.

    None takes over half of a class, but for the share of the classes that is `spared`.
    """
    totals = np.bincount(labels[clips])
    fold, usable = _deal(labels[clips], groups[clips], count, rng), []
    for held in (clips[fold == index] for index in range(count)):
        share = np.bincount(labels[held], minlength=len(totals))[totals > 0] / totals[totals > 0]
        if np.mean(share > 0.5) <= spared and np.count_nonzero(share) >= 2:
            usable.append((np.abs(share - 1 / count).sum(), held))
    return [held for _, held in sorted(usable, key=lambda pair: pair[0])]
