import dataclasses
from collections import Counter
from pathlib import Path
from typing import Any

from edgevid.cli import console
from edgevid.cli.options import Json, ModelPath
from edgevid.errors import require_extra


def info(path: ModelPath, as_json: Json = False) -> None:
    """Describe a bundle or a checkpoint."""
    facts = describe(path)
    if as_json:
        console.emit(facts)
        return
    variants = facts.pop("variants")
    facts["thresholds"] = _grouped(facts["thresholds"])
    console.table(
        [(name, _words(value)) for name, value in facts.items()]
        + [("variant", _words(variant)) for variant in variants]
    )


def _grouped(thresholds: dict[str, Any]) -> dict[str, Any]:
    """Name the commonest threshold once, and not for each of 400 labels."""
    if not thresholds or isinstance(next(iter(thresholds.values())), dict):
        return {output: _grouped(own) for output, own in thresholds.items()}
    ((usual, count),) = Counter(thresholds.values()).most_common(1)
    if count == 1:
        return thresholds
    others = {label: value for label, value in thresholds.items() if value != usual}
    return others | {"the rest" if others else "all": usual}


def _words(value: Any) -> str:
    if value in ((), {}):
        return "-"
    if isinstance(value, dict):
        return "; ".join(f"{name} {_words(item)}" for name, item in value.items())
    if isinstance(value, list | tuple):
        return ", ".join(map(_words, value))
    return f"{value:g}" if isinstance(value, float) else str(value)


def describe(path: Path) -> dict[str, Any]:
    from edgevid.bundle import Bundle, is_bundle
    from edgevid.runtime.prediction import by_output

    if is_bundle(path):
        with Bundle(path) as bundle:
            spec, version = bundle.spec, bundle.manifest.format_version
            variants = bundle.parts.variants
    else:
        require_extra(f"{path} is not a bundle, and reading a checkpoint")
        from edgevid.models.checkpoint import FORMAT_VERSION, load_checkpoint

        spec, version, variants = load_checkpoint(path).spec, FORMAT_VERSION, ()
    branch = spec.branches[0]
    backbone = branch.backbone
    return {
        "format_version": version,
        "backbone": backbone.name,
        "features": backbone.describe_features(),
        "preprocess": dataclasses.asdict(branch.preprocess),
        "head": branch.head.kind,
        "inputs": [branch.input for branch in spec.branches],
        "frames": spec.frames,
        "window": spec.window,
        "labels": by_output(spec.outputs, lambda index: spec.outputs[index].labels),
        "background": by_output(spec.outputs, lambda index: spec.outputs[index].background_labels),
        "gated": by_output(spec.outputs, lambda index: spec.outputs[index].gated),
        "thresholds": by_output(spec.outputs, lambda index: spec.outputs[index].event_thresholds()),
        "precision": next((v.precision for v in variants if v.target != "gpu"), "fp32"),
        "variants": [
            {"precision": v.precision, "target": v.target, **v.measured} for v in variants
        ],
    }
