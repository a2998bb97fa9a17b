"""One clip, saved in each way that people have them, is the same clip."""

import itertools
import shutil

import numpy as np
import pytest

import edgevid
from edgevid.datasets import read_dataset
from edgevid.datasets.synthetic import crossing, draw_scene
from edgevid.video.clip import clip_identity, sample_clip
from edgevid.video.folder import frame_names
from edgevid.video.sampling import segment_centres
from tests.support import json_lines, run_cli
from tests.video.tools import X264, encode, ffmpeg, rgb, set_matrix

_rng = np.random.default_rng(3)
# Strong colours, in which a wrong matrix shows, and a patch that is elsewhere in every frame.
_scene = (draw_scene(_rng, 96, 160) * (1, 0.35, 0.7)).astype(np.uint8)
FRAMES = np.stack([*crossing(_scene, "right", _rng, 24)])
SMALL = (24, 40)
TAGS_709 = "-colorspace bt709 -color_primaries bt709 -color_trc bt709"
ENCODINGS = {
    "plain.mp4": X264,
    "Vidéo d'été 100%d.MOV": f"{X264} -f mov",
    "offset.ts": f"{X264} -output_ts_offset 3600",
    "offset.mkv": f"{X264} -output_ts_offset 12.3",
    "offset.mp4": f"{X264} -output_ts_offset 12.3",
    "fragments.mp4": f"{X264} -g 5 -movflags frag_keyframe+empty_moov",
    "no_length.mkv": f"{X264} -live 1",
    "b_frames.avi": X264,
    "mpeg4.avi": "-c:v mpeg4 -q:v 1 -bf 2",
    "mjpeg.avi": "-c:v mjpeg -q:v 1",
    "plain.flv": X264,
    "ten_bit.mkv": f"{X264} -pix_fmt yuv420p10le",
    "ten_bit_709.mp4": f"{X264} -vf scale=out_color_matrix=bt709 {TAGS_709} -pix_fmt yuv420p10le",
    "ten_bit_full.mp4": f"{X264} -vf scale=out_range=pc -color_range pc -pix_fmt yuv420p10le",
    "packed.avi": "-c:v rawvideo -pix_fmt yuyv422",
    "hevc.mp4": "-c:v libx265 -preset ultrafast -crf 8 -pix_fmt yuv420p",
    "vp9.webm": "-c:v libvpx-vp9 -deadline realtime -crf 4 -b:v 0 -pix_fmt yuv420p",
    "full_range.mp4": f"{X264} -pix_fmt yuvj420p",
    "full_range.webm": "-c:v libvpx-vp9 -lossless 1 -vf scale=out_range=pc -color_range pc "
    "-pix_fmt yuv420p -deadline realtime",
    "bt709.mp4": f"{X264} -vf scale=out_color_matrix=bt709 {TAGS_709}",
    "wide_pixels.mp4": f"{X264} -vf scale=80:96,setsar=2",
    "odd.mp4": f"{X264} -vf scale=161:97 -pix_fmt yuv444p",
    "odd.mkv": "-c:v ffv1 -vf scale=161:97 -pix_fmt yuv420p",
    "palette.gif": "-vf split[a][b];[a]palettegen[p];[b][p]paletteuse=dither=none",
    "raw.h264": X264,
    "raw.hevc": "-c:v libx265 -preset ultrafast -crf 8 -pix_fmt yuv420p",
    "raw.mjpeg": "-c:v mjpeg -q:v 1",
}
RAW_FPS = {"raw.mjpeg", "frames"}  # these state no rate at all


def turned(folder):
    return set_matrix(encode(np.rot90(FRAMES, 1, (1, 2)), folder / "a.mp4"), 0, 1, -1, 0)


def mirrored(folder):
    return set_matrix(encode(FRAMES[:, :, ::-1], folder / "a.mp4"), -1, 0, 0, 1)


