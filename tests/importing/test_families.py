"""Sizes and layouts other than the conformance cases'."""

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import edgevid
from edgevid.bundle import Preprocess
from edgevid.export import export, import_checkpoint
from edgevid.models.checkpoint import load_checkpoint, save_checkpoint
from tests.importing.originals import NOUNS, VERBS, Original, config, resnet
from tests.support import assert_close, json_lines, moving_frames, run_cli, run_cli_in_process


def assert_same(network, original, **options):
    shape = network.spec.frames, len(network.spec.branch.preprocess.mean), 64, 64
    clip = torch.randn(shape, generator=torch.Generator().manual_seed(1))
    clip *= torch.arange(1, len(clip) + 1).view(-1, 1, 1, 1)  # frames that differ after pooling
    with torch.no_grad():
        assert_close(network(clip[None])[0], original.logits(clip, **options).numpy(), 1e-5)


@pytest.mark.parametrize("family", ["trn", "mmaction2", "epic"])
@pytest.mark.parametrize(
    ("head", "frames", "width"),
    [("multi", 2, 8), ("multi", 3, 24), ("multi", 10, 5), ("single", 7, 40), ("avg", 8, 0)],
)
def test_a_bare_state_dict_tells_its_head_and_sizes(family, head, frames, width, path):
    original = Original(family, head, frames, width)
    torch.save(original.state_dict(), path)
    network = import_checkpoint(path)
    assert network.spec.frames == frames
    assert_same(network, original)


@pytest.mark.parametrize("prefix", ["module.", "module.module.", "_orig_mod.", "model."])
def test_a_wrapper_around_the_model_makes_no_difference(prefix, path):
    original = Original()
    torch.save({"state_dict": original.state_dict(prefix)}, path)
    assert_same(import_checkpoint(path), original)


@pytest.mark.parametrize("family", ["trn", "mmaction2"])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("resnet18", {"blocks": (2, 2, 2, 2)}),
        ("resnet34", {"blocks": (3, 4, 6, 3)}),
        ("resnet101", {"blocks": (3, 4, 23, 3), "bottleneck": True}),
        ("resnet14", {"bottleneck": True, "width_per_group": 16}),
        ("resnext14", {"bottleneck": True, "groups": 8, "width_per_group": 4}),
    ],
)
def test_resnets_of_any_depth_and_width(family, name, options, path):
    original = Original(family, "single", 2, net=resnet(**options))
    network = import_checkpoint(original.save(path))
    assert network.spec.branch.backbone.name == name
    assert_same(network, original)


def test_a_tsn_trained_without_dropout_has_its_classifier_in_the_backbone(path):
    original = Original(head="avg")
    torch.save(
        {k.replace("new_fc", "base_model.fc"): v for k, v in original.state_dict().items()}, path
    )
    assert_same(import_checkpoint(path), original)


def test_weights_saved_again_as_safetensors(tmp_path):
    original = Original()
    save_file(original.state_dict(), path := tmp_path / "model.safetensors")
    assert_same(import_checkpoint(path), original)


def test_half_precision_weights(path):
    original = Original()
    state = original.state_dict()
    for tensor in state.values():
        tensor.copy_(tensor.half())
    torch.save({key: tensor.half() for key, tensor in state.items()}, path)
    assert_same(import_checkpoint(path), original)


def test_above_ten_frames_fixed_tuples_stay_near_the_expectation(path, said):
    original = Original(frames=12, width=4)
    network = import_checkpoint(original.save(path))
    clip = torch.randn(12, 3, 32, 32, generator=torch.Generator().manual_seed(1))
    with torch.no_grad():
        assert_close(network(clip[None])[0], original.logits(clip).numpy(), 0.01)
    assert "256 fixed tuples" in said()


def test_a_flow_resnet_has_its_own_mean_and_deviation(path):
    original = Original(net=resnet(channels=10))
    network = import_checkpoint(original.save(path))
    branch = network.spec.branch
    assert branch.input == "flow"
    np.testing.assert_allclose(np.divide(branch.preprocess.mean, 255), [0.5] * 10)
    np.testing.assert_allclose(np.divide(branch.preprocess.std, 255), [0.226] * 10)
    assert_same(network, original)


