"""Damaged, newer and wrong bundles and checkpoints."""

import json
import logging
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import edgevid
from edgevid.bundle import Bundle, ModelSpec
from edgevid.bundle.schema import parse, serialize
from edgevid.runtime import check
from tests.support import moving_frames

FRAMES = moving_frames(8)


def rewritten(source, target, change):
    """A copy whose manifest went through `change`, which may also add parts to the dict it gets."""
    with zipfile.ZipFile(source) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    manifest = json.loads(parts["edgevid.json"])
    change(manifest, parts)
    parts["edgevid.json"] = json.dumps(manifest)
    with zipfile.ZipFile(target, "w") as archive:
        for name, data in parts.items():
            archive.writestr(name, data)
    return target


@pytest.mark.parametrize("suffix", [".edgevid", pytest.param(".pt", marks=pytest.mark.needs_torch)])
@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "No such file"),
        (b"", "empty"),
        (b"some text\n", "not a"),
        ("half", "(cut short|truncated)"),
    ],
)
def test_a_file_that_is_no_model_is_refused_by_name(models, tmp_path, suffix, content, words):
    path = tmp_path / f"model{suffix}"
    if content == "half":
        content = models("trn").bundle.with_suffix(suffix).read_bytes()[:100_000]
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(edgevid.ModelError, match=f"model{suffix}.*{words}"):
        edgevid.load(path, "cpu")


@pytest.mark.needs_torch
def test_a_newer_format_asks_for_an_upgrade(models, tmp_path):
    import torch

    bundle = rewritten(
        models().bundle, tmp_path / "a", lambda m, _: m.update(format_version=99, new=1)
    )
    content = torch.load(models().checkpoint, weights_only=True) | {"format_version": 99}
    torch.save(content, checkpoint := tmp_path / "a.pt")
    for path in (bundle, checkpoint):
        with pytest.raises(edgevid.ModelError, match=r"version 99.*Upgrade"):
            edgevid.load(path, "cpu")


@pytest.mark.needs_torch
def test_an_unknown_field_asks_for_an_upgrade(models, tmp_path):
    import torch

    def write_models(fields):
        content = torch.load(models().checkpoint, weights_only=True)
        content["model"]["outputs"][0].update(fields)
        torch.save(content, checkpoint := tmp_path / "a.pt")
        return checkpoint, rewritten(
            models().bundle, tmp_path / "a", lambda m, _: m["model"]["outputs"][0].update(fields)
        )

    for path in write_models({"smoothing": 0.5}):
        assert edgevid.load(path, "cpu").spec.outputs[0].smoothing == 0.5
    for path in write_models({"cooldown": 0.5}):
        with pytest.raises(edgevid.ModelError, match=r"unknown field 'cooldown'.*Upgrade"):
            edgevid.load(path, "cpu")


def test_a_bundle_omits_default_fields_and_states_its_version(bundle):
    with zipfile.ZipFile(bundle) as archive:
        manifest = json.loads(archive.read("edgevid.json"))
    assert manifest["format_version"] == 1
    assert manifest["model"]["outputs"][0].keys() == {"name", "labels"}


def test_a_changed_part_fails_its_checksum(bundle, tmp_path):
    def change(manifest, parts):
        part = manifest["branches"][0]["head_weights"]["first"]
        parts[part] = parts[part][:-1] + b"\x01"

    with pytest.raises(edgevid.ModelError, match="checksum"):
        edgevid.load(rewritten(bundle, tmp_path / "m.edgevid", change), "cpu")


@given(position=st.floats(0, 1, exclude_max=True), at_end=st.booleans(), flip=st.integers(1, 255))
def test_a_flipped_byte_gives_the_same_result_or_a_clear_error(models, position, at_end, flip):
    path = models("avg").bundle
    data = bytearray(path.read_bytes())
    # The zip's directory is small and at the end, where few random positions would fall.
    data[-1 - int(position * (2000 if at_end else len(data)))] ^= flip
    (damaged := path.with_name("flipped.edgevid")).write_bytes(data)
    try:
        logits = edgevid.load(damaged, "cpu").predict(FRAMES, "rgb").logits
    except edgevid.ModelError as error:
        assert "flipped.edgevid" in str(error)
    else:
        np.testing.assert_array_equal(
            logits, edgevid.load(path, "cpu").predict(FRAMES, "rgb").logits
        )


def test_a_variant_that_fails_its_check_gives_way_and_a_failing_fp32_is_an_error(
    bundle, tmp_path, caplog
):
    def add_variant(manifest, _):
        variants = manifest["branches"][0]["variants"]
        variants.insert(
            0, variants[-1] | {"precision": "int8", "half_head": True, "tolerance": 1e-7}
        )

    with caplog.at_level(logging.WARNING):
        model = edgevid.load(rewritten(bundle, tmp_path / "a.edgevid", add_variant), "cpu")
    assert model.engine.precision == "fp32"
    assert "int8" in caplog.text

    def swap_channels(manifest, _):
        manifest["model"]["branches"][0]["preprocess"]["channels"] = "bgr"

    with pytest.raises(edgevid.ModelError, match="wrong results in fp32"):
        edgevid.load(rewritten(bundle, tmp_path / "b.edgevid", swap_channels), "cpu")


def test_the_check_runs_once_and_needs_no_writable_cache(bundle, tmp_path, monkeypatch):
    calls, measure = [], check.reference_error
    monkeypatch.setattr(check, "reference_error", lambda *a: calls.append(a) or measure(*a))
    (tmp_path / "file").touch()
    for cache, total in ((tmp_path / "cache", 1), (tmp_path / "file" / "cache", 3)):
        monkeypatch.setenv("EDGEVID_CACHE", str(cache))
        edgevid.load(bundle, "cpu")
        edgevid.load(bundle, "cpu")
        assert len(calls) == total


def test_a_description_survives_json_and_wrong_types_do_not(models):
    with Bundle(models("ret").bundle) as bundle:
        spec = bundle.spec
    data = json.loads(json.dumps(serialize(spec)))
    assert parse(ModelSpec, data) == spec
    for change in ({"frames": "8"}, {"frames": 10**9}, {"outputs": [3]}, {"surprise": 1}):
        (field_name,) = change
        with pytest.raises((TypeError, ValueError), match=field_name):
            parse(ModelSpec, data | change)
