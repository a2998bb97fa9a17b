"""A table of `file, start, end, label`: long recordings, with a row for each event.

A row with a file and nothing else is a recording in which nothing happens. A table with no times
at all is a list of whole clips.
"""

import bisect
import contextlib
import itertools
import re
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path

from edgevid.datasets.clips import (
    BACKGROUND,
    Clip,
    Dataset,
    Event,
    Recording,
    by_class,
    in_order,
    tidy,
)
from edgevid.datasets.context import NUMBER, Context, frame_rate
from edgevid.datasets.finding import Unrelated
from edgevid.datasets.folders import VAL_NAMES
from edgevid.datasets.table import Table, find_table
from edgevid.datasets.times import decimal_mark, parse_time, unit_of
from edgevid.errors import DataError
from edgevid.video.clip import Span, clip_seconds

_TIME = (
    r"( ?(time|stamp|timestamp|at))?( in)?( ?(s|secs?|seconds?|ms|msec|milliseconds|min|minutes))?"
)
_TIME += r"(( hh?)? mm? ss)?"
_COLUMNS = {
    "file": "file | (file|video|clip|recording)( ?(name|path|file))?"
    " | path | folder | frame dir | video ?id | id",
    "label": "labels? | (class|action|event|activity|gesture|category)( ?(name|label|type))?"
    " | (class|label) ?(id|index|idx)",
    "start": f"(t |time )?(start|begin|onset|from){_TIME}",
    "end": f"(t |time )?(end|stop|offset|finish|to|until){_TIME}",
    "length": f"(duration|length){_TIME}",
    "split": "split | subset",
    "scene": "scene",
    "frame": "(start|first|begin) ?frame.* | frame ?start",
}
_TIMES = ("start", "end", "length")
_BACKGROUND_CLIPS = 200  # or as many as there are events: a day of it would drown them
_BACKGROUND_S = 2.0  # where there is no event to take a length from

Cells = dict[str, str]


def find_clips_table(path: Path, text: str) -> Table | None:
    return find_table(path, text, _COLUMNS, {"file", "label"})


def refuse_unlabelled_table(path: Path, text: str) -> None:
    if table := find_table(path, text, _COLUMNS, {"file", "start"}):
        raise Unrelated(
            f"{path} has the columns {', '.join(table.titles.values())}, and no column of labels. "
            "Give it the header file,start,end,label."
        )


def read_clips_table(table: Table, context: Context) -> Dataset:
    _check_columns(table)
    rows, timed = table.records(), "start" in table.titles
    if not rows:
        raise DataError(f"{table.path} has a header and no rows. Add a row for each event.")
    for line, cells in rows:
        if not cells["file"]:
            raise table.fault(line, "names no file. Give the file on every row")
    if timed:
        _check_commas(table)
    names = [cells["file"] for _, cells in rows]
    # A recording that is left out would take its events with it, so each must be there.
    paths = (context.finder.find if timed else context.find)(names, table.path)
    spelling = context.spell([cells["label"] for _, cells in rows], table.path, numbered=not timed)

    rows_of: dict[Path, list[tuple[int, Cells]]] = {}
    for line, cells in rows:
        if path := paths.get(cells["file"]):
            rows_of.setdefault(path, []).append((line, cells | {"label": spelling[cells["label"]]}))
        elif timed:
            where = f"is not in or below {context.finder.home}"
            raise table.fault(line, f"names {cells['file']!r}, which {where}. Mend the name")

    sides = _sides(table, rows_of)
    fps = frame_rate(table.path, next(iter(rows_of)))
    if not timed:
        clips = [[_whole(table, path, rows_of[path], fps) for path in side] for side in sides]
        return Dataset(table.path, by_class(clips[0]), by_class(clips[1]))
    times = (cells.get(column, "") for _, cells in rows for column in _TIMES)
    mark = decimal_mark(times, table.separator)
    train, val = ([_recording(table, p, rows_of[p], mark, fps) for p in side] for side in sides)
    return Dataset(table.path, cut_clips(train), cut_clips(val), train, val)


