"""Small models in other projects' layouts, and what those projects would compute from them.

The backbone is torchvision's, and heads follow the papers' formulae tuple by tuple, so nothing
here shares code with the importers.
"""

import itertools
import math
import re

import torch
from torch import nn
from torchvision.models.resnet import BasicBlock, Bottleneck, ResNet

CLASSES = 5
VERBS, NOUNS = 4, 6


def randomise(module):
    """Fresh batch norms do nothing, and would hide a mix-up among them."""
    with torch.no_grad():
        for layer in module.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.weight.uniform_(0.4, 0.8)
                layer.bias.normal_(0, 0.1)
                layer.running_mean.normal_(0, 0.1)
                layer.running_var.uniform_(0.5, 1.5)
    return module.eval()


def resnet(blocks=(1, 1, 1, 1), bottleneck=False, channels=3, **options):
    """A quarter as wide as the usual, unless `options` go to torchvision's constructor."""
    torch.manual_seed(0)
    kind = ResNet if options else _NarrowResNet
    net = kind(Bottleneck if bottleneck else BasicBlock, list(blocks), **options)
    net.conv1 = nn.Conv2d(channels, 64, 7, 2, 3, bias=False)
    net.features, net.fc = net.inplanes, nn.Identity()
    return randomise(net)


class _NarrowResNet(ResNet):
    def _make_layer(self, block, planes, *arguments, **options):
        return super()._make_layer(block, planes // 4, *arguments, **options)


class Original:
    """`head` is "avg", "single" or "multi"; `family` is "trn", "mmaction2" or "epic"."""

    def __init__(self, family="trn", head="multi", frames=4, width=24, classes=CLASSES, net=None):
        self.family, self.head, self.frames = family, head, frames
        self.net = net or resnet()
        self.layers = {}
        project = "cls_head.fc_cls" if family == "mmaction2" else "new_fc"
        root = "cls_head.consensus" if family == "mmaction2" else "consensus"
        tasks = (VERBS, NOUNS) if family == "epic" else (classes,)
        if head == "avg":
            names = ("fc_verb", "fc_noun") if family == "epic" else (project,)
            self.last = self._linears(names, self.net.features, tasks)
            return
        (self.project,) = self._linears([project], self.net.features, [width])
        self.scales = []
        for i, size in enumerate(range(frames, 1, -1) if head == "multi" else [frames]):
            name, hidden = f"{root}.fc_fusion_scales.{i}", 256
            if head == "single":
                name, hidden = f"{root}.{'pre_' * (family == 'epic')}classifier", 512
            lasts = [f"{name}.3"]
            if family == "epic":
                scale = f"{i}." if head == "multi" else ""
                lasts = [f"{root}.classifiers.{scale}{task}" for task in (0, 1)]
            (first,) = self._linears([f"{name}.1"], size * width, [hidden])
            self.scales.append((size, first, self._linears(lasts, hidden, tasks)))

    def _linears(self, names, inputs, outputs):
        made = {name: nn.Linear(inputs, n) for name, n in zip(names, outputs, strict=True)}
        self.layers |= made
        return list(made.values())

    def state_dict(self, prefix=""):
        state = {}
        for key, tensor in self.net.state_dict().items():
            if self.family == "mmaction2":
                key = re.sub(r"(conv|bn)(\d)\.", r"conv\2.\1.", key)
                key = key.replace("sample.0", "sample.conv").replace("sample.1", "sample.bn")
            state[("backbone." if self.family == "mmaction2" else "base_model.") + key] = tensor
        for name, layer in self.layers.items():
            state |= {f"{name}.{key}": tensor for key, tensor in layer.state_dict().items()}
        return {prefix + key: tensor for key, tensor in state.items()}

    def save(self, path, **fields):
        torch.save({"state_dict": self.state_dict(), **fields}, path)
        return path

    @torch.no_grad()
    def logits(self, clip, consensus=torch.mean):
        """Normalised [frames, C, H, W] → the expected logits."""
        features = self.net(clip)
        if self.head == "avg":
            return consensus(torch.cat([layer(features) for layer in self.last], 1), 0)
        x, total = self.project(features), 0
        for i, (size, first, lasts) in enumerate(self.scales):
            if self.family == "epic":
                lasts = self.scales[max(i - 1, 0)][2]
            count = math.comb(self.frames, size)
            for chosen in itertools.combinations(range(self.frames), size):
                hidden = first(x[list(chosen)].flatten().relu()).relu()
                total += torch.cat([last(hidden) for last in lasts]) * min(3, count) / count
        return total


def config(backbone="", head="", normalise="mean=[120, 110, 100], std=[50, 55, 60]", steps=None):
    """The text that mmaction2 1.x stores."""
    steps = steps or "dict(type='Resize', scale=(-1, 72)), dict(type='CenterCrop', crop_size=64)"
    return f"""
model = dict(
    type='Recognizer2D',
    backbone=dict(type='ResNet', {backbone}),
    cls_head=dict({head}),
    data_preprocessor=dict(type='ActionDataPreprocessor', {normalise}))
val_pipeline = [
    dict(type='DecordInit'),
    dict(type='SampleFrames', clip_len=1, num_clips=6, test_mode=True),
    dict(type='DecordDecode'),
    {steps},
    dict(type='FormatShape', input_format='NCHW'),
    dict(type='PackActionInputs')]
val_dataloader = dict(dataset=dict(pipeline=val_pipeline))
test_pipeline = [dict(type='SampleFrames', clip_len=1, num_clips=25), dict(type='TenCrop')]
"""
