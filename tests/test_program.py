"""Whole backbones on the int8 kernels, against torch."""

import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import timm
import torch
import torchvision
from torch import nn

import edgevid
from edgevid.bundle import BackboneSpec, Branch, Bundle, ModelSpec, Output, Preprocess
from edgevid.datasets.synthetic import crossing, draw_scene, write_clips
from edgevid.export.program import (
    UnsupportedGraphError,
    build_float_program,
    equalize_program,
    quantize_program,
)
from edgevid.kernels.backbone import Int8Backbone
from edgevid.models.backbone import Tap, TimmBackbone
from edgevid.models.network import Network, head_class
from edgevid.models.resnet import ResNet, ResNetShape, Stage
from edgevid.runtime.engines.onnxruntime import open_session
from tests.support import assert_close, save_and_export
from tests.test_quantize import CALIBRATION_FRAMES, FRAMES, VALIDATION_FRAMES

FRAME_SHAPE = FRAMES.shape[1:]
TOKEN_WIDTH = 128  # two attention heads


def create_resnet(tap, name="resnet18", **options):
    options = {"layers": (1, 1, 1, 1), "channels": (64, 128, 128, 128), **options}
    return TimmBackbone(timm.create_model(name, num_classes=0, **options), tap)


def create_vit(name="vit_tiny_patch16_224", **options):
    options = {"img_size": 64, "depth": 2, "embed_dim": TOKEN_WIDTH, "num_heads": 2, **options}
    return timm.create_model(name, num_classes=0, **options)


def create_imported_resnet(**options):
    stages = Stage(1, 64, 128, 1), Stage(1, 64, 128, 2, options.pop("dilation", 1))
    return nn.Sequential(
        ResNet(ResNetShape(3, 64, stages, True, stride_first=True, **options)), nn.Linear(128, 10)
    )


def create_cnn(*layers):
    """A user's own network: a stem, then `layers`."""
    return nn.Sequential(nn.Conv2d(3, 64, 8, 8), nn.ReLU(inplace=True), *layers)


class SeparateQkvAttention(nn.Module):
    """Attention as CLIP implements it, with einsum and projections in an unusual order."""

    def __init__(self, scale=0.125):
        super().__init__()
        self.scale = scale
        self.q, self.k, self.v, self.out = (nn.Linear(TOKEN_WIDTH, TOKEN_WIDTH) for _ in range(4))

    def forward(self, x, **_):
        v, q, k = (linear(x).unflatten(2, (-1, 64)) for linear in (self.v, self.q, self.k))
        weights = torch.einsum("bihd,bjhd->bhij", q * self.scale, k).softmax(dim=-1)
        return self.out(torch.einsum("bhij,bjhd->bihd", weights, v).flatten(2))


def create_clip_style_vit(scale=0.125, **options):
    network = create_vit(pre_norm=True, **options)
    for block in network.blocks:
        block.attn = SeparateQkvAttention(scale)
    return network


