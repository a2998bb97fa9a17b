"""From the names in someone's data to a model's labels.

A table of events often marks more than a model knows: to a fall detector, "Walking" is time in
which no alert is due. So an unknown name there is background, unless it may be a label spelt
another way, which would turn that label's hits into false alarms.
"""

import dataclasses
import difflib
import logging
import re
from collections.abc import Mapping, Sequence

from edgevid.bundle import ModelSpec
from edgevid.bundle.spec import is_background_name
from edgevid.datasets import Clip, Dataset, Recording, read_dataset
from edgevid.datasets.clips import some, speller
from edgevid.errors import DataError, UsageError
from edgevid.files import PathLike

log = logging.getLogger(__name__)
Renames = Mapping[str, str]  # a name in the data, in which * is any text → a label, or "none"


def held_out(spec: ModelSpec, data: PathLike | Dataset, renames: Renames | None = None) -> Dataset:
    """`data`'s validation part, or else all of it, as `val`, with the model's labels."""
    if not (dataset := read_dataset(data)).val and not dataset.val_recordings:
        log.info("%s has no val part, so all of it is scored: it should be unseen.", dataset.root)
    dataset = dataset.to_score()
    clips, recordings = dataset.val, dataset.val_recordings
    names = {name for clip in clips for name in clip.labels}
    names |= {event.label for recording in recordings for event in recording.events}
    labels = [label for output in spec.outputs for label in output.labels]
    found = _renamed(sorted(names), labels, renames or {})
    if unknown := sorted(names - found.keys()):
        if not recordings:
            clip = next(clip for clip in clips if unknown[0] in clip.labels)
            raise DataError(
                f"The class of {clip} is {unknown[0]!r}, which is not one of the model's labels "
                f"({some(labels)}). Remove it, or say which it is: --as '{unknown[0]}=LABEL'"
            )
        _require_unrelated(dataset, unknown, spec, any(found.values()))
        log.warning("Counted as background, since the model has no such label: %s", some(unknown))
    return Dataset(
        dataset.root,
        [],
        [_relabel(clip, found) for clip in clips],
        val_recordings=[_relabel_events(recording, found) for recording in recordings],
    )


def _renamed(names: Sequence[str], labels: Sequence[str], renames: Renames) -> dict[str, str]:
    """Each known name's label; an empty one where it is background that has no label."""
    spell = speller(labels)

    def label_of(name: str) -> str | None:
        return spell(name) or ("" if is_background_name(name) else None)

    found: dict[str, str] = {}
    for pattern, name in renames.items():
        if (label := label_of(name)) is None:
            raise UsageError(
                f"{name!r} is not one of the model's labels ({some(labels)}), or none."
            )
        like = re.compile(".*".join(map(re.escape, pattern.split("*"))), re.IGNORECASE)
        if not (matches := list(filter(like.fullmatch, names))):
            raise UsageError(f"No label in the data is {pattern!r}. It has {some(names)}.")
        found = dict.fromkeys(matches, label) | found
    return {name: label for name in names if (label := label_of(name)) is not None} | found


def _require_unrelated(
    dataset: Dataset, unknown: Sequence[str], spec: ModelSpec, any_known: bool
) -> None:
    actions = [label for output in spec.outputs for label in output.event_thresholds()]
    for name in unknown:
        for label in actions:
            short, long = sorted((name.casefold(), label.casefold()), key=len)
            alike = difflib.SequenceMatcher(None, short, long).ratio() >= 0.75
            if alike or (len(short) > 2 and short in long):
                raise DataError(
                    f"{dataset.root} has the label {name!r}, and the model has {label!r}. Say "
                    f"whether they are the same: --as '{name}={label}', or --as '{name}=none'"
                )
    if not any_known:
        raise DataError(
            f"None of the labels in {dataset.root} ({some(unknown)}) is one of the model's "
            f"({some(actions)}). Say which is which, as in --as '{unknown[0]}=LABEL'; or, to "
            "count only false alarms, --as '*=none'"
        )


def _relabel(clip: Clip, found: Mapping[str, str]) -> Clip:
    labels = dict.fromkeys(label for name in clip.labels if (label := found.get(name)))
    return dataclasses.replace(clip, labels=tuple(labels))


def _relabel_events(recording: Recording, found: Mapping[str, str]) -> Recording:
    events = [(event, found.get(event.label)) for event in recording.events]
    kept = (dataclasses.replace(event, label=label) for event, label in events if label)
    return dataclasses.replace(recording, events=tuple(kept))
