"""Files from phones, screen recorders and cameras, against what ffprobe says of them."""

import json

import numpy as np
import pytest

import edgevid
from edgevid.video.clip import sample_clip
from edgevid.video.file import VideoFile
from edgevid.video.sampling import frames_at, segment_centres
from tests.video.tools import ffmpeg, rgb

SMALL = (24, 32)


@pytest.fixture
def corpus(shared):
    folder = shared / "data" / "containers"
    expected = json.loads((folder / "expected.json").read_text())
    assert {path.name for path in folder.iterdir()} == {*expected, "expected.json"}
    return {folder / name: facts for name, facts in expected.items()}


@pytest.mark.slow
def test_every_file_gives_its_frames_size_and_times_or_its_refusal(corpus, caplog):
    for path, facts in corpus.items():
        if "refuse" in facts:
            with pytest.raises(edgevid.VideoError, match=facts["refuse"]):
                VideoFile(path)
            continue
        times, small = [], []
        with VideoFile(path) as video:
            for frame in video:
                times.append(frame.time)
                small.append(rgb(picture := frame.picture(), SMALL))
        assert len(times) == facts["frames"], path
        assert times[0] == 0 and (np.diff(times) > 0).all(), path
        assert times[-1] == pytest.approx(facts["last_s"] - facts["first_s"], abs=2e-6), path
        shown = round(picture.width * picture.pixel_aspect), picture.height
        assert shown == (facts["width"], facts["height"]), path

        sample = sample_clip(path, segment_centres(8), lambda p: rgb(p, SMALL), threads=None)
        expected = [small[index] for index in frames_at(times, segment_centres(8))]
        np.testing.assert_array_equal([sample.items[i] for i in sample.order], expected, str(path))
    assert not caplog.records


@pytest.mark.slow
def test_every_first_frame_has_the_colours_and_orientation_that_ffmpeg_shows(corpus):
    for path in (path for path, facts in corpus.items() if "refuse" not in facts):
        with VideoFile(path) as video:
            actual = rgb(next(iter(video)).picture(), SMALL)
        scale = "format=rgb24,scale=32:24:flags=bilinear+full_chroma_inp+full_chroma_int"
        data = ffmpeg(
            f"-i {{}} -frames:v 1 -sws_flags +accurate_rnd -vf {scale} -f rawvideo -", path
        )
        expected = np.frombuffer(data, np.uint8).reshape(*SMALL, 3)
        # Two resamplers differ a little at edges.
        assert np.abs(actual - expected).mean() < 2.5, path