class FunctionalCnn(nn.Module):
    """In-place operators, a reused convolution, and pooling that is written as a sum."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 64, (5, 3), (4, 2), bias=False)
        self.conv = nn.Conv2d(64, 64, 3, padding="same")
        self.linears = nn.Sequential(nn.Linear(64, 32), nn.Dropout(), nn.Linear(32, 70))

    def forward(self, frames):
        x = nn.functional.max_pool2d(self.stem(frames).relu_(), 2, ceil_mode=True)
        for _ in range(2):
            y = self.conv(x)
            y += x
            x = y.relu()
        return self.linears(x.permute(0, 2, 3, 1).mean(dim=1).sum(dim=1))


def create_offset_cnn(*tail):
    """The second map is far from zero, so it is stored minus its mean."""
    network = create_cnn(nn.Conv2d(64, 64, 3, 2), nn.BatchNorm2d(64), nn.ReLU(), *tail)
    network[3].bias.requires_grad_(False).fill_(6)
    return network


def randomize_weights(module):
    """Give channels different magnitudes, and batch norms the statistics of FRAMES."""
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            if parameter.ndim == 1 and parameter.requires_grad:
                is_gain = name.endswith(("weight", "gamma"))
                parameter.uniform_(*((0.05, 1.5) if is_gain else (-0.2, 0.2)))
            elif "blocks" in name:
                parameter *= 3  # or attention would be uniform, which hides errors
        for submodule in module.modules():
            submodule.momentum = 1.0
        module.train()(torch.from_numpy(FRAMES))
    return module.eval()


def create_torchvision_vit():
    network = torchvision.models.VisionTransformer(64, 16, 1, 2, TOKEN_WIDTH, 192)
    network.heads = nn.Identity()
    return network


def create_torchvision_resnet():
    return torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1] * 4, 10)


POOL = nn.AdaptiveAvgPool2d(1), nn.Flatten()
# name → the factory, whether an ONNX graph must follow the program, and the tokens that it reads
SUPPORTED = {
    "basic blocks": (partial(create_resnet, Tap((1, 2), (2, 2))), False, None),
    "bottlenecks": (partial(create_resnet, Tap((1,), (4, 1)), "resnet50"), False, None),
    "stripes": (partial(create_resnet, Tap((1,), (4, 4), stripes=True)), False, None),
    "imported ResNet": (create_imported_resnet, False, None),
    "torchvision ResNet": (create_torchvision_resnet, False, None),
    "functional CNN": (FunctionalCnn, False, None),
    "offset map": (partial(create_offset_cnn, nn.Flatten(), nn.Linear(576, 8)), False, None),
    "nonlinear tail": (partial(create_offset_cnn, nn.Softmax(1), *POOL), True, None),
    "class token": (create_vit, False, 1),
    "mean of tokens": (partial(create_vit, global_pool="avg"), True, None),  # a norm follows it
    "inner tokens": (lambda: TimmBackbone(create_vit(), Tap((0, 1), (2, 2))), False, None),
    "distillation token": (partial(create_vit, "deit_tiny_distilled_patch16_224"), True, 2),
    "LayerScale, no QKV bias": (partial(create_vit, init_values=1.0, qkv_bias=False), False, 1),
    "leading norm, separate QKV": (create_clip_style_vit, False, 1),
    "torchvision ViT": (create_torchvision_vit, False, 1),
}


@pytest.mark.parametrize("name", SUPPORTED)
def test_program_computes_the_features_of_its_torch_module(name):
    create_module, has_tail, token_count = SUPPORTED[name]
    torch.manual_seed(0)
    module, arrays = randomize_weights(create_module()), []
    with torch.no_grad():
        expected = module(torch.from_numpy(VALIDATION_FRAMES)).numpy()

    float_program = build_float_program(module, FRAME_SHAPE)
    equalize_program(float_program, CALIBRATION_FRAMES[::3])
    if not has_tail:
        batches = float_program.compute_activations(VALIDATION_FRAMES)
        actual = torch.cat([batch[float_program.layers[-1]].flatten(1) for batch in batches])
        assert_close(actual.numpy()[:, : expected.shape[1]], expected, 1e-4)

    program, graphs = quantize_program(
        float_program, CALIBRATION_FRAMES, lambda array: arrays.append(array) or len(arrays) - 1
    )
    assert len(graphs) == has_tail
    assert {layer.needed for layer in program.layers} == {None, token_count}
    if name in ("offset map", "nonlinear tail"):
        assert "centre" in program.layers[1].arrays
    kernels = Int8Backbone(program, FRAME_SHAPE, arrays.__getitem__)
    run_tail = open_session(graphs[0].SerializeToString(), {}, 1) if graphs else lambda x: x
    outputs = [run_tail(kernels(frame, kernels.new_memory())[0]) for frame in VALIDATION_FRAMES]
    actual = np.concatenate(outputs)[:, : expected.shape[1]]
    # Relative to the variation between frames, which a constant output would miss entirely.
    assert np.linalg.norm(actual - expected) < 0.1 * np.linalg.norm(expected - expected.mean(0))


@pytest.mark.parametrize(
    ("create_module", "message"),
    [
        (partial(create_cnn, nn.Conv2d(64, 48, 1), *POOL), r"layer 2 \(Conv2d\) has 48 output"),
        (partial(create_imported_resnet, groups=2), r"0\.layer1\.0\.conv2 \(Conv2d\) has groups=2"),
        (partial(create_imported_resnet, dilation=2), r"0\.layer2\.0\.conv2 .* dilation=\(2, 2\)"),
        (partial(create_cnn, nn.SiLU(), nn.Conv2d(64, 64, 1), *POOL), r"layer 2 \(SiLU\) applies"),
        (
            partial(create_cnn, nn.Conv2d(64, 64, 1), nn.MaxPool2d(2), nn.Conv2d(64, 64, 1), *POOL),
            r"layer 3 \(MaxPool2d\) max-pools values that no ReLU precedes",
        ),
        (lambda: nn.Sequential(nn.Conv2d(3, 64, 1, 65), *POOL), r"layer 0 .* stride=\(65, 65\)"),
        (lambda: nn.Sequential(*POOL, nn.Linear(3, 64)), "has no 2D convolution"),
        (partial(create_vit, act_layer="quick_gelu"), r"blocks\.0\.mlp\.act \(QuickGELU\)"),
        (partial(create_vit, act_layer="relu6"), r"blocks\.0\.mlp\.act \(ReLU6\)"),
        (partial(create_vit, num_heads=4), r"blocks\.0\.attn \(Attention\) .* head size of 64"),
        (partial(create_vit, qk_norm=True), r"blocks\.0\.attn\.q_norm \(LayerNorm\)"),
        (partial(create_clip_style_vit, scale=0.1), r"blocks\.0\.attn \(SeparateQkvAttention\)"),
    ],
)
def test_unsupported_module_is_rejected_with_the_layer_name(create_module, message):
    with pytest.raises(UnsupportedGraphError, match=message):
        build_float_program(create_module().eval(), FRAME_SHAPE)


@pytest.mark.parametrize(("supported_count", "is_accepted"), [(8, False), (9, True)])
def test_a_tenth_of_the_convolutions_may_run_in_float(supported_count, is_accepted):
    layers = [nn.Conv2d(64, 64, 1) for _ in range(supported_count - 1)]
    module = create_cnn(*layers, nn.Conv2d(64, 10, 1), *POOL).eval()
    if is_accepted:
        program = build_float_program(module, FRAME_SHAPE)
        assert (len(program.layers), program.tail is None) == (supported_count, False)
    else:
        with pytest.raises(UnsupportedGraphError, match="has 10 output channels"):
            build_float_program(module, FRAME_SHAPE)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["resnet18", "resnet50", "vit_small_patch16_224"])
def test_benchmarked_backbones_run_entirely_on_the_kernels(name):
    module, frames = timm.create_model(name, num_classes=0).eval(), torch.randn(2, 3, 224, 224)
    program = build_float_program(module, frames.shape[1:])
    assert program.tail is None
    (activations,) = program.compute_activations(frames.numpy())
    with torch.no_grad():
        assert_close(activations[program.layers[-1]].flatten(1).numpy(), module(frames).numpy())


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernels")
    write_clips(folder / "clips", 2, np.random.default_rng(0))
    preprocess = Preprocess((128, 128), (124.0, 116.0, 104.0), (58.0, 57.0, 57.5))
    features = BackboneSpec("resnet18", 64 * 4, stages=(1,), grid=(2, 2))
    branch = Branch(preprocess, features, head_class("trn").default_spec("trn", 2))
    spec = ModelSpec((branch,), (Output("action", ("a", "b")),), 8, 2.0)
    torch.manual_seed(0)
    backbone = TimmBackbone(timm.create_model("resnet18", num_classes=0), Tap((1,), (2, 2)))
    network = Network(spec, randomize_weights(backbone))
    options = {"precision": "int8", "calibrate": folder / "clips"}
    return save_and_export(network, folder / "model", **options)


def follow(stream, frames):
    return np.array([stream.push(frame, time=i / 4).logits for i, frame in enumerate(frames)])


def test_a_fixed_camera_pays_for_what_moves_and_keeps_its_answers(files):
    with Bundle(files.bundle) as bundle:
        assert bundle.parts.variants[0].program
    rng = np.random.default_rng(5)
    frames = list(crossing(draw_scene(rng), "right", rng, 16))
    fast, exact = (edgevid.load(files.bundle, "cpu", 1, e).stream("rgb") for e in (False, True))
    actual, expected = follow(fast, frames), follow(exact, frames)
    assert fast.queue.state.work < 0.6 * exact.queue.state.work == 0.6 * 16
    assert np.linalg.norm(actual - expected) < 0.2 * np.linalg.norm(expected - expected[0])


def test_a_scene_that_comes_to_rest_keeps_nothing_of_what_moved(files):
    rng = np.random.default_rng(5)
    scene, model = draw_scene(rng), edgevid.load(files.bundle, "cpu", 1)
    moved = follow(model.stream("rgb"), [*crossing(scene, "right", rng, 3), *[scene] * 13])
    np.testing.assert_array_equal(moved[-1], follow(model.stream("rgb"), [scene] * 8)[-1])


def test_a_model_that_the_kernels_cover_streams_without_onnx_runtime(files, clip):
    code = (
        "import edgevid, sys; found = list(edgevid.load(sys.argv[1], 'cpu').watch(sys.argv[2]));"
        "print(len(found), 'onnxruntime' in sys.modules)"
    )
    assert (
        subprocess.check_output([sys.executable, "-c", code, files.bundle, clip]) == b"16 False\n"
    )


def test_threads_change_no_bit(files):
    clips = sorted((files.bundle.parent / "clips").rglob("*.mp4"))[:5]

    def results(threads, sources):
        found = list(edgevid.load(files.bundle, "cpu", threads).watch(sources))
        return sorted((p.source, p.time, p.logits.tobytes()) for p in found)

    assert results(3, clips) == results(1, clips)
    assert results(3, clips[:1]) == results(1, clips[:1])