def variable_rate(folder):
    """The first half has each frame three times over, in the same time."""
    frames = np.concatenate([FRAMES[:12].repeat(3, axis=0), FRAMES[12:]])
    stamps = "settb=1/3000,setpts='if(lt(N,36),N*100,(N-24)*300)'"
    options = f'{X264} -vf "{stamps}" -vsync passthrough -enc_time_base 1/3000'
    return encode(frames, folder / "a.mp4", options, fps=30)


def edit_list(folder):
    """Five other frames come first, hidden by the cut."""
    whole = encode(
        np.concatenate([255 - FRAMES[:5], FRAMES]), folder / "whole.mp4", X264 + " -sc_threshold 0"
    )
    ffmpeg("-ss 0.5 -i {} -c copy {}", whole, folder / "a.mp4")
    return folder / "a.mp4"


def resized_midway(folder):
    """Two recordings joined: the size changes, and the timestamps start again."""
    first = encode(FRAMES[:14], folder / "1.ts").read_bytes()
    second = encode(
        FRAMES[14:],
        folder / "2.ts",
        f"{X264} -vf scale=320:192",
    ).read_bytes()
    (folder / "a.ts").write_bytes(first + second)
    return folder / "a.ts"


def with_count(folder, count):
    data = bytearray(encode(FRAMES, folder / "a.avi", "-c:v mjpeg -q:v 1").read_bytes())
    for start in (data.index(b"avih") + 24, data.index(b"strh") + 40):
        data[start : start + 4] = count.to_bytes(4, "little")
    (folder / "a.avi").write_bytes(data)
    return folder / "a.avi"


def no_count(folder):
    return with_count(folder, 0)


def count_too_low(folder):
    return with_count(folder, 7)


def count_too_high(folder):
    return with_count(folder, 500)


def longer_sound(folder):
    plain = encode(FRAMES, folder / "plain.mp4")
    ffmpeg("-i {} -f lavfi -i sine=d=5 -c:v copy -c:a mp2 {}", plain, folder / "a.mkv")
    return folder / "a.mkv"


def frames(folder):
    """1.JPG to 24.JPG, among what a Mac leaves."""
    (clip := folder / "clip 1").mkdir()
    encode(FRAMES, clip / "%d.JPG", "-q:v 1 -f image2 -c:v mjpeg")
    for name in (".DS_Store", "._1.JPG", "notes.txt"):
        (clip / name).write_bytes(b"\0\5\26\7")
    return clip


MAKERS = [turned, mirrored, variable_rate, edit_list, resized_midway, longer_sound, frames]
MAKERS += [no_count, count_too_low, count_too_high]
WAYS = {maker.__name__: maker for maker in MAKERS} | {
    name: lambda folder, name=name: encode(FRAMES, folder / name, ENCODINGS[name])
    for name in ENCODINGS
}


@pytest.fixture(scope="module")
def model(bundle):
    return edgevid.load(bundle, "cpu", threads=1)


def assert_same_clip(model, path, originals, fps=None):
    picture = model.engine.picture
    sample = sample_clip(path, segment_centres(8), lambda p: rgb(p, SMALL))
    expected = [rgb(picture(frame, "rgb"), SMALL) for frame in originals]
    errors = np.abs(np.array(sample.items)[:, None] - expected).mean(axis=(2, 3, 4))
    assert errors.argmin(axis=1).tolist() == list(range(1, 24, 3))
    assert errors.min(axis=1).mean() < 1.6  # the other matrix or range is 6 levels out
    actual, wanted = model.predict(path), model.predict(originals, "rgb")
    assert actual.label == wanted.label
    np.testing.assert_allclose(actual.scores, wanted.scores, atol=0.03)

    stream = model.stream("rgb")
    pushed = [p for i, frame in enumerate(originals) if (p := stream.push(frame, time=i / 10))]
    watched = list(model.watch(edgevid.Camera(path, fps=fps)))
    assert len(watched) == len(pushed)
    return watched, pushed


