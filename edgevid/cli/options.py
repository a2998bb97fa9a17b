"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

ModelPath = Annotated[
    Path, Argument(metavar="MODEL", help="A bundle, or a checkpoint to run in torch.")
]
DataPath = Annotated[
    Path, Argument(metavar="DATA", help="Class folders, a table of events or a published dataset.")
]
Device = Annotated[str, Option(help="auto, cpu, cuda or jetson. Only auto falls back to another.")]
Decoder = Annotated[str, Option(help="auto, software or nvdec. Only auto falls back to software.")]
Threads = Annotated[int | None, Option(help="Threads for one inference.  [default: every core]")]
Exact = Annotated[bool, Option("--exact", help="Run fp32 with no shortcut.")]
Json = Annotated[bool, Option("--json", help="Write one JSON object a line.")]
Rate = Annotated[
    float | None, Option(metavar="HZ", help="Predict at least this often in a second.")
]
Mirror = Annotated[bool, Option("--mirror", help="Swap left and right.")]
Fps = Annotated[
    float | None,
    Option(help="The rate of a folder of frames or a raw stream, or to ask of a local camera."),
]
Timeout = Annotated[
    float, Option(metavar="SECONDS", help="How long a camera may be silent before it is lost.")
]
