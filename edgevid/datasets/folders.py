"""A dataset as a folder of class folders, with or without `train/` and `val/` above them."""

import os
import unicodedata
from pathlib import Path
from typing import NoReturn

from edgevid.datasets.clips import Clip, Dataset
from edgevid.errors import DataError
from edgevid.video.folder import PICTURES, is_visible

# Anything else in a class folder is tried as a video, and named if it is not one.
_NOT_VIDEO = {".txt", ".md", ".csv", ".json", ".xml", ".ini", ".db", ".srt", ".yaml", ".yml"}
_NOT_VIDEO |= PICTURES | {".thm", ".aae"}
# Beside one of these, pictures are thumbnails. Without any, they are a clip's frames.
VIDEO = {".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".gif", ".mpg", ".mpeg", ".wmv", ".flv"}
VIDEO |= {".ts", ".mts", ".m2ts", ".3gp", ".ogv", ".h264", ".264", ".h265", ".hevc", ".mjpeg"}
VAL_NAMES = ("val", "valid", "validation", "test")  # the first that exists


def read_folders(root: Path) -> Dataset:
    if not root.is_dir():
        cause = "is not a folder" if root.exists() else "does not exist"
        raise DataError(
            f"{root} {cause}. Give a folder with one folder of clips a class, or a CSV of events."
        )
    folders = _subfolders(root)
    # A class may be called "train" or "valid": a split holds no clips of its own.
    splits = {
        folder.name.lower(): folder
        for folder in folders
        if folder.name.lower() in ("train", *VAL_NAMES) and not holds_clips(folder)
    }
    if not splits:
        return Dataset(root, _read_classes(root), [])
    train, val = splits.get("train"), next((splits[n] for n in VAL_NAMES if n in splits), None)
    if not (train and val) and (others := [f for f in folders if f not in splits.values()]):
        raise DataError(
            f"{train or val} could be a split, or a class like {others[0].name!r} beside it. Give "
            "the split's own folder, or put the class folders under train/ and val/."
        )
    return Dataset(root, _read_classes(train) if train else [], _read_classes(val) if val else [])


def _fail(error: OSError) -> NoReturn:
    raise error


def _is_clip(name: str) -> bool:
    return is_visible(name) and Path(name).suffix.lower() not in _NOT_VIDEO


def _subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.is_dir() and is_visible(path.name))


def holds_clips(folder: Path) -> bool:
    """Whether videos or folders of frames lie directly in `folder`."""
    if any(is_visible(path.name) and path.suffix.lower() in VIDEO for path in folder.iterdir()):
        return True
    subfolders = _subfolders(folder)
    return bool(subfolders) and all(map(_is_frames, subfolders))


def _is_frames(folder: Path) -> bool:
    with os.scandir(folder) as listing:  # which needs no call to the system for each frame
        entries = [entry for entry in listing if is_visible(entry.name)]
    kinds = {
        "/" if entry.is_dir() else f".{entry.name.rpartition('.')[2].lower()}" for entry in entries
    }
    return bool(kinds & PICTURES) and not kinds & {"/", *VIDEO}


def _read_classes(root: Path) -> list[Clip]:
    if not (folders := _subfolders(root)):
        raise DataError(
            f"{root} has no class folders. Put each class's clips in a folder with its name, "
            f"such as {root / 'wave' / '1.mp4'}; or add a CSV of file,start,end,label."
        )
    return [clip for folder in folders for clip in read_class(folder)]


def read_class(folder: Path) -> list[Clip]:
    label = unicodedata.normalize("NFC", folder.name)  # macOS stores accents apart
    clips = []
    for parent, subfolders, names in os.walk(folder, onerror=_fail, followlinks=True):
        frames = {
            name for name in subfolders if is_visible(name) and _is_frames(Path(parent, name))
        }
        subfolders[:] = sorted(set(filter(is_visible, subfolders)) - frames)
        scene = next(iter(Path(parent).relative_to(folder).parts), None)
        clips += [
            Clip(Path(parent, name), (label,), scene)
            for name in sorted({*filter(_is_clip, names), *frames})
        ]
    if not clips:
        raise DataError(
            f"The class folder {folder} has no clips. Add videos or folders of frames, one folder "
            "a clip, or remove it."
        )
    return clips
