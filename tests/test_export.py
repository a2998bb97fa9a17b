"""`export`: the bundle against torch, the accuracy budget, and the plain graphs."""

import dataclasses
import logging
import zipfile

import numpy as np
import onnx
import onnxruntime
import pytest
import timm
import torch
from PIL import Image

import edgevid
from edgevid.bundle import BackboneSpec, Branch, Bundle, ModelSpec, Output
from edgevid.datasets import Clip, read_dataset
from edgevid.datasets.origin import remember_clips
from edgevid.datasets.synthetic import draw_scene, write_clips
from edgevid.export import budget, cpu, export
from edgevid.export.footage import find_footage, predict_sliding_windows
from edgevid.models.backbone import POOLED, TimmBackbone, create_timm
from edgevid.models.checkpoint import load_checkpoint, save_checkpoint
from edgevid.models.network import Network, head_class
from edgevid.training.features import candidate_taps
from edgevid.video.clip import Span
from tests.events import scripted
from tests.support import HEADS, assert_close, moving_frames, save_and_export, small_network


@pytest.fixture(scope="module")
def footage(tmp_path_factory):
    root = tmp_path_factory.mktemp("footage")
    write_clips(root, 3, np.random.default_rng(0), lambda rng: draw_scene(rng, 72, 128))
    return root


def cpu_precisions(path):
    with Bundle(path) as bundle:
        return [v.precision for v in bundle.parts.variants if v.target != "gpu"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "head", "tap_index"),
    [
        ("resnet18", "trn-single", 3),
        ("resnet50", "lstm", -1),
        ("mobilenetv3_large_100", "trn", 2),
        ("mobilenetv3_small_100", "avg", -1),
        ("vit_tiny_patch16_224", "trn", 1),
        ("vit_small_patch16_224", "ret", -1),
    ],
)
def test_timm_backbones_export_with_their_own_preprocessing(tmp_path, name, head, tap_index):
    torch.manual_seed(0)
    backbone = TimmBackbone(create_timm(name))
    preprocess, config = backbone.preprocess(), timm.get_pretrained_cfg(name)
    assert (3, *preprocess.size) == config.input_size
    np.testing.assert_allclose(
        (preprocess.mean, preprocess.std), 255 * np.array([config.mean, config.std])
    )

    frames = moving_frames(2, *preprocess.size)
    x = (
        torch.tensor((frames - np.array(preprocess.mean)) / preprocess.std)
        .float()
        .permute(0, 3, 1, 2)
    )
    with torch.no_grad():
        backbone.train()(x)  # gives the batch norms statistics under which features vary
        taps = candidate_taps(backbone.eval().inner_stages())
        assert len(taps) == 5 and taps[-1] == POOLED
        backbone.tap, features = taps[tap_index], backbone.taps(x, taps)[tap_index]
        described = BackboneSpec(name, features.shape[1], "timm", *backbone.tap)
        branch = Branch(preprocess, described, head_class(head).default_spec(head, 3))
        network = Network(ModelSpec((branch,), (Output("action", tuple("abc")),), 2, 1.0), backbone)
        expected = network.head(features[None])[0].numpy()  # as training sees it

    model = edgevid.load(save_and_export(network, tmp_path / "m").bundle, "cpu", exact=True)
    assert_close(model.predict(frames, "rgb").logits, expected)


@pytest.mark.parametrize(
    "head", ["lstm", *(pytest.param(h, marks=pytest.mark.slow) for h in HEADS if h != "lstm")]
)
def test_plain_graphs_are_opset_18_and_equal_torch_at_any_batch(models, tmp_path, head):
    checkpoint = models(head).checkpoint
    export(checkpoint, tmp_path / "m.edgevid", precision="fp32", onnx_dir=tmp_path)

    def run(name, x):
        graph = onnx.load(tmp_path / f"{name}.onnx")
        onnx.checker.check_model(graph)
        assert [(entry.domain, entry.version) for entry in graph.opset_import] == [("", 18)]
        session = onnxruntime.InferenceSession(graph.SerializeToString())
        return session.run(None, {graph.graph.input[0].name: x})[0]

    network = load_checkpoint(checkpoint)
    clips = torch.randn(3, network.spec.frames, 3, 64, 64)
    expected = network(clips).detach().numpy()
    assert_close(run("clip", clips[:1].numpy()), expected[:1])
    assert_close(run("clip", clips.numpy()), expected)
    features = run("backbone", clips.flatten(0, 1).numpy())
    assert_close(run("head", features.reshape(3, network.spec.frames, -1)), expected)


