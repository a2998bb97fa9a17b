"""The options of `edgevid train` that fine-tune, and the lines that report on it."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from edgevid.errors import UsageError

if TYPE_CHECKING:
    from edgevid.training import Finetune, Report


def _option(help: str, *names: str, metavar: str | None = None) -> Any:
    return Option(*names, help=help, metavar=metavar, rich_help_panel="Fine-tuning")


Wanted = Annotated[bool, _option("Train the backbone too.", "--finetune")]
Init = Annotated[
    Path | None, _option("Fine-tune this: edgevid's, or another project's.", metavar="CHECKPOINT")
]
InitLabels = Annotated[
    Path | None, _option("The names of its classes, so that they can be kept.", metavar="FILE")
]
Flow = Annotated[bool, _option("Fine-tune on optical flow, for a second stream.", "--flow")]
Epochs = Annotated[int | None, _option("At most.  [default: 30]")]
Patience = Annotated[
    int | None, _option("Epochs with no gain before stopping; 0 never stops.  [default: 8]")
]
Batch = Annotated[int | None, _option("Windows a step, over all ranks.  [default: 8]")]
LearningRate = Annotated[float | None, _option("At its peak.  [default: 0.00005]")]
Dropout = Annotated[float | None, _option("After pooling.  [default: 0.1]")]
Crop = Annotated[float | None, _option("The least share of a side kept.  [default: 0.9]")]
Flip = Annotated[
    list[str] | None,
    _option("Mirror clips, swapping these labels. May be repeated; or none.", metavar="A=B"),
]
Workers = Annotated[int | None, _option("Processes that load clips.  [default: by the cores]")]
Device = Annotated[str | None, _option("auto, cpu or cuda.  [default: auto]")]


def settings(wanted: bool, flow: bool, flip: list[str] | None, **options: Any) -> "Finetune | None":
    given = {name: value for name, value in options.items() if value is not None}
    if flip:
        given["flip"] = _swaps(flip)
    if not (wanted or flow or "init" in given):
        if given:
            option = next(iter(given)).replace("_", "-")
            raise UsageError(f"--{option} is for fine-tuning. Add --finetune, or leave it out.")
        return None
    from edgevid.training import Finetune

    return Finetune(flow=flow, **given)


def _swaps(pairs: list[str]) -> dict[str, str]:
    swaps: dict[str, str] = {}
    for pair in pairs:
        if pair.strip().casefold() == "none":
            continue
        label, _, other = (part.strip() for part in pair.partition("="))
        if not other or swaps.setdefault(label, other) != other:
            raise UsageError(
                f"Cannot use --flip {pair!r}. Give each label one partner, as in "
                "--flip left=right, or --flip none if a mirror changes no label."
            )
    return swaps


def rows(report: "Report") -> list[tuple[str, str]]:
    if (tuning := report.tuning) is None:
        return []
    chosen = (
        f"the best on {tuning.reserved_clips} more clips" if tuning.reserved_clips else "the last"
    )
    found = [("kept", f"epoch {tuning.kept}, {chosen}")]
    if not tuning.kept:
        found = [("kept", f"the starting model: no epoch beat it on {tuning.reserved_clips} clips")]
    if tuning.frozen_score is not None:
        found.append(("before", f"{tuning.frozen_score:.1%} held out, with the backbone frozen"))
    return found