def test_epic_states_its_frames_and_consensus(path):
    original = Original("epic", "avg")
    network = import_checkpoint(original.save(path, segment_count=3, consensus_type="max"))
    assert network.spec.frames == 3
    assert_same(network, original, consensus=torch.amax)
    network = import_checkpoint(original.save(path), consensus="max")
    assert_same(network, original, consensus=torch.amax)


@pytest.mark.slow
def test_a_maximum_head_streams_verbs_and_nouns_as_it_does_in_torch(path):
    Original("epic", "avg").save(path, segment_count=3, consensus_type="max")
    save_checkpoint(import_checkpoint(path), native := path.with_name("native.pt"))
    bundle, reference = edgevid.load(export(path, precision="fp32")), edgevid.load(native)
    frames = moving_frames(3)
    stream = bundle.stream("rgb")
    *_, last = (stream.push(frame, time=index) for index, frame in enumerate(frames))
    expected = reference.predict(frames, "rgb").logits
    assert {name: len(x) for name, x in last.logits.items()} == {"verb": VERBS, "noun": NOUNS}
    for name in expected:
        assert_close(last.logits[name], expected[name])


def test_an_imported_model_saves_as_a_checkpoint_of_edgevids_own(path):
    original = Original("mmaction2", net=resnet(bottleneck=True))
    network = import_checkpoint(original.save(path, meta={"cfg": config()}))
    save_checkpoint(network, path)
    assert load_checkpoint(path).spec == network.spec
    assert_same(load_checkpoint(path), original)


@pytest.mark.slow
def test_the_command_says_what_it_assumed(tmp_path, clip):
    checkpoint = Original(head="avg").save(tmp_path / "TRN_x_segment3_best.pth.tar")
    result = run_cli_in_process("export", checkpoint)
    for words in ("TRN-pytorch", "numbered", "--labels", "assumed 8", "assumed 3 s", "--window"):
        assert words in result.stderr
    (record,) = json_lines(
        run_cli("predict", tmp_path / "TRN_x_segment3_best.edgevid", clip, "--json")
    )
    assert record["label"] in "01234"


def test_frames_and_window_that_are_given_are_not_assumed(path, said):
    spec = import_checkpoint(Original(head="avg").save(path), frames=25, window=10).spec
    assert (spec.frames, spec.window) == (25, 10)
    assert "assumed" not in said()


def test_a_relation_head_cannot_take_another_frame_count(path):
    with pytest.raises(edgevid.UsageError, match="trained on 4 frames and cannot take 8"):
        import_checkpoint(Original().save(path), frames=8)


def imported_with(text, path, original=None, key="cfg"):
    return import_checkpoint(
        (original or Original("mmaction2", "avg")).save(path, meta={key: text})
    )


def test_mmaction2s_configuration_gives_the_validation_view(path):
    spec = imported_with(config(), path).spec
    assert spec.frames == 6
    assert spec.branch.preprocess == Preprocess(
        (64, 64), (120, 110, 100), (50, 55, 60), "rgb", "linear", 72, "mmaction2"
    )


def test_mmaction2s_classes_may_be_named_in_full(path):
    text = config(head="type='TSNHead'")
    in_full = text.replace("type='", "type='mmaction.models.some_module.")
    assert imported_with(in_full, path).spec == imported_with(text, path).spec


def test_frames_override_a_configuration_that_samples_too_many(path):
    text = config().replace("num_clips=6", "num_clips=250")
    Original("mmaction2", "avg").save(path, meta={"cfg": text})
    assert import_checkpoint(path, frames=16).spec.frames == 16


def test_mmaction2s_to_rgb_means_bgr(path):
    text = config(normalise="mean=[104, 117, 128], std=[1, 1, 1], to_rgb=True")
    preprocess = imported_with(text, path).spec.branch.preprocess
    assert (preprocess.channels, preprocess.mean) == ("bgr", (104, 117, 128))


def test_mmaction2_may_squeeze_the_whole_picture(path):
    text = config(steps="dict(type='Resize', scale=(96, 64), keep_ratio=False)")
    preprocess = imported_with(text, path).spec.branch.preprocess
    assert (preprocess.size, preprocess.short_side) == ((64, 96), None)


