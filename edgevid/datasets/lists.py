"""Lists of clips with no header: one clip a line, or an array in JSON.

| source                          | a line                                      |
| Jester, Something-Something V1  | <id>;<name>                                 |
| UCF101                          | <class>/<video> [<number from 1>]           |
| mmaction2's videos              | <video> <number>...                         |
| TRN-pytorch, mmaction2's frames | <folder> <frames> <number>...               |
| mmaction2's frames with offsets | <folder> <first from 0> <frames> <number>   |
| TRN-pytorch's segments          | <folder> <first from 1> <last> <number>     |
"""

import csv
import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from edgevid.datasets.clips import Clip, by_class, tidy
from edgevid.datasets.context import NUMBER, Context, frame_rate
from edgevid.datasets.finding import Unrelated, is_video
from edgevid.datasets.table import SEPARATORS, cells_of, filled_lines, is_json, line_fault, unwrap
from edgevid.errors import DataError
from edgevid.video.clip import Span
from edgevid.video.folder import frame_names
from edgevid.video.frame import DEFAULT_FPS

_SEPARATOR = re.compile(f"[{SEPARATORS}]")
_UCF_LIST = re.compile(r"(train|test)list\d", re.IGNORECASE)
_UCF_GROUP = re.compile(r"v_.+_g\d\d(?=_c\d\d)")  # clips that were cut from one video
_SAMPLE = 200


class Entry(NamedTuple):
    line: int
    name: str
    fields: list[str]  # what follows the name


def read_list(source: Path, text: str, context: Context) -> list[Clip]:
    in_json = is_json(source, text)
    entries = _from_json(source, text) if in_json else _from_lines(source, text, context)
    paths = context.find([entry.name for entry in entries], source)
    kind = Counter(map(_kind, entries)).most_common(1)[0][0]
    if odd := next((entry for entry in entries if _kind(entry) != kind), None):
        raise line_fault(source, odd.line, f"does not give {kind} after the clip, as others do")
    fps = frame_rate(source, next(iter(paths.values())))

    spans: Sequence[Span | None] = [None] * len(entries)
    if kind == "numbers" and not in_json and not is_video(entries[0].name):
        entries, spans = _less_frame_counts(source, entries, paths, fps or DEFAULT_FPS)
    if kind != "a name" and (folders := _class_folders(source, entries, context)):
        entries = [Entry(e.line, e.name, [name]) for e, name in zip(entries, folders, strict=True)]
    elif kind == "nothing":
        raise DataError(f"{source} gives no labels. Give a list that has a label after each clip.")
    spelling = context.spell((f for entry in entries for f in entry.fields), source, numbered=True)

    labels: dict[tuple[str, Span | None], tuple[str, ...]] = {}
    for entry, span in zip(entries, spans, strict=True):
        if entry.name in paths:
            names = (*labels.get((entry.name, span), ()), *map(spelling.__getitem__, entry.fields))
            labels[entry.name, span] = tuple(dict.fromkeys(names))
    return by_class(
        Clip(paths[name], names, _scene(name, span), span=span, fps=fps)
        for (name, span), names in labels.items()
    )


def _kind(entry: Entry) -> str:
    if not entry.fields:
        return "nothing"
    return "numbers" if all(map(NUMBER.fullmatch, entry.fields)) else "a name"


def _scene(name: str, span: Span | None) -> str | None:
    group = _UCF_GROUP.search(name.rpartition("/")[2])
    return group[0] if group else name if span else None


def _from_json(source: Path, text: str) -> list[Entry]:
    def entry(index: int, item: Mapping[str, Any]) -> Entry:
        name = item["id"] if "id" in item else item.get("filename") or item["frame_dir"]
        # Something-Something's "label" names the objects. Its class is the template.
        label = re.sub(r"[][]", "", item.get("template", "")) if "id" in item else item.get("label")
        labels = label if isinstance(label, list) else [] if label in (None, "") else [label]
        return Entry(index, str(name), list(map(str, labels)))

    try:
        return [entry(*numbered) for numbered in enumerate(json.loads(text), 1)]
    except (ValueError, RecursionError) as error:
        raise DataError(f"{source} is not whole JSON ({error}). Download it again.") from error
    except (TypeError, LookupError, AttributeError) as error:
        raise Unrelated(f'{source} is not an array of objects with "id" and "template".') from error


