"""Read class names from the files that datasets and people keep them in."""

import csv
import json
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from edgevid.datasets.clips import tidy
from edgevid.datasets.table import cells_of, filled_lines, is_json, read_text, unwrap
from edgevid.errors import DataError

_MAX_CHARACTERS = 16_000_000
_ID = re.compile(r"\d{1,9}(\.0)?")  # a spreadsheet may write 3 as 3.0
_CODED = re.compile(r'^"?c(\d{3})"?[ ,;\t]')  # Charades has "c000 Holding some clothes"
HEADER = re.compile(r"(class|label|category|action)?[ _]?(e?s|names?)?|categories", re.IGNORECASE)

Names = tuple[str, ...]


def read_names(path: Path) -> dict[str, Names]:
    """Each list in the file, under its key; "" for a file of one list."""
    text = read_text(path, _MAX_CHARACTERS)
    try:
        lists = _from_json(json.loads(text)) if is_json(path, text) else {"": _from_lines(text)}
        return {key: checked(names) for key, names in lists.items()}
    except (ValueError, RecursionError, csv.Error) as error:
        raise DataError(
            f"Cannot take labels from {path}: {error}. Give one name a line, id,name rows, or JSON."
        ) from error


def checked(names: Sequence[Any]) -> Names:
    """Raise ValueError unless these can name a model's classes."""
    if not names:
        raise ValueError("it has no names")
    for index, name in enumerate(names):
        if not isinstance(name, str) or not name.strip():
            raise ValueError(f"class {index} has {str(name)[:40]!r} for a name")
    # As class folders are named, so that `eval` matches them.
    cleaned = tuple(map(tidy, names))
    name, count = Counter(cleaned).most_common(1)[0]
    if count > 1:
        raise ValueError(f"{name[:60]!r} names {count} classes")
    return cleaned


def _from_json(data: Any) -> dict[str, list[Any]]:
    if isinstance(data, dict) and "id2label" in data:  # a Hugging Face config.json
        data = data["id2label"]
    if isinstance(data, dict) and data and all(isinstance(v, list | dict) for v in data.values()):
        return {key: _json_names(value) for key, value in data.items()}
    return {"": _json_names(data)}


def _json_names(data: Any) -> list[Any]:
    if isinstance(data, dict):
        if all(_ID.fullmatch(str(value)) for value in data.values()):
            return _by_id([(str(index), name) for name, index in data.items()])
        return _by_id(list(data.items()))
    if not isinstance(data, list):
        raise ValueError("it is neither a list of names nor a map between names and ids")
    if data and all(isinstance(item, dict) for item in data):
        return _by_id([(str(x.get("id")), x.get("name", x.get("label"))) for x in data])
    return data


def _from_lines(text: str) -> list[str]:
    lines = [line for _, line in filled_lines(text)]
    if len(coded := [*filter(_CODED.match, map(unwrap, lines))]) > max(len(lines) / 2, 1):
        return _by_id(
            [(m[1], unwrap(line[m.end() :])) for line in coded if (m := _CODED.match(line))]
        )
    for separator in ";\t,":
        rows = [cells_of(line, separator) for line in lines]
        for id_last in (False, True):
            if pairs := _table(rows, separator, id_last):
                return _by_id(pairs)
    # "1 Archery", as UCF101 has it. "1 finger", "2 fingers", "3 fingers" are names.
    words = [unwrap(line).split(maxsplit=1) for line in lines]
    numbered = [(row[0], row[1]) for row in words if len(row) == 2 and _ID.fullmatch(row[0])]
    if len({name for _, name in numbered}) == len(lines) > 2 and _is_count(numbered):
        return _by_id(numbered)
    return [unwrap(line) for line in lines]


def _table(rows: Sequence[list[str]], separator: str, id_last: bool) -> list[tuple[str, str]]:
    """(id, name) of each row; empty if most rows have no id at that end."""
    if id_last:
        rows = [row[-1:] + row[:-1] for row in rows]
    data = [i for i, row in enumerate(rows) if len(row) > 1 and _ID.fullmatch(row[0].strip())]
    if not data or len(data) < min(len(rows) / 2, 2):
        return []
    body = rows[data[0] :]  # what lies above is a title or a header
    if len(data) < len(body):
        if 2 * len(data) <= len(body):
            return []
        odd = next(row for i, row in enumerate(body, data[0]) if i not in data)
        raise ValueError(f"the row {separator.join(odd)[:60]!r} is not an id and a name")
    # Names hold commas, so cells are joined again, unless the table really has more columns.
    columns = min(map(len, body)) > 2 or (data[0] > 0 and len(rows[data[0] - 1]) > 2)
    return [(row[0].strip(), row[1] if columns else separator.join(row[1:])) for row in body]


def _is_count(pairs: Sequence[tuple[str, Any]]) -> bool:
    ids = sorted(int(float(index)) for index, _ in pairs)
    return ids in (list(range(len(ids))), list(range(1, len(ids) + 1)))


def _by_id(pairs: Sequence[tuple[str, Any]]) -> list[Any]:
    if odd := [index for index, _ in pairs if not _ID.fullmatch(index)]:
        raise ValueError(f"{odd[0][:40]!r} is not a class's number")
    if not _is_count(pairs):
        raise ValueError(f"the ids of its {len(pairs)} rows do not count up from 0 or 1, each once")
    return [name for _, name in sorted(pairs, key=lambda pair: float(pair[0]))]
