"""Hardware decoding under the real PyAV, against software decoding of the same packets."""

import contextlib
import gc
import socket
import threading
import time

import numpy as np
import pytest

import edgevid
from edgevid.runtime.decoders import create_decoder_selector
from edgevid.runtime.feeds import FileFeed
from edgevid.runtime.frame_sampler import FrameSampler
from edgevid.video.device_image import DeviceImage
from edgevid.video.draw import thumbnail
from edgevid.video.sampling import Grid
from tests.gpu import standins
from tests.gpu.simulator import UNKNOWN
from tests.support import assert_close, moving_frames

av = pytest.importorskip("av")
pytestmark = pytest.mark.device
SIZE = 152, 176  # above NVDEC's minimum for H.265, with a height that the codec crops
ENCODINGS = {
    "h264": {},
    "h264 with B-frames": {"options": {"bf": "2", "b_strategy": "0"}},
    "h265": {"codec": "libx265"},
    "h265 in 10 bits": {"codec": "libx265", "pixel_format": "yuv420p10le"},
    "full range": {"pixel_format": "yuvj420p"},
    "rotated": {"rotation": 90},
}


@pytest.fixture
def model(driver, nvdec, tiny, monkeypatch):
    if driver:
        standins.patch_torch(monkeypatch, driver)
    with edgevid.load(tiny().checkpoint, "cuda") as model:
        yield model


@pytest.fixture
def encode_video(tmp_path, nvdec):
    def encode(
        name="video.mp4",
        frame_count=12,
        fps=1,
        size=SIZE,
        codec="libx264",
        pixel_format="yuv420p",
        options=None,
        rotation=0,
        gain=1.0,
    ):
        rng, path = np.random.default_rng(len(name)), tmp_path / name
        settings = {"g": "6", "bf": "0", "sc_threshold": "0", "x265-params": "log-level=none"} | (
            options or {}
        )
        with av.open(path, "w") as container:
            stream = container.add_stream(codec, fps, settings)
            context = stream.codec_context
            (context.height, context.width), context.pix_fmt = size, pixel_format
            if rotation:
                stream.set_display_rotation(rotation)
            for frame in moving_frames(frame_count, *size):
                noisy = (frame * gain + rng.normal(0, 6, frame.shape)).clip(0, 255).astype("u1")
                container.mux(stream.encode(av.VideoFrame.from_ndarray(noisy, "rgb24")))
            container.mux(stream.encode())
        if nvdec and codec in ("libx264", "libx265"):
            nvdec.register_video(path)
        return path

    return encode


def read_feed(model, path, decoder, spacing=1.0, **settings):
    """Return all of a file's sampled images, still referenced, and the feed's final stats."""
    camera = edgevid.Camera(path, decoder=decoder, **settings)
    engine = None if decoder == "software" else model.engine  # the reference stays on the host
    feed = FileFeed(
        camera, FrameSampler(Grid(spacing, 100.0), (), "video"), threads=1, engine=engine
    )
    return [sampled.image for sampled in iter(feed.take, None)], feed.stats()


def assert_same_pixels(actual, expected, tolerance=0):
    assert len(actual) == len(expected) > 0
    for image, reference in zip(actual, expected, strict=True):
        assert image.pixel_aspect == reference.pixel_aspect
        for index in range(3):
            plane = image.read_plane(index).astype(int)
            np.testing.assert_allclose(plane, reference.read_plane(index), rtol=0, atol=tolerance)


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_surfaces_equal_software_frames_after_their_decoder_is_closed(
    model, encode_video, encoding
):
    """Every image is read at the end, so a surface that was reused too early would differ."""
    path = encode_video(**ENCODINGS[encoding])
    view = {"region": (0.1, 0.2, 0.9, 1.0), "mirror": True}
    expected, software_stats = read_feed(model, path, "software", **view)
    actual, stats = read_feed(model, path, "nvdec", **view)
    assert (software_stats.decoder, stats.decoder) == ("software", "nvdec")
    assert all(isinstance(image.owner, av.VideoFrame) for image in actual)
    assert_same_pixels(actual, expected, tolerance=1 if "10 bits" in encoding else 0)