def test_mmaction2_flow_repeats_its_two_means(path):
    original = Original("mmaction2", "avg", net=resnet(channels=10))
    text = config(normalise="mean=[128, 127], std=[128, 128]").replace("len=1,", "len=5,")
    spec = imported_with(text, path, original).spec
    assert (spec.frames, spec.branch.preprocess.mean) == (6, (128, 127) * 5)


def test_mmaction2_multi_label_models_get_a_sigmoid(path):
    (output,) = imported_with(config(head="multi_class=True"), path).spec.outputs
    assert output.activation == "sigmoid"


def test_mmaction2_0x_keeps_its_settings_elsewhere(path):
    text = """
model = dict(type='Recognizer2D', backbone=dict(type='ResNet'), cls_head=dict(type='TSNHead'))
img_norm_cfg = dict(mean=[1, 2, 3], std=[4, 5, 6], to_bgr=False)
data = dict(val=dict(pipeline=[
    dict(type='SampleFrames', clip_len=1, num_clips=3), dict(type='RawFrameDecode'),
    dict(type='Resize', scale=(-1, 256)), dict(type='CenterCrop', crop_size=224),
    dict(type='Flip', flip_ratio=0), dict(type='Normalize', **img_norm_cfg),
    dict(type='Collect', keys=['imgs']), dict(type='ToTensor', keys=['imgs'])]))
"""
    spec = imported_with(text, path, key="config").spec
    assert spec.frames == 3
    assert spec.branch.preprocess == Preprocess(
        (224, 224), (1, 2, 3), (4, 5, 6), "rgb", "linear", 256, "mmaction2"
    )


def test_mmaction2s_strides_and_dilations_come_from_its_configuration(path):
    net = resnet(bottleneck=True)
    for stage in (net.layer2, net.layer3):  # Caffe's place for the stride
        stage[0].conv1.stride, stage[0].conv2.stride = (2, 2), (1, 1)
    last = net.layer4[0]
    last.conv2.stride = last.downsample[0].stride = (1, 1)
    last.conv2.dilation = last.conv2.padding = (2, 2)
    original = Original("mmaction2", "avg", net=net)
    text = config("style='caffe', strides=(1, 2, 2, 1), dilations=(1, 1, 1, 2)")
    assert_same(imported_with(text, path, original), original)


def test_mmaction2_on_a_torchvision_backbone(path):
    original = Original("trn", "avg")
    state = {
        key.replace("base_model", "backbone").replace("new_fc", "cls_head.fc_cls"): tensor
        for key, tensor in original.state_dict().items()
    }
    text = config().replace("'ResNet'", "'torchvision.resnet18'")
    torch.save({"state_dict": state, "meta": {"cfg": text}}, path)
    assert_same(import_checkpoint(path), original)


def test_bare_mmaction2_weights_take_the_usual_settings_or_a_file(path, said):
    Original("mmaction2", "avg").save(path)
    preprocess = import_checkpoint(path).spec.branch.preprocess
    assert (preprocess.short_side, preprocess.mean) == (256, (123.675, 116.28, 103.53))
    assert "--config" in said()
    (file := path.with_name("config.py")).write_text(config())
    assert import_checkpoint(path, config=file).spec.branch.preprocess.short_side == 72
    file.write_text("_base_ = ['other.py']\n" + config())
    with pytest.raises(edgevid.ModelError, match="inherits"):
        import_checkpoint(path, config=file)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (config(steps="dict(type='Resize', scale=(-1, 72)), dict(type='Blur')"), "step Blur"),
        (config(steps="dict(type='Resize', scale=(-1, 72))"), "no fixed size"),
        (config(steps="dict(type='Resize', scale=(340, 256))"), "fits a box"),
        (config(steps="dict(type='Resize', scale=(-1, 9), interpolation='area')"), "is area"),
        (config("act_cfg=dict(type='GELU')"), "is GELU"),
        (config("style=pick()"), "style is computed by code"),
        (config(normalise="mean=means(), std=[1, 1, 1]"), "mean is computed by code"),
        (config(normalise="mean=[1, 1, 1], std=[1, 1, 1], to_rgb=not 1"), "to_rgb is computed"),
        (config(head="type='OtherHead'"), "is OtherHead"),
        ("model = dict(", "not Python"),
    ],
)
def test_a_setting_that_would_change_the_result_is_never_skipped(text, words, path):
    with pytest.raises(edgevid.ModelError, match=f"{words}.*--config"):
        imported_with(text, path)
