"""Which side of a split a list or a folder is named for: "train", "val", "test" or none."""

import re
from collections.abc import Sequence
from pathlib import Path

SIDE = re.compile(r"(?<![a-z])(train|val|test)(?:id(?:ation)?|ing)?(?=list|set|[^a-z]|$)")


def side_in(name: str) -> str:
    return found[1] if (found := SIDE.search(name.lower())) else ""


def side_of(source: Path) -> str:
    """A list's folder comes before its name."""
    return side_in(source.parent.name if in_side_folder(source) else source.name)


def in_side_folder(source: Path) -> bool:
    return bool(SIDE.fullmatch(source.parent.name.lower()))


def partner_of(source: Path, files: Sequence[Path]) -> Path | None:
    """The validation list that goes with a training list, or else the test list."""
    if side_of(source) != "train":
        return None
    family = [file for file in files if _family(file) == _family(source)]
    return next((f for side in ("val", "test") for f in family if side_of(f) == side), None)


def _family(source: Path) -> str:
    """What the lists of one split have in common."""
    return "" if in_side_folder(source) else SIDE.sub("*", source.name.lower())
