"""Saved video: every frame, with what was predicted by then drawn over it."""

import subprocess
import sys

import numpy as np
import pytest

import edgevid
from edgevid import Camera
from edgevid.delivery import AnnotatedVideo, annotated
from edgevid.video.file import VideoFile
from edgevid.video.write import VideoWriter
from tests.delivery.stage import Listener, act, decoded, made_at, quick_model, recording
from tests.events.scripted import FALL, IDLE, scripted_model
from tests.support import moving_frames
from tests.video.tools import encode, ffmpeg, rgb


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    """A scripted video above a margin, so that the scores do not hide it."""
    folder = tmp_path_factory.mktemp("video")
    small = recording(folder / "small.mp4", (IDLE, 3), (FALL, 2), (IDLE, 2.2))
    ffmpeg("-i {} -vf scale=192:256:flags=neighbor -crf 10 -aspect 3:4 {}", small, folder / "a.mp4")
    return folder / "a.mp4"


def has(frames, colour):
    return (np.abs(frames.astype(int) - colour).max(axis=-1) < 25).sum(axis=(-2, -1)) > 100


def test_every_frame_is_saved_and_an_event_shows_while_it_is_open(video, tmp_path):
    outlets = [heard := Listener(), AnnotatedVideo(tmp_path / "out.mp4")]
    list(scripted_model().watch(video, outlets=outlets))
    times, frames = decoded(tmp_path / "out.mp4")
    np.testing.assert_allclose([times, made_at(frames)], [np.arange(72) / 10] * 2, atol=1e-4)
    confirmed, ended = (event.time - 1e-3 for event in heard.events)
    assert has(frames, annotated.ALERT).tolist() == [confirmed < t < ended for t in times]
    assert has(frames, annotated.BAR).tolist() == [t > 1.75 for t in times]
    assert not has(frames, annotated.OUTLINE).any()


def test_each_source_gets_a_file_with_the_seen_part_outlined(video, tmp_path):
    cameras = Camera(video, "a/b", region=(0, 0, 0.25, 1), mirror=True), Camera(video, "c")
    list(scripted_model().watch(cameras, outlets=[AnnotatedVideo(tmp_path / "out.mp4")]))
    assert {path.name for path in tmp_path.iterdir()} == {"out-b.mp4", "out-c.mp4"}
    frames = decoded(tmp_path / "out-b.mp4")[1]
    np.testing.assert_allclose(made_at(frames[:, :, ::-1]), np.arange(72) / 10, atol=1e-4)
    line = np.abs(frames[0, 110].astype(int) - annotated.OUTLINE).max(axis=-1) < 70
    assert line.nonzero()[0].tolist() == [144, 145, 190, 191]


def test_only_an_earlier_annotated_video_is_replaced(video, tmp_path):
    def save(source, path):
        list(scripted_model().watch(source, outlets=[AnnotatedVideo(path)]))

    save(video, out := tmp_path / "out.mp4")
    save(video, out)
    (notes := tmp_path / "notes.mp4").write_text("not a video")
    before = [path.read_bytes() for path in (video, out, notes)]
    for source, path in ((video, video), (out, out), (out, video), (video, notes)):
        with pytest.raises(edgevid.UsageError, match="another name"):
            save(source, path)
    assert [path.read_bytes() for path in (video, out, notes)] == before
    with pytest.raises(edgevid.UsageError, match=r"in \.mp4"):
        AnnotatedVideo("out.gif")


def test_a_cameras_file_is_whole_after_a_close_and_outlasts_the_next_run(stage, video, tmp_path):
    with quick_model().watch(stage.url, outlets=[AnnotatedVideo(tmp_path / "a.mp4")]) as watch:
        event = act(watch, stage, FALL)
    list(scripted_model().watch(video, outlets=[AnnotatedVideo(tmp_path / "a.mp4")]))
    assert len(decoded(tmp_path / "a-2.mp4")[0]) == 72
    with VideoFile(tmp_path / "a.mp4") as saved:
        assert max(frame.time for frame in saved) == pytest.approx(event.time, abs=0.3)


def test_a_killed_process_leaves_a_file_that_plays(video, tmp_path):
    program = """
import os, sys
from edgevid.video.file import VideoFile
from edgevid.video.write import VideoWriter
writer = VideoWriter(sys.argv[2], survives=True)
for frame in VideoFile(sys.argv[1]):
    writer.write(frame.picture(), frame.time)
os._exit(0)
"""
    subprocess.run([sys.executable, "-c", program, video, tmp_path / "a.mp4"], check=True)
    assert len(decoded(tmp_path / "a.mp4")[0]) >= 50


@pytest.mark.parametrize(
    "options",
    [
        "-pix_fmt yuv420p -vf scale=out_color_matrix=bt709 -colorspace bt709",
        "-pix_fmt yuv444p -vf scale=out_color_matrix=bt2020 -colorspace bt2020nc",
        "-c:v mjpeg -q 2 -pix_fmt yuvj422p",
        "-c:v ffv1 -pix_fmt bgr0 -vf crop=159:89",
        "-pix_fmt yuv420p -vf setsar=2",
    ],
)
def test_saving_keeps_colours_and_shape(tmp_path, options):
    source = encode(moving_frames(3), tmp_path / "a.mkv", options)
    with VideoFile(source) as video, VideoWriter(tmp_path / "b.mp4") as writer:
        for frame in video:
            writer.write(picture := frame.picture(), frame.time)
    saved = decoded(tmp_path / "b.mp4")[1][-1]
    assert saved.shape == (90, 320 if "setsar" in options else 160, 3)
    with VideoFile(tmp_path / "b.mp4") as video:
        *_, again = (frame.picture() for frame in video)
    assert np.abs(rgb(again, (9, 16)) - rgb(picture, (9, 16))).mean() < 1.2
