"""Clips of events, and the cap that deletes only its own."""

import itertools
import os
import shutil
import time
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgevid import Camera
from edgevid.datasets import read_dataset
from edgevid.delivery import AnnotatedVideo, Clips, DeliveryError, Page, clips
from edgevid.delivery.saving import folder_name, slug
from edgevid.delivery.shelf import Shelf
from edgevid.video.file import VideoFile
from tests.delivery.stage import Listener, act, decoded, made_at, paint, quick_model, recording
from tests.events.scripted import FALL, IDLE, WAVE, scripted_model
from tests.live import probe, rig

ACTS = (IDLE, 4), (FALL, 2), (WAVE, 2), (IDLE, 3), (FALL, 5)


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    return recording(tmp_path_factory.mktemp("video") / "hall.mp4", *ACTS)


def clips_in(folder):
    return sorted((p for p in folder.rglob("*") if p.is_file()), key=lambda path: path.name)


@pytest.mark.parametrize(("lead_in", "seconds"), [(None, 1), (3.5, 3.5)])
def test_each_event_is_saved_with_its_lead_in_where_train_reads(video, tmp_path, lead_in, seconds):
    outlets = [heard := Listener(), Clips(tmp_path, lead_in=lead_in)]
    list(scripted_model().watch(Camera(video, "hall"), outlets=outlets))
    ended = [event for event in heard.events if event.end is not None]
    assert [event.label for event in ended] == ["fall", "wave", "fall"]
    every = np.arange(160) / 10
    for event, path in zip(ended, clips_in(tmp_path), strict=True):
        assert path.parent == tmp_path / event.label / "hall" and event.id in path.name
        expected = every[(every >= event.start - seconds) & (every <= event.time + 1e-6)]
        np.testing.assert_allclose(made_at(decoded(path)[1]), expected, atol=1e-6)
    assert {(c.labels, c.scene) for c in read_dataset(tmp_path).train} == {
        (("fall",), "hall"),
        (("wave",), "hall"),
    }
    before = [(path, path.stat().st_mtime_ns) for path in clips_in(tmp_path)]
    list(scripted_model().watch(Camera(video, "hall"), outlets=[Clips(tmp_path, lead_in=lead_in)]))
    assert [(path, path.stat().st_mtime_ns) for path in clips_in(tmp_path)] == before


def test_a_long_event_is_saved_in_parts_with_no_frame_lost(video, tmp_path, monkeypatch):
    monkeypatch.setattr(clips, "PART_S", 1.95)
    list(scripted_model().watch(video, outlets=[Clips(tmp_path)]))
    last = clips_in(tmp_path)[-1].name.partition("_part")[0]
    parts = [made_at(decoded(p)[1]) for p in clips_in(tmp_path) if p.name.startswith(last)]
    assert len(parts) == 4 and max(map(len, parts)) == 20
    np.testing.assert_allclose(np.diff(np.concatenate(parts)), 0.1, atol=1e-6)


def test_many_overlapping_clips_read_a_file_only_twice(tmp_path, monkeypatch):
    video = recording(tmp_path / "a.ts", (IDLE, 3), *[(FALL, 1.5), (WAVE, 1.5)] * 8)
    opened, start = [], VideoFile.__init__
    monkeypatch.setattr(VideoFile, "__init__", lambda *a, **k: opened.append(start(*a, **k)))
    list(scripted_model().watch(video, outlets=[Clips(tmp_path / "clips")]))
    assert len(clips_in(tmp_path / "clips")) == 16
    assert len(opened) <= 1 + 3


def test_saving_and_serving_do_not_change_what_the_model_is_given(video, tmp_path):
    def given_to_model(outlets):
        model, pictures = scripted_model(), []
        step = model.engine.step
        model.engine.step = lambda batch: pictures.extend(w.inputs[0] for w in batch) or step(batch)
        list(model.watch(Camera(video, region=(0, 0, 0.5, 1)), outlets=outlets))
        return [[plane.tobytes() for plane in picture.planes] for picture in pictures]

    outlets = [Clips(tmp_path), AnnotatedVideo(tmp_path / "out.mp4"), Page(0)]
    assert given_to_model(outlets) == given_to_model([])


def test_a_camera_is_saved_frame_for_frame_even_if_closed_mid_event(stage, tmp_path):
    with quick_model().watch(stage.url, outlets=[Clips(tmp_path, lead_in=1)]) as watch:
        next(p for p in watch if p.time > 1.5)
        began = probe.now()
        act(watch, stage, FALL)
    (path,) = clips_in(tmp_path)
    made = made_at(decoded(path)[1]).tolist()
    assert made == [time for time in stage.painted if made[0] <= time <= made[-1]]
    assert made[0] < began - 0.3 and began < made[-1]
    assert "Zq9" not in str(path) and path.parts[-3] == "fall"


