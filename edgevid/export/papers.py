"""The papers' architectures with random weights, for timing where there is no trained model."""

import dataclasses
from typing import Any

import torch

from edgevid.bundle import BackboneSpec, Branch, ModelSpec, Output
from edgevid.models.backbone import TimmBackbone, create_timm
from edgevid.models.network import Network, head_class

# name → backbone, head, window in seconds, classes
PAPER_MODELS = {
    "resnet18-trn": ("resnet18", "trn", 2.0, 27),
    "resnet50-lstm": ("resnet50", "lstm", 4.0, 101),
    "vit-small-ret": ("vit_small_patch16_224", "ret", 4.0, 101),
}


def random_network(backbone: str, head: str, window: float, classes: int, **shape: Any) -> Network:
    module, kind = TimmBackbone(create_timm(backbone)), head_class(head)
    preprocess = module.preprocess()
    with torch.no_grad():
        features = module(torch.zeros(1, 3, *preprocess.size)).shape[1]
    spec = dataclasses.replace(kind.default_spec(head, classes), **shape)
    branch = Branch(preprocess, BackboneSpec(backbone, features), spec)
    output = Output("action", tuple(map(str, range(classes))))
    return Network(ModelSpec((branch,), (output,), kind.default_frames, window), module)
