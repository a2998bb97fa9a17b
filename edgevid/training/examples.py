"""From a dataset to the clips that are trained on, with recordings cut as a stream cuts them."""

import bisect
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from edgevid.bundle import Output
from edgevid.datasets import (
    BACKGROUND,
    Clip,
    Dataset,
    Event,
    Recording,
    Span,
    match_labels,
    readable,
)
from edgevid.datasets.clips import speller
from edgevid.errors import DataError, VideoError, require_choice
from edgevid.video.clip import clip_seconds
from edgevid.video.sampling import segment_centres

# The share of an action that a window must hold to show it, and may hold and still show nothing.
# Windows between the two are not trained on.
SHOWN, UNSHOWN = 0.7, 0.35
_SLIDE = 0.75  # windows: the most that one cut slides, from end to end
_LONG = 2.0  # windows: a longer clip is also cut up
_BUSY = 0.6  # of the most motion in any cut of a clip
_CUTS_AN_EVENT, _CUTS_A_CLIP = 32, 8
_IDLE_CUTS = 200  # far from any event; or as many as there are other cuts


@dataclass(frozen=True, slots=True)
class Cut(Clip):
    """One window of a longer video. It keeps its labels if it slides by `slack` either way."""

    slack: float = 0.0  # windows


@dataclass(frozen=True)
class Examples:
    train: list[Clip]
    val: list[Clip]
    output: Output
    window: float  # seconds
    seconds: dict[Clip, float]  # of the training clips that are whole videos
    unreadable: int  # training clips that would not open

    def cuts_of(self, clip: Clip) -> list[Clip]:
        """Windows of a clip that is so long that, squeezed into one, it has another pace."""
        seconds = self.seconds.get(clip, 0.0)
        if seconds <= _LONG * self.window:
            return []
        return _thin(_tile(clip, 0.0, seconds - self.window, self.window), _CUTS_A_CLIP)


def read_examples(
    dataset: Dataset, window: float | None = None, background: Sequence[str] = ()
) -> Examples:
    """Without `window`, it is the median length of the actions' clips or events."""
    spell = speller(dataset.labels)
    named = tuple(sorted({spell(name) or name for name in background}))
    quiet = set(
        Output("", (BACKGROUND, *dataset.labels, *named), background=named).background_labels
    )

    def typical(lengths: Sequence[tuple[Sequence[str], float]]) -> float:
        actions = [length for labels, length in lengths if not quiet.issuperset(labels)]
        return _median(actions or [length for _, length in lengths])

    seconds: dict[Clip, float] = {}
    if dataset.train_recordings and any(clip.span for clip in dataset.train):
        recordings = dataset.train_recordings
        window = window or typical(
            [([e.label], e.end - e.start) for r in recordings for e in r.events]
        )
        train = _cut_recordings(recordings, window)
        # Events that follow each other closely give a window two labels, in any dataset.
        if not dataset.multi_label:
            train = [cut for cut in train if len(cut.labels) < 2]
        unreadable = 0
    else:
        seconds = dict(readable(dataset.train, _seconds))
        require_classes(dataset.labels, list(seconds))
        train = [clip for clip in dataset.train if clip in seconds]
        window = window or typical([(clip.labels, length) for clip, length in seconds.items()])
        unreadable = len(dataset.train) - len(train)
    labels = _labels(dataset, train)
    for name in named:
        require_choice("--background", name, labels)
    activation = "sigmoid" if dataset.multi_label else "softmax"
    output = Output("action", labels, activation, background=named)
    val = [
        clip for clip in dataset.val if clip.labels or BACKGROUND in labels or dataset.multi_label
    ]
    return Examples(train, match_labels(val, labels), output, window, seconds, unreadable)


def busy_cuts(motions: Mapping[Clip, float]) -> list[Clip]:
    """One long clip's cuts, less those in which the action has yet to start or is over."""
    return [cut for cut, motion in motions.items() if motion >= _BUSY * max(motions.values())]


def require_classes(labels: Sequence[str], clips: Sequence[Clip]) -> None:
    if lost := set(labels) - {name for clip in clips for name in clip.labels or (BACKGROUND,)}:
        raise DataError(f"No training clip of the class {min(lost)!r} decodes. Add some that do.")