def _from_lines(source: Path, text: str, context: Context) -> list[Entry]:
    lines = [(number, unwrap(line)) for number, line in filled_lines(text)]
    sample = [line for _, line in lines[-_SAMPLE:]]
    firsts = Counter(found[0] if (found := _SEPARATOR.search(line)) else " " for line in sample)
    separator = max(SEPARATORS + " ", key=firsts.__getitem__)
    # Commas may group an id's digits, and then no other separator would be on every line.
    separator = next((s for s in ";\t" if all(s in line for line in sample)), separator)
    entries = []
    for number, line in lines:
        try:
            name, *fields = _words(line) if separator == " " else cells_of(line, separator)
        except csv.Error as error:
            raise Unrelated(f"Cannot read line {number} of {source}: {error}.") from error
        entries.append(Entry(number, name.strip(), fields))

    if 2 * sum(_has_times(entry, separator) for entry in entries[-_SAMPLE:]) >= max(len(sample), 1):
        context.finder.find([entry.name for entry in entries], source, choose=True)  # or Unrelated
        raise DataError(
            f"{source} seems to give times. Head its columns file, start, end and label."
        )
    # Names hold commas, so cells are joined again, unless the table really has more columns.
    columns = all(len(entry.fields) > 1 for entry in entries[len(entries) // 2 :])
    for _, _, fields in entries:
        if len(fields) > 1 and not NUMBER.fullmatch(fields[0].strip()):
            in_prose = fields[1].startswith(" ") and not fields[0].startswith(" ")
            fields[:] = fields[:1] if columns and not in_prose else [separator.join(fields)]
        fields[:] = [field.strip() for field in fields]
    # What lies above the first row of the usual kind is a title or a header.
    usual = Counter(map(_shape, entries[-_SAMPLE:][::-1])).most_common(1)
    first = next((i for i, entry in enumerate(entries) if _shape(entry) == usual[0][0]), 0)
    return entries[0 if any(is_video(entry.name) for entry in entries[:first]) else first :]


def _has_times(entry: Entry, separator: str) -> bool:
    """Two numbers and a name; or a video and three numbers, in a table."""
    numbers = sum(bool(re.fullmatch(r"\s*\d[\d.,:]*\s*", field)) for field in entry.fields)
    in_table = separator != " " and is_video(entry.name)
    return 2 <= numbers < len(entry.fields) or (in_table and numbers == 3)


def _shape(entry: Entry) -> tuple[str, bool]:
    return _kind(entry), is_video(entry.name) or bool(re.search(r"[/\\\d]", entry.name))


def _words(line: str) -> list[str]:
    """Split at spaces. A video's name, which ends with its extension, may hold some."""
    words = line.split()
    count = next((i for i, word in enumerate(words, 1) if is_video(word.strip('"'))), 1)
    return [" ".join(words[:count]).strip('"'), *words[count:]]


def _less_frame_counts(
    source: Path, entries: list[Entry], paths: Mapping[str, Path], fps: float
) -> tuple[list[Entry], Sequence[Span | None]]:
    """Entries of folders with their classes alone, and the spans that their other numbers give."""
    counts = {len(entry.fields) for entry in entries}
    if counts == {1}:
        return entries, [None] * len(entries)
    if 1 in counts:
        short = next(entry for entry in entries if len(entry.fields) == 1)
        raise line_fault(source, short.line, "does not give both a count of frames and a class")
    if counts != {3} or _starts_with_counts(entries, paths):
        return [Entry(e.line, e.name, e.fields[1:]) for e in entries], [None] * len(entries)
    spans = []
    for entry in entries:
        a, b = (int(float(field.replace(",", "."))) for field in entry.fields[:2])
        first, stop = (max(a - 1, 0), b) if "segments" in source.name.lower() else (a, a + b)
        if stop <= first:
            raise line_fault(source, entry.line, "gives a span of no frames. Remove it")
        spans.append(Span(round(first / fps, 6), round(stop / fps, 6)))
    return [Entry(e.line, e.name, e.fields[2:]) for e in entries], spans


def _starts_with_counts(entries: Sequence[Entry], paths: Mapping[str, Path]) -> bool:
    """Whether three numbers are a count and two classes, and not a span and one."""
    there = [entry for entry in entries if entry.name in paths]
    sample = there[:: len(there) // 20 + 1]
    fits = 0
    for entry in sample:
        if not (folder := paths[entry.name]).is_dir():
            raise DataError(f"{folder} is listed by its frames' numbers. Give a folder of frames.")
        count = len(frame_names(path.name for path in folder.iterdir()))
        fits += abs(count - float(entry.fields[0].replace(",", "."))) <= 1  # flow has one fewer
    return 2 * fits > len(sample)


def _class_folders(source: Path, entries: Sequence[Entry], context: Context) -> list[str]:
    """The folder of each clip, if those are the classes. UCF101's test lists give nothing else."""
    folders = ["".join(e.name.replace("\\", "/").split("/")[-2:-1]) for e in entries]
    if not all(folders) or any(len(entry.fields) > 1 for entry in entries):
        return []
    if not entries[0].fields or _UCF_LIST.match(source.name):
        return folders
    if listed := context.classes(source):
        return folders if set(map(tidy, set(folders))) <= set(listed[1]) else []
    pairs = {(folder, entry.fields[0]) for folder, entry in zip(folders, entries, strict=True)}
    one_each = len(pairs) == len(set(folders)) == len({number for _, number in pairs})
    context.folders_are_classes |= one_each and len(pairs) > 1
    return folders if context.folders_are_classes else []
