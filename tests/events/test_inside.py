"""`explain` and `align`, on clips in which it is known which frames decide."""

import itertools
import json
from dataclasses import replace

import av
import numpy as np
import pytest
import torch
from PIL import Image
from typer.testing import CliRunner

import edgevid
from edgevid.analysis import align, explain
from edgevid.analysis.inside import Inside, increasing
from edgevid.bundle import BackboneSpec, Output
from edgevid.cli import app
from edgevid.datasets.synthetic import crossing, draw_scene
from edgevid.kernels import Preprocessor
from edgevid.models.checkpoint import load_checkpoint, save_checkpoint
from edgevid.models.network import Network
from edgevid.video.picture import from_array
from tests.flow.scenes import flow_network
from tests.support import assert_close, run_cli, save_and_export, small_network, write_video

CARDS = np.array([[250, 20, 20], [20, 250, 20], [20, 20, 250]], np.uint8)
SHOWN = [(0, 1), (1, 0)]  # "clap" is red then green, "point" the reverse, and "wave" all else
OTHERS = [pair for pair in itertools.product(range(4), repeat=2) if pair not in SHOWN]


def with_cards(scene, cards, places):
    frames = np.repeat(scene[None], 8, axis=0)
    for card, place in zip(cards, places, strict=True):
        frames[place, 8:56, 8:56] = CARDS[card]
    return frames


def taught(head, folder):
    """A random backbone, under a head that has learnt to tell which cards came in what order."""
    spec = small_network(head, frames=8, width=32, hidden=32, centred=32, heads=2).spec
    # Eight columns of features, since a random backbone sees no movement within one.
    backbone = BackboneSpec("test_resnet", 48 * 8, stages=(2,), grid=(1, 8))
    network = Network(replace(spec, branches=(replace(spec.branch, backbone=backbone),))).eval()
    with torch.no_grad():
        network.head.embed.weight *= 10
    rng, prepare = np.random.default_rng(0), Preprocessor(network.spec.branch.preprocess)
    # For each of 12 scenes: with each card, then bare.
    looks = [with_cards(draw_scene(rng, 64, 64), range(3), range(3))[:4] for _ in range(12)]
    with torch.no_grad():
        inputs = np.stack([prepare(from_array(frame, "rgb")) for frame in np.concatenate(looks)])
        features = network.backbone(torch.from_numpy(inputs)).reshape(12, 4, -1)
    optimiser = torch.optim.Adam(network.head.parameters(), 4e-3)
    for _ in range(150):
        labels, rows = rng.integers(0, 3, 32), np.full((32, 8), 3)
        for row, label in zip(rows, labels, strict=True):
            pair = SHOWN[label] if label < 2 else OTHERS[rng.integers(len(OTHERS))]
            row[np.sort(rng.choice(8, 2, replace=False))] = pair
        logits = network.head.train()(features[rng.integers(0, 12, (32, 1)), rows])
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(logits, torch.from_numpy(labels)).backward()
        optimiser.step()
    if head == "trn":
        return save_and_export(network.eval(), folder / head).bundle
    save_checkpoint(network.eval(), folder / f"{head}.pt")
    return folder / f"{head}.pt"


@pytest.fixture(scope="module")
def trn(tmp_path_factory):
    return taught("trn", tmp_path_factory.mktemp("taught"))


@pytest.fixture(scope="module")
def card_clips(tmp_path_factory):
    """Scenes that training did not see: (file, label, the two frames with cards)."""
    root, rng, clips = tmp_path_factory.mktemp("cards"), np.random.default_rng(1), []
    for index, places in enumerate([(0, 7), (2, 3), (1, 5), (4, 6), (3, 7), (0, 2)]):
        frames = with_cards(draw_scene(rng, 64, 64), SHOWN[index % 2], places)
        frames[min({3, 4, 5} - set(places)), :20, :20] = 255  # something else that happens
        write_video(path := root / f"{index}.mp4", frames.repeat(3, axis=0), 12)
        clips.append((path, ("clap", "point")[index % 2], places))
    return clips


