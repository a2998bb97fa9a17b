"""Frames from a span of a long file."""

from fractions import Fraction

import numpy as np
import pytest

import edgevid
from edgevid.video.clip import Excerpt, Span, clip_identity, clip_seconds, sample_clip
from edgevid.video.decoder import Decoder
from edgevid.video.file import VideoFile
from edgevid.video.sampling import segment_centres
from tests.support import moving_frames
from tests.video.tools import X264, encode, ffmpeg, pixels

FORMS = {"long.mp4": X264, "long.ts": X264, "long.mkv": X264, "long.avi": X264, "long.h264": X264}


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    """A minute at 10 frames a second, with a whole picture every two seconds."""
    folder, frames = tmp_path_factory.mktemp("spans"), moving_frames(600, 32, 48)
    return {name: encode(frames, folder / name, f"{form} -g 20") for name, form in FORMS.items()}


@pytest.mark.parametrize("name", FORMS)
def test_a_span_gives_the_frames_that_decoding_everything_gives(recordings, name):
    with VideoFile(path := recordings[name]) as video:
        every = [pixels(frame.picture()) for frame in video]
    assert clip_seconds(path) == pytest.approx(60, abs=0.21)
    for span, expected in [
        (Span(41, 45), [415, 425, 435, 445]),
        (Span(0, 0.2), [0, 0, 1, 1]),
        (Span(56, 90), [565, 575, 585, 595]),  # cut to the recording's end
    ]:
        sample = sample_clip(Excerpt(path, span=span), segment_centres(4), pixels)
        found = [every.index(sample.items[i]) for i in sample.order]
        np.testing.assert_allclose(found, expected, atol=2 * name.endswith("avi"))
        assert sample.seconds == pytest.approx(min(span.end, 60) - span.start, abs=0.21)
    around = sample_clip(Excerpt(path, span=Span(1, 3)), [Fraction(-1), Fraction(3, 2)], pixels)
    np.testing.assert_allclose([*map(every.index, around.items)], [0, 40], atol=2 * ("avi" in name))


def test_a_span_decodes_little_and_the_file_is_listed_once(recordings, monkeypatch):
    path, calls = recordings["long.mp4"], []
    sample_clip(Excerpt(path, span=Span(1, 2)), segment_centres(2), pixels)
    decode = Decoder.decode
    monkeypatch.setattr(Decoder, "decode", lambda *given: calls.append(1) or decode(*given))
    monkeypatch.setattr(VideoFile, "packets", None)
    assert len(sample_clip(Excerpt(path, span=Span(50, 52)), segment_centres(8), pixels).items) == 8
    assert len(calls) < 50


def test_a_span_of_a_folder_follows_its_rate(recordings, tmp_path):
    ffmpeg("-i {} -frames:v 24 {}", recordings["long.mp4"], tmp_path / "%d.png")
    sample = sample_clip(Excerpt(tmp_path, span=Span(1, 2), fps=12), segment_centres(2), pixels)
    expected = [
        sample_clip(tmp_path / f"{n}.png", [Fraction(0)], pixels).items[0] for n in (16, 22)
    ]
    assert (sample.items, sample.seconds) == (expected, pytest.approx(1))


def test_a_span_outside_the_file_is_refused(recordings):
    with pytest.raises(edgevid.VideoError, match=r"long.mp4 from 70 to 72 s: it lasts 60.0 s"):
        sample_clip(Excerpt(recordings["long.mp4"], span=Span(70, 72)), segment_centres(2), pixels)
    with pytest.raises(edgevid.UsageError, match="end later"):
        Excerpt(recordings["long.mp4"], span=Span(3, 3))


def test_spans_of_one_file_have_identities_of_their_own(recordings):
    spans = [None, Span(0, 2), Span(0, 3)]
    assert len({str(clip_identity(Excerpt(recordings["long.mp4"], span=s))) for s in spans}) == 3
