"""Faults in what the user gave. Each message names the thing, the cause and the way out."""

from collections.abc import Collection, Sequence
from importlib.util import find_spec
from pathlib import Path


class Error(Exception):
    """The base of every error that edgevid raises on purpose."""


class VideoError(Error):
    """A video or camera cannot be read."""


class ModelError(Error):
    """A checkpoint, bundle or backbone cannot be used."""


class DataError(Error):
    """A dataset cannot be used."""


class DeviceError(Error):
    """The device asked for is absent or failed."""


class DeliveryError(Error):
    """Results cannot be saved, published or served."""


class FrameError(Error, ValueError):
    """A frame has the wrong type, shape or time."""


class UsageError(Error, ValueError):
    """An option has a value that cannot work."""


def require_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in tuple(choices):
        raise UsageError(f"{name} is {value!r}; choose from {', '.join(map(str, choices))}.")


def require_range(name: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:
        raise UsageError(f"{name} is {value}; it must be from {low:g} to {high:g}.")


def require_suffix(path: Path, suffixes: Sequence[str]) -> None:
    """Check the name of a file to write, which also keeps a slip from replacing a video."""
    if path.suffix.lower() not in suffixes:
        raise UsageError(f"Cannot write {path}. Give a name that ends in {' or '.join(suffixes)}.")


def require_extra(job: str, extra: str = "train", modules: Collection[str] = ()) -> None:
    """Name the extra to install if one of its modules is missing."""
    for module in modules or ("torch", "timm", "onnx"):
        if find_spec(module) is None:
            raise UsageError(
                f"{job} needs {module}, which comes with the {extra} extra. "
                f'Install edgevid again with it. In a checkout, that is: pip install ".[{extra}]"'
            )
