"""Find the videos that a list names.

Lists give paths from a root that they do not state, often without the extension, and with the
slashes and letter case of another system. Each folder is listed once, however long the list.
"""

import logging
import os
import posixpath
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from edgevid.datasets.folders import VIDEO
from edgevid.datasets.sides import side_in, side_of
from edgevid.errors import DataError
from edgevid.video.folder import is_visible

_DEPTH = 3
_MAX_SUBFOLDERS = 1000  # more than this are clips, not places to look for them
_NUMBER = re.compile(r"(\d+|[1-9]\d{0,2}(?:[.,'\s]\d{3})+)([.,]00?)?")
_ABSOLUTE = re.compile(r"([A-Za-z]:)?/")
log = logging.getLogger(__name__)


class Unrelated(DataError):
    """A file names no clip that is there, so it may be no list of clips at all."""


class Finder:
    def __init__(self, home: Path) -> None:
        self.home = home
        self._listings: dict[str, dict[str, str]] = {}
        self._subfolders: dict[str, list[str]] = {}

    def find(self, names: Sequence[str], source: Path, *, choose: bool = False) -> dict[str, Path]:
        """The file or folder of each name in or below the folder of `source`, or else home.

        Where several folders hold a name, that is an error unless `choose` allows the likeliest.
        A name that is listed twice may mean two clips, so then it must be of another kind.
        """
        if not names:
            raise Unrelated(f"{source} lists no clips. Add a row for each.")
        wanted = {name: name.replace("\\", "/").removeprefix("./") for name in names}
        absolute = {name: path for name, path in wanted.items() if _ABSOLUTE.match(path)}
        found = {name: path for name, path in absolute.items() if Path(path).exists()}
        if moved := {name: path for name, path in absolute.items() if name not in found}:
            shared = posixpath.dirname(os.path.commonprefix(list(moved.values())))  # noqa: RUF071
            wanted |= {name: path[len(shared) :].lstrip("/") for name, path in moved.items()}

        def lost() -> dict[str, list[tuple[str, str]]]:
            by_first: dict[str, list[tuple[str, str]]] = {}
            for name, path in wanted.items():
                if name not in found:
                    by_first.setdefault(_key(path.partition("/")[0]), []).append((name, path))
            return by_first

        if beside := self._within(str(source.parent), rest := lost()):
            found |= beside
            rest = lost()
        places: dict[str, dict[str, str]] = {}
        for top in dict.fromkeys((source.parent, self.home)):
            if rest and not places and not (found and top != source.parent):
                held = ((root, self._within(root, rest)) for root in self._roots(top))
                places = {os.path.relpath(root, top): place for root, place in held if place}
        rows = Counter(names)
        for place in sorted(_of_side(places, side_of(source)), key=_likelihood):
            twice = place.keys() & found.keys()
            if twice := {n for n in twice if not choose or _kind(place[n]) == _kind(found[n])}:
                name = min(twice, key=lambda name: (-rows[name], name))
                doubt = f"{source} names {name!r}, which could be {found[name]} or {place[name]}."
                if not choose or rows[name] > 1:
                    raise DataError(f"{doubt} Give its folder too.")
                log.warning("%s The first is taken.", doubt)
            found |= {name: path for name, path in place.items() if name not in found}
        if not found:
            example = f", such as {names[len(names) // 2][:60]!r},"
            raise Unrelated(
                f"No clip that {source} names{example} is in or below {self.home}. Put the "
                "videos or folders of frames there, or a link to their folder."
            )
        return {name: Path(path) for name, path in found.items()}

    def _roots(self, top: Path) -> Iterator[str]:
        """A folder and those below it, nearest first, each once however it is linked."""
        level, seen = [str(top)], set()
        for _ in range(_DEPTH + 1):
            below = []
            for folder in level[:_MAX_SUBFOLDERS]:
                if (real := os.path.realpath(folder)) not in seen:
                    seen.add(real)
                    yield folder
                    self._listing(folder)
                    if len(self._subfolders[folder]) <= _MAX_SUBFOLDERS:
                        below += self._subfolders[folder]
            level = below

    def _within(self, root: str, wanted: Mapping[str, list[tuple[str, str]]]) -> dict[str, str]:
        firsts = wanted.keys() & self._listing(root).keys()
        paths = ((name, self._at(root, path)) for first in firsts for name, path in wanted[first])
        return {name: path for name, path in paths if path}

    def _at(self, root: str, path: str) -> str | None:
        for part in filter(None, path.split("/")):
            listing = self._listing(root)
            entry = listing.get(f"/{part}") or listing.get(f"/{_plain(part)}")
            if not (entry := entry or listing.get(_key(part))):
                return None
            root = f"{root}{os.sep}{entry}"
        return root

    def _listing(self, folder: str) -> dict[str, str]:
        """A folder's entries by key and, after a slash, by name as it is and in plain spelling."""
        if (listing := self._listings.get(folder)) is None:
            try:
                with os.scandir(folder) as scan:
                    entries = sorted((entry.is_dir(), entry.name) for entry in scan)
            except OSError:
                entries = []
            listing = {"..": ".."}
            for _, name in entries:  # a video before the folder of its frames
                if listing.setdefault(key := _key(name), name) != name:
                    listing.setdefault(f"/{_plain(name)}", name)
                    listing[f"/{name}"], listing[f"/{listing[key]}"] = name, listing[key]
            self._listings[folder] = listing
            self._subfolders[folder] = [
                f"{folder}{os.sep}{name}" for is_dir, name in entries if is_dir and is_visible(name)
            ]
        return listing


def is_video(name: str) -> bool:
    return name[name.rfind(".") :].lower() in VIDEO


def _plain(name: str) -> str:
    return name.lower() if name.isascii() else unicodedata.normalize("NFC", name).casefold()


def _key(name: str) -> str:
    """Less a video's extension, and as a spreadsheet would have a name that is a number."""
    if name.isdigit():
        return name.lstrip("0") or "0"
    stem = _plain(name[: name.rfind(".")] if is_video(name) else name)
    if not stem.isdigit() and (number := _NUMBER.fullmatch(stem)):
        stem = re.sub(r"\D", "", number[1])
    return stem.lstrip("0") or "0" if stem.isdigit() else stem


def _of_side(places: Mapping[str, dict[str, str]], side: str) -> list[dict[str, str]]:
    """Where train/ and val/ both hold a 1.mp4, a validation list means the one in val/."""
    own = {name for root, place in places.items() if side_in(root) == side for name in place}
    return [
        place
        for root, place in places.items()
        if not side or side_in(root) in ("", side) or own.isdisjoint(place)
    ]


def _kind(path: str) -> tuple[bool, bool]:
    """Whether it is optical flow, and whether it is a folder."""
    return "flow" in Path(path).parent.name.lower(), not is_video(path)


def _likelihood(place: Mapping[str, str]) -> tuple[bool, int, bool]:
    """Pictures before optical flow, then the most clips, then videos, which state their times."""
    is_flow, is_folder = _kind(min(place.values()))
    return is_flow, -len(place), is_folder
