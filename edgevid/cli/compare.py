import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from edgevid.cli import console
from edgevid.cli.options import DataPath, Device, Json, Threads

if TYPE_CHECKING:
    from edgevid.comparison import Comparison


def compare(
    data: DataPath,
    output: Annotated[
        Path, Option("--output", "-o", metavar="DIR", help="For the models and the plot.")
    ] = Path("comparison"),
    backbone: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            help="A timm name; repeat it, or use commas.  "
            "[default: resnet18, mobilenetv3_large_100, vit_tiny_patch16_224]",
        ),
    ] = None,
    head: Annotated[
        list[str] | None, Option(metavar="NAME", help="As in train.  [default: trn, ret]")
    ] = None,
    frames: Annotated[int | None, Option(help="As in train.  [default: each head's own]")] = None,
    window: Annotated[float | None, Option(help="As in train.")] = None,
    features: Annotated[str, Option(help="auto, or the papers' pooled.")] = "auto",
    weights: Annotated[
        str | None, Option(metavar="FILE", help="One backbone's weights, or 'random'.")
    ] = None,
    seed: int = 0,
    precision: Annotated[str, Option(help="As in export. fp32 is much the quickest.")] = "auto",
    target: Annotated[str, Option(help="As in export: cpu, cuda or jetson.")] = "cpu",
    device: Device = "auto",
    threads: Threads = None,
    seconds: Annotated[float, Option(help="How long to time each model.")] = 5.0,
    as_json: Json = False,
    force: Annotated[bool, Option("--force", help="Replace an earlier comparison.")] = False,
) -> None:
    """Train several models, and show their accuracy, speed and memory."""
    from edgevid import comparison

    result = comparison.compare(
        data,
        output,
        backbones=_names(backbone) or comparison.BACKBONES,
        heads=_names(head) or comparison.HEADS,
        precision=precision,
        target=target,
        device=device,
        threads=threads,
        seconds=seconds,
        force=force,
        frames=frames,
        window=window,
        features=features,
        weights=weights,
        seed=seed,
    )
    report(result, as_json)


def _names(given: list[str] | None) -> list[str]:
    return " ".join(given or ()).replace(",", " ").split()


def report(result: "Comparison", as_json: bool = False) -> None:
    front = result.front
    if as_json:
        for c in result.candidates:
            extra = {"bundle": str(c.bundle), "metric": result.metric, "unbeaten": c in front}
            console.emit(dataclasses.asdict(c) | extra)
        return
    rows = [
        ("model", result.metric, "frames", "precision", "fps", "real time", "memory", "training")
    ]
    rows += [
        (
            f"{c.bundle.stem}{' *' * (c in front)}",
            f"{c.accuracy:.1%}",
            str(c.frames),
            c.precision,
            f"{c.fps:.1f}",
            f"{c.realtime:.1f}×",
            f"{c.memory_mb:.0f} MB",
            f"{c.train_s:.0f} s",
        )
        for c in result.candidates
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)][1:]
    console.table([(name, "  ".join(map(str.rjust, cells, widths))) for name, *cells in rows])
    console.say("\n* No other model is as accurate, as fast and as small.")
    console.say(
        f"With {result.candidates[0].clips} held-out clips, each {result.metric} is uncertain by "
        f"up to {100 * result.margin:.0f} points."
    )
    for name, cause in result.failures.items():
        console.say(f"{name} is left out: {cause}")
    console.say(
        f"Timed on {result.machine}. For another device, run edgevid bench there, in a copy of "
        f"{result.plot.parent}. The plot is {result.plot}."
    )
