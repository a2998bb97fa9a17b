"""Tell which layout `DATA` has, and read it."""

import contextlib
import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from edgevid.datasets.charades import find_charades_table, read_charades
from edgevid.datasets.clips import Clip, Dataset, Recording
from edgevid.datasets.context import Context, is_class_list
from edgevid.datasets.finding import Unrelated, is_video
from edgevid.datasets.folders import holds_clips, read_class, read_folders
from edgevid.datasets.lists import read_list
from edgevid.datasets.recordings import find_clips_table, read_clips_table, refuse_unlabelled_table
from edgevid.datasets.sides import SIDE, in_side_folder, partner_of, side_of
from edgevid.datasets.table import is_json, read_text
from edgevid.errors import DataError
from edgevid.files import PathLike
from edgevid.video.folder import is_visible

_TABLES = (".csv", ".tsv")
_LISTS = (*_TABLES, ".json", ".txt", ".list")
_OF_LISTS = re.compile(r"(annotation|label|list|split)s?$|splits|^charades$")  # a folder's name
log = logging.getLogger(__name__)


def read_dataset(data: PathLike | Dataset) -> Dataset:
    """Read a folder of class folders, a list or table of clips, or a folder that holds such lists.

    See docs/datasets.md.
    """
    return data if isinstance(data, Dataset) else _read(Path(data), read_folders)


def read_footage(data: PathLike) -> Dataset:
    """As `read_dataset`, but a folder of clips with no classes will do."""

    def read(root: Path) -> Dataset:
        if root.is_dir() and holds_clips(root):
            return Dataset(root, read_class(root), [])
        return read_folders(root)

    return _read(Path(data), read)


def _read(data: Path, as_folders: Callable[[Path], Dataset]) -> Dataset:
    with _listing():
        if os.path.isfile(data):  # noqa: PTH113 (Path.is_file raises for a name that is too long)
            return _read_file(data)
        if not data.is_dir():
            return as_folders(data)
        files, unrelated = _text_files(data), []

        def first_of(sources: Iterable[Path]) -> Dataset | None:
            for source in sources:
                try:
                    return _read_sides(data, source, files, Context(data, files))
                except Unrelated as error:
                    unrelated.append(error)
            return None

        if listed := first_of(sure := _outranking_folders(files)):
            return listed
        others = [f for f in files if f not in sure and (side_of(f) or _is_table(f))]
        others.sort(
            key=lambda f: (is_class_list(f), ("train", "val", "test", "").index(side_of(f)))
        )
        try:
            dataset = as_folders(data)
        except DataError as error:
            if listed := first_of(others):
                return listed
            raise (unrelated[0] if unrelated else error) from None
        # One "class" may be only the folder that the videos are kept in.
        return (len(dataset.labels) == 1 and first_of(others)) or dataset


def _read_file(source: Path) -> Dataset:
    if is_video(source.name):
        raise DataError(f"{source} is one video. Give a table of its events: file,start,end,label.")
    home = source.parent
    for _ in range(2):
        if _OF_LISTS.search(home.resolve().name.lower()):
            home = home.parent if home.name not in ("", "..") else home / ".."
    files = list(dict.fromkeys([*_text_files(source.parent, 0), *_text_files(home)]))
    return _read_sides(source, source, files, Context(home, files))


def _text_files(folder: Path, depth: int = 2) -> list[Path]:
    """Those in the folder, and in the subfolders that such files are kept in."""
    with os.scandir(folder) as scan:
        entries = sorted((e.name, e.is_dir()) for e in scan if is_visible(e.name))
    files = [
        folder / name
        for name, is_dir in entries
        if name.lower().endswith(_LISTS) and not is_dir and not name.startswith("~$")
    ]
    for name, is_dir in entries if depth else ():
        if is_dir and _OF_LISTS.search(name.lower()):
            files += _text_files(folder / name, depth - 1)
        elif is_dir and depth == 2 and SIDE.fullmatch(name.lower()):
            files += filter(_is_table, _text_files(folder / name, 0))
    return files


def _is_table(path: Path) -> bool:
    return path.suffix.lower() in _TABLES


def _outranking_folders(files: Sequence[Path]) -> list[Path]:
    """Training lists that have a partner, likeliest first, or else a table of events."""
    if paired := [file for file in files if partner_of(file, files)]:
        for folder in dict.fromkeys(file.parent for file in files if in_side_folder(file)):
            _event_table([file for file in files if file.parent == folder])
        # A dataset's own lists have names for numbers, and videos state their times.
        return sorted(
            paired, key=lambda f: (f.suffix == ".txt", "frame" in f.name, "flow" in f.name)
        )
    return _event_table(files)


def _event_table(files: Sequence[Path]) -> list[Path]:
    """The one table of events among them, or none. A second would go unread."""
    tables = (find_clips_table(file, read_text(file)) for file in filter(_is_table, files))
    timed = [table.path for table in tables if table and "start" in table.titles]
    if len(timed) > 1:
        raise DataError(
            f"{timed[0]} and {timed[1]} both list events. Join them into one table, or give one "
            "of them as the data."
        )
    return timed


def _read_sides(data: Path, source: Path, files: Sequence[Path], context: Context) -> Dataset:
    """A list, and for a training list the validation or test list that goes with it."""
    first = _read_one(source, context, for_training=side_of(source) not in ("val", "test"))
    if first.val or not (partner := partner_of(source, files)):
        if data != source:
            log.info("Reading %s.", source)
        return first
    log.info("Reading %s for training and %s for validation.", source, partner.name)
    try:
        second = _read_one(partner, context, for_training=False).to_score()
    except Unrelated as error:  # the first list was a dataset's, so this one is too
        raise DataError(str(error)) from None
    fitted = _paths(first.train_recordings or first.train)
    if both := fitted & _paths(second.val_recordings or second.val):
        raise DataError(f"{source} and {partner.name} both list {min(both)}. Keep it in one.")
    return Dataset(data, first.train, second.val, first.train_recordings, second.val_recordings)


def _paths(videos: Iterable[Clip | Recording]) -> set[str]:
    return {os.path.normpath(video.path) for video in videos}


def _read_one(source: Path, context: Context, *, for_training: bool) -> Dataset:
    text = read_text(source)
    if not is_json(source, text):
        if table := find_charades_table(source, text):
            return read_charades(table, context, for_training=for_training)
        if table := find_clips_table(source, text):
            return read_clips_table(table, context)
        refuse_unlabelled_table(source, text)
    return Dataset(source, read_list(source, text, context), [])


@contextlib.contextmanager
def _listing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DataError(f"Cannot read {error.filename}: {error.strerror}.") from error
