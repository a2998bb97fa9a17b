"""The pieces of the recipe, each against a plainer way to the same result."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import edgevid
from edgevid.bundle import Output, Preprocess
from edgevid.datasets import Clip
from edgevid.inputs import create_modality
from edgevid.models.classes import with_outputs
from edgevid.training import Finetune
from edgevid.training.finetune.augment import cropped, mirrored
from edgevid.training.finetune.batches import Batches
from edgevid.training.finetune.frames import Frames
from edgevid.training.finetune.job import Job, Plan
from edgevid.training.finetune.learner import Learner
from edgevid.training.ranks import Ranks
from edgevid.video.picture import from_array
from tests.finetune.tools import tiny_network
from tests.flow.scenes import flow_network, panning
from tests.importing.originals import randomise
from tests.support import HEADS, assert_close, write_video

ALONE = Ranks(torch.device("cpu"))


def pictures(*shape):
    return torch.randint(256, (*shape, 3, 32, 32), dtype=torch.uint8)


@pytest.mark.parametrize("short_side", [None, 40])
def test_all_frames_of_a_window_get_one_crop(short_side):
    y, x = np.mgrid[:40, :80].astype(np.uint8)
    window = np.stack([np.stack([y, x, x * 0 + frame]) for frame in range(4)])
    preprocess = Preprocess((32, 32), (0,) * 3, (1,) * 3, short_side=short_side)
    crops = torch.stack(
        [cropped(window, preprocess, 0.5, np.random.default_rng(i)) for i in range(99)]
    )
    assert (crops[:, :, :2] == crops[:, :1, :2]).all()
    assert_close(crops[:, :, 2].mean(dim=(0, 2, 3)), np.arange(4))
    spans = (crops.amax(dim=(3, 4)) - crops.amin(dim=(3, 4)))[:, 0, :2]
    shares = spans / torch.tensor([40, short_side or 80])
    assert 0.45 < shares.min() < 0.55 < 0.93 < shares.max() < 1
    assert crops[:, 0, 1].amin() < 2 < 77 < crops[:, 0, 1].amax()  # the edges are seen


def test_mirrored_flow_is_the_flow_of_mirrored_video():
    def stack(frames):
        history = create_modality(flow_network().spec.branch).create_history()
        for index, frame in enumerate(frames):
            history.append(lambda f=frame: from_array(f, "rgb"), index / 25, not index)
        return torch.tensor(np.array([history.get_input(None)().planes])).float()

    frames = panning(4, 25, (2, 1))
    assert (mirrored(stack(frames), True) - stack(frames[:, :, ::-1])).abs().mean() < 1.5


def drawn(tmp_path, head, steps=30, **settings):
    """Windows of a clip whose red tells the time, and whose left half is green; with targets."""
    frames = np.zeros((32, 32, 32, 3), np.uint8)
    frames[..., 0], frames[:, :, :16, 1] = np.arange(32)[:, None, None] * 8, 200
    write_video(tmp_path / "clip.mp4", frames, 16)
    clip, spec = Clip(tmp_path / "clip.mp4", ("clap",)), tiny_network(head).spec
    job = Job(Plan(spec, (), (), (), ()), Finetune(**settings), 0, False, ALONE, 0)
    store = Frames(spec, tmp_path)
    batches = Batches(job, store, {clip: store.motion(clip)})
    clips, targets, _, keep, _ = zip(*(batches[step] for step in range(steps)), strict=True)
    return torch.cat(clips).float(), torch.cat(targets), torch.cat(keep)


def test_frames_are_drawn_from_all_over_their_segments_and_never_mirrored_unasked(tmp_path):
    clips, targets, keep = drawn(tmp_path, "avg", dropout=0.25)
    times = clips[:, :, 0].mean(dim=(2, 3)) / 8
    assert_close(times.amin(dim=0), np.array([0, 8, 16, 24]), 0.03)
    assert_close(times.amax(dim=0), np.array([7, 15, 23, 31]), 0.03)
    assert (clips[:, :, 1, :, 0] > 150).all()
    assert (targets == torch.tensor([1, 0, 0])).all()
    assert_close([(keep == 0).float().mean(), keep.mean()], np.array([0.25, 1]), 0.02)


def test_a_mirrored_window_takes_its_partners_label(tmp_path):
    clips, targets, _ = drawn(tmp_path, "trn", steps=8, flip={"WAVE": "clap"})
    is_mirrored = clips[:, 0, 1, 0, 0] < 50
    assert 0.3 < is_mirrored.float().mean() < 0.7
    assert targets.argmax(dim=1).tolist() == (2 * is_mirrored).tolist()


@pytest.mark.parametrize(
    ("flip", "words"),
    [
        ({}, "meaning of 'Swipe_Left'"),
        ({"swipe_left": "swipe right", "wave": "swipe right"}, "into both"),
        ({"swipe_left": "nod"}, "'nod'"),
    ],
)
def test_a_map_that_would_teach_wrong_labels_is_refused(flip, words):
    with pytest.raises(edgevid.UsageError, match=words):
        Finetune(flip=flip).mirrored_labels(["Swipe_Left", "swipe right", "wave", "upright"])


def test_a_hand_is_seen_in_a_label_with_no_spaces():
    with pytest.raises(edgevid.UsageError, match="meaning of 'SwipeLeft'"):
        Finetune(flip={}).mirrored_labels(["Upright", "SwipeLeft"])


def test_the_first_norm_takes_the_datas_statistics_and_the_model_stays_as_it_was():
    learner = Learner(randomise(tiny_network()), ALONE)
    clips = pictures(4, 4)
    before = learner.eval()(clips).detach()
    learner.settle(clips.flatten(0, 1), input_is_new=False)
    assert_close(learner(clips).detach(), before.numpy())
    learner.train().network.head.eval()  # now on the batch's own statistics
    assert_close(learner(clips).detach(), before.numpy())


def test_the_norm_that_ranks_share_is_torchs_batch_norm():
    learner = Learner(randomise(tiny_network()), ALONE)
    other, clips = copy.deepcopy(learner), pictures(2, 4)
    first = next(m for m in other.modules() if isinstance(m, nn.BatchNorm2d))
    first.register_forward_pre_hook(other._across_ranks)
    learner.train()
    other.train()
    first.eval()
    for model in (learner, other):
        torch.manual_seed(0)
        model(clips).square().sum().backward()
    ours, torchs = (model.network.backbone.net.conv1 for model in (other, learner))
    for name in ("0.weight", "1.weight", "1.bias"):
        assert_close(ours.get_parameter(name).grad, torchs.get_parameter(name).grad.numpy())
    for ours, torchs in zip(other.buffers(), learner.buffers(), strict=True):
        if ours.is_floating_point():
            assert_close(ours, torchs.numpy(), 1e-5)


@pytest.mark.parametrize("head", HEADS)
@torch.no_grad()
def test_classes_keep_their_weights_by_name(head):
    network, clips = tiny_network(head), pictures(2, 4).float() / 255
    changed = with_outputs(network, [Output("action", ("Wave", "nod", "bow", "clap"))])
    assert_close(changed(clips)[:, [0, 3]], network(clips)[:, [2, 0]].numpy(), 1e-5)
    assert not changed(clips)[:, 1:3].any()
