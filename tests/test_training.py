"""`train`, on a tiny untrained backbone so that no network is needed."""

import itertools
import logging
import os
import shutil
import socket

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import edgevid
from edgevid.analysis import evaluate
from edgevid.datasets import Clip, read_dataset
from edgevid.datasets.synthetic import FPS, crossing, draw_scene, performance, write_clips
from edgevid.export import export
from edgevid.models.backbone import create_timm
from edgevid.training import train
from edgevid.training.examples import read_examples
from edgevid.training.split import folds, scene_groups
from tests.support import assert_refused, moving_frames, run_cli, write_video

TINY = {"backbone": "test_resnet", "weights": "random", "size": 96}
QUICK = {**TINY, "head": "avg", "features": "pooled"}


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    """These tasks are learnt in far fewer steps than real ones."""
    monkeypatch.setattr("edgevid.training.study._STEPS", 100)
    monkeypatch.setattr("edgevid.training.study._PACE_STEPS", 100)
    monkeypatch.setattr("edgevid.training.search._TRIAL_STEPS", 20)


@pytest.fixture(scope="module")
def directions(tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("directions"), np.random.default_rng(0)
    for split, count in (("train", 16), ("val", 6)):
        write_clips(root / split, count, rng, lambda rng: draw_scene(rng, 72, 128))
    return root


@pytest.fixture
def few(tmp_path):
    for seed, name in enumerate(["a/1", "a/2", "a/3", "b/1", "b/2", "b/3"]):
        write_video(tmp_path / "data" / f"{name}.mp4", moving_frames(3, seed=seed), 2)
    return tmp_path / "data"


@pytest.mark.parametrize(
    "head",
    ["trn", *(pytest.param(x, marks=pytest.mark.slow) for x in ("trn-single", "ret", "lstm"))],
)
def test_heads_that_see_order_learn_direction(directions, tmp_path, head):
    report = train(directions, tmp_path / "ckpt.pt", head=head, width=64, hidden=64, **TINY)
    assert report.scores.accuracy >= 0.9
    assert report.scores.single_frame <= 0.7
    assert not report.scores.scene_suffices
    assert (report.fitted_clips, report.held_out_clips, report.spec.window) == (64, 24, 2.0)
    # The checkpoint, run from the files, is the model that was scored on cached features.
    model = edgevid.load(tmp_path / "ckpt.pt", "cpu")
    assert evaluate(model, directions).top1 == pytest.approx(report.scores.accuracy)


@pytest.mark.parametrize("head", ["trn-single", "ret", "lstm"])
def test_head_learns_brightness_from_pooled_features(tmp_path, head):
    for index in range(12):
        frames = moving_frames(2, 32, 32, index) // 4 + np.uint8(150 * (index % 2))
        write_video(tmp_path / "data" / ("dark", "light")[index % 2] / f"{index}.mp4", frames, 2)
    options = QUICK | {"head": head, "size": 32, "frames": 2, "width": 32, "hidden": 32}
    train(tmp_path / "data", tmp_path / "ckpt.pt", **options)
    model = edgevid.load(tmp_path / "ckpt.pt", "cpu")
    assert model.spec.branch.head.kind == head
    assert evaluate(model, tmp_path / "data").top1 == 1


@pytest.mark.slow
def test_averaging_cannot_tell_a_clip_from_its_reverse(directions, tmp_path):
    report = train(directions, tmp_path / "ckpt.pt", head="avg", **TINY)
    assert report.scores.accuracy <= 0.75  # it can see the axis, and so half the answer


def test_shuffled_frames_hide_the_direction(directions, tmp_path):
    report = train(directions, tmp_path / "ckpt.pt", shuffle=True, **TINY)
    assert report.scores.accuracy <= 0.75


def alerts(model, frames):
    with model.stream("rgb") as stream:
        found = [stream.push(frame, index / FPS) for index, frame in enumerate(frames)]
    return [e.label for p in found if p for e in p.events if e.end is None]


def held(picture, rng, seconds=8):
    """Under sensor noise, in fading light."""
    for gain in np.linspace(1, 0.8, seconds * FPS):
        yield (gain * picture + rng.normal(0, 2, picture.shape)).clip(0, 255).astype(np.uint8)


def test_a_move_makes_an_event_and_a_still_scene_makes_none(directions, tmp_path):
    train(directions, tmp_path / "ckpt.pt", background="UP", **TINY)
    model, rng = edgevid.load(tmp_path / "ckpt.pt", "cpu"), np.random.default_rng(1)
    assert model.labels == ["down", "left", "right", "up"]
    scene = draw_scene(rng, 72, 128)
    for direction, expected in (("left", ["left"]), ("up", [])):
        move = list(crossing(scene, direction, rng))
        assert alerts(model, move[:1] * 20 + move + move[-1:] * 20) == expected
    assert alerts(model, held(scene, rng)) == alerts(model, held(move[8], rng)) == []


@pytest.mark.slow
def test_a_class_that_is_a_place_still_makes_events(tmp_path):
    rng = np.random.default_rng(0)
    scenes = {label: draw_scene(rng, 72, 128) for label in ("hall", "kitchen")}
    for label, index in itertools.product(scenes, range(5)):
        frames = [next(held(scenes[label], rng)) for _ in range(4)]
        write_video(tmp_path / label / f"{index}.mp4", frames, 2)
    train(tmp_path, tmp_path / "ckpt.pt", **TINY)
    model = edgevid.load(tmp_path / "ckpt.pt", "cpu")
    assert alerts(model, [scenes["kitchen"]] * 40) == ["kitchen"]


@pytest.mark.slow
def test_where_only_the_amount_of_motion_differs_the_probe_is_exported(tmp_path):
    rng = np.random.default_rng(0)
    for index in range(40):
        reach, scene = (1, 3)[index % 2] * rng.uniform(0.6, 1.6), draw_scene(rng, 72, 128)
        frames = [np.roll(scene, round(rng.normal(0, reach)), 1) for _ in range(8)]
        write_video(tmp_path / "data" / ("calm", "shaky")[index % 2] / f"{index}.mp4", frames, 4)
    report = train(tmp_path / "data", tmp_path / "ckpt.pt", **TINY)
    assert report.spec.branch.head.direct
    model = edgevid.load(export(tmp_path / "ckpt.pt", precision="fp32"), "cpu")
    assert evaluate(model, tmp_path / "data").top1 >= 0.8


@pytest.mark.slow
def test_one_recording_and_its_table_find_the_events_in_another(tmp_path):
    rng = np.random.default_rng(0)
    scene = draw_scene(rng, 72, 128)
    shown = performance(scene, ["left", "down"] * 6, rng)
    write_video(tmp_path / "long.mp4", shown.frames, FPS)
    rows = "".join(f"long.mp4,{e.start},{e.end},{e.label}\n" for e in shown.events)
    (tmp_path / "events.csv").write_text("file,start,end,label\n" + rows)
    report = train(tmp_path / "events.csv", tmp_path / "ckpt.pt", **TINY | {"size": 64})
    assert (report.scores, report.held_out_clips) == (None, 0)
    model = edgevid.load(tmp_path / "ckpt.pt", "cpu")
    assert model.labels == ["background", "down", "left"]
    script = ["down", "left", "down"]
    assert alerts(model, performance(scene, script, rng).frames) == script


@pytest.mark.slow
def test_clips_with_several_labels_give_sigmoid_scores_and_map(tmp_path):
    rows = ["file,label"]
    for index in range(32):
        frames = moving_frames(1, 32, 32, index).repeat(2, 0) // 4
        names = [name for bit, name in enumerate(("red", "green")) if index >> bit & 1]
        frames[..., :2] += np.uint8([150 * (index & 1), 75 * (index & 2)])
        write_video(tmp_path / f"{index}.mp4", frames, 2)
        rows += [f"{index}.mp4,{name}" for name in names or ["background"]]
    (tmp_path / "clips.csv").write_text("\n".join(rows))
    report = train(tmp_path / "clips.csv", tmp_path / "ckpt.pt", **TINY | {"size": 64})
    assert report.spec.outputs[0].activation == "sigmoid"
    assert report.scores.accuracy > 0.85 > 0.5 > report.scores.chance
    model = edgevid.load(tmp_path / "ckpt.pt", "cpu")
    assert model.predict(tmp_path / "3.mp4").scores.round().tolist() == [0, 1, 1]
    assert model.predict(tmp_path / "4.mp4").scores.round().tolist() == [1, 0, 0]


def test_the_smallest_picture_that_serves_is_chosen_and_kept_by_a_transformer(tmp_path):
    for index in range(20):
        frames = moving_frames(2, 32, 32, index) // 4 + np.uint8(150 * (index % 2))
        write_video(tmp_path / "data" / ("dark", "light")[index % 2] / f"{index}.mp4", frames, 2)
    options = {"backbone": "test_vit", "weights": "random", "head": "avg"}
    report = train(tmp_path / "data", tmp_path / "ckpt.pt", **options)
    assert report.spec.branch.preprocess.size == (96, 96)
    assert evaluate(edgevid.load(tmp_path / "ckpt.pt", "cpu"), tmp_path / "data").top1 == 1


def test_a_long_clip_is_also_cut_into_windows(few):
    write_video(few / "a" / "long.mp4", moving_frames(16), 2)
    examples = read_examples(read_dataset(few))
    cuts = {clip.path.name: examples.cuts_of(clip) for clip in examples.train}
    assert not cuts["1.mp4"]
    assert {round(cut.span.end - cut.span.start, 3) for cut in cuts["long.mp4"]} == {1.5}
    assert cuts["long.mp4"][0].span.start < 1 < 7 < cuts["long.mp4"][-1].span.end


def test_long_background_clips_do_not_stretch_the_window(few):
    for index in range(len([*few.glob("*/*.mp4")]) + 1):
        write_video(few / "Idle" / f"{index}.mp4", moving_frames(16, 32, 32), 2)
    assert read_examples(read_dataset(few)).window == 1.5
    assert read_examples(read_dataset(few), background=["A", "b"]).window == 8


@pytest.mark.slow
def test_an_action_at_the_edge_of_a_wide_picture_is_seen(tmp_path):
    rng = np.random.default_rng(0)
    for index in range(48):
        scene, direction = draw_scene(rng, 90, 160), ("up", "down")[index % 2]
        strips = crossing(scene[:, :32], direction, rng, 8)  # a centre crop starts at column 35
        frames = [np.hstack([strip, scene[:, 32:]]) for strip in strips]
        write_video(tmp_path / "data" / direction / f"{index}.mp4", frames, FPS)
    report = train(tmp_path / "data", tmp_path / "ckpt.pt", width=64, hidden=64, **TINY)
    assert report.held_out_clips >= 8
    assert report.scores.accuracy >= 0.85


def test_a_model_that_can_learn_the_room_is_pointed_out(tmp_path):
    rng = np.random.default_rng(0)
    for label in ("kitchen", "hall"):
        scene = draw_scene(rng, 72, 128)
        for index in range(10):
            write_video(tmp_path / label / f"{index}.mp4", crossing(scene, "up", rng, 4), FPS)
    assert train(tmp_path, tmp_path / "ckpt.pt", **QUICK).scores.scene_suffices


@pytest.mark.slow
def test_val_has_no_say_and_two_runs_give_the_same_bytes(directions, tmp_path, monkeypatch):
    options = {"width": 16, "hidden": 16, "features": "pooled", **TINY}
    train(directions, tmp_path / "a.pt", **options)

    def fail(*_, **__):
        raise AssertionError("the features were cached")

    other = tmp_path / "other"
    (other / "val").mkdir(parents=True)
    (other / "train").symlink_to(directions / "train")
    (other / "val" / "left").symlink_to(directions / "val" / "right")
    monkeypatch.setattr("edgevid.training.features.sample_clip", fail)
    train(other, tmp_path / "b.pt", **options)
    assert (tmp_path / "a.pt").read_bytes() == (tmp_path / "b.pt").read_bytes()

    content = torch.load(tmp_path / "a.pt", weights_only=True)
    assert content["model"]["outputs"][0]["labels"] == ("down", "left", "right", "up")
    assert os.fsencode(directions.name) not in (tmp_path / "a.pt").read_bytes()


def test_a_changed_clip_is_read_again(few, tmp_path):
    assert train(few, tmp_path / "a.pt", **QUICK).spec.window == 1.5
    for path in few.glob("*/*.mp4"):
        write_video(path, moving_frames(5), 2)
    assert train(few, tmp_path / "b.pt", **QUICK).spec.window == 2.5


def test_a_clip_that_will_not_decode_is_named_skipped_and_counted(few, tmp_path, caplog):
    (few / "a" / "broken.mp4").write_bytes(b"not a video")
    with caplog.at_level(logging.WARNING):
        report = train(few, tmp_path / "ckpt.pt", **QUICK)
    assert (report.skipped, report.fitted_clips + report.held_out_clips) == (1, 6)
    assert "broken.mp4" in caplog.text


def test_one_clip_a_class_trains_and_claims_no_accuracy(few, tmp_path):
    for path in few.glob("*/[23].mp4"):
        path.unlink()
    assert train(few, tmp_path / "ckpt.pt", width=8, hidden=8, **TINY).scores is None


def test_a_checkpoint_is_replaced_only_with_force(few, tmp_path):
    (output := tmp_path / "ckpt.pt").write_bytes(b"precious")
    with pytest.raises(edgevid.UsageError, match="--force"):
        train(few, output, **QUICK)
    assert output.read_bytes() == b"precious"
    train(few, output, force=True, **QUICK)
    assert edgevid.load(output, "cpu").labels == ["a", "b"]


def empty(folder):
    shutil.rmtree(folder)
    folder.mkdir()


@pytest.mark.parametrize(
    ("spoil", "options", "words"),
    [
        (lambda data: shutil.rmtree(data / "b"), {}, "one class, 'a'"),
        (lambda data: empty(data / "b"), {}, "b has no clips"),
        (empty, {}, "no class folders"),
        (shutil.rmtree, {}, "does not exist"),
        (lambda data: [p.write_text("x") for p in data.glob("b/*")], {}, "class 'b' decodes"),
        (None, {"backbone": "resnet19"}, "no backbone named 'resnet19'"),
        (None, {"head": "gru"}, "trn, trn-single, ret, lstm, avg"),
        (None, {"head": "trn", "frames": 1}, "two frames or more"),
        (None, {"head": "trn", "layers": 2}, "no use for --layers"),
        (None, {"head": "ret", "width": 100}, "divide among 8"),
        (None, {"background": "c"}, "--background is 'c'; choose from a, b"),
        (None, {"size": 8}, "size is 8"),
        (None, {"window": 0}, "window is 0"),
        (None, {"weights": __file__}, "is not a checkpoint"),
    ],
)
def test_bad_input_gets_a_message_and_leaves_no_file(few, tmp_path, spoil, options, words):
    if spoil:
        spoil(few)
    with pytest.raises(edgevid.Error, match=words):
        train(few, tmp_path / "out" / "ckpt.pt", **QUICK | options)
    assert not list(tmp_path.glob("out/*"))


def test_weights_that_leave_layers_at_random_are_refused(tmp_path):
    state = create_timm("test_resnet").state_dict()
    torch.save(state, path := tmp_path / "weights.pth")
    loaded = create_timm("test_resnet", True, path).state_dict()
    assert all(torch.equal(loaded[name], tensor) for name, tensor in state.items())
    torch.save({f"encoder.{name}": tensor for name, tensor in state.items()}, path)
    with pytest.raises(edgevid.ModelError, match=r"weights\.pth lacks \d+ of the weights"):
        create_timm("test_resnet", True, path)


def test_no_route_to_the_hub_gets_one_message(few, tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # bound and not listening, so it refuses
        hub = {"HF_ENDPOINT": "http://{}:{}".format(*closed.getsockname())}
        environment = os.environ | hub | {"HF_HUB_CACHE": str(tmp_path / "hub")}
        result = run_cli("train", few, "-o", tmp_path / "out" / "ckpt.pt", env=environment)
    assert_refused(result, "Cannot download", "resnet18", "--weights")
    assert not list(tmp_path.glob("out/*"))


def test_clips_group_by_subfolder_and_else_by_likeness(tmp_path):
    rng = np.random.default_rng(0)
    scenes = (rng.normal(size=(6, 200)).repeat(3, 0) + 0.3 * rng.normal(size=(18, 200))).astype("f")
    sittings = ["ann", "bob", None, "ann", "bob", None] + [None] * 12
    groups = scene_groups([Clip(tmp_path, ("a",), sitting) for sitting in sittings], scenes)
    found = {frozenset(np.flatnonzero(groups == group)) for group in groups}
    by_likeness = [{start, start + 1, start + 2} for start in range(6, 18, 3)]
    assert found == set(map(frozenset, [{0, 3}, {1, 4}, {2}, {5}, *by_likeness]))


@given(seed=st.integers(0, 1000), scenes=st.integers(12, 40), classes=st.integers(2, 4))
def test_folds_never_part_a_scene(seed, scenes, classes):
    rng = np.random.default_rng(seed)
    groups, labels = rng.integers(scenes, size=150), rng.integers(classes, size=150)
    parts = folds(np.arange(150), labels, groups, 3, rng)
    assert len(parts) >= 2
    for held in parts:
        rest = np.setdiff1d(np.arange(150), held)
        assert not set(groups[held]) & set(groups[rest])
        assert set(labels[rest]) == set(labels)


def test_a_common_class_is_not_taught_to_name_a_rare_one(tmp_path, monkeypatch):
    monkeypatch.setattr("edgevid.training.study._STEPS", 400)
    for index in range(42):
        frames = moving_frames(2, 32, 32, index) // 4 + np.uint8(150 * (index < 2))
        write_video(tmp_path / "data" / ("common", "rare")[index < 2] / f"{index}.mp4", frames, 2)
    train(tmp_path / "data", tmp_path / "ckpt.pt", **QUICK | {"size": 32})
    model = edgevid.load(tmp_path / "ckpt.pt", "cpu")
    assert model.predict(tmp_path / "data/common/7.mp4").scores[0] > 0.6
    assert model.predict(tmp_path / "data/rare/0.mp4").scores[1] > 0.6


def test_a_cache_that_cannot_be_written_is_named(few, tmp_path, monkeypatch):
    monkeypatch.setenv("EDGEVID_CACHE", str(few / "a" / "1.mp4" / "cache"))
    with pytest.raises(edgevid.UsageError, match="EDGEVID_CACHE"):
        train(few, tmp_path / "ckpt.pt", **QUICK)
