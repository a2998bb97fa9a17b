"""One bundle of an RGB model and a flow model, whose probabilities are averaged."""

import dataclasses
import json
import logging
import math
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

from edgevid.bundle import BranchParts, Bundle, BundleWriter, Manifest, ModelSpec
from edgevid.datasets import Clip, readable
from edgevid.errors import ModelError, UsageError
from edgevid.export.budget import MIN_PREDICTIONS, compare, stack_logits
from edgevid.export.footage import find_footage, predict_sliding_windows
from edgevid.export.pipeline import export_network
from edgevid.files import PathLike, atomic
from edgevid.models.checkpoint import fingerprint
from edgevid.models.classes import with_outputs
from edgevid.models.network import Network
from edgevid.progress import track
from edgevid.runtime import load
from edgevid.runtime.engines.base import Floats

_PART = re.compile(r"[0-9a-f]{64}\.[a-z]+")
log = logging.getLogger(__name__)


def export_streams(
    rgb: Network,
    flow: Network,
    output: Path,
    *,
    precision: str,
    calibrate: PathLike | None,
    target: str,
    onnx_dir: PathLike | None,
) -> Path:
    """Each stream is exported and checked as a model of its own, and then the two together."""
    footage = find_footage(fingerprint(rgb), calibrate)
    flow = _matched(flow, rgb.spec)
    outputs = tuple(
        dataclasses.replace(own, gated=own.gated and other.gated)
        for own, other in zip(rgb.spec.outputs, flow.spec.outputs, strict=True)
    )
    if any(o.gated for network in (rgb, flow) for o in network.spec.outputs) and not any(
        o.gated for o in outputs
    ):
        log.warning(
            "Only one of the streams has learnt to say that nothing happens, so the pair cannot. "
            "Train both here, or give them a background class."
        )
    spec = dataclasses.replace(
        rgb.spec, branches=(rgb.spec.branch, flow.spec.branch), outputs=outputs
    )
    with atomic(output) as scratch, tempfile.TemporaryDirectory(dir=output.parent) as folder:
        writer, parts = BundleWriter(), []
        for network in (rgb, flow):
            name = network.spec.branch.input
            log.info("The %s stream:", name)
            # No GPU runs here to check two int8 streams together, so flow keeps to fp16 there.
            spared = network is flow and target != "cpu"
            path = export_network(
                network,
                Path(folder, name),
                precision="auto" if spared and precision == "int8" else precision,
                calibrate=calibrate,
                target="cpu" if spared else target,
                onnx_dir=None if onnx_dir is None else Path(onnx_dir, name),
            )
            parts.append(_copy(path, writer))
        writer.write(scratch, Manifest(spec, tuple(parts)))
        if footage and any(part != _without_shortcuts(part) for part in parts):
            _hold_budget(writer, scratch, spec, parts, footage.held_out, precision)
    return output


def _matched(flow: Network, rgb: ModelSpec) -> Network:
    """The flow model with the RGB model's order of labels, frames and window."""
    spec = flow.spec
    if (inputs := (rgb.branch.input, spec.branch.input)) != ("rgb", "flow"):
        raise UsageError(
            "Two streams are an RGB checkpoint and a flow one, and these read {} and {}. Use: "
            "edgevid export rgb.pt --flow flow.pt".format(*inputs)
        )
    own, wanted = (
        {(index, o.activation, label) for index, o in enumerate(s.outputs) for label in o.labels}
        for s in (spec, rgb)
    )
    if own != wanted or spec.classes != rgb.classes:
        _, activation, label = min(own ^ wanted or own)
        raise UsageError(
            f"The two streams must have the same classes, and only one has {label!r} "
            f"({activation}). Train both on the same data, or name their classes with --labels."
        )
    if flow.head.sees_order and (
        spec.frames != rgb.frames or not math.isclose(spec.window, rgb.window, rel_tol=0.1)
    ):
        raise UsageError(
            f"The flow model sees {spec.frames} frames over {spec.window:g} s, and the RGB one "
            f"{rgb.frames} over {rgb.window:g} s. Train them alike, or the flow model with "
            "--head avg."
        )
    if any(a.labels != b.labels for a, b in zip(spec.outputs, rgb.outputs, strict=True)):
        ordered = zip(spec.outputs, rgb.outputs, strict=True)
        flow = with_outputs(flow, [dataclasses.replace(a, labels=b.labels) for a, b in ordered])
    flow.spec = dataclasses.replace(flow.spec, frames=rgb.frames, window=rgb.window)
    return flow


def _copy(path: Path, writer: BundleWriter) -> BranchParts:
    with Bundle(path) as bundle:
        for name in set(_PART.findall(json.dumps(dataclasses.asdict(bundle.parts)))):
            writer.add(bundle.read(name), Path(name).suffix)
        return bundle.parts


def _without_shortcuts(parts: BranchParts) -> BranchParts:
    *faster, exact = parts.variants
    return dataclasses.replace(parts, variants=(*(v for v in faster if v.target == "gpu"), exact))


def _hold_budget(
    writer: BundleWriter,
    path: Path,
    spec: ModelSpec,
    parts: list[BranchParts],
    clips: Sequence[Clip],
    precision: str,
) -> None:
    """Errors that each stream may make alone can together turn a label. Flow gives way first."""
    exact, truth = _run(path, clips, exact=True)
    for index in reversed(range(len(parts))):
        cost = compare(spec.outputs, exact, _run(path, clips, exact=False)[0], truth)
        verdict = "hold" if cost.within_budget else "break"
        log.info("Together they %s the accuracy budget on held-out clips: %s.", verdict, cost)
        if cost.within_budget:
            return
        if precision == "int8":
            raise ModelError("In int8 the two streams break the accuracy budget. Leave it to auto.")
        log.info("The %s stream will run in fp32.", spec.branches[index].input)
        parts[index] = _without_shortcuts(parts[index])
        writer.write(path, Manifest(spec, tuple(parts)))


def _run(path: Path, clips: Sequence[Clip], exact: bool) -> tuple[Floats, list[tuple[str, ...]]]:
    with load(path, "cpu", exact=exact) as model:
        whole = list(readable(track(clips, "Checking both streams", len(clips)), model.predict))
        predictions = [prediction for _, prediction in whole]
        for clip, _ in whole:
            if len(predictions) < MIN_PREDICTIONS:
                predictions += predict_sliding_windows(model, clip, 2 * model.frames)
        return stack_logits(model, predictions), [clip.labels for clip, _ in whole]
