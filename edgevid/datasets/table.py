"""Rows and cells of a text table, as a program writes it or a spreadsheet saves it."""

import csv
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from edgevid.errors import DataError

MAX_CHARACTERS = 256_000_000  # some ten times Something-Something's training list
SEPARATORS = ";\t,|"
_ABOVE_HEADER = 50  # rows of titles and notes
_QUOTED = re.compile(r'"((?:[^"]|"")+)"')


class Row(NamedTuple):
    line: int  # counted from 1, as a spreadsheet shows it
    cells: list[str]  # never empty, and the last is not blank


class Table(NamedTuple):
    path: Path
    separator: str
    header: list[str]
    places: dict[str, int]  # of the columns that were found
    body: list[Row]

    @property
    def titles(self) -> dict[str, str]:
        return {name: self.header[place].strip() for name, place in self.places.items()}

    def records(self) -> list[tuple[int, dict[str, str]]]:
        """Each line's number and its cell in each column found, unless all of those are blank."""
        records = (
            (line, {name: "".join(cells[i : i + 1]).strip() for name, i in self.places.items()})
            for line, cells in self.body
        )
        return [record for record in records if any(record[1].values())]

    def fault(self, line: int, what: str) -> DataError:
        return line_fault(self.path, line, what)


def line_fault(path: Path, line: int, what: str) -> DataError:
    return DataError(f"Line {line} of {path} {what}.")


def read_text(path: Path, most: int = MAX_CHARACTERS) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(most + 1)
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeError as error:
        raise DataError(
            f'{path} is not UTF-8 text. Save it as UTF-8 ("CSV UTF-8" in a spreadsheet).'
        ) from error
    if len(text) > most:
        raise DataError(f"{path} is over {most:,} characters long. Split it.")
    return text


def is_json(path: Path, text: str) -> bool:
    return path.suffix.lower() == ".json" or bool(re.match(r'\s*(\{|\[\s*["{\[])', text))


def filled_lines(text: str) -> list[tuple[int, str]]:
    """The lines that hold more than separators, with their numbers."""
    lines = enumerate(text.split("\n"), 1)
    return [(number, line.strip()) for number, line in lines if line.strip(' \t,;|"\xa0')]


def unwrap(line: str) -> str:
    """A line that a spreadsheet took for one cell, less the quotes and padding that it added."""
    line = line.strip(",;\t ")
    quoted = _QUOTED.fullmatch(line)
    return quoted[1].replace('""', '"') if quoted else line


def cells_of(line: str, separator: str) -> list[str]:
    """Raises csv.Error."""
    if '"' not in line:
        return _unpadded(line.split(separator))
    return _unpadded(next(csv.reader([line], delimiter=separator, skipinitialspace=True)))


def _unpadded(cells: list[str]) -> list[str]:
    while cells and not cells[-1].strip():
        cells.pop()
    return cells


def split_rows(text: str, separator: str) -> Iterator[Row]:
    """The rows that hold something, less the blank cells that pad them. Raises csv.Error."""
    lines = (match[0] for match in re.finditer(r".*\n|.+", text))  # no copy of a long text
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    for cells in reader:
        if _unpadded(cells):
            yield Row(reader.line_num, cells)


def find_table(path: Path, text: str, columns: Mapping[str, str], needed: set[str]) -> Table | None:
    """The table below the first row that has the `needed` columns, if there is one.

    `columns` gives each column's name and a pattern for its title, which is matched in lower case
    and with a space for all punctuation. Earlier alternatives (split by " | ") are preferred.
    """
    for separator in SEPARATORS:
        rows = split_rows(text, separator)
        try:
            for _, (_, header) in zip(range(_ABOVE_HEADER), rows, strict=False):
                if needed <= (places := _places(header, columns)).keys():
                    break
            else:
                continue
        except csv.Error:
            continue
        try:
            body = [row for row in rows if row.cells != header]  # two sheets may have been joined
        except csv.Error as error:
            raise DataError(f"Cannot read {path}: {error}. Look for an unclosed quote.") from error
        return Table(path, separator, header, places, body)
    return None


def _places(header: list[str], columns: Mapping[str, str]) -> dict[str, int]:
    titles = [" ".join(re.findall(r"[^\W_]+", cell[:100].casefold())) for cell in header]
    places: dict[str, int] = {}
    for name, patterns in columns.items():
        for pattern in patterns.split(" | "):
            for place, title in enumerate(titles):
                if place not in places.values() and re.fullmatch(pattern, title):
                    places.setdefault(name, place)
    return places
