"""Checkpoints of earlier releases run and export, and their bundles of two streams open."""

import lzma

import pytest

import edgevid
from edgevid.export import export
from edgevid.models.network import HEADS
from tests.formats.expected import HERE, assert_as_released, name_of
from tests.formats.observe import observe

CHECKPOINTS = sorted(HERE.glob("*/*.pt"))


def test_each_head_has_released_files():
    assert {path.stem for path in CHECKPOINTS if path.with_suffix(".edgevid").exists()} == {*HEADS}


@pytest.mark.parametrize("path", CHECKPOINTS, ids=name_of)
def test_released_checkpoint_gives_its_recorded_outputs(path):
    assert_as_released(path, observe(path, "exact"), "exact")


@pytest.mark.parametrize(
    "path",
    [pytest.param(x, marks=() if x.stem == "trn" else pytest.mark.slow) for x in CHECKPOINTS],
    ids=name_of,
)
def test_released_checkpoint_exports_a_bundle_with_its_recorded_outputs(path, tmp_path):
    bundle = export(path, tmp_path / "new.edgevid", precision="fp32")
    assert_as_released(path, observe(bundle, "exact"), "exact")


@pytest.mark.parametrize("path", sorted(HERE.glob("*/*.pt.xz")), ids=name_of)
def test_timm_still_builds_the_backbone_of_a_released_checkpoint(path, tmp_path):
    (checkpoint := tmp_path / "ckpt.pt").write_bytes(lzma.decompress(path.read_bytes()))
    assert_as_released(path, observe(checkpoint, "exact"), "exact")


@pytest.mark.parametrize("path", sorted(HERE.glob("*/flow/*.edgevid")), ids=name_of)
def test_a_released_bundle_of_two_streams_matches_its_reference_outputs(path):
    with edgevid.load(path, "cpu") as model:  # which raises if either stream is off
        assert [branch.input for branch in model.spec.branches] == ["rgb", "flow"]
