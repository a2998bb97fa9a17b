"""The GPU variants, made on a CPU."""

import dataclasses
import logging
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper

import edgevid
from edgevid.bundle import BackboneSpec, Bundle
from edgevid.datasets.synthetic import write_clips
from edgevid.export import gpu_fp16
from edgevid.export.draft import Draft
from edgevid.export.pipeline import export_network
from edgevid.runtime.engines.onnxruntime import open_session
from tests.gpu.models import FRAMES, tiny_network, torch_logits
from tests.gpu.tools import ROOT, installed, run_python
from tests.support import assert_close, json_lines, save_and_export


def variants(path):
    with Bundle(path) as bundle:
        return {v.precision: v for v in bundle.parts.variants if v.target != "cpu"}


def unpacked(path, precision, folder):
    with Bundle(path) as bundle:
        return onnx.load(bundle.unpack(variants(path)[precision].graphs[0], folder))


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    write_clips(folder := tmp_path_factory.mktemp("clips"), 9, np.random.default_rng(0))
    return folder


@pytest.fixture(scope="module")
def targeted(tmp_path_factory, clips):
    """A ResNet under a TRN and a ViT under a ReT, each in every precision."""
    folder = tmp_path_factory.mktemp("targeted")
    networks = {
        "resnet": tiny_network("trn", (32, 32)),
        "vit": tiny_network("ret", (160, 160), BackboneSpec("test_vit", 64)),
    }
    for network in networks.values():
        network.head.embed.weight.data /= 10
    options = {"precision": "int8", "target": "jetson", "calibrate": clips}
    return {k: save_and_export(network, folder / k, **options) for k, network in networks.items()}


def test_a_plain_export_has_fp16_that_adds_no_weights(tiny, tmp_path):
    found = variants(path := tiny().bundle)
    assert list(found) == ["fp16", "fp32"]
    assert found["fp16"].graphs[0].tensors == found["fp32"].graphs[0].tensors != {}
    assert found["fp16"].measured["predictions"] >= 50
    half, full = (unpacked(path, precision, tmp_path) for precision in found)
    onnx.checker.check_model(half, full_check=True)
    weights = {t.name: numpy_helper.to_array(t) for t in full.graph.initializer}
    for tensor in half.graph.initializer:
        is_float = weights[tensor.name].dtype == np.float32  # the others are shapes and axes
        assert (tensor.data_type == onnx.TensorProto.FLOAT16) == is_float
        np.testing.assert_allclose(numpy_helper.to_array(tensor), weights[tensor.name], 1e-3, 1e-7)


def test_the_checked_graph_errs_as_much_as_real_fp16_does(tmp_path):
    network = tiny_network("trn", (32, 32))
    graph = gpu_fp16.rounding_to_half(Draft(network, tmp_path / "draft").float_graph)
    frames = torch.randn(1, 3, 32, 32)
    with torch.no_grad():
        exact = network.embed(frames).numpy()
        real = network.half().embed(frames.half()).float().numpy()
    checked = open_session(graph.SerializeToString(), {}, 1)(frames.numpy())
    assert 0.25 < np.abs(checked - exact).mean() / np.abs(real - exact).mean() < 4


@pytest.mark.slow
def test_a_backbone_that_overflows_fp16_gets_none(tmp_path, caplog):
    """Its weights fit fp16, so only the rounding of each layer's result can show the fault."""
    caplog.set_level(logging.INFO, "edgevid")
    network = tiny_network("trn")
    net = network.backbone.net
    net.bn1.weight.data *= 1e5
    net.layer2[0].downsample[1].weight.data *= 1e-3  # which brings the values back in range
    network.head.embed.weight.data *= 1e-1
    weights = Draft(network, tmp_path / "draft").float_graph.graph.initializer
    assert all(np.abs(numpy_helper.to_array(tensor)).max() < 65504 for tensor in weights)
    assert net.bn1(net.conv1(torch.randn(1, 3, 16, 16))).max() > 65504
    assert list(variants(export_network(network, tmp_path / "a.edgevid"))) == ["fp32"]
    assert "No fp16 for GPUs" in caplog.text
    with pytest.raises(edgevid.ModelError, match="No fp16 for GPUs"):
        export_network(network, tmp_path / "b.edgevid", precision="fp16", target="cuda")
    assert not (tmp_path / "b.edgevid").exists()


def test_int8_for_a_gpu_needs_real_clips(tmp_path):
    with pytest.raises(edgevid.DataError, match="--calibrate"):
        export_network(tiny_network("trn"), tmp_path / "a.edgevid", precision="int8", target="cuda")


