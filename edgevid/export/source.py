"""`export`: from a checkpoint file, edgevid's or another project's, to a bundle."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from edgevid.bundle import is_bundle
from edgevid.errors import UsageError
from edgevid.export.pipeline import export_network
from edgevid.export.streams import export_streams
from edgevid.files import PathLike
from edgevid.importers.checkpoint import Labels, import_checkpoint, reject_bundle


def export(
    checkpoint: PathLike,
    output: PathLike | None = None,
    *,
    precision: str = "auto",
    calibrate: PathLike | None = None,
    labels: Labels = None,
    keep_label_order: bool = False,
    frames: int | None = None,
    window: float | None = None,
    config: PathLike | None = None,
    consensus: str | None = None,
    background: Sequence[str] = (),
    flow: PathLike | None = None,
    flow_fps: float | None = None,
    target: str = "cpu",
    onnx_dir: PathLike | None = None,
) -> Path:
    """Write a bundle, by default beside the checkpoint, and return its path.

    `flow` is a second checkpoint, of a flow model, whose probabilities are averaged in.
    """
    checkpoint = Path(checkpoint)
    reject_bundle(checkpoint)
    stem = checkpoint
    if [suffix.lower() for suffix in checkpoint.suffixes[-2:]] in (
        [".pth", ".tar"],
        [".pt", ".tar"],
    ):
        stem = checkpoint.with_suffix("")
    output = destination(output or stem.with_suffix(".edgevid"))
    network = import_checkpoint(
        checkpoint,
        labels=labels,
        keep_label_order=keep_label_order,
        frames=frames,
        window=window,
        config=config,
        consensus=consensus,
        flow_fps=None if flow else flow_fps,
    )
    network.spec = spec = network.spec.with_background(
        [background] if isinstance(background, str) else background
    )
    write = partial(export_network, network)
    if flow is not None:
        second = import_checkpoint(
            flow,
            labels=labels,
            keep_label_order=keep_label_order,
            assumed=spec,
            window=window,
            flow_fps=flow_fps,
        )
        write = partial(export_streams, network, second)
    return write(output, precision=precision, calibrate=calibrate, target=target, onnx_dir=onnx_dir)


def destination(output: PathLike) -> Path:
    """A bundle may replace a bundle, and nothing else."""
    output = Path(output)
    if os.path.lexists(output) and not (
        output.is_file() and (not output.stat().st_size or is_bundle(output))
    ):
        raise UsageError(f"{output} exists and is not a bundle. Choose another name with -o.")
    return output
