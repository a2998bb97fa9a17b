import contextlib
import logging
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from edgevid.cli import console
from edgevid.cli.options import Device, Exact, Json, ModelPath, Rate
from edgevid.cli.tuning import Background, Threshold, tuned
from edgevid.errors import VideoError

log = logging.getLogger(__name__)


def scan(
    path: ModelPath,
    paths: Annotated[
        list[str], Argument(metavar="PATH...", help="Videos, or folders with videos at any depth.")
    ],
    output: Annotated[
        Path, Option("--output", "-o", metavar="DIR", help="Gets one JSON file a video.")
    ],
    workers: Annotated[
        int | None, Option(metavar="N", help="Processes on this machine.  [default: one a core]")
    ] = None,
    ray: Annotated[
        str | None, Option(metavar="ADDRESS", help="Use a Ray cluster: HOST:PORT, or auto.")
    ] = None,
    rate: Rate = None,
    threshold: Threshold = None,
    background: Background = None,
    fps: Annotated[float | None, Option(help="The rate of raw streams, which state none.")] = None,
    exact: Exact = False,
    as_json: Json = False,
    device: Device = "auto",
    threads: Annotated[int, Option(help="Threads for each worker.")] = 1,
) -> None:
    """Find the events in an archive of recordings. A second scan does only what is missing."""
    from edgevid import scanning

    with contextlib.redirect_stdout(sys.stderr):  # where Ray prints its news
        results = scanning.scan(
            path,
            paths,
            output,
            workers=workers,
            ray=ray,
            rate=rate,
            fps=fps,
            exact=exact,
            device=device,
            threads=threads,
            tune=lambda spec: tuned(spec, threshold, background),
        )
    events = [event for result in results for event in result.events]
    for event in events:
        if as_json:
            console.emit(event)
        else:
            console.say(
                "{source}  {start:.2f}–{end:.2f} s  {label} {confidence:.0%}".format(**event)
            )
    hours = sum(result.seconds for result in results) / 3600
    reused = sum(result.reused for result in results)
    words = "Events: %d. Videos: %d (%.2f hours), of which %d were done before. Results are in %s"
    log.info(words, len(events), len(results), hours, reused, output)
    if failed := sum(result.error is not None for result in results):
        raise VideoError(
            f"{failed} of {len(results)} videos could not be read to the end; see above. "
            "The next scan tries them again."
        )
