import math
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from edgevid.cli import console
from edgevid.cli.options import Json, ModelPath, Threads
from edgevid.errors import require_suffix

_OUTPUT = "The picture to write.  [default: NAME.explained.png; none with --json]"
Label = Annotated[str | None, Option(help="The label to follow.  [default: the model's answer]")]
CpuDevice = Annotated[str, Option(help="auto or cpu: this always runs in fp32 on the CPU.")]


def explain(
    path: ModelPath,
    video: Annotated[str, Argument(metavar="VIDEO", help="A file, or a folder of frames.")],
    output: Annotated[
        Path | None,
        Option("--output", "-o", help=_OUTPUT),
    ] = None,
    label: Label = None,
    start: Annotated[float, Option(metavar="SECONDS", help="Look only from this time.")] = 0,
    end: Annotated[float | None, Option(metavar="SECONDS", help="Look only until this.")] = None,
    top: Annotated[int, Option(help="How many tuples of each size to list.")] = 3,
    by_relation: Annotated[
        bool,
        Option("--by-relation", help="Rank by a TRN's relation of that size, as its paper does."),
    ] = False,
    as_json: Json = False,
    device: CpuDevice = "auto",
    threads: Threads = None,
) -> None:
    """Show which frames give a video its label."""
    from edgevid import analysis
    from edgevid.analysis.sheet import SUFFIXES
    from edgevid.video.clip import Excerpt, Span

    if output:
        require_suffix(output, SUFFIXES)
    span = Span(start, math.inf if end is None else end) if start or end is not None else None
    clip = Excerpt(Path(video), span=span) if span else video
    result = analysis.explain(
        path, clip, label=label, top=top, by_relation=by_relation, device=device, threads=threads
    )
    if not (output or as_json):
        output = Path(f"{Path(video).resolve().stem}.explained.png")
    if output:
        result.save(output)
    if as_json:
        console.emit({"source": video, **result.as_dict()})
        return

    console.say(f"{video}: {result.label} {result.confidence:.0%}")
    rows: list[tuple[str, object]] = [
        ("" if rank else f"{size} frames", f"{found.score:+7.2f}  {seconds(found.times)}")
        for size, best in result.tuples.items()
        for rank, found in enumerate(best)
    ]
    for name, values, form in (
        ("matters most", result.importance, "+7.2f"),
        ("most attention", result.attention or [], "7.0%"),
    ):
        best = sorted(zip(values, result.times, strict=False), key=lambda pair: -pair[0])[:top]
        rows += [
            ("" if i else name, f"{v:{form}}  {seconds([t])}") for i, (v, t) in enumerate(best)
        ]
    console.table([*rows, ("picture", output)])


def seconds(times: Sequence[float]) -> str:
    return ", ".join(f"{time:.2f}" for time in times) + " s"
