"""What the lists of one dataset share: where the clips lie, and what the classes are called."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from edgevid.datasets.clips import BACKGROUND, tidy
from edgevid.datasets.finding import Finder
from edgevid.datasets.names import HEADER, Names, read_names
from edgevid.errors import DataError

NUMBER = re.compile(r"(\d{1,9})([.,]0+)?")  # a spreadsheet may write 3 as 3.0
_CLASS_LISTS = [
    re.compile(rf"{name}\.(txt|csv|tsv|json)", re.IGNORECASE)
    for name in (r"label_?map.*", "classind", r"(.*[-_ ])?(labels|classes)", r".*categor(y|ies)")
]
_OF_TRN = re.compile(r"videofolder|segments", re.IGNORECASE)
_RATES = {r"jester|something.something|sthv[12]|ssv[12]": 12.0, "charades": 24.0}
log = logging.getLogger(__name__)


def frame_rate(source: Path, clip: Path) -> float | None:
    """The rate of a published dataset's frames, where the list's or a clip's path names one."""
    names = "/".join([*source.absolute().parts[-3:], *clip.absolute().parts[-3:-1]]).lower()
    return next((fps for pattern, fps in _RATES.items() if re.search(pattern, names)), None)


def is_class_list(path: Path) -> bool:
    return any(pattern.fullmatch(path.name) for pattern in _CLASS_LISTS)


class Context:
    def __init__(self, home: Path, files: Sequence[Path]) -> None:
        self.finder = Finder(home)
        self._files = files  # the text files that came with the dataset
        self.folders_are_classes = False
        self._usual = {BACKGROUND: BACKGROUND}

    def find(self, names: Sequence[str], source: Path) -> dict[str, Path]:
        """The clips that are there. Large datasets are often downloaded in part."""
        wanted = list(dict.fromkeys(names))
        found = self.finder.find(names, source, choose=True)
        if missing := [name for name in wanted if name not in found]:
            log.warning(
                "%d of the %d clips in %s are not in or below %s, such as %r. They are left out.",
                *(len(missing), len(wanted), source, self.finder.home, missing[0]),
            )
        return found

    def spell(self, labels: Iterable[str], source: Path, *, numbered: bool) -> dict[str, str]:
        """Each label's name. With `numbered`, labels that are all numbers count classes from 0.

        Labels that differ only in letter case or spacing are one, spelt the commonest way.
        """
        counts = Counter(labels)
        if numbered and all(numbers := [NUMBER.fullmatch(label) for label in counts]):
            return self._name({n[0]: int(n[1]) for n in numbers if n}, source)
        for label in sorted(counts, key=lambda label: (-counts[label], label.swapcase())):
            self._usual.setdefault(tidy(label).casefold(), tidy(label))
        return {label: self._usual[tidy(label).casefold()] for label in counts}

    def classes(self, source: Path) -> tuple[Path, Names] | None:
        """The class list that goes with a list of clips, in the order of the list's numbers.

        TRN-pytorch's script numbers the classes sorted, and mmaction2 as the dataset has them.
        """
        of_trn = _OF_TRN.search(source.name)
        patterns = _CLASS_LISTS[::-1] if of_trn else _CLASS_LISTS
        files = [f for f in self._files if f != source and not re.search("train|val|test", f.stem)]
        path = next((f for pattern in patterns for f in files if pattern.fullmatch(f.name)), None)
        if path is None:
            return None
        names = next(iter(read_names(path).values()))
        headers = [i for i, name in enumerate(names[:3]) if HEADER.fullmatch(name)]
        names = names[headers[0] + 1 :] if headers else names
        return path, tuple(sorted(names)) if of_trn and path.stem.endswith("-labels") else names

    def _name(self, numbers: dict[str, int], source: Path) -> dict[str, str]:
        if not (found := self.classes(source)):
            return {label: str(number) for label, number in numbers.items()}
        path, names = found
        _check_count(source, set(numbers.values()), path, names)
        log.info("The classes of %s are named by %s: 0 is %r.", source.name, path, names[0])
        return {label: names[number] for label, number in numbers.items()}


def _check_count(source: Path, numbers: Collection[int], path: Path, names: Names) -> None:
    """A title among the names, or numbers from 1, would give every class its neighbour's name."""
    most = max(numbers, default=0)
    titled = "train" in source.name.lower() and len(numbers) == most + 1 == len(names) - 1
    if most >= len(names) or titled:
        raise DataError(
            f"{source} numbers its classes from {min(numbers)} to {most}, and {path} names "
            f"{len(names)}, from {names[0]!r} to {names[-1]!r}. Number them from 0, and give "
            "one name for each."
        )
