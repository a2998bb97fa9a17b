"""What every layout of a dataset is read into."""

import dataclasses
import logging
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from edgevid.errors import DataError, VideoError
from edgevid.video.clip import Excerpt, Span

BACKGROUND = "background"
T = TypeVar("T")
log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Clip(Excerpt):
    """A video, a folder of frames or a span of either, with what happens in it."""

    labels: tuple[str, ...]  # its own first; none for unlabelled time
    scene: str | None = None  # clips that share one stay on one side of a split

    @property
    def label(self) -> str:
        return self.labels[0] if self.labels else BACKGROUND


@dataclass(frozen=True)
class Event:
    label: str
    start: float  # seconds since the recording's first frame
    end: float


def in_order(events: Iterable[Event]) -> tuple[Event, ...]:
    return tuple(sorted(set(events), key=lambda event: (event.start, event.end, event.label)))


@dataclass(frozen=True)
class Recording:
    """A long video with all of its events marked, so that the rest of it is background."""

    path: Path
    seconds: float
    events: tuple[Event, ...]  # by start; they may overlap, and there may be none
    scene: str
    fps: float | None = None  # of a folder of frames

    def clip(self, span: Span, labels: Iterable[str] = ()) -> Clip:
        return Clip(self.path, tuple(labels), self.scene, span=span, fps=self.fps)

    def gaps(self) -> Iterator[Span]:
        """The stretches in which nothing is marked."""
        reached = 0.0
        for event in self.events:
            if event.start > reached:
                yield Span(reached, event.start)
            reached = max(reached, event.end)
        if self.seconds > reached:
            yield Span(reached, self.seconds)


@dataclass(frozen=True)
class Dataset:
    root: Path
    train: list[Clip]
    val: list[Clip]  # empty where the data sets none aside
    # Where the data is long recordings, those that the clips above were cut from.
    train_recordings: Sequence[Recording] = ()
    val_recordings: Sequence[Recording] = ()

    @cached_property
    def multi_label(self) -> bool:
        return any(len(clip.labels) > 1 for clips in (self.train, self.val) for clip in clips)

    @cached_property
    def labels(self) -> tuple[str, ...]:
        """Sorted. Unlabelled time is a class only where each clip has one label."""
        unlabelled = () if self.multi_label else (BACKGROUND,)
        return tuple(sorted({name for clip in self.train for name in clip.labels or unlabelled}))

    def to_score(self) -> "Dataset":
        """Its validation part alone, or all of it as that where it sets none aside."""
        if self.val or self.val_recordings:
            return Dataset(self.root, [], self.val, (), self.val_recordings)
        return Dataset(self.root, [], self.train, (), self.train_recordings)


def by_class(clips: Iterable[Clip]) -> list[Clip]:
    """As class folders give them, whatever the order of a list's rows."""
    return sorted(clips, key=lambda clip: (clip.labels, str(clip.path), clip.span or ()))


def tidy(name: str) -> str:
    """A name with single spaces and composed accents, which macOS stores apart."""
    return unicodedata.normalize("NFC", " ".join(name.split()))


def speller(labels: Sequence[str]) -> Callable[[str], str | None]:
    """Gives the label that a name means: itself, or one in other letter case or spacing."""

    def bare(name: str) -> str:
        return tidy(name.replace("_", " ").replace("-", " ")).casefold()

    exact, alike = set(labels), {bare(label): label for label in labels}
    return lambda name: name if name in exact else alike.get(bare(name))


def some(names: Sequence[str]) -> str:
    """For a message."""
    return ", ".join(names[:10]) + (", …" if len(names) > 10 else "")


def match_labels(clips: Sequence[Clip], labels: Sequence[str]) -> list[Clip]:
    """Spell each clip's labels as the model does."""
    spell = speller(labels)

    def spelt(name: str, clip: Clip) -> str:
        if (label := spell(name)) is None:
            way_out = "Rename or remove its folder or its row"
            if name.isdigit():
                way_out = "Put the classes' names beside the list, one a line, as label_map.txt"
            raise DataError(
                f"The class of {clip} is {name!r}, which is not one of the model's labels "
                f"({some(labels)}). {way_out}."
            )
        return label

    matched = []
    for clip in clips:
        names = tuple(spelt(name, clip) for name in clip.labels)
        matched.append(clip if names == clip.labels else dataclasses.replace(clip, labels=names))
    return matched


def readable(clips: Iterable[Clip], read: Callable[[Clip], T]) -> Iterator[tuple[Clip, T]]:
    """Each clip with what `read` makes of it. One that will not decode is named and skipped."""
    for clip in clips:
        try:
            yield clip, read(clip)
        except VideoError as error:
            log.warning("Skipped: %s", error)
