"""Convert the file formats' dataclasses to plain data, and back.

A field that has its default value is not written, so a release that lacks the field still reads
the file. A field that format version N added has `metadata={"format_version": N}`.
"""

import dataclasses
import functools
import types
import typing
from collections.abc import Iterator
from typing import Any, TypeVar

T = TypeVar("T")
_hints = functools.cache(typing.get_type_hints)


class UnknownFieldError(TypeError):
    """The data has a field that its dataclass lacks, as a later release may write."""


def serialize(value: Any) -> Any:
    """Return `value` with each dataclass as a dict of its non-default fields."""
    if dataclasses.is_dataclass(value):
        return {field.name: serialize(item) for field, item in _iterate_non_default_fields(value)}
    if isinstance(value, tuple):
        return tuple(map(serialize, value))
    return value


def get_required_version(value: Any) -> int:
    """Return the lowest format version that has every field which `serialize(value)` writes."""
    versions = [1]
    if dataclasses.is_dataclass(value):
        for field, item in _iterate_non_default_fields(value):
            versions += [field.metadata.get("format_version", 1), get_required_version(item)]
    elif isinstance(value, tuple):
        versions += map(get_required_version, value)
    return max(versions)


def _iterate_non_default_fields(instance: Any) -> Iterator[tuple["dataclasses.Field[Any]", Any]]:
    for field in dataclasses.fields(instance):
        factory = field.default_factory
        default = field.default if factory is dataclasses.MISSING else factory()
        if (value := getattr(instance, field.name)) != default:
            yield field, value


def parse(kind: type[T], data: object) -> T:
    """Raise TypeError or ValueError where `data` does not fit. Missing fields take defaults."""
    return _parse(kind, data, kind.__name__)


def _parse(kind: Any, data: Any, name: str) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any:
        return data
    if origin is types.UnionType:
        return None if data is None else _parse(arguments[0], data, name)
    if origin is tuple and isinstance(data, list | tuple):
        kinds = arguments[:1] * len(data) if arguments[-1] is ... else arguments
        return tuple(_parse(k, item, name) for k, item in zip(kinds, data, strict=True))
    if origin is dict and isinstance(data, dict):
        return {key: _parse(arguments[1], item, key) for key, item in data.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(data, dict):
        hints = _hints(kind)
        if unknown_keys := data.keys() - hints.keys():
            raise UnknownFieldError(f"the unknown field {min(unknown_keys)!r} in {name}")
        return kind(**{key: _parse(hints[key], item, key) for key, item in data.items()})
    if type(data) is kind or (kind is float and type(data) is int):
        return kind(data)
    raise TypeError(f"unexpected {name}: {str(data)[:40]}")
