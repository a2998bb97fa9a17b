import contextlib
import os
import re
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import edgevid
from edgevid.cli.options import (
    Decoder,
    Device,
    Exact,
    Fps,
    Json,
    Mirror,
    ModelPath,
    Rate,
    Threads,
    Timeout,
)
from edgevid.cli.tuning import Background, Threshold, tuned
from edgevid.errors import UsageError

if TYPE_CHECKING:
    from edgevid.runtime.outlet import Outlet

_SOURCES = (
    "Files, folders of frames, camera indices or devices, stream addresses, "
    "GStreamer pipelines, or a .toml file of cameras."
)


def run(
    path: ModelPath,
    sources: Annotated[list[str], Argument(metavar="SOURCE...", help=_SOURCES)],
    rate: Rate = None,
    events: Annotated[
        bool, Option("--events", help="Print only events: when confirmed, and when over.")
    ] = False,
    threshold: Threshold = None,
    background: Background = None,
    lines: Annotated[
        bool, Option("--lines", help="Print a line a prediction, in a terminal too.")
    ] = False,
    clips: Annotated[
        Path | None, Option(metavar="DIR", help="Save each event as a clip, to train on.")
    ] = None,
    clips_mb: Annotated[
        float | None,
        Option(metavar="MB", help="Delete the oldest clips past this.  [default: 1000]"),
    ] = None,
    lead_in: Annotated[
        float | None,
        Option(metavar="SECONDS", help="Of a clip, before its event.  [default: half a window]"),
    ] = None,
    save: Annotated[
        Path | None, Option(metavar="FILE.mp4", help="Save the video with scores drawn on it.")
    ] = None,
    mqtt: Annotated[
        str | None,
        Option(
            metavar="URL",
            envvar="EDGEVID_MQTT",
            help="Publish events and states to mqtt://user:password@host:port/prefix.",
        ),
    ] = None,
    serve: Annotated[
        str | None,
        Option(
            metavar="[HOST:]PORT", help="Serve a live page and /metrics, by default on loopback."
        ),
    ] = None,
    serve_name: Annotated[
        list[str] | None, Option(metavar="NAME", help="Another DNS name that the page answers to.")
    ] = None,
    mirror: Mirror = False,
    fps: Fps = None,
    timeout: Timeout = 3.0,
    exact: Exact = False,
    as_json: Json = False,
    device: Device = "auto",
    decoder: Decoder = "auto",
    threads: Threads = None,
) -> None:
    """Follow videos and cameras, all at once, with a prediction for each key frame."""
    from edgevid.video.sources import cameras_in

    cameras = cameras_in(sources, mirror=mirror, fps=fps, timeout=timeout, decoder=decoder)
    for option, place in (("--clips", clips), ("--save", save)):
        if re.match(r"\w\w+:[/\\]", str(place)):  # or a password would name a folder
            raise UsageError(f"{option} takes a place on the disk, not an address. Give one.")
    if clips is None and (clips_mb, lead_in) != (None, None):
        raise UsageError("--clips-mb and --lead-in are for --clips. Add: --clips DIR")
    if serve is None and serve_name:
        raise UsageError("--serve-name is for --serve. Add: --serve 0.0.0.0:8080")
    outlets: list[Outlet] = []
    if (clips, save, mqtt, serve) != (None,) * 4:
        from edgevid import delivery

        if serve is not None:
            outlets.append(delivery.Page(serve, serve_name or ()))
        if mqtt is not None:
            outlets.append(delivery.Mqtt(mqtt))
        if clips is not None:
            outlets.append(delivery.Clips(clips, 1000 if clips_mb is None else clips_mb, lead_in))
        if save is not None:
            outlets.append(delivery.AnnotatedVideo(save))
    outlets.append(_printer(events, as_json, lines))
    with edgevid.load(path, device, threads, exact) as model:
        model.spec = tuned(model.spec, threshold, background)
        with model.watch(cameras, rate=rate, outlets=outlets) as watch, _stopping(watch.close):
            for _ in watch:
                pass


def _printer(events: bool, as_json: bool, lines: bool) -> "Outlet":
    if not (events or as_json or lines) and sys.stdout.isatty() and os.getenv("TERM") != "dumb":
        from edgevid.cli.table import LiveTable

        return LiveTable()
    from edgevid.cli.lines import Lines

    return Lines(events, as_json)


@contextlib.contextmanager
def _stopping(close: Callable[[], None]) -> Iterator[None]:
    """Let Ctrl-C and SIGTERM end the watch between steps, so that no event is left half told.

    A second signal acts at once.
    """
    caught: list[int] = []
    numbers = (signal.SIGINT, signal.SIGTERM)
    in_main = threading.current_thread() is threading.main_thread()
    before = {n: handler for n in numbers if in_main and callable(handler := signal.getsignal(n))}

    def restore() -> None:
        for number, handler in before.items():
            signal.signal(number, handler)

    def stop(number: int, _: object) -> None:
        restore()
        caught.append(number)
        close()

    for number in before:
        signal.signal(number, stop)
    try:
        yield
    finally:
        restore()
    if caught:
        sys.exit(128 + caught[0])
