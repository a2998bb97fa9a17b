"""Flow computed from frames, against motion that is known exactly."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgevid.bundle import BackboneSpec, Branch, HeadSpec, ModelSpec, Output, Preprocess
from edgevid.inputs import create_modality
from edgevid.inputs.flow_stack import frame_pairs
from edgevid.video.picture import from_array
from tests.flow.scenes import panning


def flow_spec(short_side=None, fps=25.0):
    preprocess = Preprocess((128, 128), (128.0,) * 10, (1.0,) * 10, short_side=short_side)
    branch = Branch(preprocess, BackboneSpec("any", 1), HeadSpec("avg", 1), "flow", fps)
    return ModelSpec((branch,), (Output("action", ("a",)),), 4, 2.0)


def last_stack(frames, times, spec=None, history=None):
    """In pixels a step, of a picture 256 on its short side: [steps, (x, y), H, W]."""
    history = history or create_modality((spec or flow_spec()).branch).create_history()
    for index, (frame, time) in enumerate(zip(frames, times, strict=True)):
        history.append(lambda frame=frame: from_array(frame, "rgb"), time, index == 0)
    planes = np.array(history.get_input(None)().planes, float)
    return (planes * 40 / 255 - 20).reshape(5, 2, *planes.shape[1:])[..., 24:-24, 24:-24]


@pytest.mark.parametrize("fps", [8, 12, 15, 25, 29.97, 50, 60, 120])
def test_a_stack_holds_the_true_speed_at_any_frame_rate(fps):
    count = round(fps / 2)
    stack = last_stack(panning(count, fps, (1.5, -1)), np.round(np.arange(count) / fps, 3))
    # The picture is 128 wide, so its pixels count twice. One grey level is 0.16 of a pixel.
    assert np.abs(stack - np.array([3, -2])[:, None, None]).mean() < 0.2


def test_the_speed_is_in_the_models_own_steps_whatever_the_cameras_size():
    frames = panning(8, 25, (3, 1.5), (384, 512))
    stack = last_stack(frames, np.arange(8) / 25, flow_spec(short_side=256, fps=12.5))
    np.testing.assert_allclose(np.median(stack, axis=(0, 2, 3)), [4, 2], atol=0.2)


def test_sensor_noise_on_a_blank_wall_is_not_motion():
    rng = np.random.default_rng(0)
    frames = rng.normal(120, 3, (6, 128, 128, 1)).repeat(3, axis=3).astype(np.uint8)
    assert np.abs(last_stack(frames, np.arange(6) / 25)).max() < 0.1


def test_a_faint_texture_is_still_followed():
    stack = last_stack(panning(6, 25, (1, 0)) // 4, np.arange(6) / 25)
    assert np.abs(stack[:, 0] - 2).mean() < 0.3


def test_steps_come_oldest_first():
    frames = panning(4, 25, (2, 0))[[0, 0, 0, 0, 1, 2]]
    across = np.median(last_stack(frames, np.arange(6) / 25)[:, 0], axis=(1, 2))
    np.testing.assert_allclose(across, [0, 0, 0, 4, 4], atol=0.2)


def test_nothing_moves_across_a_restart_or_a_change_of_size():
    history, frames = (
        create_modality(flow_spec(short_side=128).branch).create_history(),
        panning(6, 25, (2, 0)),
    )
    assert last_stack(frames, np.arange(6) / 25, history=history).max() > 3
    assert np.abs(last_stack(frames[:1], [0.24], history=history)).max() < 0.1
    wider = panning(1, 25, (0, 0), (128, 160))[0]
    assert np.abs(last_stack([frames[0], wider], [0, 0.04], history=history)).max() < 0.1


def test_a_stack_has_one_size_just_after_the_camera_changes_its_own():
    frames = [*panning(4, 25, (2, 0)), *panning(2, 25, (2, 0), (128, 160))]
    stack = last_stack(frames, np.arange(6) / 25, flow_spec(short_side=128))
    np.testing.assert_allclose(np.median(stack[-1, 0]), 4, atol=0.2)


@given(st.lists(st.floats(0.001, 0.5), min_size=1, max_size=30), st.integers(1, 6))
def test_each_step_is_measured_between_the_frames_around_it(gaps, steps):
    times = np.cumsum([0, *gaps])
    pairs = frame_pairs([*times, times[-1] + 0.01], last := len(gaps), steps, 25)
    assert len(pairs) == steps
    assert pairs == sorted(pairs)
    assert pairs[-1][1] == last
    for (a, b), end in zip(pairs, times[-1] - np.arange(steps)[::-1] / 25, strict=True):
        assert 0 <= a < b <= last
        assert times[b] > end - 0.04
        assert a == 0 or times[a] < end + 0.004