@pytest.mark.parametrize("encoding", ["h264", "h265 in 10 bits"])
def test_nvdec_logits_match_the_cpu_and_no_pixels_are_uploaded(
    model, driver, tiny, encode_video, encoding
):
    path = encode_video(frame_count=4, **ENCODINGS[encoding])
    with edgevid.load(tiny().checkpoint, "cpu") as reference:
        expected = [prediction.logits for prediction in reference.watch(path)]
    if driver:
        driver.calls.clear()
    actual = [p.logits for p in model.watch(edgevid.Camera(path, decoder="nvdec"))]
    assert_close(actual, expected, 1e-3 if encoding == "h264" else 1e-2)
    if driver:
        assert driver.calls["cuMemcpyHtoDAsync"] == 1  # the resampling filters


def test_unsampled_unreferenced_frames_and_gop_tails_are_not_decoded(
    model, simulator, encode_video
):
    path = encode_video(frame_count=24, **ENCODINGS["h264 with B-frames"])
    expected, _ = read_feed(model, path, "software", spacing=6.0)
    actual, stats = read_feed(model, path, "auto", spacing=6.0)
    assert_same_pixels(actual, expected)
    assert (stats.decoder, stats.frames) == ("nvdec", 24)
    assert simulator.calls["cuvidDecodePicture"] <= 16


def test_auto_decodes_a_short_file_in_software(model, encode_video, caplog):
    assert read_feed(model, encode_video(frame_count=9), "auto")[1].decoder == "software"
    assert not caplog.text


def test_resolution_change_creates_a_new_session(model, nvdec, encode_video, tmp_path):
    parts = encode_video("a.ts", 6), encode_video("bb.ts", 6, size=(240, 320))
    (path := tmp_path / "joined.ts").write_bytes(b"".join(part.read_bytes() for part in parts))
    actual, stats = read_feed(model, path, "nvdec")
    assert_same_pixels(actual, read_feed(model, path, "software")[0])
    assert [image.width for image in actual] == [176] * 6 + [320] * 6
    assert stats.decoder == "nvdec"
    assert not nvdec or nvdec.created_sizes == [(160, 176), (240, 320)]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("codec", "its codec is mpeg4"),
        ("chroma", "NVDEC rejected h264 in yuv444p at 176×152"),
        ("sessions", "no free decoder session"),
        ("memory", "would leave 100 MB of GPU memory free"),
        ("pixels", "differs from FFmpeg's"),
        ("driver", "the NVIDIA driver failed"),
    ],
)
def test_auto_falls_back_with_the_cause_and_nvdec_raises_it(
    model, nvdec, driver, encode_video, caplog, fault, cause
):
    settings = {"codec": {"codec": "mpeg4"}, "chroma": {"pixel_format": "yuv444p"}}
    if fault not in settings and not nvdec:
        pytest.skip("needs the fake NVDEC, which runs only without a GPU")
    path = encode_video(**settings.get(fault, {}))
    if nvdec:
        nvdec.max_sessions = 0 if fault == "sessions" else 100
        nvdec.swaps_chroma = fault == "pixels"
        driver.free_bytes = 100 << 20 if fault == "memory" else 4 << 30
        driver.failing["cuvidDecodePicture"] = UNKNOWN * (fault == "driver")
    actual, stats = read_feed(model, path, "auto")
    assert_same_pixels(actual, read_feed(model, path, "software")[0])
    assert stats.decoder == "software"
    assert caplog.text.count("is decoded in software") == 1 and cause in caplog.text
    with pytest.raises(edgevid.VideoError, match=f"cannot be decoded with nvdec: .*{cause}"):
        read_feed(model, path, "nvdec")


def test_av1_on_a_gpu_without_it_falls_back_with_the_cause(model, simulator, encode_video, caplog):
    path = encode_video(codec="libsvtav1")
    images, stats = read_feed(model, path, "auto")
    assert (len(images), stats.decoder) == (12, "software")
    assert "this GPU does not decode av1" in caplog.text


