import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from edgevid.cli import console
from edgevid.cli import finetune as fine
from edgevid.cli.options import DataPath
from edgevid.cli.tuning import Background
from edgevid.files import require_new

if TYPE_CHECKING:
    from edgevid.bundle import HeadSpec, Output
    from edgevid.training import Report


def train(
    data: DataPath,
    output: Annotated[Path, Option("--output", "-o")] = Path("ckpt.pt"),
    backbone: Annotated[str | None, Option(help="Any timm name.  [default: resnet18]")] = None,
    head: Annotated[
        str | None, Option(help="trn, trn-single, ret, lstm or avg.  [default: trn; avg on flow]")
    ] = None,
    frames: Annotated[
        int | None, Option(help="Key frames a window.  [default: 8, or 20 for ret and lstm]")
    ] = None,
    window: Annotated[
        float | None, Option(help="Seconds that they span.  [default: the median clip's length]")
    ] = None,
    features: Annotated[
        str, Option(help="auto picks the stage and picture size; pooled is as in the papers.")
    ] = "auto",
    size: Annotated[
        int | None, Option(help="Fix the side of the picture that the backbone sees, in pixels.")
    ] = None,
    background: Background = None,
    shuffle: Annotated[
        bool, Option("--shuffle", help="Train and score on frames out of order, as a control.")
    ] = False,
    width: Annotated[int | None, Option(help="Of a frame's embedding.")] = None,
    hidden: Annotated[int | None, Option(help="Of the head's hidden layer.")] = None,
    layers: Annotated[int | None, Option(help="For ret and lstm.  [default: 1]")] = None,
    attention_heads: Annotated[int | None, Option(help="For ret.  [default: 8]")] = None,
    positions: Annotated[str | None, Option(help="For ret: sinusoidal or learned.")] = None,
    weights: Annotated[
        str | None,
        Option(metavar="FILE", help="The backbone's weights, or 'random'.  [default: the hub's]"),
    ] = None,
    seed: int = 0,
    force: Annotated[bool, Option("--force", help="Replace an existing checkpoint.")] = False,
    finetune: fine.Wanted = False,
    init: fine.Init = None,
    init_labels: fine.InitLabels = None,
    flow: fine.Flow = False,
    epochs: fine.Epochs = None,
    patience: fine.Patience = None,
    batch: fine.Batch = None,
    learning_rate: fine.LearningRate = None,
    dropout: fine.Dropout = None,
    crop: fine.Crop = None,
    flip: fine.Flip = None,
    workers: fine.Workers = None,
    device: fine.Device = None,
) -> None:
    """Train a head on a frozen backbone or, with --finetune, both."""
    require_new(output, force)  # before torch takes seconds to load
    settings = fine.settings(
        finetune,
        flow,
        flip,
        init=init,
        init_labels=init_labels,
        epochs=epochs,
        patience=patience,
        batch=batch,
        learning_rate=learning_rate,
        dropout=dropout,
        crop=crop,
        workers=workers,
        device=device,
    )
    from edgevid import training

    result = training.train(
        data,
        output,
        backbone=backbone,
        head=head,
        frames=frames,
        window=window,
        features=features,
        size=size,
        background=background or (),
        shuffle=shuffle,
        width=width,
        hidden=hidden,
        layers=layers,
        attention_heads=attention_heads,
        positions=positions,
        weights=weights,
        finetune=settings or False,
        seed=seed,
        force=force,
    )
    if "WORLD_SIZE" in os.environ and os.environ.get("RANK", "0") != "0":
        return  # under torchrun, the first rank speaks for all
    report(result)
    if (bundle := output.with_suffix(".edgevid")).exists():
        console.say(f"{bundle} holds an earlier model until you export this one.")
    console.say(f"Wrote {output}. Next: edgevid export {output}")


def report(result: "Report") -> None:
    spec, branch, scores = result.spec, result.spec.branch, result.scores
    skipped = f" ({result.skipped} more would not decode)" if result.skipped else ""
    (output,) = spec.outputs
    size = "{}×{} picture".format(*branch.preprocess.size)
    reads = ", on optical flow" if branch.input == "flow" else ""
    rows = [
        ("model", f"{branch.backbone.name} + {branch.head.kind}{reads}"),
        ("window", f"{spec.frames} frames over {spec.window:g} s"),
        ("features", f"{size}, {branch.backbone.describe_features()}, {_use(branch.head)}"),
        ("fitted on", f"{result.fitted_clips} clips{skipped}, for {result.epochs} epochs"),
        *fine.rows(result),
        ("no events for", _silent(output)),
    ]
    measure = "mAP" if output.activation == "sigmoid" else "accuracy"
    if scores is None:
        rows.append((measure, "unknown: too few clips or recordings to hold any out"))
    else:
        rows.append((measure, f"{scores.accuracy:.1%} on {result.held_out_clips} held-out clips"))
    if scores and (weak := [(x, a, b) for x, (a, b) in scores.per_label.items() if a < b]):
        weak.sort(key=lambda item: item[1] / item[2])
        rows.append(("weakest", ", ".join("{} {} of {}".format(*item) for item in weak[:3])))
    if scores and scores.single_frame is not None:
        guessing = f"where guessing gets {scores.chance:.1%}"
        rows.append(("one frame", f"{scores.single_frame:.1%}, {guessing}"))
    console.table(rows)
    if scores and scores.scene_suffices:
        console.say(
            "One frame does about as well as the whole clip, so the model may have learnt the "
            "scene and not the action. Record every class in the same places."
        )


def _use(head: "HeadSpec") -> str:
    if head.direct:
        return "read directly (order did not help)"
    return f"{head.centred / head.width:.0%} centred"


def _silent(output: "Output") -> str:
    if output.activation == "sigmoid":
        return ", ".join([*output.background_labels, "windows with no label"])
    found = [*output.background_labels, *["still scenes"] * output.gated]
    return ", ".join(found) or "nothing: add a class named background if idle scenes must be quiet"
