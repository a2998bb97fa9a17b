"""Checkpoints of mmaction2's TSN and TRN recognisers, from 1.x or 0.x.

Shapes give the network. The configuration gives what they cannot: strides, and the steps from a
frame to the network's input. A step that edgevid would not reproduce is refused, never skipped.
"""

import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from edgevid.bundle import Preprocess
from edgevid.errors import ModelError
from edgevid.importers.backbones import ResNetHints, find_backbone, unknown_backbone
from edgevid.importers.heads import average_head, relation_head
from edgevid.importers.mmaction_config import COMPUTED, lookup, parse_config
from edgevid.importers.result import IMAGENET_MEAN, IMAGENET_STD, MMACTION, ImportedModel
from edgevid.importers.state_dict import StateDictReader

ROOT = "backbone."
_RESNETS = re.compile(r"(\w+\.)?(ResNet|ResNeXt|(wide_)?resnex?t\d+(_2|_\d+x\d+d)?)")
_HEADS = ("TSNHead", "TRNHead", "TSMHead")  # on a plain ResNet, TSM's head is TSN's
# Validation has the one centre view. Testing has many, of which the centre is taken.
_PIPELINES = (
    *("val_dataloader.dataset.pipeline", "data.val.pipeline", "val_pipeline"),
    *("test_dataloader.dataset.pipeline", "data.test.pipeline", "test_pipeline"),
)
_LEAVES_PIXELS = re.compile(r".*(Init|Decode|Sample).*|FormatShape|Pack.*|Collect|ToTensor")
_USUAL_STEPS: Any = [
    {"type": "Resize", "scale": [-1, 256]},
    {"type": "CenterCrop", "crop_size": 224},
]
_USUAL_RGB = {"mean": IMAGENET_MEAN, "std": IMAGENET_STD}
_USUAL_FLOW = {"mean": [128], "std": [128]}
log = logging.getLogger(__name__)

Config = dict[str, Any]


def read_config(weights: StateDictReader, file: Path | None) -> Config:
    """From `file`, or else from the checkpoint; empty if it has none."""
    where = file or f"The configuration in {weights.path}"
    try:
        stored = lookup(weights.fields, "meta.cfg") or lookup(weights.fields, "meta.config")
        text = file.read_text(encoding="utf-8-sig") if file else stored
        if not isinstance(text, str):
            return {}
        config = parse_config(text)
        if "_base_" in config:
            raise ValueError("it inherits from other files")
        if not isinstance(config.get("model"), dict):
            raise ValueError("it describes no model")
    except (OSError, ValueError) as error:
        raise ModelError(
            f"{where} cannot be used: {getattr(error, 'strerror', error)}. Give the whole "
            "configuration, which mmaction2 writes into its work folder, with --config."
        ) from error
    return config


def find(weights: StateDictReader, config: Config) -> ImportedModel:
    try:
        return _find(weights, config)
    except (TypeError, ValueError, LookupError) as error:
        raise ModelError(
            f"edgevid cannot follow the configuration of {weights.path}: {str(error).rstrip('.')}. "
            "Give an edited copy with --config."
        ) from error


