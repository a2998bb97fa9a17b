"""Imported preprocessing and heads on the GPU's kernels, against the CPU's."""

import numpy as np
import pytest
from PIL import Image

import edgevid
from edgevid.export import export
from tests.importing.originals import Original, config, resnet
from tests.support import assert_close, moving_frames

pytestmark = pytest.mark.slow

SETTINGS = config(
    normalise="mean=[104, 117, 128], std=[1, 1, 1], to_rgb=True",
    steps="dict(type='Resize', scale=(-1, 19)), dict(type='CenterCrop', crop_size=16)",
)


def predict_on_both_devices(original, directory, *clip):
    checkpoint = original.save(directory / "theirs.pth", meta={"cfg": SETTINGS})
    bundle = export(checkpoint, precision="fp32", frames=3)
    return [edgevid.load(bundle, device).predict(*clip).logits for device in ("cuda", "cpu")]


@pytest.mark.parametrize("head", ["multi", "single"])
def test_a_cropped_bgr_trn(head, trt, driver, tmp_path):
    original = Original("mmaction2", head, frames=3)
    # At this size few resized pixels fall on a rounding tie, which the CPU and GPU round apart.
    assert_close(*predict_on_both_devices(original, tmp_path, moving_frames(3, 47, 83), "rgb"))
    expected = {"preprocess_frames", "project_embeddings", "compute_relation_logits"}
    assert not driver or expected <= set(driver.launches)


def test_a_stack_of_flow(trt, driver, tmp_path):
    rng = np.random.default_rng(0)
    for name in (f"flow_{axis}_{step}.png" for axis in "xy" for step in range(6)):
        Image.fromarray(rng.integers(0, 256, (24, 40), np.uint8)).save(tmp_path / name)
    original = Original("mmaction2", "avg", net=resnet(channels=4))
    assert_close(*predict_on_both_devices(original, tmp_path, tmp_path))
    assert not driver or "preprocess_frames" in driver.launches
