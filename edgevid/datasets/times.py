"""Times in a table, as people type them and spreadsheets save them: 83.5, 83,5 or 1:23.5."""

import re
from collections.abc import Iterable

_CLOCK = re.compile(r"(?:(\d+):)?(\d+):([0-5]?\d(?:[.,]\d+)?)")
_UNIT = re.compile(r"(ms|msec|milliseconds?|min|minutes?|s|secs?|seconds?)$")
_GROUPED = re.compile(r"[1-9]\d{0,2}([.,])\d{3}")  # 1,234: a thousand and more, or one and a bit
_NUMBER = re.compile(r"(\d+\.?\d*|\.\d+)(e[-+]?\d{1,2})?")


def unit_of(text: str) -> float | None:
    """Seconds in the unit that a cell or a column's title ends with."""
    if not (found := _UNIT.search(text.casefold().rstrip(")] "))):
        return None
    return 1e-3 if found[1][:3] in ("ms", "mse", "mil") else 60.0 if found[1][0] == "m" else 1.0


def decimal_mark(cells: Iterable[str], separator: str) -> str | None:
    """The mark that the cells show to be the decimal one, or else that the separator suggests."""
    shown, unsure = set(), set()
    for cell in map(_bare, cells):
        if grouped := _GROUPED.fullmatch(cell):
            unsure.add(grouped[1])
        elif (marks := re.findall("[.,]", cell)) and marks.count(marks[-1]) == 1:
            shown.add(marks[-1])
    if shown:
        return shown.pop() if len(shown) == 1 else None
    if unsure == {"."}:  # milliseconds are written so far more often than thousands
        return "."
    return "," if unsure == {","} and separator == ";" else None


def parse_time(cell: str, mark: str | None, unit: float = 1.0) -> float:
    """Seconds. Raises ValueError, with a cause that can follow the cell in a sentence."""
    text = _bare(cell)
    if clock := _CLOCK.fullmatch(text):
        hours, minutes, seconds = (float(part.replace(",", ".")) for part in clock.groups("0"))
        return round(3600 * hours + 60 * minutes + seconds, 6)
    if grouped := _GROUPED.fullmatch(text):
        if mark is None:
            raise ValueError("could have a decimal mark or a thousands mark")
        text = text if grouped[1] == mark else text.replace(grouped[1], "")
    elif grouped := re.fullmatch(r"\d{1,3}([.,])\d{3}(\1\d{3})*((?!\1)[.,]\d+)?", text):
        text = text.replace(grouped[1], "") if grouped[2] or grouped[3] else text
    if not _NUMBER.fullmatch(text := text.replace(",", ".")):
        raise ValueError("is not a time since the recording began")
    return round(float(text) * (unit_of(cell) or unit), 6)


def _bare(cell: str) -> str:
    """Without its unit, and the spaces and apostrophes that group digits."""
    text = _UNIT.sub("", cell.casefold()).strip().lstrip("+'")
    return re.sub(r"(?<=\d)[\s'\u2019](?=\d{3}(?!\d))", "", text)
