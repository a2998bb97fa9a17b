"""The TensorRT engine's first load, its cache and its failures."""

import dataclasses
import enum
import logging
import sys
import zipfile
from unittest import mock

import pytest

import edgevid
from edgevid.bundle import Bundle
from edgevid.cli.engine import build_ahead
from edgevid.runtime.cuda import plans
from tests.gpu import simulator as statuses
from tests.gpu.models import FRAMES, torch_logits
from tests.gpu.standins import tensorrt_module
from tests.gpu.tools import installed, run_python
from tests.install.routes import OLDEST_PYTHON
from tests.support import assert_close, json_lines


@pytest.fixture
def files(tiny):
    return tiny("trn")


@pytest.fixture
def knobs(simulator, trt, no_plans, caplog):
    caplog.set_level(logging.INFO, "edgevid")
    return trt.knobs


def serve(files, *arguments, **options):
    with edgevid.load(files.bundle, *arguments, **options) as model:
        logits = model.predict(FRAMES[:3], "rgb").logits
        assert_close(logits, torch_logits(files, FRAMES[:3]), 1e-3 if options else 2e-2)
        return model.engine.name, model.engine.precision


def built(knobs):
    return [precision for precision, *_ in knobs.builds]


@pytest.mark.device
def test_a_plain_export_runs_in_fp16_and_exact_in_fp32(trt, files):
    assert serve(files) == ("tensorrt", "fp16")
    assert serve(files, exact=True) == ("tensorrt", "fp32")


@pytest.mark.parametrize("version", ["10.3.0", "11.4.0"])
def test_build_disables_tf32_only_for_fp32_and_reuses_the_timing_cache(
    knobs, simulator, files, monkeypatch, version
):
    monkeypatch.setitem(sys.modules, "tensorrt", trt := tensorrt_module(simulator, version))
    serve(files, "cuda")
    serve(files, "cuda", exact=True)
    assert trt.knobs.builds == [("fp16", {"TF32"}, b""), ("fp32", set(), b".")]


def test_build_retries_with_a_larger_workspace(knobs, files):
    knobs.min_workspace_bytes = 1 << 30
    assert serve(files, "cuda") == ("tensorrt", "fp16")
    assert built(knobs) == ["fp16", "fp16"]


def test_a_second_load_builds_nothing_and_checks_nothing(
    knobs, simulator, files, caplog, capsys, monkeypatch
):
    knobs.build_s = 0.1
    monkeypatch.setattr(plans, "REPORT_EVERY_S", 0.02)
    build_ahead(files.bundle, "auto")
    assert "ready in fp16 on tensorrt" in capsys.readouterr().out
    assert "Building a TensorRT engine" in caplog.text and "Still building" in caplog.text
    simulator.calls.clear()
    edgevid.load(files.bundle).close()
    assert built(knobs) == ["fp16"]
    assert not simulator.calls["cuGraphLaunch"]
    assert "Running on cuda: tensorrt, fp16." in caplog.text


@pytest.mark.slow
def test_a_stale_damaged_or_foreign_plan_is_built_again(knobs, simulator, trt, files, no_plans):
    def truncate():
        (plan,) = no_plans.glob("gpu/*.plan")
        plan.write_bytes(plan.read_bytes()[:-100])

    changes = [
        lambda: None,
        lambda: setattr(knobs, "format", 2),
        truncate,
        lambda: setattr(trt, "__version__", "10.3.1"),
        lambda: setattr(simulator, "name", b"Another GPU"),
    ]
    for count, change in enumerate(changes, 1):
        change()
        assert serve(files, "cuda") == ("tensorrt", "fp16")
        assert built(knobs) == ["fp16"] * count
    assert not [*no_plans.glob("gpu/.*")]


def test_a_failed_build_gives_way_to_fp32_and_then_only_auto_to_the_cpu(
    knobs, files, caplog, no_plans
):
    knobs.refuses = {"fp16", "fp32"}
    with pytest.raises(edgevid.ModelError, match=r"cannot build .* fp32 \(Could not find any"):
        edgevid.load(files.bundle, "cuda")
    assert not [*no_plans.glob("gpu/*.plan")]
    assert serve(files)[0] == "onnxruntime"
    assert "Not using the GPU. TensorRT 10.3.0 cannot build" in caplog.text
    knobs.refuses = {"fp16"}
    assert serve(files, "cuda") == ("tensorrt", "fp32")


