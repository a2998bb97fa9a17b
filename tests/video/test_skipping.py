"""Frames that are not needed are not decoded, and those that are needed do not change."""

import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import edgevid
from edgevid.video.clip import sample_clip
from edgevid.video.decoder import Decoder
from edgevid.video.file import VideoFile
from edgevid.video.frame import Timeline
from edgevid.video.sampling import Grid, frames_at, segment_centres
from tests.video.tools import ffmpeg, pixels

X264 = "-c:v libx264 -preset veryfast -g 30"
X265 = "-c:v libx265 -preset ultrafast -g 30"
COUNT = 600
# The options, and the most frames that sampling four of COUNT may decode.
KINDS = {
    "pyramid.mp4": (f"{X264} -x264-params b-adapt=0:bframes=3", 150),
    "sixteen_b.mkv": (f"{X264} -x264-params b-adapt=0:bframes=16", 150),
    "open_groups.mp4": (f"{X264} -x264-params b-adapt=0:bframes=3:open-gop=1", 200),
    "no_b.avi": (f"{X264} -bf 0", 200),
    "no_b.mkv": (f"{X264} -bf 0", 200),
    "no_b.ts": (f"{X264} -bf 0", 200),
    "no_b_hevc.mp4": (f"{X265} -x265-params bframes=0:open-gop=0:keyint=30", 250),
    "broadcast.ts": (X264, 150),
    "refresh.mp4": (f"{X264} -bf 0 -intra-refresh 1", 2 * COUNT),
    "uneven.mp4": (f"{X264} -vf 'select=lt(mod(n*n\\,7)\\,3)' -vsync vfr", 250),
    "hevc.mp4": (X265, 200),
    "layers.mp4": (f"{X265} -x265-params temporal-layers=1", 250),
    "vp9.webm": ("-c:v libvpx-vp9 -deadline realtime -cpu-used 8 -g 30", 200),
    "mpeg2.mpg": ("-c:v mpeg2video -bf 2", 2 * COUNT),
    "mjpeg.avi": ("-c:v mjpeg", 7),
}


@pytest.fixture(scope="module", params=KINDS)
def video(request, tmp_path_factory):
    """A file, with every frame's time and pixels from decoding it all."""
    path = tmp_path_factory.mktemp("long") / request.param
    source = f"-f lavfi -i testsrc2=s=64x64:r=30 -frames:v {COUNT}"
    ffmpeg(f"{source} {KINDS[request.param][0]} -threads 1 {{}}", path)
    with VideoFile(path) as file:
        frames = [(frame.time, pixels(frame.picture())) for frame in file]
    assert len(frames) == COUNT
    return path, frames


@pytest.fixture
def decoded(monkeypatch):
    """The number of frames that each packet gave."""
    counts, decode = [], Decoder.decode

    def counting(*arguments):
        counts.append(len(frames := decode(*arguments)))
        return frames

    monkeypatch.setattr(Decoder, "decode", counting)
    return counts


@pytest.mark.parametrize(("spacing", "threads"), [(0.25, 1), (0.11, 3), (7, 1)])
def test_a_stream_gets_the_same_times_and_key_frames(video, decoded, spacing, threads):
    path, frames = video
    grid, times = Grid(spacing, 8 * spacing), []
    with VideoFile(path, threads) as file:
        for index, frame in enumerate(file.frames(Grid(spacing, 8 * spacing).advance)):
            times.append(frame.time)
            if grid.advance(frame.time):
                assert pixels(frame.picture()) == frames[index][1]
    assert times == [time for time, _ in frames]
    if path.name in ("pyramid.mp4", "sixteen_b.mkv", "hevc.mp4", "mjpeg.avi"):
        assert sum(decoded) < 0.75 * COUNT
    if path.name in ("no_b.mkv", "no_b.ts", "no_b_hevc.mp4") and spacing != 0.11:
        assert sum(decoded) <= (0.85 if spacing < 1 else 0.1) * COUNT  # no group is read to its end


@pytest.mark.parametrize("threads", [1, None])
def test_a_long_clip_gives_the_same_frames_from_a_few(video, decoded, threads):
    path, frames = video
    positions = [Fraction(1, 7), Fraction(239, 600), Fraction(5, 8), Fraction(599, 600)]
    sample = sample_clip(path, positions, pixels, threads)
    indices = frames_at([time for time, _ in frames], positions)
    assert [sample.items[place] for place in sample.order] == [frames[i][1] for i in indices]
    assert sample.seconds == pytest.approx(frames[-1][0], abs=0.1)
    assert sum(decoded) <= KINDS[path.name][1]


def test_a_recording_that_starts_between_whole_pictures_is_ordinary(tmp_path, bundle):
    source = "-f lavfi -i testsrc2=s=64x64:r=30:d=12"
    ffmpeg(f"{source} {X264} {{}}", whole := tmp_path / "whole.ts")
    ffmpeg("-i {} -ss 0.4 -c copy -copyinkf {}", whole, cut := tmp_path / "cut.ts")
    with VideoFile(whole) as file:
        expected = [pixels(frame.picture()) for frame in file][30:]
    assert sample_clip(cut, segment_centres(6), pixels).items == expected[27::55]
    assert [p.time for p in edgevid.load(bundle).watch(cut)][::2] == [i / 2 for i in range(22)]


@given(count=st.integers(1, 500), frames=st.integers(1, 64), fps=st.sampled_from([8, 29.97, 240]))
def test_an_even_clip_takes_the_middle_of_each_segment_despite_rounded_times(count, frames, fps):
    times = [round(index / fps, 3) for index in range(count)]
    expected = [(2 * i + 1) * count // (2 * frames) for i in range(frames)]
    assert frames_at(times, segment_centres(frames)) == expected


@given(gaps=st.lists(st.sampled_from([10, 40, 700]), max_size=50), frames=st.integers(1, 20))
def test_an_uneven_clip_takes_the_frame_on_show(gaps, frames):
    starts = np.cumsum([0, 10, 700, *gaps])  # milliseconds
    length = starts[-1] * len(starts) / (len(starts) - 1)
    on_show = np.repeat(np.arange(len(starts)), np.diff([*starts, math.ceil(length) + 2]))
    for i, index in enumerate(frames_at(list(starts / 1000), segment_centres(frames))):
        moment = int((i + 0.5) * length / frames)
        assert on_show[moment] <= index <= on_show[moment + 2]  # allowing for rounded times


@given(st.lists(st.none() | st.integers(-5000, 5000), min_size=1, max_size=40))
@example([-2994, 5000, 0, 0])  # a sum that falls a rounding error short of the next stamp
def test_any_stamps_give_times_that_start_at_zero_and_rise(stamps):
    timeline = Timeline(0.001, 0.04)
    times = [timeline.advance(stamp) for stamp in stamps]
    assert times[0] == 0
    assert (np.diff(times) > 0).all()
    if None not in stamps and (np.diff(stamps) > 0).all():
        assert times == pytest.approx([(stamp - stamps[0]) / 1000 for stamp in stamps])
