"""`edgevid record`: takes land where `train` reads them, and show what followed the prompt."""

import numpy as np
import pytest

import edgevid
from edgevid import Camera
from edgevid.datasets import read_dataset
from edgevid.delivery import record
from tests.delivery.stage import decoded, made_at, recording
from tests.events.scripted import IDLE
from tests.live import probe, rig
from tests.support import assert_refused, run_cli


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    return recording(tmp_path_factory.mktemp("video") / "a.mp4", (IDLE, 14))


def files_in(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def test_labels_take_turns_and_background_follows_with_every_frame(video, tmp_path):
    options = ["--takes", 2, "--seconds", 1, "--pause", 0.5, "--background", 3, "--sitting", "hall"]
    result = run_cli("record", tmp_path, "--label", "up", "--label", "down", video, *options)
    assert result.returncode == 0, result.stderr
    starts = {"up/hall/001": 0.5, "down/hall/001": 2, "up/hall/002": 3.5, "down/hall/002": 5}
    starts |= {"background/hall/001": 6.5, "background/hall/002": 7.5, "background/hall/003": 9}
    assert set(files_in(tmp_path)) == {f"{name}.mp4" for name in starts}
    for name, start in starts.items():
        times, frames = decoded(tmp_path / f"{name}.mp4")
        np.testing.assert_allclose(times, np.arange(10) / 10, atol=1e-4)
        np.testing.assert_allclose(made_at(frames), start + times, atol=1e-4)
    dataset = read_dataset(tmp_path)
    assert dataset.labels == ("background", "down", "up")
    assert {clip.scene for clip in dataset.train} == {"hall"}


def test_a_second_sitting_joins_the_folders_that_are_there_and_replaces_nothing(video, tmp_path):
    options = {"takes": 1, "seconds": 0.5, "pause": 0, "sitting": "a"}
    (tmp_path / "Train").mkdir()
    record(tmp_path, ["Wave", "Idle"], video, **options)
    before = files_in(tmp_path)
    assert set(before) == {"Train/Wave/a/001.mp4", "Train/Idle/a/001.mp4"}
    record(tmp_path, "wave", video, **options | {"pause": 1})
    after = files_in(tmp_path)
    assert after.items() > before.items()
    assert after.keys() - before.keys() == {"Train/Wave/a/002.mp4", "Train/Idle/a/002.mp4"}


def test_a_take_shows_the_cameras_region_mirrored(video, tmp_path):
    camera = Camera(video, region=(0.25, 0, 1, 1), mirror=True)
    (path,) = record(tmp_path, "wave", camera, takes=1, background=0, seconds=1, pause=1)
    expected = decoded(video)[1][10:20, :, :47:-1]
    assert np.abs(decoded(path)[1].astype(int) - expected).mean() < 2


def test_a_file_that_ends_early_leaves_only_whole_takes(video, tmp_path, caplog):
    assert len(record(tmp_path, "wave", video)) == len(files_in(tmp_path)) == 3
    assert "after 3 of 20 takes" in caplog.text
    assert read_dataset(tmp_path).labels == ("wave",)
    with pytest.raises(edgevid.VideoError, match="before the first take"):
        record(tmp_path, "wave", video, seconds=30)


@pytest.mark.parametrize(
    ("label", "expected_cause"),
    [
        *((label, "cannot name") for label in ("../up", "a/b", ".hidden", "", "a\nb")),
        *((label, "is read as a split") for label in ("val", "Train")),
    ],
)
def test_a_label_that_train_would_not_read_is_refused(video, tmp_path, label, expected_cause):
    with pytest.raises(edgevid.UsageError, match=expected_cause):
        record(tmp_path / "data", label, video)
    assert not list(tmp_path.iterdir())


def test_a_camera_that_is_not_there_is_refused_without_its_password(refusing, tmp_path):
    result = run_cli("record", tmp_path / "data", "--label", "wave", refusing)
    assert_refused(result, "***", "Connection refused")
    assert "Zq9" not in result.stderr and not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_live_take_follows_its_prompt_and_a_broken_one_is_taken_again(stage, tmp_path):
    prompted = []

    def prompt(words):
        if words.endswith("NOW"):
            prompted.append(probe.now())
            if len(prompted) == 1:
                relay.mute = True
                relay.cut()
        relay.mute &= "missing" not in words

    with rig.Relay(stage.port) as relay:
        camera = Camera(stage.url.replace(str(stage.port), str(relay.port)), timeout=1)
        (path,) = record(tmp_path, "up", camera, takes=1, background=0, pause=0.2, prompt=prompt)
    made = made_at(decoded(path)[1]).tolist()
    assert len(prompted) >= 2 and len(files_in(tmp_path)) == 1
    assert made == [time for time in stage.painted if made[0] <= time <= made[-1]]
    assert made[0] == pytest.approx(prompted[-1], abs=0.7)
    assert made[-1] - made[0] == pytest.approx(2, abs=0.7)
