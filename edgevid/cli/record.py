import shlex
import subprocess
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from edgevid.cli import console
from edgevid.cli.options import Fps, Mirror, Timeout

_SOURCE = "The camera that will be deployed, written as for run. A file is cut into takes."


def record(
    data: Annotated[Path, Argument(metavar="DATA", help="The folder that train will read.")],
    source: Annotated[str, Argument(metavar="SOURCE", help=_SOURCE)],
    label: Annotated[
        list[str], Option(metavar="NAME", help="What to record. Repeat it to take turns.")
    ],
    takes: Annotated[int, Option(metavar="N", help="Takes of each label.")] = 10,
    seconds: Annotated[float, Option(help="The length of a take.")] = 2.0,
    pause: Annotated[float, Option(metavar="SECONDS", help="The countdown before a take.")] = 2.0,
    background: Annotated[
        int | None, Option(metavar="N", help="Takes of none of the labels.  [default: --takes]")
    ] = None,
    sitting: Annotated[
        str | None, Option(metavar="NAME", help="The takes' subfolder.  [default: date and time]")
    ] = None,
    mirror: Mirror = False,
    fps: Fps = None,
    timeout: Timeout = 3.0,
) -> None:
    """Record examples to train on, with a countdown for each."""
    from edgevid import delivery
    from edgevid.video.sources import cameras_in

    saved = delivery.record(
        data,
        label,
        cameras_in([source], mirror=mirror, fps=fps, timeout=timeout),
        takes=takes,
        seconds=seconds,
        pause=pause,
        background=background,
        sitting=sitting,
        prompt=_prompt,
        wait=_wait,
    )
    console.say(f"Saved {len(saved)} takes. Record three or more sittings, then run:")
    join = subprocess.list2cmdline if sys.platform == "win32" else shlex.join
    console.say(join(["edgevid", "train", str(data)]))


def _prompt(words: str) -> None:
    line = console.plain(words)
    if words.endswith(", NOW") and sys.stderr.isatty():
        line = f"\a\x1b[1;7m {line} \x1b[0m"  # to be heard, and seen from across the room
    print(line, file=sys.stderr, flush=True)


def _wait() -> None:
    if sys.stdin and sys.stdin.isatty():
        _prompt("Press Enter, and get into the picture. Ctrl-C stops, and keeps the takes so far.")
        sys.stdin.readline()
