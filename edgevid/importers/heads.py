"""Tell a head from its keys and shapes, and name the file's layers for each of its own."""

from collections.abc import Sequence
from dataclasses import dataclass

from edgevid.bundle import HeadSpec
from edgevid.importers.state_dict import Sources, StateDictReader


@dataclass(frozen=True)
class ImportedHead:
    spec: HeadSpec
    classes: tuple[int, ...]  # of each output
    frames: int | None  # None where any number will do
    sources: Sources
    unused: Sequence[str] = ()  # layers that the original stores and never runs


def average_head(weights: StateDictReader, classifiers: Sequence[str], kind: str) -> ImportedHead:
    classes = tuple(weights.shape(layer, 2)[0] for layer in classifiers)
    return ImportedHead(HeadSpec(kind, sum(classes)), classes, None, {"embed": classifiers})


def relation_head(weights: StateDictReader, projection: str, root: str) -> ImportedHead:
    """`root` starts the keys of the relations."""
    multi_scale = weights.has(rf"{root}fc_fusion_scales\.")
    epic = weights.has(rf"{root}(classifiers|pre_classifier)\.")
    single = f"{root}pre_classifier" if epic else f"{root}classifier"

    width = weights.shape(projection, 2)[0]
    hidden, columns = weights.shape(
        f"{root}fc_fusion_scales.0.1" if multi_scale else f"{single}.1", 2
    )
    frames = max(columns // width, 2)
    scales = [f"{root}fc_fusion_scales.{i}" for i in range(frames - 1)] if multi_scale else [single]

    unused: Sequence[str] = ()
    if not epic:
        lasts = [[f"{scale}.3"] for scale in scales]
    elif multi_scale:
        stored = [[f"{root}classifiers.{i}.{task}" for task in (0, 1)] for i in range(frames - 1)]
        # EPIC's index is off by one, in training too: the two largest scales share a last layer.
        lasts, unused = [stored[max(i - 1, 0)] for i in range(frames - 1)], stored[-1]
    else:
        lasts = [[f"{root}classifiers.{task}" for task in (0, 1)]]

    sources: Sources = {"embed": [projection]}
    for index, (scale, last) in enumerate(zip(scales, lasts, strict=True)):
        sources |= {f"scales.{index}.first": [f"{scale}.1"], f"scales.{index}.last": last}
    spec = HeadSpec("trn" if multi_scale else "trn-single", width, hidden)
    classes = tuple(weights.shape(layer, 2)[0] for layer in lasts[0])
    return ImportedHead(spec, classes, frames, sources, unused)
