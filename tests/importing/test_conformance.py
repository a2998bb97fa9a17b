"""Checkpoints in other projects' exact layouts, against the logits that their own code gave."""

import importlib
import json

import numpy as np
import pytest

import edgevid
from edgevid.export import import_checkpoint
from edgevid.export.pipeline import export_network
from edgevid.kernels import _native
from edgevid.runtime.engines.torch import TorchEngine
from tests.support import assert_refused, json_lines, run_cli, run_cli_in_process

REFUSED = "mmaction2-tsm-r50"
FAST_CASE = "trn-bninception-multiscale"  # has the format of the published TRN checkpoints
CASES = (
    "trn-bninception-multiscale",
    "trn-inceptionv3-multiscale",
    "trn-resnet50-singlescale",
    "tsn-bninception-avg",
    "tsn-bninception-flow",
    "mmaction2-trn-r50",
    "mmaction2-tsn-r50",
    "epic-mtrn-resnet50",
)


@pytest.fixture
def write_case(shared, path, monkeypatch):
    """Writes a case's checkpoint to `path`, a name that tells nothing, and returns the case."""
    kit = shared / "conformance"
    monkeypatch.syspath_prepend(kit)
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    script = importlib.import_module("make_checkpoint")

    def write(name):
        case = json.loads((kit / "cases" / f"{name}.json").read_text())
        script.write_checkpoint(case, path)
        return case

    yield write
    for file in path.parent.iterdir():  # 100 MB each
        file.unlink()


def worst(actual, expected):
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
        return max(worst(actual[name], expected[name]) for name in expected)
    assert len(actual) == len(expected)
    return np.abs(np.subtract(actual, expected)).max()


def test_every_case_is_tested(shared):
    assert {file.stem for file in shared.glob("conformance/cases/*.json")} == {*CASES, REFUSED}


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if name == FAST_CASE else pytest.mark.slow) for name in CASES],
)
def test_an_imported_model_gives_the_original_logits(name, write_case, path, shared):
    case = write_case(name)
    clips = {
        shared / "conformance" / "clips" / clip: recorded["logits"]
        for clip, recorded in case["expect"]["clips"].items()
    }
    network = import_checkpoint(path, frames=case["given"].get("num_frames"))

    unresized = next(clip for clip in clips if "340x256" in clip.name)
    in_torch = edgevid.Model(network.spec, TorchEngine(network)).predict(unresized)
    assert worst(in_torch.logits, clips[unresized]) <= 0.001

    bundle = export_network(network, path.with_suffix(".edgevid"), precision="fp32")
    records = json_lines(run_cli("predict", bundle, *clips, "--exact", "--json"))
    for record, expected in zip(records, clips.values(), strict=True):
        assert worst(record["logits"], expected) <= 0.02  # one grey level in the resize
    if "trn" in name:
        assert isinstance(edgevid.load(bundle, "cpu").engine.head, _native.RelationHead)


def test_tsm_is_refused_by_name(write_case, path):
    case = write_case(REFUSED)
    assert_refused(
        run_cli_in_process("export", path), path, case["expect"]["refusal"], "mixes frames"
    )
    assert list(path.parent.iterdir()) == [path]