@pytest.mark.parametrize("way", WAYS)
def test_a_clip_saved_again_gives_the_same_frames_label_and_scores(model, tmp_path, way):
    path = WAYS[way](tmp_path)
    watched, pushed = assert_same_clip(model, path, FRAMES, 10 if way in RAW_FPS else None)
    if way != "variable_rate":  # whose extra frames reach the grid points sooner
        assert [p.time for p in watched] == pytest.approx([p.time for p in pushed], abs=1e-3)
        np.testing.assert_allclose(watched[-1].scores, pushed[-1].scores, atol=0.03)


@pytest.mark.parametrize(
    ("name", "options"),
    [("a.mkv", "-c:v ffv1"), ("a.mp4", "-c:v libx264 -crf 10"), ("a.mp4", "-c:v libx265 -crf 8")],
)
def test_grey_video_is_three_equal_channels(model, tmp_path, name, options):
    grey = FRAMES[..., :1].repeat(3, axis=3)
    assert_same_clip(model, encode(grey, tmp_path / name, f"{options} -pix_fmt gray"), grey)


@pytest.mark.parametrize(("swap", "x", "y"), list(itertools.product([0, 1], [1, -1], [1, -1])))
def test_all_eight_orientations_are_shown_as_ffmpeg_shows_them(tmp_path, swap, x, y):
    path = encode(FRAMES[:1], tmp_path / "a.mp4")
    set_matrix(path, *((0, x, y, 0) if swap else (x, 0, 0, y)))
    (picture,) = sample_clip(path, segment_centres(1), lambda p: p).items
    shown = ffmpeg("-i {} -vf extractplanes=y -f rawvideo -", path)
    assert picture.planes[0].shape == ((160, 96) if swap else (96, 160))
    assert picture.planes[0].tobytes() == shown


def test_frames_are_in_natural_order():
    names = ["img_2.jpg", "IMG_10.JPG", "img_100.png"]
    assert frame_names([*reversed(names), "._img_1.jpg", "Thumbs.db"]) == names
    assert frame_names(["1.5.png", "10.0.png", "1.25.png"]) == ["1.25.png", "1.5.png", "10.0.png"]


def test_a_folder_of_frames_is_a_clip_and_a_folder_of_clips_is_a_scene(tmp_path):
    files = [
        "wave/a.MP4", "wave/._a.MP4", "wave/.DS_Store", "wave/b/1.jpg", "wave/b/2.jpg",
        "wave/hall/c.mov", "wave/hall/c.jpg", "wave/hall/d/1.png", "wave/yard/e/1.png",
        "train/f/1.jpg", "train/f/n_frames",
    ]  # fmt: skip
    for name in files:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    clips = [(clip.path.name, clip.label, clip.scene) for clip in read_dataset(tmp_path).train]
    assert clips == [
        ("f", "train", None),
        ("a.MP4", "wave", None),
        ("b", "wave", None),
        ("c.mov", "wave", "hall"),
        ("d", "wave", "hall"),
        ("e", "wave", "yard"),
    ]


def test_a_folders_identity_changes_with_any_of_its_frames(tmp_path):
    before = clip_identity(clip := frames(tmp_path))
    shutil.copyfile(clip / "1.JPG", clip / "9.JPG")
    assert clip_identity(clip) != before


def test_the_commands_take_a_folder_named_like_a_camera(model, bundle, tmp_path):
    clip = frames(tmp_path).rename(tmp_path / "12")
    (line,) = json_lines(run_cli("predict", bundle, "12", "--json", cwd=tmp_path))
    np.testing.assert_allclose(line["logits"], model.predict(clip).logits, atol=1e-4)
    lines = json_lines(run_cli("run", bundle, "12", "--fps", "4", "--json", cwd=tmp_path))
    assert [(line["source"], line["time"]) for line in lines] == [("12", i / 4) for i in range(24)]
