"""A user's own torch modules."""

import re
import runpy
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from torch import nn

import edgevid
from edgevid.export import Preprocess, create_head, export_module
from tests.support import HEADS, LABELS, assert_close, moving_frames

FRAMES, FEATURES = 4, 16
MEAN, STD = [100, 110, 120], [50, 60, 70]  # lists of whole numbers, as people write them
SETTINGS = {"labels": LABELS, "frames": FRAMES, "window": 2, "precision": "fp32"}


def backbone():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, FEATURES, 5, 3), nn.BatchNorm2d(FEATURES), nn.ReLU(), nn.Dropout()
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1))


class Attention(nn.Module):
    def __init__(self, classes=3):
        super().__init__()
        self.positions = nn.Parameter(torch.randn(FRAMES, FEATURES))
        layer = nn.TransformerEncoderLayer(FEATURES, 2, 32, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2)
        self.classifier = nn.Linear(FEATURES, classes)

    def forward(self, x):
        return self.classifier(self.encoder(x + self.positions)[:, 0])


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def exported(net, head, tmp_path, **options):
    options = {"preprocess": Preprocess([32, 48], MEAN, STD, "bgr"), **SETTINGS, **options}
    return export_module(net, head, tmp_path / "own.edgevid", **options)


def in_torch(net, head, frames):
    clip = torch.from_numpy(((frames[..., ::-1] - np.array(MEAN)) / STD).astype(np.float32))
    with torch.no_grad():
        return head.eval()(net.eval()(clip.permute(0, 3, 1, 2)).view(1, FRAMES, -1))[0].numpy()


@pytest.mark.parametrize("kind", ["own", *(pytest.param(h, marks=pytest.mark.slow) for h in HEADS)])
def test_a_bundle_streams_what_the_modules_compute(kind, tmp_path):
    net = backbone()
    head = Attention() if kind == "own" else create_head(kind, FEATURES, FRAMES, len(LABELS))
    model = edgevid.load(exported(net, head, tmp_path, onnx_dir=tmp_path))
    assert net.training
    assert head.training
    assert (model.labels, model.frames, model.window) == (list(LABELS), FRAMES, 2)
    assert (tmp_path / "clip.onnx").exists()

    frames, stream = moving_frames(6, 32, 48), model.stream("rgb")
    *_, last = (stream.push(frame, time=index / 2) for index, frame in enumerate(frames))
    assert_close(last.logits, in_torch(net, head, frames[-FRAMES:]))


def test_a_resize_and_crop_as_opencv_does_them(tmp_path):
    net, head = backbone(), Attention()
    preprocess = Preprocess((32, 32), MEAN, STD, "bgr", "linear", short_side=36)
    model = edgevid.load(exported(net, head, tmp_path, preprocess=preprocess))
    frames = moving_frames(FRAMES)
    cropped = np.stack([cv2.resize(frame, (64, 36))[2:34, 16:48] for frame in frames])
    assert_close(model.predict(frames, "rgb").logits, in_torch(net, head, cropped), 0.01)


def test_several_outputs_with_sigmoids(tmp_path):
    net, head = nn.DataParallel(backbone()), Attention(5)
    labels = {"hand": ["left", "right"], "gesture": list(LABELS)}
    model = edgevid.load(exported(net, head, tmp_path, labels=labels, activation="sigmoid"))
    frames = moving_frames(FRAMES, 32, 48)
    expected = 1 / (1 + np.exp(-in_torch(net.module.cpu(), head, frames)))
    assert model.labels == labels
    assert_close(model.predict(frames, "rgb").scores["gesture"], expected[2:])


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"net": nn.Sequential(backbone(), Apply(lambda x: x + x.roll(1, 0)))}, "mixes frames"),
        ({"net": backbone()[:2]}, "Pool or flatten"),
        ({"net": Apply(lambda x: {"features": x})}, "into dict"),
        ({"net": nn.Conv2d(1, 1, 1)}, "backbone fails on an input of"),
        ({"head": nn.Linear(FEATURES, 3)}, r"into \[3, 4, 3\]"),
        ({"head": Apply(lambda x: torch.stack([row[0, :3] for row in x]))}, "loop over the batch"),
        ({"head": Apply(lambda x: x[:, 0, :3] if x.any() else -x[:, 0, :3])}, "torch.where"),
        ({"head": "trn"}, "create_head"),
        ({"head": create_head("trn", FEATURES, 8, 3)}, "made for 8 frames"),
        ({"head": Apply(lambda x: torch.linalg.svdvals(x)[:, :3])}, "ONNX opset 18.*svd"),
        ({"labels": ["a", "b"]}, "3 logits, and there are 2 labels"),
        ({"labels": "abc"}, "not a list"),
        ({"labels": ["a", "b", "a"]}, "'a' names 2 classes"),
        ({"preprocess": None}, "Preprocess"),
        ({"preprocess": Preprocess((32, 48), (0.485, 0.456, 0.406), (0.229,) * 3)}, "by 255"),
    ],
)
def test_mistakes_are_named_and_nothing_is_written(change, words, tmp_path):
    with pytest.raises(edgevid.Error, match=words):
        exported(**{"net": backbone(), "head": Attention(), **change}, tmp_path=tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_the_example_learns_and_exports(tmp_path, capsys):
    example = Path(__file__).parents[2] / "examples" / "own_model.py"
    runpy.run_path(str(example))["main"](tmp_path)
    right = re.findall(r"(\d+) of 20", capsys.readouterr().out)
    assert len(right) == 2
    assert min(map(int, right)) >= 18