@pytest.mark.slow
def test_int8_that_breaks_the_budget_is_left_out(clips, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "edgevid.export.gpu_int8.ranges", lambda _, names, __: dict.fromkeys(names, (0, 1e-3))
    )
    network = tiny_network("trn")
    network.head.embed.weight.data *= 30
    path = export_network(network, tmp_path / "a.edgevid", calibrate=clips, target="cuda")
    assert list(variants(path)) == ["fp16", "fp32"]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["resnet", "vit"])
def test_int8_is_in_the_form_that_tensorrt_takes(targeted, family, tmp_path):
    found = variants(path := targeted[family].bundle)
    assert list(found) == ["int8", "fp16", "fp32"]
    assert found["int8"].measured["footage"] == "held-out clips"
    assert found["int8"].measured["predictions"] >= 50
    assert set(found["int8"].graphs[0].tensors.values()) <= set(
        found["fp32"].graphs[0].tensors.values()
    )
    graph = unpacked(path, "int8", tmp_path).graph
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    makers = {node.output[0]: node.op_type for node in graph.node}
    pairs = [node for node in graph.node if node.op_type == "DequantizeLinear"]
    assert len(pairs) > 8
    for node in pairs:
        zero = constants[node.input[2]]
        assert (makers[node.input[0]], zero.dtype, zero.any()) == ("QuantizeLinear", np.int8, False)


@pytest.mark.slow
def test_int8_runs_on_the_engine(simulator, trt, targeted):
    files = targeted["resnet"]
    simulator.failing["cuModuleLoadData"] = 200  # the kernels would take a minute over its check
    with edgevid.load(files.bundle, "cuda") as model:
        assert model.engine.precision == "int8"
        assert_close(model.predict(FRAMES[:3], "rgb").logits, torch_logits(files, FRAMES[:3]), 0.05)


@pytest.mark.slow
def test_an_export_for_a_gpu_is_the_same_in_another_process(targeted, clips, tmp_path):
    files, again = targeted["resnet"], tmp_path / "again.edgevid"
    options = "--precision", "int8", "--target", "jetson", "--calibrate", clips, "-o", again
    result = run_python(
        "-m", "edgevid", "export", files.checkpoint, *options, env={"PYTHONHASHSEED": "7"}
    )
    assert result.returncode == 0, result.stderr
    assert again.read_bytes() == files.bundle.read_bytes()


@pytest.mark.slow
def test_tensorrt_rtx_builds_every_graph_in_every_precision(targeted, tmp_path):
    paths = [files.bundle for files in targeted.values()]
    for family, files in targeted.items():  # a head's graph in fp16, as a bundle's backbone
        from edgevid.models.checkpoint import load_checkpoint

        draft = Draft(load_checkpoint(files.checkpoint), path := tmp_path / f"{family}.edgevid")
        with Bundle(files.bundle) as bundle:
            head = onnx.load(bundle.unpack(bundle.parts.head, tmp_path))
        graphs = (draft.store(gpu_fp16.to_half(head)),)
        draft.write([dataclasses.replace(draft.exact, precision="fp16", graphs=graphs)])
        paths.append(path)
    script = "-m", "tests.gpu.real_tensorrt", "build"
    plans = json_lines(run_python(*script, *paths, path=[installed("rtx")]))
    assert [list(sizes) for sizes in plans] == [
        *[["head", "int8", "fp16", "fp32"]] * 2,
        *[["head", "fp16", "fp32"]] * 2,
    ]
    assert all(size > 1000 for sizes in plans for size in sizes.values())


@pytest.mark.slow
def test_the_trtexec_recipe_writes_each_variant_and_its_command(targeted, tmp_path):
    result = run_python(ROOT / "export" / "trtexec.py", targeted["resnet"].bundle, tmp_path / "a b")
    assert result.returncode == 0, result.stderr
    for precision in ("int8", "fp16", "fp32"):
        onnx.checker.check_model(path := tmp_path / "a b" / precision / "backbone.onnx")
        assert f"'--onnx={path}'" in result.stdout
    assert "--shapes=frames:1x3x32x32" in result.stdout


@pytest.mark.slow
def test_a_papers_recipe_trains_and_exports(clips, tmp_path):
    smaller = "--backbone", "test_resnet", "--weights", "random", "--frames", "2", "--width", "16"
    search = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    result = subprocess.run(
        [ROOT / "export" / "papers.sh", "resnet-ret", clips, *smaller],
        cwd=tmp_path,
        env=os.environ | {"PATH": search, "TARGET": "cpu"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    with Bundle(tmp_path / "resnet-ret.edgevid") as bundle:
        assert (bundle.spec.branch.head.kind, bundle.spec.branch.head.heads) == ("ret", 16)