def _labels(dataset: Dataset, train: Sequence[Clip]) -> tuple[str, ...]:
    labels = replace(dataset, train=list(train)).labels
    if dataset.multi_label:
        labels = tuple(name for name in dataset.labels if name != BACKGROUND or name in labels)
    elif lost := set(dataset.labels) - {BACKGROUND, *labels}:
        raise DataError(
            f"Every window that shows {min(lost)!r} shows another event too. Give a shorter "
            "--window."
        )
    if len(labels) < 2:
        found = f"one class, {labels[0]!r}" if labels else "no train folder"
        raise DataError(
            f"{dataset.root} has {found}. Training needs two classes or more: add a folder of "
            "other clips, such as ones in which nothing happens."
        )
    return labels


def _seconds(clip: Clip) -> float:
    if not clip.path.exists():
        raise VideoError(f"{clip.path} is a link to nothing. Mend or remove it.")
    return clip.span.end - clip.span.start if clip.span else clip_seconds(clip.path, clip.fps)


def _median(seconds: Sequence[float]) -> float:
    if not seconds:
        raise DataError("The data has no training clip or event. Add some of each class.")
    if not 0.01 <= (window := round(statistics.median(seconds), 2)) <= 3600:
        raise DataError(
            f"The clips' median length is {window} s, which cannot be a window. Give --window."
        )
    return window


def _cut_recordings(recordings: Sequence[Recording], window: float) -> list[Clip]:
    """Windows of every event and of the time next to it, and some of the rest."""
    near: list[Clip] = []
    far: list[Clip] = []
    for recording in recordings:
        near += _event_cuts(recording, window)
        for cuts in _background_cuts(recording, window):
            # What leads up to an event and follows it, such as a hand on its way back.
            near += cuts[:1] + cuts[1:][-1:]
            far += cuts[1:-1]
    cuts = near + _thin(far, max(_IDLE_CUTS, len(near)))
    return sorted(dict.fromkeys(cuts), key=lambda cut: (cut.path, cut.span))


def _event_cuts(recording: Recording, window: float) -> Iterator[Clip]:
    last, active = max(recording.seconds - window, 0.0), list(recording.events[:0])
    for index, event in enumerate(recording.events):
        needed = SHOWN * min(event.end - event.start, window)
        low, high = (
            min(max(t, 0), last) for t in (event.start + needed - window, event.end - needed)
        )
        active = [other for other in active if other.end > low - window]
        others = active + _until(recording, index + 1, high + window)
        for cut in _thin(_tile(recording.clip(Span(0, window)), low, high, window), _CUTS_AN_EVENT):
            assert cut.span
            shown = [o.label for o in others if _share(o.start, o.end, cut.span) > 0.5]
            yield replace(cut, labels=tuple(dict.fromkeys([event.label, *shown])))
        active.append(event)


def _until(recording: Recording, first: int, time: float) -> list[Event]:
    """The events from the `first` on that start before `time`."""
    stop = bisect.bisect_left(recording.events, time, first, key=lambda event: event.start)
    return list(recording.events[first:stop])


def _share(start: float, end: float, window: Span) -> float:
    overlap = min(end, window.end) - max(start, window.start)
    return overlap / min(end - start, window.end - window.start)


def _background_cuts(recording: Recording, window: float) -> Iterator[list[Clip]]:
    """For each stretch between events, the windows that show too little of any to count."""
    spoilt = []
    for event in recording.events:
        allowed = UNSHOWN * min(event.end - event.start, window)
        spoilt.append((event.start + allowed - window, event.end - allowed))
    reached, last = 0.0, max(recording.seconds - window, 0.0)
    for low, high in [*sorted(spoilt), (last, last)]:
        if min(low, last) >= reached:
            yield _tile(recording.clip(Span(0, window)), reached, min(low, last), window)
        reached = max(reached, high)


def _tile(clip: Clip, low: float, high: float, window: float) -> list[Clip]:
    """Cuts that between them slide over every window which starts from `low` to `high`."""
    count = max(math.ceil((high - low) / window / _SLIDE), 1)
    slack, shift = round((high - low) / window / count / 2, 6), clip.span.start if clip.span else 0
    starts = (round(shift + low + float(p) * (high - low), 6) for p in segment_centres(count))
    return [
        Cut(clip.path, clip.labels, clip.scene, slack, span=Span(t, t + window), fps=clip.fps)
        for t in starts
    ]


def _thin(cuts: list[Clip], most: int) -> list[Clip]:
    return [cuts[int(p * len(cuts))] for p in segment_centres(min(most, len(cuts)))]