def cut_clips(recordings: Sequence[Recording]) -> list[Clip]:
    """A clip for each event, then unlabelled ones of the events' usual length from all the gaps."""
    clips = [clip for recording in recordings for clip in _event_clips(recording)]
    lengths = [e.end - e.start for recording in recordings for e in recording.events]
    length = statistics.median(lengths or [_BACKGROUND_S])
    gaps = [(recording, gap) for recording in recordings for gap in recording.gaps()]
    # The gaps' whole pieces are numbered through, and taken at even steps.
    firsts = [0, *itertools.accumulate(int((gap.end - gap.start) / length) for _, gap in gaps)]
    count = min(firsts[-1], max(len(clips), _BACKGROUND_CLIPS))
    for piece in ((2 * i + 1) * firsts[-1] // (2 * count) for i in range(count)):
        index = bisect.bisect_right(firsts, piece) - 1
        recording, gap = gaps[index]
        step = (gap.end - gap.start) / (firsts[index + 1] - firsts[index])
        start = gap.start + (piece - firsts[index]) * step + (step - length) / 2
        clips.append(recording.clip(Span(round(start, 6), round(start + length, 6))))
    return clips


def _event_clips(recording: Recording) -> Iterable[Clip]:
    """Each event also has the labels of others that go on for more than half of it."""
    labels = [[event.label] for event in recording.events]
    open_: list[int] = []
    for index, event in enumerate(events := recording.events):
        open_ = [other for other in open_ if events[other].end > event.start]
        for other in open_:
            shared = min(event.end, events[other].end) - event.start
            for a, b in ((index, other), (other, index)):
                if 2 * shared > events[a].end - events[a].start:
                    labels[a].append(events[b].label)
        open_.append(index)
    return dict.fromkeys(
        recording.clip(Span(event.start, event.end), dict.fromkeys(names))
        for event, names in zip(events, labels, strict=True)
    )


def _check_columns(table: Table) -> None:
    found = table.titles.keys()
    if "frame" in found and "start" not in found:
        raise DataError(
            f"{table.path} has {table.titles['frame']!r}, in frames. Give start and end in seconds."
        )
    if ("end" in found and "start" not in found) or (
        "start" in found and not found & {"end", "length"}
    ):
        raise DataError(
            f"{table.path} has the columns {', '.join(table.titles.values())}. Give it the header "
            "file,start,end,label."
        )
    if "start" not in found and (titles := _like_times(table)):
        raise DataError(
            f"{table.path} has {titles}, which may be times. Call them start and end, or else "
            "remove them."
        )


def _check_commas(table: Table) -> None:
    """`2,5` with no quotes is two cells, which moves a part of a time into the label's column."""
    for line, cells in table.body if table.separator == "," else ():
        if len(cells) > len(table.header) and NUMBER.fullmatch(
            cells[table.places["label"]].strip()
        ):
            cause = "has more cells than the header. Write times with a decimal point, as 83.5"
            raise table.fault(line, cause)


def _like_times(table: Table) -> str | None:
    """The titles of two neighbouring columns of rising times, which would be ignored."""
    unknown = set(range(len(table.header))) - set(table.places.values())
    for place in sorted(unknown & {place - 1 for place in unknown}):
        cells = (row.cells[place : place + 2] for row in table.body[:100])
        with contextlib.suppress(ValueError):
            pairs = [[parse_time(cell, ".") for cell in pair] for pair in cells if any(pair)]
            if pairs and all(a < b for a, b in pairs) and table.header[place].lower() != "width":
                return " and ".join(map(repr, table.header[place : place + 2]))
    return None


def _sides(table: Table, rows_of: dict[Path, list[tuple[int, Cells]]]) -> list[list[Path]]:
    """The training files and the validation files. `test` serves where there is no `val`."""
    sides: dict[str, list[Path]] = {}
    for path, rows in sorted(rows_of.items()):
        named = {cells.get("split", "").casefold(): line for line, cells in rows}
        named.pop("", None)
        if len(named) > 1:
            cause = f"puts {path.name} in a second split. Keep each recording on one side"
            raise table.fault(max(named.values()), cause)
        name = re.sub("(?<=train)ing|(?<=test)ing", "", next(iter(named), "train"))
        if name not in ("train", *VAL_NAMES):
            raise table.fault(max(named.values()), f"has the split {name!r}. Write train or val")
        sides.setdefault(name if name in ("train", "test") else "val", []).append(path)
    return [sides.get("train", []), sides.get("val") or sides.get("test", [])]


def _scene(rows: Sequence[tuple[int, Cells]]) -> str | None:
    return next((tidy(cells["scene"]).casefold() for _, cells in rows if cells.get("scene")), None)


def _whole(table: Table, path: Path, rows: Sequence[tuple[int, Cells]], fps: float | None) -> Clip:
    for line, cells in rows:
        if not cells["label"]:
            raise table.fault(line, f"has no label. Give one, such as {BACKGROUND}")
    labels = dict.fromkeys(cells["label"] for _, cells in rows)
    return Clip(path, tuple(labels), _scene(rows), fps=fps)


def _recording(
    table: Table, path: Path, rows: Sequence[tuple[int, Cells]], mark: str | None, fps: float | None
) -> Recording:
    seconds = clip_seconds(path, fps)
    events = set()
    for line, cells in rows:
        start, end, length = (_time(table, line, cells, k, mark) for k in _TIMES)
        if end is None and start is not None and length is not None:
            end = round(start + length, 6)
        if start is None and end is None:
            start, end = 0.0, seconds
        elif start is None or end is None:
            raise table.fault(line, "has only one of start and end. Give both")
        elif not cells["label"]:
            raise table.fault(line, "has times and no label. Give one, or remove the times")
        elif end <= start:
            cause = f"starts at {start:g} s and ends at {end:g} s. Make it end after it starts"
            raise table.fault(line, cause)
        elif start >= seconds:
            raise table.fault(
                line,
                f"starts at {cells['start']} ({start:g} s), but {path.name} lasts {seconds:.1f} s. "
                "Give seconds since its first frame: a spreadsheet may turn 1:23 into 01:23:00",
            )
        if cells["label"] not in ("", BACKGROUND):
            events.add(Event(cells["label"], start, min(end, seconds)))
    return Recording(path, seconds, in_order(events), _scene(rows) or str(path), fps)


def _time(table: Table, line: int, cells: Cells, column: str, mark: str | None) -> float | None:
    if not (cell := cells.get(column)):
        return None
    try:
        return parse_time(cell, mark, unit_of(table.titles[column]) or 1.0)
    except ValueError as error:
        cause = f"has the {column} {cell[:40]!r}, which {error}. Write it as 83.5 or 1:23.5"
        raise table.fault(line, cause) from None
