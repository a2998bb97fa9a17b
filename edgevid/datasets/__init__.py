"""Labelled clips on disk. Needs no torch, so `eval` runs on a device."""

from edgevid.datasets.clips import (
    BACKGROUND,
    Clip,
    Dataset,
    Event,
    Recording,
    match_labels,
    readable,
)
from edgevid.datasets.reading import read_dataset, read_footage
from edgevid.video.clip import Span

__all__ = [
    "BACKGROUND",
    "Clip",
    "Dataset",
    "Event",
    "Recording",
    "Span",
    "match_labels",
    "read_dataset",
    "read_footage",
    "readable",
]
