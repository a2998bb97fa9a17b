"""Folders of optical flow, written by Pillow."""

import numpy as np
import pytest
from PIL import Image

import edgevid
from edgevid.export import export
from edgevid.inputs.flow_images import sample_flow
from edgevid.video.sampling import segment_centres
from tests.flow.scenes import panning
from tests.importing.originals import Original, resnet
from tests.support import moving_frames

STEPS = 9


def field(step, axis):
    """A ramp that tells its step and axis, and passes through the darkest and lightest greys."""
    ramp = np.linspace(-40, 200, 48)[None].repeat(32, axis=0) + 8 * step + 30 * axis
    return ramp.clip(0, 255).astype(np.uint8)


def write_pairs(folder, pattern, mode="L"):
    for step in range(STEPS):
        for axis, letter in enumerate("xy"):
            image = Image.fromarray(field(step, axis)).convert(mode)
            image.save(folder / pattern.format(letter, step + 1), quality=98)


def assert_sampled(folder, tolerance):
    sample = sample_flow(folder, segment_centres(3), pairs=2)
    for picture, first in zip(sample.items, (1, 4, 6), strict=True):  # int(8 / 3 * (i + 0.5))
        expected = [field(first + step, axis) for step in (0, 1) for axis in (0, 1)]
        np.testing.assert_allclose(np.array(picture.planes, int), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    ("pattern", "mode"),
    [("flow_{}_{:05}.png", "L"), ("{}_{}.JPG", "L"), ("flow_{}_{:05}.jpg", "RGB")],
)
def test_pairs_of_grey_images(pattern, mode, tmp_path):
    write_pairs(tmp_path, pattern, mode)
    Image.new("RGB", (48, 32)).save(tmp_path / "img_00001.jpg")  # frames often lie beside them
    assert_sampled(tmp_path, 0 if "png" in pattern else 2)


@pytest.mark.parametrize("suffix", ["png", "jpg"])
def test_trns_colour_images(suffix, tmp_path):
    for step in range(STEPS):
        packed = np.dstack([field(step, 0), field(step, 1), np.zeros((32, 48), np.uint8)])
        Image.fromarray(packed).save(tmp_path / f"{1 + 5 * step:06}.{suffix}", quality=98)
    assert_sampled(tmp_path, 0 if suffix == "png" else 8)


def test_a_lost_or_broken_image_is_named(tmp_path):
    write_pairs(tmp_path, "flow_{}_{:05}.png")
    (broken := tmp_path / "flow_y_00002.png").write_text("not a picture")
    with pytest.raises(edgevid.VideoError, match=f"{broken.name} is not a picture"):
        assert_sampled(tmp_path, 0)
    broken.unlink()
    with pytest.raises(edgevid.VideoError, match=r"flow_x_00002\.png has no partner"):
        assert_sampled(tmp_path, 0)


@pytest.mark.parametrize("brightness", [0, 1])  # black frames have a blank blue too
def test_a_folder_of_frames_is_not_taken_for_flow(brightness, tmp_path):
    for index, frame in enumerate(moving_frames(12), 1):
        Image.fromarray(frame * brightness).save(tmp_path / f"{index:05}.jpg")
    assert sample_flow(tmp_path, segment_centres(3), pairs=2) is None


@pytest.mark.slow
def test_an_imported_flow_model_answers_the_same_from_video_and_from_flow_images(path, tmp_path):
    import cv2

    Original(head="avg", net=resnet(channels=4)).save(path)
    model = edgevid.load(export(path, precision="fp32", frames=2, flow_fps=25))
    frames, folders = panning(10, 25, (3, -2), (256, 320)), [tmp_path / "rgb", tmp_path / "flow"]
    for folder in folders:
        folder.mkdir()
    greys = [cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY) for frame in frames]
    for index, frame in enumerate(frames):
        Image.fromarray(frame).save(folders[0] / f"{index}.png")
    for index in range(9):  # as TSN's tools write it, but with another algorithm than edgevid's
        flow = cv2.calcOpticalFlowFarneback(
            *greys[index : index + 2], None, 0.5, 3, 15, 3, 5, 1.2, 0
        )
        for axis, letter in enumerate("xy"):
            coded = np.round((flow[..., axis].clip(-20, 20) + 20) * 255 / 40).astype(np.uint8)
            Image.fromarray(coded).save(folders[1] / f"flow_{letter}_{index:05}.png")

    computed, stored = (model.predict(folder).logits for folder in folders)
    backwards = model.predict(frames[::-1], "rgb", fps=25).logits
    assert np.abs(computed - stored).max() < 0.05 * np.abs(backwards - stored).max()
