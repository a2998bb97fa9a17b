from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from edgevid.cli import console
from edgevid.cli.engine import build_ahead
from edgevid.errors import UsageError


def export(
    checkpoint: Annotated[
        Path,
        Argument(
            metavar="CHECKPOINT", help="From edgevid, TRN-pytorch, mmaction2 or EPIC-KITCHENS."
        ),
    ],
    output: Annotated[
        Path | None, Option("--output", "-o", help="[default: CHECKPOINT, ending in .edgevid]")
    ] = None,
    precision: Annotated[
        str, Option(help="auto, fp32, fp16 or int8. auto keeps what is faster and accurate enough.")
    ] = "auto",
    calibrate: Annotated[
        Path | None,
        Option(
            metavar="DATA", help="Clips to fit and check int8 on.  [default: the training data]"
        ),
    ] = None,
    labels: Annotated[
        list[Path] | None,
        Option(
            metavar="FILE",
            help="Class names: one a line, id,name rows, or JSON. Twice for verbs and nouns.",
        ),
    ] = None,
    keep_label_order: Annotated[
        bool, Option("--keep-label-order", help="Take the labels in the file's order, always.")
    ] = False,
    frames: Annotated[int | None, Option(help="Key frames a window, for an avg head.")] = None,
    window: Annotated[float | None, Option(help="Seconds that those frames span.")] = None,
    config: Annotated[
        Path | None,
        Option(metavar="FILE", help="An mmaction2 configuration.  [default: the checkpoint's]"),
    ] = None,
    consensus: Annotated[
        str | None, Option(help="avg or max, for TSN weights that do not say.  [default: avg]")
    ] = None,
    background: Annotated[
        list[str] | None,
        Option(metavar="LABEL", help="A class that makes no events. May be repeated."),
    ] = None,
    flow: Annotated[
        Path | None,
        Option(metavar="CHECKPOINT", help="A flow model to average with: two streams."),
    ] = None,
    flow_fps: Annotated[
        float | None,
        Option(help="Of the video that an imported flow model was trained on.  [default: 25]"),
    ] = None,
    target: Annotated[str, Option(help="cpu, cuda or jetson.")] = "cpu",
    onnx: Annotated[
        Path | None, Option(metavar="DIR", help="Also write plain ONNX graphs here.")
    ] = None,
    engine: Annotated[
        bool,
        Option(
            "--engine",
            help="Build this machine's TensorRT engine now. Given a bundle, it needs no torch.",
        ),
    ] = False,
    device: Annotated[str, Option(help="auto, cuda or jetson, for --engine.")] = "auto",
) -> None:
    """Turn a checkpoint into one file that runs without torch."""
    from edgevid.bundle import is_bundle
    from edgevid.bundle.manifest import require_export_options

    if device != "auto" and not engine:
        raise UsageError("--device says where --engine builds. For the bundle, use --target.")
    path = checkpoint
    if engine and is_bundle(checkpoint):
        others = output, calibrate, labels, frames, window, config, consensus, onnx, flow, flow_fps
        changed = keep_label_order or background or (precision, target) != ("auto", "cpu")
        if changed or any(x is not None for x in others):
            raise UsageError(
                f"{checkpoint} is already a bundle, and --engine does not change it. Give those "
                "options when you export its checkpoint."
            )
    else:
        require_export_options(precision, target)  # before torch takes seconds to load
        for file in filter(None, (*(labels or ()), config, flow)):
            if not file.exists():
                raise UsageError(f"Cannot read {file}: No such file or directory.")
        from edgevid.export import export as write_bundle

        path = write_bundle(
            checkpoint,
            output,
            precision=precision,
            calibrate=calibrate,
            labels=labels,
            keep_label_order=keep_label_order,
            frames=frames,
            window=window,
            config=config,
            consensus=consensus,
            background=background or (),
            flow=flow,
            flow_fps=flow_fps,
            target=target,
            onnx_dir=onnx,
        )
        size = path.stat().st_size / 1e6
        step = f"edgevid bench {path}"
        if target != "cpu" and not engine:
            step = f"on the machine with the GPU, edgevid export {path.name} --engine"
        console.say(f"Wrote {path} ({size:.0f} MB). Next: {step}")
    if engine:
        build_ahead(path, device)