def test_a_trns_best_tuples_are_the_frames_that_decide(trn, card_clips):
    for path, label, places in card_clips:
        found = explain(trn, path, threads=1)
        assert found.label == label
        assert found.tuples[2][0].frames == places
        assert found.tuples[2][0].times == pytest.approx(
            [(3 * p + 1) / 12 for p in places], abs=1e-3
        )
        assert all(set(places) <= set(found.tuples[size][0].frames) for size in (3, 4))
        assert set(np.argsort(found.importance)[-2:]) == set(places)
        assert found.confidence == pytest.approx(
            edgevid.load(trn, "cpu", 1).predict(path).confidence
        )


@pytest.mark.parametrize("head", ["ret", "lstm"])
def test_other_heads_point_at_the_frames_that_decide(head, card_clips, tmp_path):
    model = taught(head, tmp_path)
    for path, label, places in card_clips[1:4]:
        found = explain(model, path, label=label.upper(), threads=1)
        assert np.argmax(found.importance) in places
        assert (found.attention is not None) == (head == "ret")
    found.save(tmp_path / "picture.jpg")
    with pytest.raises(edgevid.UsageError, match="without --by-relation"):
        explain(model, path, by_relation=True)


def test_by_relation_ranks_by_the_papers_mlp_on_each_tuple(models, clip):
    head = load_checkpoint(models("trn").checkpoint).head
    embeddings = Inside(models("trn").bundle, threads=1).look(clip, 8).embeddings
    found = explain(models("trn").bundle, clip, label="wave", top=70, by_relation=True, threads=1)
    x = head.centre(torch.from_numpy(embeddings)[None].relu())[0]
    for size in (2, 3, 4):
        scale, ranked = next(s for s in head.scales if s.size == size), found.tuples[size]
        assert sorted(r.frames for r in ranked) == list(itertools.combinations(range(8), size))
        joined = torch.stack([x[list(r.frames)].flatten() for r in ranked])
        logits = (scale.first(joined).relu() @ scale.last.weight.T * scale.draws).detach().numpy()
        scores = [r.score for r in ranked]
        assert_close(scores, logits[:, 2] - logits.mean(axis=1), 1e-4)
        assert scores == sorted(scores, reverse=True)


def test_attention_is_that_of_torchs_own_layer(tmp_path):
    network = small_network("ret", frames=6, layers=2).eval()
    save_checkpoint(network, tmp_path / "ret.pt")
    embeddings = np.random.default_rng(0).normal(size=(6, 128)).astype(np.float32) * 3
    head, expected = network.head, []
    with torch.no_grad():
        x = head.centre(torch.from_numpy(embeddings)[None]) + head.positions
        for layer in head.layers:
            reference = torch.nn.MultiheadAttention(128, 8, batch_first=True)
            reference.in_proj_weight, reference.in_proj_bias = layer.qkv.weight, layer.qkv.bias
            expected.append(reference(x, x, x, average_attn_weights=False)[1][0].numpy())
            x = layer(x)
    assert_close(Inside(tmp_path / "ret.pt").attention(embeddings), np.stack(expected), 1e-4)


def test_tuples_keep_their_distance():
    every = itertools.combinations(range(12), 3)
    assert increasing(12, 3, 4).tolist() == [list(t) for t in every if min(np.diff(t)) >= 4]


# Each take: its length, and how far along the action is at each share of that.
TAKES = [(2, lambda u: u), (4, lambda u: u**2), (3, lambda u: np.interp(u, [0.4, 0.9], [0, 1]))]


