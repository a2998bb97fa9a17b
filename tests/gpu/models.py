"""Tiny models, and their answers by another route: the torch modules behind the C++ resize."""

import dataclasses
from unittest import mock

import numpy as np
import torch

from edgevid.bundle import BackboneSpec
from edgevid.datasets.synthetic import draw_scene
from edgevid.kernels import Preprocessor
from edgevid.models.checkpoint import load_checkpoint
from edgevid.models.network import Network
from edgevid.video.picture import from_array
from tests.support import moving_frames, small_network

SHAPES = {
    "trn": {"width": 24, "hidden": 20, "centred": 10},
    "ret": {"width": 16, "hidden": 24, "heads": 2, "centred": 6},
    "lstm": {"width": 8, "hidden": 8, "centred": 0},
}
RESNET = BackboneSpec("test_resnet", 32 * 4, stages=(1,), grid=(2, 2))
# At this size few resized pixels fall on a rounding tie, which the CPU and GPU round differently.
FRAMES = moving_frames(16, 30, 34)


def tiny_network(head, size=(16, 16), backbone=RESNET):
    spec = small_network(head, frames=3, window=3.0, **SHAPES[head]).spec
    preprocess = dataclasses.replace(spec.branch.preprocess, size=size)
    branch = dataclasses.replace(spec.branch, preprocess=preprocess, backbone=backbone)
    network = Network(dataclasses.replace(spec, branches=(branch,)))
    with torch.no_grad():
        network.head.embed.weight *= 30
    return network


def small_references():
    """Export with reference pictures that the interpreter resizes quickly."""
    return mock.patch("edgevid.export.draft.draw_scene", lambda rng, *_: draw_scene(rng, 12, 16))


def torch_logits(files, frames, layout="rgb"):
    network = load_checkpoint(files.checkpoint)
    preprocess = Preprocessor(network.spec.branch.preprocess)
    clip = np.stack([preprocess(from_array(frame, layout)) for frame in frames])
    with torch.no_grad():
        return network(torch.tensor(clip)[None])[0].numpy()
