"""Files that are missing, damaged or too large: a result or one clear message, never silence."""

import os
import struct
import subprocess
import sys
import zlib

import av
import numpy as np
import pytest

import edgevid
from edgevid.video.decoder import ANY_TAGS
from edgevid.video.file import VideoFile
from tests.support import assert_refused, json_lines, moving_frames, run_cli
from tests.video import fuzz
from tests.video.tools import encode, ffmpeg

H264 = "-c:v libx264 -preset veryfast -pix_fmt yuv420p -g 10"
# The options, and whether the file says how long it is.
KINDS = {
    "index_first.mp4": (f"{H264} -movflags faststart", True),
    "index_last.mov": (H264, True),
    "hevc.mp4": ("-c:v libx265 -preset ultrafast -pix_fmt yuv420p -movflags faststart", True),
    "h264.mkv": (H264, True),
    "vp9.webm": ("-c:v libvpx-vp9 -deadline realtime -pix_fmt yuv420p", True),
    "mjpeg.avi": ("-c:v mjpeg", True),
    "mpeg4.avi": ("-c:v mpeg4 -bf 2", True),
    "h264.ts": (H264, False),
    "raw.h264": (H264, False),
    "palette.gif": ("", False),
}


@pytest.fixture(scope="module")
def model(bundle):
    return edgevid.load(bundle, "cpu", threads=1)


def damage(data, how, rng):
    data, start = bytearray(data), int(rng.integers(1, len(data)))
    if how == "cut":
        return data[:start]
    if how == "flipped":
        for place in rng.integers(0, len(data), 6):
            data[place] ^= 1 << int(rng.integers(8))
    elif how == "header":
        for place in rng.integers(0, 900, 3):
            data[place] = int(rng.choice([0, 0x7F, 0xFF]))
    else:
        size = len(data[start : start + int(rng.integers(16, 600))])
        data[start : start + size] = rng.bytes(size) if how == "noise" else bytes(size)
    return data


def ffmpeg_flags(path):
    """Whether PyAV, used plainly, marks anything in the file as damaged."""
    try:
        with av.open(path, **ANY_TAGS) as container:
            container.streams.video[0].codec_context.thread_count = 1
            for packet in container.demux(video=0):
                if packet.is_corrupt or any(frame.is_corrupt for frame in packet.decode()):
                    return True
    except (av.FFmpegError, IndexError, AttributeError):
        return True
    return False


@pytest.mark.slow
def test_damaged_videos_and_bundles_give_a_result_or_a_clear_error(model, bundle, clip, tmp_path):
    rng = np.random.default_rng(int(os.environ.get("EDGEVID_FUZZ_SEED", 0)))
    frames, cases = moving_frames(30), {}
    originals = [encode(frames, tmp_path / name, options) for name, (options, _) in KINDS.items()]
    for original in [*originals, bundle, bundle]:
        for how in ["cut", "cut", "flipped", "header", "noise", "zeros"] * 4:
            path = tmp_path / f"{len(cases)}-{how}-{original.name}"
            path.write_bytes(damage(original.read_bytes(), how, rng))
            cases[str(path)] = original, how
    command = [sys.executable, fuzz.__file__, bundle, clip, *cases]
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    *outcomes, last = json_lines(result)

    assert not result.stderr
    assert last["peak_mb"] < 400
    assert len({outcome["path"] for outcome in outcomes}) == len(cases) >= 200
    for outcome in outcomes:
        original, how = cases[path := outcome["path"]]
        if "error" in outcome:
            assert path in outcome["error"]
        elif original == bundle:
            np.testing.assert_allclose(outcome["logits"], model.predict(clip).logits, atol=1e-5)
        else:
            assert not (how == "cut" and KINDS[original.name][1]), outcome
            assert outcome["warned"] or not ffmpeg_flags(path), outcome
    assert {"error" in outcome for outcome in outcomes} == {True, False}


@pytest.mark.parametrize("command", ["predict", "run"])
@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "does not exist"),
        (b"", "is empty"),
        ("half", "cut short"),
        (b"Minutes of the meeting.\n" * 200, "not a video"),
    ],
)
def test_a_bad_file_gets_one_message(bundle, clip, tmp_path, command, content, words):
    path = tmp_path / "bad.mp4"
    if content is not None:
        path.write_bytes(clip.read_bytes()[:2000] if content == "half" else content)
    assert_refused(run_cli(command, bundle, path), path, words)


def test_other_things_that_are_not_videos(model, tmp_path):
    (tmp_path / "notes.txt").write_text("Minutes of the meeting.\n" * 200)
    (tmp_path / "folder").mkdir()
    os.mkfifo(tmp_path / "pipe")
    cover = "-f lavfi -i sine=d=1 -f lavfi -i color=d=0.04 -c:v png -disposition:v attached_pic"
    ffmpeg(f"{cover} {{}}", tmp_path / "song.m4a")
    for name, words in {
        "notes.txt": "no video stream",
        "song.m4a": "no video stream",
        "folder": "no pictures",
        "pipe": "not a regular file",
        "x" * 300: "too long",
    }.items():
        with pytest.raises(edgevid.VideoError, match=words):
            model.predict(tmp_path / name)


def test_a_stream_reads_on_past_damage_and_then_reports_it(model, tmp_path, caplog):
    path = encode(moving_frames(60), tmp_path / "a.mp4", f"{H264} -bf 0")
    with av.open(path) as container:
        packet = list(container.demux())[12]
    data = bytearray(path.read_bytes())
    data[packet.pos : packet.pos + 4] = b"\xff" * 4
    path.write_bytes(data)
    times = []
    with pytest.raises(edgevid.VideoError, match=r"damaged.* 1\.1 s"):
        times.extend(prediction.time for prediction in model.watch(path))
    assert times[-1] == 5.8
    assert "damaged at 1.1 s" in caplog.text


def test_an_end_before_the_stated_duration_is_reported(model, tmp_path):
    path = encode(moving_frames(40), tmp_path / "a.flv", f"{H264} -bf 0")
    with av.open(path) as container:
        boundary = list(container.demux())[20].pos  # so that no packet is torn
    path.write_bytes(path.read_bytes()[:boundary])
    with pytest.raises(edgevid.VideoError, match=r"ends at 2\.0 s of 4\.0 s"):
        model.predict(path)


def test_a_picture_past_the_limit_is_refused_on_opening(tmp_path):
    def chunk(kind, body):
        return (
            struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        )

    header = chunk(b"IHDR", struct.pack(">2I5B", 16000, 16000, 1, 0, 0, 0, 0))
    body = chunk(b"IDAT", zlib.compress(bytes(16000 * 2001))) + chunk(b"IEND", b"")
    (tmp_path / "huge.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + body)
    for name in ("wide.mp4", "wide.ts"):
        ffmpeg(f"-f lavfi -i color=s=8200x16:d=1 {H264} {{}}", tmp_path / name)
    for name in ("huge.png", "wide.mp4", "wide.ts"):
        with (
            pytest.raises(edgevid.VideoError, match="8192 pixels a side"),
            VideoFile(tmp_path / name) as video,
        ):
            next(iter(video))
    ffmpeg(f"-f lavfi -i color=s=8192x16:d=0.1 {H264} {{}}", tmp_path / "8k.mp4")
    with VideoFile(tmp_path / "8k.mp4") as video:
        assert next(iter(video)).picture().width == 8192
