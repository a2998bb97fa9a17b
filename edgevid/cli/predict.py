from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit

import edgevid
from edgevid.cli import console
from edgevid.cli.options import Device, Exact, Json, ModelPath, Threads

if TYPE_CHECKING:
    from edgevid.bundle import ModelSpec


def predict(
    path: ModelPath,
    videos: Annotated[list[str], Argument(metavar="VIDEO...", help="Files, or folders of frames.")],
    exact: Exact = False,
    as_json: Json = False,
    device: Device = "auto",
    threads: Threads = None,
) -> None:
    """Give each whole video one label."""
    model = edgevid.load(path, device, threads, exact)
    failed = False
    for video in videos:
        try:
            prediction = model.predict(video)
        except edgevid.VideoError as error:
            console.fail(error)
            failed = True
            continue
        if as_json:
            console.emit(console.record(video, prediction))
        else:
            console.say(f"{video}: {console.verdict(prediction)}{_others(model.spec, prediction)}")
    raise Exit(int(failed))


def _others(spec: "ModelSpec", prediction: "edgevid.Prediction") -> str:
    """The further labels that a multi-label model finds more likely than not."""
    found = []
    for output in spec.outputs:
        scores = prediction.scores[output.name] if len(spec.outputs) > 1 else prediction.scores
        ranked = sorted(zip(output.labels, scores, strict=True), key=lambda pair: -pair[1])
        found += [f", {label} {score:.0%}" for label, score in ranked[1:] if score > 0.5]
    return "".join(found)
