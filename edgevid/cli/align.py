import dataclasses
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from edgevid.cli import console
from edgevid.cli.explain import CpuDevice, Label, seconds
from edgevid.cli.options import Json, ModelPath, Threads

_OUTPUT = "The video to write.  [default: aligned.mp4; none with --json]"


def align(
    path: ModelPath,
    videos: Annotated[
        list[str], Argument(metavar="VIDEO...", help="Of one action. The first sets the pace.")
    ],
    output: Annotated[Path | None, Option("--output", "-o", help=_OUTPUT)] = None,
    label: Label = None,
    anchors: Annotated[int, Option(help="How many moments to bring together.")] = 5,
    as_json: Json = False,
    device: CpuDevice = "auto",
    threads: Threads = None,
) -> None:
    """Play videos of one action side by side, warped so that their key moments coincide."""
    from edgevid import analysis
    from edgevid.analysis.montage import require_free

    if output := output or (None if as_json else Path("aligned.mp4")):
        require_free(output, videos)
    result = analysis.align(
        path, videos, label=label, anchors=anchors, device=device, threads=threads
    )
    if output:
        result.save(output)
    if as_json:
        for video in result.videos:
            console.emit({"label": result.label, **dataclasses.asdict(video)})
        return
    rows: list[tuple[str, object]] = [
        (video.source, f"{result.label} {video.confidence:4.0%}  at {seconds(video.anchors)}")
        for video in result.videos
    ]
    console.table([*rows, ("video", output)])
