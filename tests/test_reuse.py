"""Still pictures skip the backbone, and nothing that moves does."""

import numpy as np
import pytest

import edgevid
from edgevid.bundle import Bundle
from edgevid.datasets import read_dataset
from edgevid.datasets.synthetic import draw_scene, write_clips
from edgevid.export import budget, export
from edgevid.export.footage import nearly_still
from edgevid.runtime.feature_queue import FeatureQueue, step_feature_queues
from edgevid.runtime.frame_sampler import SampledFrame

SCENE = draw_scene(np.random.default_rng(0), 256, 256).astype(float)


@pytest.fixture(scope="module")
def footage(tmp_path_factory):
    write_clips(root := tmp_path_factory.mktemp("footage"), 2, np.random.default_rng(0))
    return root


@pytest.fixture(scope="module")
def reusing(models, footage):
    output = footage.with_suffix(".edgevid")
    return export(models("trn").checkpoint, output, precision="fp16", calibrate=footage)


def computed(path, frames, **options):
    """The indices of the frames that went through the backbone."""
    stream, found = edgevid.load(path, "cpu", **options).stream("rgb"), []
    rng = np.random.default_rng(1)
    for index, frame in enumerate(frames):
        before = stream.queue.state.work
        noisy = frame + rng.normal(0, frame.std() / 15, frame.shape)
        stream.push(noisy.round().clip(0, 255).astype(np.uint8), time=index / 4)
        if stream.queue.state.work > before:
            found.append(index)
    return found


def test_sensor_noise_does_not_defeat_reuse_and_exact_turns_it_off(reusing):
    assert computed(reusing, [SCENE] * 10) == [0]
    assert computed(reusing, [SCENE] * 10, exact=True) == list(range(10))


@pytest.mark.parametrize("light", [1, 0.15])
def test_a_small_mover_is_seen_in_bright_and_dim_light(reusing, light):
    frames = np.stack([SCENE] * 6)
    for index, frame in enumerate(frames):
        frame[100:104, 8 * index : 8 * index + 4] += 40  # one pixel of the model's input
    assert computed(reusing, frames * light) == list(range(6))


def test_slow_drift_adds_up(reusing):
    found = computed(reusing, [SCENE + 0.3 * index for index in range(30)])
    assert 3 <= len(found) <= 10


def test_nothing_is_reused_across_a_multiple_of_thirty_seconds(reusing):
    assert computed(reusing, [SCENE] * 250) == [0, 120, 240]


def test_a_reset_stream_is_a_new_one(reusing):
    model, frame = edgevid.load(reusing, "cpu"), SCENE.astype(np.uint8)
    stream = model.stream("rgb")
    stream.push(frame + 1, time=0)
    stream.reset()
    fresh = model.stream("rgb").push(frame, time=0)
    np.testing.assert_array_equal(stream.push(frame, time=0).logits, fresh.logits)


def test_the_clips_that_judge_reuse_both_trigger_and_end_it(reusing, footage):
    model, work, total = edgevid.load(reusing, "cpu"), 0, 0
    for pictures in nearly_still(model.spec, read_dataset(footage).train, model.engine.reuse):
        queue = FeatureQueue(model.spec, model.engine)
        for index, image in enumerate(pictures):
            step_feature_queues(
                [(queue, SampledFrame(image, (image,), index / 4, 1, not index, 0))]
            )
        work, total = work + queue.state.work - 1, total + len(pictures) - 1
    assert total >= 50
    assert 0.1 < work / total < 0.8


@pytest.mark.slow
def test_reuse_is_off_without_real_clips_or_outside_the_budget(
    models, footage, tmp_path, monkeypatch
):
    def reuses(**options):
        path = export(models("avg").checkpoint, tmp_path / "m.edgevid", precision="fp16", **options)
        with Bundle(path) as bundle:
            return any(variant.reuse for variant in bundle.parts.variants)

    assert reuses(calibrate=footage)
    assert not reuses()
    monkeypatch.setattr(budget, "MAX_SCORE_SHIFT", -1)
    assert not reuses(calibrate=footage)
