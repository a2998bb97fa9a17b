"""Turn other projects' checkpoints into the `Network` that `train` also produces.

Family, backbone, head and sizes come from keys and shapes, never from the file's name.
"""

import logging
import math
from pathlib import Path
from typing import Any

import torch

from edgevid.bundle import Branch, ModelSpec, Output
from edgevid.errors import UsageError, require_choice
from edgevid.importers import mmaction, trn_pytorch
from edgevid.importers.mmaction_config import lookup
from edgevid.importers.result import ImportedModel
from edgevid.importers.state_dict import StateDictReader
from edgevid.importers.unsupported import refuse_input, refuse_mixers, unrecognised
from edgevid.models.network import Network
from edgevid.models.trn import MAX_TUPLES

ASSUMED_FRAMES = 8
ASSUMED_WINDOW_S = 3.0
log = logging.getLogger(__name__)


def import_network(
    path: Path, content: Any, frames: int | None, config: Path | None, consensus: str | None
) -> tuple[Network, ImportedModel]:
    """The network, with numbered classes and an assumed window, and what else the file told.

    `frames` is for a head that takes any number.
    """
    if consensus is not None:
        require_choice("The consensus", consensus, ("avg", "max"))
    weights = StateDictReader(path, content)
    settings = mmaction.read_config(weights, config)
    refuse_mixers(weights, settings)
    if weights.has(trn_pytorch.ROOT):
        found = trn_pytorch.find(weights, consensus)
        if config is not None:
            raise UsageError(f"--config is for mmaction2, and {path} is from {found.family}.")
    elif weights.has(mmaction.ROOT) and (
        weights.has(r"cls_head\.") or lookup(settings, "model.cls_head")
    ):
        found = mmaction.find(weights, settings)
    else:
        raise unrecognised(weights)
    backbone, head = found.backbone, found.head
    refuse_input(weights, backbone.channels)
    if consensus not in (None, head.spec.kind):
        raise UsageError(f"The head of {path} is {head.spec.kind}. Leave out --consensus.")

    names = ("verb", "noun") if len(head.classes) == 2 else ("action",)
    outputs = tuple(
        Output(name, tuple(map(str, range(count))), found.activation)
        for name, count in zip(names, head.classes, strict=True)
    )
    kind = "rgb" if backbone.channels == 3 else "flow"
    branch = Branch(found.preprocess, backbone.spec, head.spec, kind)
    stated = next((n for n in (head.frames, frames, found.frames) if n is not None), None)
    frames = ASSUMED_FRAMES if stated is None else stated
    spec = ModelSpec((branch,), outputs, frames, ASSUMED_WINDOW_S)
    parts = (("backbone", backbone.sources), ("head", head.sources))
    sources = {f"{part}.{layer}": names for part, found in parts for layer, names in found.items()}
    # A few tensors determine `spec`. Check all the others against it before allocating.
    with torch.device("meta"):
        meta_network = Network(spec)
    state_dict = weights.create_state_dict(meta_network, sources, head.unused)
    network = Network(spec)
    network.load_state_dict(network.state_dict() | state_dict)
    log.info(
        "Read as %s: %s on %s, %s head, %s classes.",
        found.family,
        backbone.spec.name,
        "RGB" if kind == "rgb" else f"{backbone.channels // 2} steps of optical flow",
        head.spec.kind,
        " + ".join(map(str, head.classes)),
    )
    if stated is None:
        log.info("The file has no frame count: assumed %d. Set it with --frames.", frames)
    if head.spec.kind == "trn" and math.comb(frames, frames // 2) > MAX_TUPLES:
        log.info("Above 10 frames, each scale is the mean of %d fixed tuples, not all.", MAX_TUPLES)
    return network, found