def _find(weights: StateDictReader, config: Config) -> ImportedModel:
    kind = str(lookup(config, "model.backbone.type", "ResNet"))
    if not _RESNETS.fullmatch(kind):
        raise unknown_backbone(weights, kind)
    _expect(config, "model.cls_head.type", _HEADS)
    _expect(config, "model.cls_head.spatial_type", ["avg"])
    _expect(config, "model.backbone.act_cfg.type", ["ReLU"])
    backbone = find_backbone(weights, ROOT, _hints(config))
    if weights.has(r"cls_head\.consensus\.") or lookup(config, "model.cls_head.type") == "TRNHead":
        head = relation_head(weights, "cls_head.fc_cls", "cls_head.consensus.")
    else:
        head = average_head(weights, ["cls_head.fc_cls"], "avg")

    steps = next(filter(None, (_known(config, path) for path in _PIPELINES)), None)
    flow = backbone.channels != 3
    normalise = _known(config, "model.data_preprocessor") or _known(config, "data_preprocessor", {})
    if steps is None:
        log.warning(
            "%s does not record its preprocessing, so mmaction2's usual settings were assumed. "
            "If it was trained with others, give its configuration with --config.",
            weights.path,
        )
        steps = _USUAL_STEPS
        normalise = normalise or _known(config, "img_norm_cfg", _USUAL_FLOW if flow else _USUAL_RGB)
    counts = (
        step.get("num_clips", 1) * (1 if flow else step.get("clip_len", 1))
        for step in steps
        if "Sample" in step["type"]
    )
    multi_label = lookup(config, "model.cls_head.multi_class") is True or "BCE" in str(
        lookup(config, "model.cls_head.loss_cls.type")
    )
    return ImportedModel(
        MMACTION,
        backbone,
        head,
        _preprocess(normalise, steps, backbone.channels),
        frames=next(map(int, counts), None),
        activation="sigmoid" if multi_label else "softmax",
        dataset=str(
            lookup(config, "train_dataloader.dataset.ann_file") or lookup(config, "ann_file_train")
        ),
    )


def _known(config: Config, path: str, default: Any = None) -> Any:
    if (value := lookup(config, path, default)) is COMPUTED:
        raise ValueError(f"{path} is {value}")
    return value


def _expect(config: Config, path: str, choices: Sequence[object]) -> Any:
    """The value at `path`, or else the first choice."""
    if (value := lookup(config, path, choices[0])) not in choices:
        raise ValueError(f"{path} is {value}, not {' or '.join(map(str, choices))}")
    return value


def _hints(config: Config) -> ResNetHints:
    usual, given = ResNetHints(), lookup(config, "model.backbone", {})
    strides, dilations = (
        [int(value) for value in _known(given, name, getattr(usual, name))]
        for name in ("strides", "dilations")
    )
    if min(strides + dilations) < 1:
        raise ValueError("a stride or dilation is below 1")
    return ResNetHints(
        depth=lookup(given, "depth"),
        strides=strides,
        dilations=dilations,
        stride_first=_expect(config, "model.backbone.style", ["pytorch", "caffe"]) == "caffe",
        eps=float(_known(given, "norm_cfg.eps", usual.eps)),
    )


def _preprocess(normalise: Config, steps: Sequence[Config], channels: int) -> Preprocess:
    short_side = size = None
    for step in steps:
        kind = step["type"]
        if kind == "Resize" and not size and not short_side:
            _expect({kind: step}, "Resize.interpolation", ["bilinear"])
            width, height = step["scale"]
            if -1 in (width, height):
                short_side = int(max(width, height))
            elif _known(step, "keep_ratio", True):
                raise ValueError("its Resize fits a box, where edgevid takes scale=(-1, side)")
            else:
                size = int(height), int(width)
        elif kind in ("CenterCrop", "ThreeCrop", "TenCrop") and short_side and not size:
            crop = step["crop_size"]
            width, height = crop if isinstance(crop, list) else (crop, crop)
            size = int(height), int(width)
        elif kind == "Normalize":  # 0.x
            normalise = step
        elif not _LEAVES_PIXELS.fullmatch(kind) and (kind, step.get("flip_ratio")) != ("Flip", 0):
            raise ValueError(
                f"its step {kind} is not part of a resize of the short side, then a centre crop"
            )
    if size is None:
        raise ValueError("its validation pipeline gives frames no fixed size")

    # Flow states one value for x and one for y. With no mean, mmaction2 does not normalise.
    mean, std = (
        tuple(float(values[channel % len(values)]) for channel in range(channels))
        for values in (_known(normalise, "mean", [0]), _known(normalise, "std", [1]))
    )
    # Frames are decoded as RGB, so `to_rgb`, which only swaps channels, makes them BGR.
    swapped = channels == 3 and (_known(normalise, "to_rgb") or _known(normalise, "to_bgr"))
    return Preprocess(
        size, mean, std, "bgr" if swapped else "rgb", "linear", short_side, "mmaction2"
    )