@pytest.mark.parametrize("kind", ["libx264", "libx265"])
def test_rtsp_is_decoded_from_the_whole_picture_before_the_lead_in(server, tmp_path, kind):
    camera = SimpleNamespace(row=IDLE)
    with rig.Publisher(server, "a", kind, paint=lambda: paint(camera.row, probe.now())):
        outlets = [Clips(tmp_path / "clips", lead_in=1)]
        with quick_model().watch(server.url("a"), outlets=outlets) as watch:
            next(p for p in watch if p.time > 1.5 and p.ready and p.label == "idle")
            act(watch, camera, WAVE)
            act(watch, camera, IDLE)
    frames = decoded(clips_in(tmp_path / "clips" / "wave")[-1])[1]
    rows = np.round((frames[:, 8, 8, 0] - 30.0) / 50).tolist()
    assert [row for row, _ in itertools.groupby(rows)][-3:] == [IDLE, WAVE, IDLE]
    assert (np.diff(made_at(frames)) >= 0).all()


def test_a_clip_that_cannot_be_written_is_reported_and_stops_nothing(video, tmp_path):
    (tmp_path / "wave").write_text("in the way")
    outlets = [heard := Listener(), Clips(tmp_path)]
    with pytest.raises(DeliveryError, match="1 of the clips"):
        list(scripted_model().watch(video, outlets=outlets))
    assert len(heard.events) == 6 and len(clips_in(tmp_path)) == 3
    with pytest.raises(DeliveryError, match="Cannot write"):
        scripted_model().watch(video, outlets=[Clips(tmp_path / "wave" / "below")])


def shelve(shelf, stem, size=100, label="fall", _order=itertools.count()):  # noqa: B008
    (scratch := shelf.folder / ".scratch").write_bytes(b"x" * size)
    os.utime(scratch, (when := next(_order), when))
    return shelf.add(scratch, label, "door", stem)


def test_the_cap_deletes_its_oldest_across_restarts_and_nothing_of_the_users(tmp_path):
    shelf = Shelf(tmp_path / "clips", 1000)
    moved, renamed, edited, copied, linked, *rest = (shelve(shelf, f"a{n}") for n in range(8))
    lonely = shelve(shelf, "b", label="wave")
    (refiled := tmp_path / "clips/background/door").mkdir(parents=True)
    edited.write_bytes(b"trimmed")
    outside = linked.rename(tmp_path / "outside.mp4")
    linked.symlink_to(outside)
    (own := moved.with_name("mine_0123456789.mp4")).write_bytes(b"x" * 5000)
    theirs = {
        moved.rename(refiled / moved.name),
        renamed.rename(renamed.with_name(f"good {renamed.name}")),
        shutil.copy2(copied, refiled / copied.name),
        *(edited, linked, own),
    }
    added = []
    for index in range(30):
        shelf = Shelf(tmp_path / "clips", 1000) if index % 7 == 3 else shelf
        added.append(shelve(shelf, f"c{index}"))
        ours = set(clips_in(tmp_path / "clips")) - theirs
        assert min(5 + index + 1, 9) <= len(ours) <= 10
    assert all(path.exists() for path in theirs) and outside.exists()
    assert ours == set(added[-len(ours) :])
    assert not lonely.parents[1].exists() and not rest[0].exists()


def test_clips_moved_to_the_training_data_are_safe_from_a_cap_on_that_folder(tmp_path):
    shelve(Shelf(tmp_path / "clips", 1000), "a", 900)
    (kept,) = clips_in((tmp_path / "clips").rename(tmp_path / "data"))
    shelve(Shelf(tmp_path / "data", 1000), "b", 900)
    assert kept.exists()


def test_a_clip_above_the_cap_deletes_nothing(tmp_path):
    small = shelve(shelf := Shelf(tmp_path, 1000), "a")
    with pytest.raises(DeliveryError, match="is above the cap"):
        shelve(shelf, "b", 1001)
    assert small.exists()


def test_only_what_a_dead_process_left_half_written_is_cleared(tmp_path):
    for name, age in {".edgevid-1.partial": 7200, ".edgevid-2.partial": 5, ".x": 7200}.items():
        (tmp_path / name).touch()
        os.utime(tmp_path / name, (time.time() - age,) * 2)
    Shelf(tmp_path, 1000)
    assert {path.name for path in tmp_path.iterdir()} == {".edgevid-2.partial", ".x"}


@given(st.text(st.characters(), max_size=400) | st.sampled_from(["..", "../x", "/", "\udcff"]))
def test_any_label_or_source_names_one_visible_folder(text):
    for name in (folder_name(text), slug(text)):
        assert name and name[0] != "." and "/" not in name and name.isprintable()
        assert len(name.encode()) <= 255
