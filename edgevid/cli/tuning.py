"""Options that change, for one command, when a model's scores become events."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

from typer import Option

from edgevid.errors import UsageError

if TYPE_CHECKING:
    from edgevid.bundle import ModelSpec

Threshold = Annotated[
    list[str] | None,
    Option(metavar="[LABEL=]SCORE", help="The score that starts an event. May be repeated."),
]
Background = Annotated[
    list[str] | None,
    Option(metavar="LABEL", help="A label that makes no events. May be repeated."),
]


def tuned(
    spec: "ModelSpec", thresholds: Sequence[str] | None, background: Sequence[str] | None
) -> "ModelSpec":
    spec = spec.with_background(background or ())
    return spec.with_thresholds(named_thresholds(spec, thresholds))


def named_thresholds(spec: "ModelSpec", texts: Sequence[str] | None) -> dict[str, float]:
    """A threshold with no label is for all those that are not named."""
    every = [label for output in spec.outputs for label in output.event_thresholds()]
    thresholds: dict[str, float] = {}
    for text in sorted(texts or (), key=lambda text: "=" in text):
        name, named, number = text.rpartition("=")
        try:
            value = float(number)
        except ValueError:
            raise UsageError(
                f"--threshold is {text!r}. Give a score, such as 0.8, or a label's, in quotes "
                "if it has a space: fall=0.8"
            ) from None
        thresholds |= dict.fromkeys(spec.labels_called(name) if named else every, value)
    return thresholds