@pytest.mark.slow
def test_int8_is_measured_recorded_used_and_reproducible(models, footage, tmp_path):
    checkpoint = models("trn").checkpoint
    paths = [export(checkpoint, tmp_path / n, precision="int8", calibrate=footage) for n in "ab"]
    assert paths[0].read_bytes() == paths[1].read_bytes()
    assert footage.name.encode() not in paths[0].read_bytes()
    assert b"timm/models" not in paths[0].read_bytes()  # the exporter records stack traces

    fast, exact = edgevid.load(paths[0], "cpu"), edgevid.load(paths[0], "cpu", exact=True)
    assert (fast.engine.precision, exact.engine.precision) == ("int8", "fp32")
    clips = sorted(footage.glob("*/*.mp4"))
    shift = np.mean([np.abs(fast.predict(c).scores - exact.predict(c).scores).max() for c in clips])
    assert 0 < shift <= 0.03

    with Bundle(paths[0]) as bundle:
        (variant,) = (
            v for v in bundle.parts.variants if (v.precision, v.target) == ("int8", "cpu")
        )
        tensors = [bundle.array(part) for part in variant.graphs[0].tensors.values()]
    assert variant.measured["predictions"] >= 50
    # Past 64, x86 without VNNI would saturate and other processors would not.
    assert max(np.abs(t.astype(int)).max() for t in tensors if t.dtype == np.int8) == 64


@pytest.mark.slow
def test_int8_that_breaks_the_budget_is_left_out_or_refused(models, footage, tmp_path, monkeypatch):
    monkeypatch.setattr(cpu, "MIN_SPEEDUP", 0)
    checkpoint = models("avg").checkpoint
    assert "int8" in cpu_precisions(export(checkpoint, tmp_path / "a.edgevid", calibrate=footage))
    monkeypatch.setattr(budget, "MAX_SCORE_SHIFT", -1)
    assert cpu_precisions(export(checkpoint, tmp_path / "a.edgevid", calibrate=footage)) == ["fp32"]
    with pytest.raises(edgevid.ModelError, match="accuracy budget"):
        export(checkpoint, tmp_path / "b.edgevid", precision="int8", calibrate=footage)
    assert [path.name for path in tmp_path.iterdir()] == ["a.edgevid"]


@pytest.mark.slow
def test_graph_that_the_quantizer_rejects_exports_in_float(
    models, footage, tmp_path, monkeypatch, caplog
):
    def reject_graph(*_, **__):
        raise ValueError("unsupported operator")

    monkeypatch.setattr(onnxruntime.quantization, "quantize_static", reject_graph)
    with caplog.at_level(logging.INFO, "edgevid"):
        path = export(models("avg").checkpoint, tmp_path / "a.edgevid", calibrate=footage)
    assert "int8" not in cpu_precisions(path)
    assert "quantizer rejects this backbone (unsupported operator)" in caplog.text


