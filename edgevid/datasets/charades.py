"""Charades: a row for each video, with all of its actions in one cell, as `c092 11.90 21.20;…`."""

import re
from pathlib import Path

from edgevid.datasets.clips import Clip, Dataset, Event, Recording, in_order
from edgevid.datasets.context import Context
from edgevid.datasets.recordings import cut_clips
from edgevid.datasets.table import Row, Table, find_table
from edgevid.errors import DataError

_FPS = 24.0  # of its folders of frames
_COLUMNS = {name: name for name in ("id", "subject", "actions", "length")}
_SECONDS = r"\d+(?:[.,]\d+)?"
_ACTION = re.compile(rf"\bc(\d{{3}})\s+({_SECONDS})\s+({_SECONDS})", re.IGNORECASE)


def find_charades_table(path: Path, text: str) -> Table | None:
    return find_table(path, text, _COLUMNS, {"id", "actions", "length"})


def read_charades(table: Table, context: Context, *, for_training: bool) -> Dataset:
    """Training takes a clip for each action. Charades is scored on whole videos."""
    rows = {row.line: row for row in table.body}
    records = table.records()
    paths = context.find([cells["id"] for _, cells in records], table.path)
    listed = context.classes(table.path)
    recordings = []
    for line, cells in records:
        if path := paths.get(cells["id"]):
            seconds = _length(table, rows[line], cells["length"])
            events = []
            # A spreadsheet that splits at semicolons too spreads the actions over many cells.
            for code, *times in _ACTION.findall(";".join(rows[line].cells)):
                if listed and int(code) >= len(listed[1]):
                    raise DataError(f"{listed[0]} does not name c{code}. Give Charades' own list.")
                start, end = (float(time.replace(",", ".")) for time in times)
                # Many actions are marked past the video's end, and its authors say to cut them.
                if start < (end := min(end, seconds)):
                    events.append(Event(listed[1][int(code)] if listed else f"c{code}", start, end))
            scene = cells.get("subject") or str(path)
            recordings.append(Recording(path, seconds, in_order(events), scene, _FPS))
    clips = cut_clips(recordings) if for_training else list(map(_whole, recordings))
    return Dataset(table.path, clips, [], recordings)


def _length(table: Table, row: Row, cell: str) -> float:
    for text in (cell, row.cells[-1].strip()):
        if re.fullmatch(_SECONDS, text):
            return float(text.replace(",", "."))
    raise table.fault(row.line, f"has the length {cell[:40]!r}. Give the video's, in seconds")


def _whole(recording: Recording) -> Clip:
    labels = dict.fromkeys(event.label for event in recording.events)
    return Clip(recording.path, tuple(labels), recording.scene, fps=recording.fps)
