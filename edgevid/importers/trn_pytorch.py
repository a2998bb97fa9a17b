"""Checkpoints of TRN-pytorch, of the TSN code it grew from, and of EPIC-KITCHENS' fork of both."""

import logging
import re

from edgevid.bundle import Preprocess
from edgevid.errors import require_choice
from edgevid.importers.backbones import ImportedBackbone, ResNetHints, find_backbone
from edgevid.importers.heads import average_head, relation_head
from edgevid.importers.result import EPIC, IMAGENET_MEAN, IMAGENET_STD, TRN, ImportedModel
from edgevid.importers.state_dict import StateDictReader

ROOT = "base_model."
# Trained without dropout, a model keeps its last layer inside the backbone.
_LAST_LAYERS = ("new_fc", f"{ROOT}fc", f"{ROOT}top_cls_fc")
log = logging.getLogger(__name__)


def find(weights: StateDictReader, consensus: str | None) -> ImportedModel:
    fields = weights.fields
    depth = re.search(r"resnex?t(\d{1,4})", str(fields.get("arch")))
    backbone = find_backbone(weights, ROOT, ResNetHints(int(depth[1]) if depth else None))
    last = next((layer for layer in _LAST_LAYERS if layer in weights.layers), _LAST_LAYERS[0])
    if weights.has(r"consensus\."):
        head = relation_head(weights, last, "consensus.")
    elif weights.has(r"fc_(verb|noun)\."):
        head = average_head(weights, ["fc_verb", "fc_noun"], consensus or _consensus(weights))
    else:
        head = average_head(weights, [last], consensus or "avg")
    frames = fields.get("segment_count")
    family = EPIC if len(head.classes) > 1 else TRN
    return ImportedModel(
        family, backbone, head, _preprocess(backbone), frames if type(frames) is int else None
    )


def _consensus(weights: StateDictReader) -> str:
    stated = weights.fields.get("consensus_type")
    if stated is None:
        log.info("Assumed that frames' scores are averaged. For their maximum: --consensus max")
        return "avg"
    require_choice(f"The consensus_type of {weights.path}", stated, ("avg", "max"))
    return stated


def _preprocess(backbone: ImportedBackbone) -> Preprocess:
    """These files record none: it follows from the backbone."""
    crop, short_side = (299, 341) if backbone.spec.name == "InceptionV3" else (224, 256)
    count, order = backbone.channels, "rgb"
    mean: tuple[float, ...]
    std: tuple[float, ...]
    match backbone.spec.library, count:
        case "inception", 3:
            mean, std, order = (104.0, 117.0, 128.0), (1.0,) * 3, "bgr"
        case "inception", _:
            mean, std = (128.0,) * count, (1.0,) * count
        case _, 3:
            mean, std = IMAGENET_MEAN, IMAGENET_STD
        case _:
            mean, std = (0.5 * 255,) * count, (0.226 * 255,) * count
    return Preprocess((crop, crop), mean, std, order, "antialias", short_side, "torchvision")
