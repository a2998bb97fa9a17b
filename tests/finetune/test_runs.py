"""Whole runs, on a tiny backbone."""

import re
import shutil

import numpy as np
import pytest
import torch
from torch import nn
from typer.testing import CliRunner

import edgevid
from edgevid.analysis import evaluate
from edgevid.cli import app
from edgevid.datasets.origin import recall_clips
from edgevid.export import export
from edgevid.files import cache_dir
from edgevid.models.checkpoint import fingerprint, load_checkpoint
from edgevid.training import Finetune, train
from edgevid.training.finetune import descent, frames, learner, loop, start
from tests.finetune.tools import swipe, tiny_network, tune
from tests.importing.originals import Original, config
from tests.support import write_video


def events(model, frames):
    with model.stream("rgb") as stream:
        found = [stream.push(frame, time=index / 8) for index, frame in enumerate(frames)]
    return [e.label for p in found if p for e in p.events if e.end is None]


def assert_learnt(checkpoint, report, swipes):
    """It is right about new clips, as its report says, and an idle scene makes no event."""
    model = edgevid.load(export(checkpoint, precision="fp32"), threads=1)
    assert evaluate(model, swipes).top1 == report.scores.accuracy >= 7 / 8
    rng = np.random.default_rng(1)
    still = swipe("left", rng)[[3] * 48] + rng.normal(0, 2, (48, 48, 64, 1))
    assert not events(model, still.clip(0, 255).astype(np.uint8))
    assert model.predict(swipes / "val/left/0.mp4").activity > 0.5


@pytest.mark.slow
def test_a_model_learns_new_classes_with_all_norms_frozen_but_the_first(swipes, initial, tmp_path):
    options = {"epochs": 25, "patience": 0, "learning_rate": 1e-3, "flip": {"left": "right"}}
    report = tune(swipes, path := tmp_path / "a.pt", initial, **options)
    assert_learnt(path, report, swipes)

    before, after = (load_checkpoint(p).backbone.net for p in (initial, path))
    changed = {
        name
        for name, tensor in after.state_dict().items()
        if not torch.equal(tensor, before.state_dict()[name])
    }
    norms = {name for name, m in after.named_modules() if isinstance(m, nn.BatchNorm2d)}
    assert {name.rpartition(".")[0] for name in changed} & norms == {"conv1.1"}
    assert {"conv1.1.running_var", "conv1.1.bias", "layer2.0.conv1.weight"} <= changed
    assert not any(name.startswith("layer4") for name in changed)  # past the tap


def test_flow_finetuning_writes_a_checkpoint_that_predicts(swipes, tmp_path):
    settings = Finetune(flow=True, epochs=1, workers=0)
    options = {"backbone": "test_resnet", "weights": "random", "size": 32, "frames": 2}
    report = train(swipes, path := tmp_path / "flow.pt", finetune=settings, **options)
    model = edgevid.load(path, "cpu", threads=1)
    assert model.spec.branch.input == "flow"
    assert evaluate(model, swipes).top1 == report.scores.accuracy


@pytest.mark.slow
def test_a_flow_model_learns_directions_with_an_average_head(swipes, tmp_path):
    settings = Finetune(flow=True, epochs=15, patience=0, learning_rate=1e-3, workers=0)
    options = {"backbone": "test_resnet", "weights": "random", "size": 32, "frames": 4}
    report = train(swipes, path := tmp_path / "flow.pt", finetune=settings, **options)
    assert (report.spec.branch.input, report.spec.branch.head.kind) == ("flow", "avg")
    assert_learnt(path, report, swipes)


@pytest.mark.parametrize("many", [False, True])
def test_an_image_backbone_starts_from_a_fitted_head(many, swipes, tmp_path, monkeypatch):
    monkeypatch.setattr(start, "_FROZEN_CLIPS", 12 if many else 2000)
    monkeypatch.setattr("edgevid.training.study._STEPS", 30)
    arguments = "--backbone test_resnet --weights random --size 32 --frames 2 --width 8 --hidden 8"
    arguments += " --features pooled --finetune --epochs 1 --workers 0 --flip left=right"
    output = tmp_path / "a.pt"
    result = CliRunner().invoke(app, ["train", str(swipes), "-o", str(output), *arguments.split()])
    assert result.exit_code == 0, result.output
    assert re.search(r"fitted on +1\d clips, for 1 epoch", result.stdout)
    assert ("with the backbone frozen" in result.stdout) != many
    assert load_checkpoint(output).spec.outputs[0].labels == ("left", "right")