@pytest.mark.slow
def test_programming_error_in_quantization_propagates(models, footage, tmp_path, monkeypatch):
    monkeypatch.setattr(cpu.OrtQuantizer, "rough", lambda _: {}["missing key"])
    with pytest.raises(KeyError, match="missing key"):
        export(models("avg").checkpoint, tmp_path / "a.edgevid", calibrate=footage)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_int8_that_is_no_faster_is_left_out(models, footage, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(cpu, "MIN_SPEEDUP", 100)
    with caplog.at_level(logging.INFO, "edgevid"):
        path = export(models("avg").checkpoint, tmp_path / "a.edgevid", calibrate=footage)
    assert "int8" not in cpu_precisions(path)
    assert "fp32's speed" in caplog.text
    assert "layer backbone.net.conv1.0 (Conv2d) has 16 output channels" in caplog.text


def test_with_no_data_there_is_no_int8_and_export_says_how_to_get_it(models, tmp_path, caplog):
    with caplog.at_level(logging.INFO, "edgevid"):
        path = export(models("trn").checkpoint, tmp_path / "a.edgevid")
    assert "int8" not in cpu_precisions(path)
    assert "--calibrate" in caplog.text
    assert "generated video" in caplog.text


def test_the_check_never_uses_clips_that_were_fitted_or_calibrated_on(footage):
    clips = read_dataset(footage).train
    found = find_footage("unknown", footage)
    assert sorted(c.path for c in found.calibration + found.held_out) == [c.path for c in clips]

    remember_clips("known", clips[:8], clips[8:])
    for calibrate in (None, footage):
        found = find_footage("known", calibrate)
        assert (found.calibration, found.held_out) == (clips[:8], clips[8:])


@pytest.mark.parametrize(("span", "expected"), [(Span(10, 15), {"wave"}), (None, {"fall"})])
def test_sliding_windows_stay_inside_a_clips_span(tmp_path, span, expected):
    rows = [scripted.FALL] * 40 + [scripted.WAVE] * 20 + [scripted.IDLE] * 20
    clip = Clip(scripted.film(tmp_path / "a.mp4", rows), ("wave",), span=span)
    predictions = predict_sliding_windows(scripted.scripted_model(), clip, 16)
    assert len(predictions) == 16
    assert {prediction.label for prediction in predictions} == expected


def test_sliding_windows_use_the_frame_rate_of_an_image_sequence(tmp_path):
    for index in range(8):
        Image.fromarray(scripted.frame(scripted.WAVE)).save(tmp_path / f"{index}.png")
    clip = Clip(tmp_path, ("wave",), fps=2.0)
    predictions = predict_sliding_windows(scripted.scripted_model(), clip, 16)
    assert [prediction.time for prediction in predictions] == [index / 2 for index in range(8)]


def test_each_clause_of_the_budget():
    def cost(exact, fast, truth=()):
        logits = (np.log([[p, 1 - p] for p in side]) for side in (exact, fast))
        return budget.compare([Output("action", ("a", "b"))], *logits, truth)

    assert cost([0.9] * 100, [0.88] * 100).within_budget
    assert not cost([0.9] * 100, [0.86] * 100).within_budget
    assert cost([0.65] * 100, [0.65] * 99 + [0.4]).within_budget
    assert not cost([0.65] * 100, [0.65] * 98 + [0.4] * 2).within_budget
    close = [0.51] * 50, [0.51] * 48 + [0.49] * 2
    assert cost(*close).within_budget
    assert cost(*close, ["a"] * 49 + ["unknown"]).within_budget
    assert not cost(*close, ["a"] * 50).within_budget
    assert not cost([0.9], [np.nan]).within_budget


def test_a_model_that_fails_the_comparison_leaves_the_old_bundle(models, tmp_path):
    output = tmp_path / "m.edgevid"
    output.write_bytes(old := models("avg").bundle.read_bytes())
    network = small_network("avg")
    network.head.embed.bias.data[0] = np.nan
    save_checkpoint(network, tmp_path / "m.pt")
    with pytest.raises(edgevid.ModelError):
        export(tmp_path / "m.pt")
    assert output.read_bytes() == old
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m.edgevid", "m.pt"]


def test_export_never_overwrites_its_checkpoint(models):
    with pytest.raises(edgevid.UsageError, match="not a bundle"):
        export(models("avg").checkpoint, models("avg").checkpoint)


def test_frames_change_only_for_a_head_that_allows_it(models, tmp_path):
    path = export(models("avg").checkpoint, tmp_path / "m", precision="fp32", frames=3, window=1.5)
    expected = dataclasses.replace(
        load_checkpoint(models("avg").checkpoint).spec, frames=3, window=1.5
    )
    assert edgevid.load(path, "cpu").spec == expected
    with pytest.raises(edgevid.UsageError, match="8 frames"):
        export(models("trn").checkpoint, tmp_path / "n", frames=4)


def test_an_unzipped_bundle_is_ordinary_onnx_with_external_data(bundle, tmp_path):
    with zipfile.ZipFile(bundle) as archive, Bundle(bundle) as opened:
        archive.extractall(tmp_path)
        graph = opened.exact_variant.graphs[0]
        stored = {name: opened.array(part) for name, part in graph.tensors.items()}
    loaded = {t.name: t for t in onnx.load(tmp_path / graph.onnx).graph.initializer}
    assert stored
    for name, array in stored.items():
        np.testing.assert_array_equal(onnx.numpy_helper.to_array(loaded[name]), array)


def test_activity_that_plainly_turns_over_breaks_the_budget_where_no_score_moves():
    outputs = [Output("action", ("a", "b"), gated=True)]
    exact = np.tile(np.float32([2, 0]), (50, 1))
    assert budget.compare(outputs, exact, exact - 2.5).within_budget
    assert not budget.compare(outputs, exact, exact - 4).within_budget
