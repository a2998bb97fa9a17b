"""Progress of long jobs. The library prints nothing: the command line installs a display."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

T = TypeVar("T")
Display = Callable[[Iterable[Any], str, int], Iterable[Any]]
display: Display | None = None


def track(items: Iterable[T], description: str, total: int) -> Iterable[T]:
    return display(items, description, total) if display and total else items