@pytest.fixture(scope="module")
def takes(tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("takes"), np.random.default_rng(2)
    action = np.stack([*crossing(draw_scene(rng, 64, 96), "right", rng, 200)])
    for index, (seconds, progress) in enumerate(TAKES):
        shares = np.arange(seconds * 25) / (seconds * 25)
        write_video(root / f"{index}.mp4", action[(progress(shares) * 199).astype(int)], 25)
    return [root / f"{index}.mp4" for index in range(len(TAKES))]


@pytest.mark.parametrize("head", ["trn", "lstm"])
def test_align_recovers_a_known_warp(trn, takes, head, tmp_path):
    result = align(trn if head == "trn" else taught(head, tmp_path), takes, threads=1)
    reached = [
        progress(np.array(video.anchors) / seconds)
        for video, (seconds, progress) in zip(result.videos, TAKES, strict=True)
    ]
    assert len(reached[0]) == 5 and np.diff(reached[0]).min() > 0.05
    for other, (_, progress) in zip(reached[1:], TAKES[1:], strict=True):
        np.testing.assert_allclose(other, reached[0], atol=0.05)  # a frame of the 48 is up to 0.04
        assert np.abs(progress(reached[0]) - reached[0]).max() > 0.15  # a plain stretch would fail


def test_the_aligned_video_shows_the_same_moment_side_by_side(trn, takes, tmp_path):
    arguments = ["align", trn, *takes, "-o", tmp_path / "out.mp4", "--json", "--threads", 1]
    lines = CliRunner().invoke(app, list(map(str, arguments))).stdout.splitlines()
    records = list(map(json.loads, lines))
    assert [record["source"] for record in records] == list(map(str, takes))
    with av.open(tmp_path / "out.mp4") as video:
        frames = np.stack([f.to_ndarray(format="gray") for f in video.decode(video=0)])
    assert frames.shape == (50, 236, 3 * 324 + 2 * 4)
    cells = [frames[:, 24:216:4, 328 * i : 328 * i + 324 : 4].astype(float) for i in range(3)]
    for tick in (round(anchor * 25) for anchor in records[0]["anchors"]):
        for cell in cells[1:]:
            assert abs(np.abs(cells[0] - cell[tick]).mean(axis=(1, 2)).argmin() - tick) <= 3


def test_align_refuses_one_video_and_writing_over_one(trn, takes):
    with pytest.raises(edgevid.UsageError, match="from 2 to 16"):
        align(trn, takes[:1])
    result = CliRunner().invoke(app, ["align", str(trn), *map(str, takes), "-o", str(takes[1])])
    assert "is one of the videos" in str(result.exception)
    result = CliRunner().invoke(app, ["align", str(trn), "-o", *map(str, takes)])
    assert "align did not write it" in str(result.exception)


def test_explain_draws_from_a_bundle_without_torch(trn, card_clips, tmp_path, monkeypatch):
    path, label, places = card_clips[2]
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    result = run_cli("explain", trn, path, "-o", tmp_path / "why.png", "--json", "--threads", 1)
    modules = (line.rpartition("|")[2].strip() for line in result.stderr.splitlines())
    imported = {module.partition(".")[0] for module in modules}
    assert "onnxruntime" in imported and not imported & {"torch", "onnx", "cv2"}
    record = json.loads(result.stdout)
    assert (record["label"], record["tuples"]["2"][0]["frames"]) == (label, list(places))
    red = np.abs(np.asarray(Image.open(tmp_path / "why.png"), int) - CARDS[0]).max(axis=2) < 30
    # The card, 120 pixels a side, is in each of three tuples and among the key frames.
    assert red.sum() == pytest.approx(4 * 120**2, rel=0.12)


def test_explain_looks_at_a_span(trn, card_clips):
    arguments = ["explain", trn, card_clips[0][0], "--start", 1, "--json"]
    times = json.loads(CliRunner().invoke(app, list(map(str, arguments))).stdout)["times"]
    assert 1 <= times[0] < 1.1 and 1.9 < times[-1] < 2


def test_a_label_of_a_second_output_is_explained_against_its_own_rivals(clip, tmp_path):
    outputs = Output("verb", ("open", "shut"), gated=True), Output("noun", ("cup", "door", "tap"))
    save_checkpoint(
        Network(replace(small_network().spec, outputs=outputs)), path := tmp_path / "m.pt"
    )
    scores = edgevid.load(path, "cpu", 1).predict(clip).scores["noun"]
    assert explain(path, clip, label="door").confidence == pytest.approx(scores[1])
    inside, logits = Inside(path), np.float32([3, 6, 10, 40, 70])
    assert logits @ inside.target(logits, "tap").direction == pytest.approx(70 - 40)
    assert logits @ inside.target(logits, None).direction == pytest.approx(6 - (3 + 6 + 0) / 3)


def test_a_flow_model_is_refused(clip, tmp_path):
    save_checkpoint(flow_network(), tmp_path / "flow.pt")
    with pytest.raises(edgevid.ModelError, match="reads optical flow"):
        explain(tmp_path / "flow.pt", clip)
