"""The parts of training that need no video: windows, cuts, losses, the probe and its kernels."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from edgevid.bundle import HeadSpec, Output
from edgevid.datasets import Clip, Dataset, Event, Recording
from edgevid.datasets.recordings import cut_clips
from edgevid.kernels import fused_head
from edgevid.models.backbone import Tap
from edgevid.models.network import build_head
from edgevid.training.examples import read_examples
from edgevid.training.fit import CellEmbedding
from edgevid.training.loss import clip_weights, losses
from edgevid.training.probe import EVERYTHING, ORDERLESS, Judge, Probe
from edgevid.training.split import split_clips
from edgevid.training.windows import Take
from tests.support import assert_close

POSITIONS = (np.arange(200) + 0.5) / 200


def drawn(draw):
    rng = np.random.default_rng(0)
    return POSITIONS[np.stack([draw(8, rng) for _ in range(500)])]


def test_an_action_is_drawn_shifted_and_at_other_paces_but_mostly_whole():
    windows = drawn(Take(POSITIONS, POSITIONS).action)
    forward = np.diff(windows).clip(0).sum(axis=1)
    assert forward.min() > 0.55
    assert np.ptp(windows.mean(axis=1)) > 0.4
    assert np.ptp(np.median(np.diff(windows), axis=1)) > 0.04


def test_nothing_is_a_still_a_small_part_or_a_slow_way_back():
    steps = np.diff(drawn(Take(POSITIONS, POSITIONS).nothing))
    assert steps.clip(0).sum(axis=1).max() < 0.4
    assert steps.min() > -0.75 / 8  # slower than any action is drawn
    for kind in ((steps == 0).all(axis=1), (steps < 0).all(axis=1), (steps > 0.1).any(axis=1)):
        assert kind.sum() >= 10


def test_a_window_is_judged_by_the_motion_in_it_and_not_by_its_time():
    early = Take(POSITIONS, (POSITIONS / 0.3).clip(0, 1))  # then it rests
    assert drawn(early.action)[:, 0].max() < 0.2
    forward = [w for w in drawn(early.nothing) if np.ptp(w) > 0.2 and (np.diff(w) >= 0).all()]
    assert forward and min(w[0] for w in forward) >= 0.05


def test_where_order_plays_no_part_only_stills_show_nothing():
    assert not np.ptp(drawn(Take(POSITIONS, POSITIONS, ordered=False).nothing), axis=1).any()


def test_the_papers_draw_takes_any_frame_of_each_segment():
    windows = drawn(Take(POSITIONS, POSITIONS).segments)
    assert (np.floor(windows * 8) == np.arange(8)).all()
    assert len(np.unique(windows)) == len(POSITIONS)


def recordings(seed, count, events=12):
    rng, made = np.random.default_rng(seed), []
    for index in range(count):
        ends = np.cumsum(np.stack([rng.uniform(3, 9, events), rng.uniform(0.5, 6, events)], 1))
        found = tuple(Event("ab"[i % 2], *span) for i, span in enumerate(ends.reshape(-1, 2)))
        made.append(Recording(Path(f"{index}.mp4"), ends[-1] + 5, found, str(index)))
    return made, read_examples(Dataset(Path(), cut_clips(made), [], made), window=2.0)


@given(seed=st.integers(0, 10**6))
def test_a_cut_keeps_its_label_however_it_slides(seed):
    (recording,), examples = recordings(seed, 1)
    assert examples.output.labels == ("a", "b", "background")
    shown = set()
    for cut in examples.train:
        for start in cut.span.start + np.array([-2, 0, 2]) * cut.slack:
            assert -1e-4 <= start <= recording.seconds - 2 + 1e-4
            share, event = max(
                ((min(e.end, start + 2) - max(e.start, start)) / min(e.end - e.start, 2), i)
                for i, e in enumerate(recording.events)
            )
            if cut.labels:
                assert share > 0.69 and cut.labels == (recording.events[event].label,)
                shown.add(event)
            else:
                assert share < 0.36
    assert len(shown) == len(recording.events)


@pytest.mark.parametrize("count", [1, 2, 6])
def test_a_recording_is_never_both_fitted_and_held_out(count):
    clips = recordings(0, count)[1].train
    split = split_clips(clips, np.zeros((len(clips), 1), "f"), seed=0)
    fitted, held = ({clips[i].path for i in side} for side in (split.fitted, split.held_out))
    assert fitted and not fitted & held
    assert count == 2 or bool(held) == (count > 1)
    assert split.folds(clips, split.fitted, seed=0)  # there is still something to choose on


def test_a_sample_of_many_classes_still_has_folds_to_choose_on():
    clips = [Clip(Path(str(i)), (str(i % 200),), str(i)) for i in range(4000)]
    split = split_clips(clips, np.zeros((4000, 1), "f"), seed=0, hold_out=False)
    sample = np.sort(np.random.default_rng(0).permutation(4000)[:1000])
    assert len(split.folds(clips, sample, seed=0)) == 5


def test_a_gate_is_one_more_class_whose_logit_is_zero():
    logits, truth = torch.randn(40, 3, generator=torch.manual_seed(0)) * 3, torch.arange(40) % 4
    expected = -torch.cat([logits, torch.zeros(40, 1)], 1).log_softmax(1)[range(40), truth]
    output = Output("action", ("a", "b", "c"), gated=True)
    assert_close(losses(logits, torch.eye(4)[truth, :3], output, 0), expected.numpy(), 1e-5)


def test_classes_weigh_the_same_and_unlabelled_time_as_much_as_all():
    clips = [Clip(Path(), labels) for labels in [("a",)] * 3 + [("b",)] + [()] * 4]
    weights = clip_weights(clips, Output("action", ("a", "b", "background")))
    assert [float(part.sum()) for part in weights.split([3, 1, 4])] == pytest.approx([2, 2, 4])


@pytest.fixture
def probed():
    """30 windows of 5 channels in 2×2 cells. The second class is the more restless."""
    rng, tap = np.random.default_rng(0), Tap((1,), (2, 2))
    clips = [Clip(Path(str(i)), ("abc"[i % 3],)) for i in range(30)]
    windows = {c: rng.normal(0, 1 + (c.label == "b"), (8, 20)).astype("f") for c in clips}
    features = SimpleNamespace(widths={tap: 20}, window=lambda clip, _: windows[clip])
    judge = Judge(clips, Output("action", ("a", "b", "c")), [np.arange(6), np.arange(6, 15)])
    return Probe(features, tap, judge), features, judge


def test_the_probes_cross_validation_equals_fitting_without_each_fold(probed):
    probe, _, judge = probed
    trial = probe.trial(EVERYTHING)
    parts = [share**0.5 * part for share, part in zip(EVERYTHING, probe._parts, strict=True)]
    x, y = np.hstack([*parts, np.full((30, 1), 10**0.5)]), judge.targets.numpy() - 1 / 3
    outputs = []
    for fold in judge.folds:
        rest_x, rest_y = np.delete(x, fold, 0), np.delete(y, fold, 0)
        ridge = rest_x.T @ rest_x + trial.penalty * np.eye(x.shape[1])
        outputs.append(x[fold] @ np.linalg.solve(ridge, rest_x.T @ rest_y))
    logits = torch.tensor(trial.gain * np.vstack(outputs)).float()
    assert_close(trial.losses, judge.losses(logits).numpy())


@pytest.mark.parametrize("hidden", [4, 7, 64])  # the direct channels fill several scales, or one
def test_a_probe_inside_a_trn_gives_the_same_logits_in_torch_and_in_the_kernel(probed, hidden):
    probe, features, judge = probed
    trial, clips = probe.trial(ORDERLESS), judge.clips
    torch.manual_seed(0)
    gate = build_head(HeadSpec("trn", 6, hidden, centred=6), 20, 8, 1).eval().requires_grad_(False)
    head = probe.direct(trial).joined(gate)
    x = torch.from_numpy(np.stack([features.window(clip, None) for clip in clips]))
    expected = (probe.logits(trial, features, clips) + gate(x)).numpy()
    assert_close(head(x), expected, 1e-4)

    kernel = fused_head(head.spec, 8, head.kernel_weights(), half=False)
    ring = np.zeros((8, kernel.slot_size), "f")
    for slot, embedding in enumerate(head.embed(x[0]).numpy()):
        kernel.project(ring, slot, embedding)
    assert_close(kernel.predict(ring, range(8)), expected[0], 1e-4)


def test_an_embedding_shared_by_cells_folds_into_a_plain_one():
    embedding, x = CellEmbedding(5 * 6, 16, 6), torch.randn(3, 8, 30)
    assert_close(embedding.linear()(x), embedding(x).detach().numpy(), 1e-5)


def test_stripes_are_the_means_of_rows_and_of_columns():
    x = torch.randn(2, 3, 6, 4)
    expected = torch.cat([x.mean(dim=3), x.mean(dim=2)], dim=2).flatten(1)
    assert_close(Tap((1,), (6, 4), stripes=True).pool(x), expected.numpy(), 1e-5)