def test_a_variant_that_fails_its_check_never_serves(knobs, files, caplog):
    knobs.garbles = {"fp16"}
    assert serve(files, "cuda") == ("tensorrt", "fp32")
    assert "Not using the fp16 variant" in caplog.text and "wrong results" in caplog.text


def test_an_engine_that_is_wrong_only_in_batches_never_serves(knobs, files):
    knobs.garbled_batch = 4
    with pytest.raises(edgevid.ModelError, match="wrong results in fp32"):
        edgevid.load(files.bundle, "cuda", exact=True)


@pytest.mark.slow
def test_a_plan_built_anew_is_checked_anew(knobs, files):
    serve(files, "cuda")
    knobs.format, knobs.garbles = 2, {"fp16"}
    assert serve(files, "cuda") == ("tensorrt", "fp32")


@pytest.mark.parametrize("fault", ["no Triton", "cuModuleLoadData", "capture"])
def test_it_still_runs_without_kernels_or_a_graph(
    knobs, simulator, files, caplog, monkeypatch, fault
):
    if fault == "no Triton":
        from importlib import metadata

        monkeypatch.setattr(metadata, "version", lambda _, real=metadata.version: real("absent"))
    else:
        simulator.failing[fault] = statuses.INVALID_IMAGE
    assert serve(files, "cuda") == ("tensorrt", "fp16")
    assert bool(simulator.launches) == (fault == "capture")
    assert ("without a CUDA graph" if fault == "capture" else "run on the CPU") in caplog.text


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("cuInit", "CUDA_ERROR_NO_DEVICE"),
        ("cuMemAlloc", "CUDA_ERROR_OUT_OF_MEMORY"),
        ("absent", "TensorRT does not load"),
        ("old", "10.3 or newer"),
        ("for another CUDA", "returned nullptr"),
    ],
)
def test_a_device_asked_for_by_name_never_falls_back(
    knobs, simulator, trt, files, caplog, monkeypatch, fault, words
):
    simulator.failing[fault] = statuses.NO_DEVICE if fault == "cuInit" else statuses.OUT_OF_MEMORY
    if fault == "absent":
        monkeypatch.setitem(sys.modules, "tensorrt", None)
    if fault == "for another CUDA":
        trt.Runtime = mock.Mock(side_effect=TypeError("factory function returned nullptr"))
    trt.__version__ = "8.6.2" if fault == "old" else trt.__version__
    with pytest.raises(edgevid.DeviceError, match=words):
        edgevid.load(files.bundle, "cuda")
    assert serve(files)[0] == "onnxruntime"
    assert words in caplog.text and "Running on cpu" in caplog.text


def test_a_part_cannot_be_unpacked_outside_its_folder(files, tmp_path):
    with Bundle(files.bundle) as bundle:
        graph = bundle.exact_variant.graphs[0]
        data, name = bundle.read(graph.onnx), f"{graph.onnx}/../../escaped"
    (hostile := tmp_path / "hostile.edgevid").write_bytes(files.bundle.read_bytes())
    with zipfile.ZipFile(hostile, "a") as archive:
        archive.writestr(name, data)
    with Bundle(hostile) as bundle, pytest.raises(edgevid.ModelError, match="not its checksum"):
        bundle.unpack(dataclasses.replace(graph, onnx=name), tmp_path)


@pytest.mark.parametrize("version", ["10.3", "11"])
def test_each_name_that_the_stand_in_offers_is_in_the_real_bindings(version):
    """The engine runs on the stand-in, so it can use no other name."""

    def dotted(owner, prefix):
        members = owner.__members__ if isinstance(owner, enum.EnumMeta) else vars(owner)
        for name, member in members.items():
            if not name.startswith("_") and name != "knobs":
                yield prefix + name
                if isinstance(member, type):
                    yield from dotted(member, f"{prefix}{name}.")

    names = [*dotted(tensorrt_module(None, version), "")]
    assert "IExecutionContext.execute_async_v3" in names and "BuilderFlag.TF32" in names
    absent = ["Builder.invented"]
    if version == "10.3":  # which has bindings only for JetPack 6's Python
        directory, python = installed(version, "cpython-310"), OLDEST_PYTHON
    else:
        directory, python = installed(version), sys.executable
    script = "-m", "tests.gpu.real_tensorrt", "names", directory
    assert json_lines(run_python(*script, *names, *absent, python=python)) == [absent]
