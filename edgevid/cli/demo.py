import logging
from pathlib import Path
from typing import Annotated

from typer import Option

import edgevid
from edgevid.cli import bench, console, train

log = logging.getLogger(__name__)
_SCRIPT = ("right", "up", "left", "down")
_NEXT = """\
With your own clips, in one folder a class (my-clips/wave/1.mp4, my-clips/point/1.mp4, …):

  edgevid train my-clips -o ckpt.pt
  edgevid export ckpt.pt
  edgevid run ckpt.edgevid video.mp4 --events
  edgevid bench ckpt.edgevid"""


def demo(
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="DIR", help="Keep the clips and the model here."),
    ] = None,
    clips: Annotated[int, Option(min=4, help="Training clips a class.")] = 30,
    backbone: Annotated[str, Option(help="Any timm name.")] = "resnet18",
) -> None:
    """Generate clips, train, export and benchmark a model, then show its events."""
    import tempfile

    if output and output.exists() and (output.is_file() or any(output.iterdir())):
        raise edgevid.UsageError(f"{output} is not empty. Choose a new folder with -o.")
    with tempfile.TemporaryDirectory() as scratch:
        _demo(output or Path(scratch), clips, backbone)
    console.say(_NEXT)


def _demo(folder: Path, clips: int, backbone: str) -> None:
    import numpy as np

    from edgevid import training
    from edgevid.datasets import synthetic
    from edgevid.export import export
    from edgevid.video.write import write_video

    console.say("1/5 Drawing clips in which a patch moves up, down, left or right")
    rng = np.random.default_rng(0)
    data, checkpoint, video = folder / "clips", folder / "demo.pt", folder / "new.mp4"
    synthetic.write_clips(data / "train", clips, rng)
    synthetic.write_clips(data / "val", clips // 3, rng)

    console.say("\n2/5 Training")
    try:
        train.report(training.train(data, checkpoint, backbone=backbone))
    except edgevid.ModelError as error:
        log.warning("%s\nThe demo goes on with an untrained backbone.", error)
        train.report(training.train(data, checkpoint, backbone=backbone, weights="random"))

    console.say("\n3/5 Exporting")
    bundle = export(checkpoint)

    console.say("\n4/5 Benchmarking")
    bench.report(bundle.name, bench.measure_apart(bundle, "auto", None, False, None, 2.0))

    shown = synthetic.performance(synthetic.draw_scene(rng), _SCRIPT, rng)
    write_video(video, shown.frames, synthetic.FPS)
    console.say(f"\n5/5 Following {shown.seconds:.0f} s of new video. After each move the patch")
    console.say("    rests and comes back slowly, which should make no event")
    lines = [(move.start, f"the patch moves {move.label}") for move in shown.events]
    with edgevid.load(bundle) as model:
        events = [event for p in model.watch(video) for event in p.events if event.end is None]
    lines += [(event.time, f"  event: {event.label} {event.confidence:.0%}") for event in events]
    for seconds, line in sorted(lines):
        console.say(f"{seconds:5.1f} s  {line}")
    console.say()
