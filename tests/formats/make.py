"""Write this version's model files, and what they give: python -m tests.formats.make

They go in a folder named after the version. Once that is released, its folder never changes.
Between them, the models use each field of the formats.
"""

import dataclasses
import functools
import json
import lzma
import math
import os
import re
import shutil
import tempfile
from importlib.metadata import version
from pathlib import Path
from unittest import mock

import numpy as np
import timm
import torch
from torch import nn

from edgevid.bundle import BackboneSpec, Branch, HeadSpec, ModelSpec, Output, Preprocess
from edgevid.datasets.synthetic import draw_scene, write_clips
from edgevid.export import export
from edgevid.export.pipeline import export_network
from edgevid.models.backbone import Tap, TimmBackbone
from edgevid.models.checkpoint import save_checkpoint
from edgevid.models.network import Network
from edgevid.models.resnet import ResNetShape, Stage
from tests.formats.expected import HERE, record_of
from tests.formats.observe import observe

LABELS = ("clap", "point", "wave")
WHOLE = Preprocess((32, 32), (124.0, 116.0, 104.0), (58.0, 57.0, 57.5))
CROPPED = Preprocess((24, 32), (104.0, 117.0, 128.0), (64.0,) * 3, "bgr", "linear", 35, "mmaction2")
ACTION = (Output("action", LABELS),)
TUNED = Output("action", LABELS, gated=True, thresholds={"clap": 0.05, "wave": 1.0})
VERB = Output("verb", ("öffnen", "挥手"), background=("öffnen",), thresholds={"挥手": 0.01})
SMALL = HeadSpec("trn", 8, 8)


def tiny(head, outputs=ACTION, preprocess=WHOLE, backbone=None, frames=4, reads="rgb", module=None):
    """Under a ResNet of one narrow block, unless another backbone is given."""
    shape = ResNetShape(len(preprocess.mean), 8, (Stage(1, 4, 8, 1),), bottleneck=False)
    backbone = backbone or BackboneSpec("resnet4", 8, "resnet", options=dataclasses.asdict(shape))
    spec = ModelSpec((Branch(preprocess, backbone, head, reads),), outputs, frames, 1.5)
    return filled(Network(spec, module))