@pytest.mark.parametrize("swaps_chroma", [False, True])
def test_corrupt_first_frame_postpones_verification_to_the_next_i_frame(
    model, simulator, nvdec, encode_video, swaps_chroma
):
    nvdec.swaps_chroma = swaps_chroma
    selector = create_decoder_selector(edgevid.Camera(path := encode_video()), model.engine)
    with av.open(path) as container:
        decoder = selector.open_decoder(container.streams.video[0], path, 1, live=True)
        packets = [bytearray(packet) for packet in container.demux() if packet.size]
    packets[0][-2000:-100] = bytes(range(100)) * 19
    decoded = [(decoder.decode(av.Packet(p)), selector.active_decoder) for p in packets]
    assert decoded[0][0][0].is_corrupt
    assert [len(frames) for frames, _ in decoded] == [1] * 12
    expected = ["software"] * 6 + ["software" if swaps_chroma else "nvdec"] * 6
    assert [name for _, name in decoded] == expected
    decoder.close()


def test_gpu_failure_on_a_decoding_thread_ends_the_watch(model, simulator, encode_video):
    simulator.failing["cuMemcpyHtoDAsync"] = UNKNOWN
    with serve_in_real_time([encode_video("a.ts", 20, fps=10)], 0.5) as url:
        watch = model.watch(edgevid.Camera(url, decoder="software", timeout=1.0))
        timer = threading.Timer(30, watch.close)
        timer.start()
        with pytest.raises(edgevid.DeviceError, match="cuMemcpyHtoDAsync"):
            next(watch)
        timer.cancel()


def test_exhausted_sessions_affect_only_the_later_camera(model, simulator, nvdec, encode_video):
    nvdec.max_sessions, model.threads = 1, 1
    paths = encode_video("a.mp4"), encode_video("bb.mp4")
    with model.watch(*paths) as watch:
        next(watch)
        assert [stats.decoder for stats in watch.stats().values()] == ["nvdec", "software"]
    assert not nvdec.sessions


def test_missing_library_is_named_and_only_auto_continues(model, encode_video, monkeypatch, caplog):
    monkeypatch.setattr("edgevid.video.nvdec.LIBRARY_NAME", "libabsent.so.1")
    path = encode_video()
    assert read_feed(model, path, "auto")[1].decoder == "software"
    assert "NVIDIA_DRIVER_CAPABILITIES" in caplog.text
    with pytest.raises(edgevid.DeviceError, match=r"libabsent\.so\.1 is missing"):
        model.watch(edgevid.Camera(path, decoder="nvdec"))


@pytest.mark.parametrize(("gain", "state"), [(0.0, "dark"), (1.0, "ok")])
def test_health_checks_read_device_frames(model, encode_video, gain, state):
    assert read_feed(model, encode_video(frame_count=4, gain=gain), "nvdec")[1].state == state


def test_thumbnail_downloads_only_the_rows_that_it_draws(model, driver, encode_video):
    path = encode_video(frame_count=1)
    ((image,), _), ((expected,), _) = (read_feed(model, path, d) for d in ("nvdec", "software"))
    assert isinstance(image, DeviceImage)
    if driver:
        driver.downloads.clear()
    assert thumbnail(image, 16).tobytes() == thumbnail(expected, 16).tobytes()
    assert not driver or 0 < sum(driver.downloads) < SIZE[0] * SIZE[1]


@contextlib.contextmanager
def serve_in_real_time(paths, seconds):
    """Send each file to one connection, over `seconds`, and then drop that connection."""

    def serve():
        with contextlib.suppress(OSError):
            for path in paths:
                connection, _ = server.accept()
                with connection:
                    for chunk in np.array_split(np.fromfile(path, np.uint8), 20):
                        connection.sendall(chunk.tobytes())
                        time.sleep(seconds / 20)

    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(30)
        thread = threading.Thread(target=serve, daemon=True)
        thread.start()
        yield f"tcp://127.0.0.1:{server.getsockname()[1]}"
        thread.join()


def test_reconnect_opens_a_new_session_and_frees_the_old_one(model, nvdec, encode_video):
    paths = encode_video("a.ts", 20, fps=10), encode_video("bb.ts", 20, fps=10, size=(240, 320))
    with serve_in_real_time(paths, 2.0) as url:
        camera = edgevid.Camera(url, "door", decoder="nvdec", timeout=1.0)
        with model.watch(camera, rate=4) as watch:
            timer = threading.Timer(30, watch.close)
            timer.start()
            stats = next(s for _ in watch if (s := watch.stats()["door"]).reconnects)
            timer.cancel()
    assert stats.decoder == "nvdec"
    gc.collect()
    assert not nvdec or (nvdec.created_sizes, nvdec.sessions) == ([(160, 176), (240, 320)], {})
