"""What the first load chooses by timing: the precision, and the kernels' tile sizes."""

import logging

import numpy as np
import pytest

import edgevid
from edgevid.datasets.synthetic import write_clips
from edgevid.kernels.gpu.heads import RELATION_TILES
from tests.gpu import standins
from tests.gpu.models import FRAMES, small_references, tiny_network, torch_logits
from tests.gpu.simulator import INVALID_IMAGE
from tests.support import assert_close, save_and_export


@pytest.fixture(scope="module")
def int8_bundle(tmp_path_factory):
    write_clips(clips := tmp_path_factory.mktemp("clips"), 9, np.random.default_rng(0))
    network = tiny_network("trn", (32, 32))
    network.head.embed.weight.data /= 10
    options = {"precision": "int8", "target": "cuda", "calibrate": clips}
    with small_references():
        return save_and_export(network, tmp_path_factory.mktemp("int8") / "a", **options).bundle


@pytest.fixture
def load_precision(simulator, trt, no_plans, int8_bundle, caplog):
    caplog.set_level(logging.INFO, "edgevid")
    simulator.failing["cuModuleLoadData"] = INVALID_IMAGE  # the interpreter is slow

    def load():
        with edgevid.load(int8_bundle, "cuda") as model:
            return model.engine.precision

    return load


@pytest.mark.parametrize(("int8_ms", "expected"), [(1.9, "int8"), (2.1, "fp16")])
def test_int8_is_used_only_if_faster_and_the_choice_is_cached_per_gpu(
    load_precision, simulator, trt, caplog, int8_ms, expected
):
    trt.knobs.run_ms |= {"int8": int8_ms, "fp16": 2.0}
    assert load_precision() == expected
    assert f"Using {expected}." in caplog.text
    trt.knobs.run_ms["int8"] = 4 - int8_ms
    simulator.calls.clear()
    assert load_precision() == expected
    assert not simulator.calls["cuEventElapsedTime"]
    assert [build[0] for build in trt.knobs.builds] == ["int8", "fp16"]
    simulator.name = b"Another GPU"
    assert load_precision() == ({"int8", "fp16"} - {expected}).pop()


def test_faster_int8_is_rejected_if_it_fails_its_check(load_precision, trt, caplog):
    trt.knobs.garbles = {"int8"}
    assert load_precision() == "fp16"
    assert "Not using the int8 variant" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("fastest_items", [tiles[0] for tiles in RELATION_TILES[1:]])
def test_fastest_tile_size_is_selected_once_and_matches_torch(
    all_tiles, simulator, tiny, monkeypatch, fastest_items
):
    standins.patch_torch(monkeypatch, simulator)
    monkeypatch.setattr("edgevid.runtime.engines.torch_cuda.BATCH_SIZES", (1, 4))
    standins.skip_warm_up(monkeypatch, simulator)
    simulator.name = f"GPU that prefers {fastest_items}".encode()
    simulator.get_launch_ms = lambda kernel: (
        2 - (("BLOCK_ITEMS", fastest_items) in kernel.constants)
    )
    edgevid.load(tiny().checkpoint, "cuda").close()
    assert simulator.calls["cuEventElapsedTime"]
    simulator.calls.clear()
    with edgevid.load(tiny().checkpoint, "cuda") as model:
        assert not simulator.calls["cuEventElapsedTime"]
        simulator.signatures.clear()
        assert_close(model.predict(FRAMES[:3], "rgb").logits, torch_logits(tiny(), FRAMES[:3]))
    (relation,) = (k for k in simulator.signatures if k.name == "compute_relation_logits")
    assert dict(relation.constants)["BLOCK_ITEMS"] == fastest_items