def filled(network):
    """Weights that repeat, so that a full-size backbone compresses to almost nothing."""
    pattern = torch.tensor(np.random.default_rng(0).uniform(-1, 1, 251), dtype=torch.float32)
    pattern -= pattern.mean()
    for index, (name, tensor) in enumerate(network.state_dict().items()):
        values = pattern.roll(17 * index).repeat(tensor.numel() // len(pattern) + 1)
        values = values[: tensor.numel()].view_as(tensor)
        if tensor.ndim > 1:
            tensor.copy_(values * 2 / math.sqrt(tensor[0].numel()))
        elif tensor.ndim:
            tensor.copy_(values / 8 + name.endswith(("weight", "running_var")))
    return network


class Convolutions(nn.Module):
    """The least that has each layer of a ResNet. The int8 kernels need 64 channels."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 64, 3, 2, 1), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        self.down, self.branch = nn.Conv2d(64, 64, 2, 2, (1, 0)), nn.Conv2d(64, 64, 1)

    def forward(self, frames):
        x = self.down(self.stem(frames)).relu()
        return Tap(grid=(2, 1)).pool((x + self.branch(x)).relu())


def write_heads(folder, clips):
    """A checkpoint and a bundle for each head. The LSTM's is in ONNX Runtime's int8."""
    int8 = {"precision": "int8", "calibrate": clips}
    trn = dataclasses.replace(SMALL, centred=3, direct=2)
    ret = HeadSpec("ret", 8, 8, layers=2, heads=2, positions="learned", centred=4)
    single, two_outputs = HeadSpec("trn-single", 8, 8), (VERB, Output("noun", LABELS))
    for network, options in [
        (tiny(trn, (TUNED,)), {}),
        (tiny(single, two_outputs, CROPPED), {"precision": "fp32"}),
        (tiny(ret, (Output("action", LABELS, "sigmoid"),)), {"precision": "fp32"}),
        (tiny(HeadSpec("lstm", 8, 8)), int8),
        (tiny(HeadSpec("avg", 3)), {"precision": "fp32"}),
    ]:
        save_checkpoint(network, checkpoint := folder / f"{network.spec.branch.head.kind}.pt")
        record(checkpoint, export(checkpoint, **options))


def write_programs(folder, clips):
    """Bundles for the int8 kernels. No checkpoint can describe backbones as small as these.

    Two programs end in their embedding. The last leaves a norm after pooling to a graph.
    """
    shape = {"num_classes": 0, "embed_dim": 64, "depth": 1, "num_heads": 1, "mlp_ratio": 1}
    vit = functools.partial(timm.models.VisionTransformer, 16, 4, **shape)
    for name, module, features in [
        ("int8-convolutions", Convolutions(), 128),
        ("int8-class-token", TimmBackbone(vit()), 64),
        ("int8-mean-of-tokens", TimmBackbone(vit(global_pool="avg")), 64),
    ]:
        small, backbone = dataclasses.replace(WHOLE, size=(16, 16)), BackboneSpec(name, features)
        network = tiny(HeadSpec("avg", 3), ACTION, small, backbone, module=module)
        if isinstance(module, Convolutions):
            module.down.bias.data += 1.5  # so that its map is stored less its mean
        path = folder / f"{name}.edgevid"
        record(export_network(network, path, precision="int8", calibrate=clips), path)


def write_timm_checkpoints(folder, scratch):
    """As `train` writes them. With 11 frames, a TRN uses only some of its tuples."""
    striped = BackboneSpec("resnet18", 192 * 6, stages=(1, 2), grid=(4, 2), stripes=True)
    vit = BackboneSpec("vit_tiny_patch16_224", 192 * 4, "timm", (1,), (2, 2), options={"side": 32})
    ret = HeadSpec("ret", 8, 8, heads=2)
    for name, network in [
        ("timm-resnet", tiny(SMALL, backbone=striped, frames=11)),
        ("timm-vit", tiny(ret, backbone=vit)),
    ]:
        save_checkpoint(network, checkpoint := scratch / f"{name}.pt")
        (folder / f"{name}.pt.xz").write_bytes(lzma.compress(checkpoint.read_bytes()))
        shutil.move(record(checkpoint, checkpoint), folder)


def write_two_streams(folder, scratch):
    """With no record: its results depend on OpenCV's flow, so its own reference outputs serve."""
    stack = Preprocess((32, 32), (128.0,) * 2, (20.0,) * 2)
    flow = tiny(HeadSpec("avg", 3), preprocess=stack, reads="flow")
    save_checkpoint(flow, scratch / "flow.pt")
    (folder / "flow").mkdir()
    bundle = folder / "flow" / "two-streams.edgevid"
    export(folder / "avg.pt", bundle, flow=scratch / "flow.pt", precision="fp32")


def record(reference, bundle):
    """What `reference` gives exactly (in torch, if a checkpoint), and `bundle` by default."""
    found = {"exact": observe(reference, "exact"), "default": observe(bundle, "default")}
    text = re.sub(r"\d+\.\d{7,}(?!\d*e)", lambda x: f"{float(x[0]):.6f}", json.dumps(found))
    record_of(bundle).write_text(re.sub(r', ("\w+":)', r",\n \1", text) + "\n")
    return record_of(bundle)


# At their usual size, a bundle's reference pictures would be nine tenths of it.
@mock.patch("edgevid.export.draft.draw_scene", lambda rng, *_: draw_scene(rng, 24, 32))
def main():
    with tempfile.TemporaryDirectory() as place:
        scratch = Path(place)
        os.environ["EDGEVID_CACHE"] = str(scratch / "cache")
        write_clips(clips := scratch / "clips", 3, np.random.default_rng(0))
        (folder := scratch / "files").mkdir()
        write_heads(folder, clips)
        write_programs(folder, clips)
        write_timm_checkpoints(folder, scratch)
        write_two_streams(folder, scratch)
        shutil.rmtree(final := HERE / version("edgevid"), ignore_errors=True)
        shutil.move(folder, final)


if __name__ == "__main__":
    main()