def killed_at(step, monkeypatch):
    def stepping(self, index, batch):
        taken.append(index)
        if index == step and taken.count(index) == 1:
            raise KeyboardInterrupt
        return real(self, index, batch)

    real, taken = descent.Descent.step, []
    monkeypatch.setattr(descent.Descent, "step", stepping)
    return taken


@pytest.mark.slow
def test_a_killed_run_ends_where_an_unbroken_one_does(swipes, initial, tmp_path, monkeypatch):
    """Even with other workers, from a copy of the data, and with no room to store frames."""
    whole = tune(swipes, tmp_path / "whole.pt", initial, epochs=3)
    monkeypatch.setattr(loop, "SAVE_EVERY_S", 0)
    taken = killed_at(4, monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        tune(swipes, path := tmp_path / "broken.pt", initial, epochs=3)
    assert not path.exists()
    with pytest.raises(edgevid.UsageError, match=r"broken\.pt\.resume holds an unfinished run"):
        tune(swipes, path, initial, epochs=4)

    monkeypatch.setattr(frames, "MAX_STORED_BYTES", -1e12)
    copied = shutil.copytree(swipes, tmp_path / "copy", copy_function=shutil.copy)
    resumed = tune(copied, path, initial, epochs=3, workers=2)
    assert taken == [*range(5), *range(4, 9)]
    assert path.read_bytes() == (tmp_path / "whole.pt").read_bytes()
    assert resumed == whole
    assert not [*tmp_path.glob("*.resume"), *(cache_dir() / "frames").iterdir()]


def test_it_stops_when_it_no_longer_gains_and_keeps_the_best(
    swipes, initial, tmp_path, monkeypatch
):
    def scripted(logits, *_):
        seen.append(logits)
        return torch.full([len(logits)], [3.0, 1.0, 2.0, 1.5, 0.5][len(seen) - 1])

    seen = []
    monkeypatch.setattr(loop, "losses", scripted)
    report = tune(swipes, path := tmp_path / "a.pt", initial, epochs=20, patience=2)
    assert (report.epochs, report.tuning.kept, report.tuning.reserved_clips) == (4, 2, 4)
    model = edgevid.load(path)
    kept = np.array([model.predict(clip).logits for clip in swipes.glob("train/*/*")])
    gaps = [np.abs(kept - logits.numpy()[:, None]).max(2).min(1).max() for logits in seen]
    assert gaps[1] < 1e-5 < min(gaps[0], *gaps[2:])


def test_clips_that_the_checkpoint_was_fitted_on_neither_stop_the_run_nor_score_it(
    swipes, initial, tmp_path
):
    def sides(checkpoint):
        recalled = recall_clips(fingerprint(load_checkpoint(checkpoint)))
        return [{clip.path for clip in side} for side in recalled]

    data = shutil.copytree(swipes / "train", tmp_path / "data")
    tune(data, first := tmp_path / "a.pt", initial, epochs=1, patience=0)
    for clip in swipes.glob("val/*/*"):
        shutil.copy(clip, data / clip.parent.name / f"new{clip.name}")
    report = tune(data, second := tmp_path / "b.pt", first, epochs=1, learning_rate=1e-3)
    (fitted, held_out), (fitted_again, held_again) = sides(first), sides(second)
    assert fitted < fitted_again
    assert held_out < held_again
    assert report.tuning.reserved_clips


def test_val_has_no_say(swipes, initial, tmp_path):
    other = shutil.copytree(swipes, tmp_path / "other")
    shutil.rmtree(other / "val/left")
    for name, data in (("a.pt", swipes), ("b.pt", other)):
        tune(data, tmp_path / name, initial)
    assert (tmp_path / "a.pt").read_bytes() == (tmp_path / "b.pt").read_bytes()


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
def test_mixed_precision_follows_fp32(half, swipes, initial, tmp_path, monkeypatch):
    """On the CPU's autocast and loss scaler, which a GPU's share their code with."""
    exact = tune(swipes, tmp_path / "a.pt", initial, epochs=1).tuning.epochs[1]
    monkeypatch.setattr(learner, "half_type", lambda _: half)
    mixed = tune(swipes, tmp_path / "b.pt", initial, epochs=1).tuning.epochs[1]
    assert mixed.loss != exact.loss
    np.testing.assert_allclose(mixed[:2], exact[:2], rtol=0.02)


def test_an_imported_checkpoint_keeps_its_crop_and_the_classes_that_it_knows(swipes, tmp_path):
    original = Original("mmaction2", "avg", classes=3)
    original.save(path := tmp_path / "tsn.pth", meta={"cfg": config(head="type='TSNHead'")})
    (names := tmp_path / "names.txt").write_text("up\nright\ndown\n")
    options = {"init_labels": names, "epochs": 1, "learning_rate": 1e-9}
    report = tune(swipes, tmp_path / "a.pt", path, **options)
    assert (report.spec.frames, report.spec.branch.preprocess.short_side) == (6, 72)
    network = load_checkpoint(tmp_path / "a.pt")
    assert network.spec.outputs[0].labels == ("left", "right")
    expected = torch.stack([0 * original.last[0].weight[0], original.last[0].weight[1]])
    torch.testing.assert_close(network.head.embed.weight, expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("overlap", [False, True])
def test_spans_of_recordings_with_one_label_or_several(overlap, tmp_path):
    rng, rows = np.random.default_rng(0), ["file,start,end,label"]
    for index in range(5):
        left, right = swipe("left", rng), swipe("right", rng)
        parts = [left[[0] * 16], left, left[[-1] * 8], right[[0] * 8], right, right[[-1] * 16]]
        write_video(tmp_path / f"{index}.mp4", np.concatenate(parts), 8)
        rows += [f"{index}.mp4,2,3,left", f"{index}.mp4,5,6,right"]
        rows += [f"{index}.mp4,2,3,swipe", f"{index}.mp4,5,6,swipe"] * overlap
    (table := tmp_path / "events.csv").write_text("\n".join(rows))
    report = tune(table, tmp_path / "a.pt", tiny_network(), epochs=6, learning_rate=2e-3)
    (output,) = report.spec.outputs
    assert output.activation == ("sigmoid" if overlap else "softmax")
    assert set(output.labels) == {"left", "right", "swipe" if overlap else "background"}
    first, *_, last = (epoch.loss for epoch in report.tuning.epochs[1:])
    assert last < 0.9 * first
    assert report.held_out_clips and report.tuning.reserved_clips and not report.skipped


def test_a_clip_that_will_not_decode_is_skipped_and_counted(swipes, initial, tmp_path, caplog):
    data = shutil.copytree(swipes, tmp_path / "data")
    for split in ("train", "val"):
        (data / split / "left/bad.mp4").write_text("not a video")
    assert tune(data, tmp_path / "a.pt", initial, epochs=1).skipped == 2
    assert caplog.text.count("Skipped") == 2


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--epochs 3", "Add --finetune"),
        ("--finetune --flip left", "one partner"),
        ("--finetune --flip none", "meaning of 'left'"),
        ("--finetune --dropout 1", "dropout is 1"),
        ("--finetune --device tpu", "auto, cpu, cuda"),
        ("--init a.pt --size 64", "Leave out --backbone"),
        ("--init nowhere.pt", "nowhere.pt"),
    ],
)
def test_options_that_cannot_work_are_refused_at_once(arguments, words, swipes, tmp_path):
    command = ["train", str(swipes), "-o", str(tmp_path / "a.pt"), *arguments.split()]
    with pytest.raises(edgevid.Error, match=words):
        CliRunner().invoke(app, command, catch_exceptions=False)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("backbone", ["resnet18", "resnet50"])
def test_init_rejects_any_explicit_backbone(swipes, initial, tmp_path, backbone):
    from edgevid.training import Finetune, train

    with pytest.raises(edgevid.UsageError, match="Leave out --backbone"):
        train(swipes, tmp_path / "a.pt", backbone=backbone, finetune=Finetune(init=initial))
