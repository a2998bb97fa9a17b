"""Orin's decoder under the real GStreamer and PyAV, against software decoding of the same packets.

FFmpeg's GStreamer decoders replace nvv4l2decoder. videoconvert replaces nvvidconv, and like it
converts every frame to limited-range BT.601.
"""

import contextlib
import functools
import gc
import itertools
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import types
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest

import edgevid
from edgevid.runtime import decoders, jetson
from edgevid.video import gstreamer_decoder, gstreamer_decoder_process
from edgevid.video.file import VideoFile
from edgevid.video.gstreamer_decoder import GStreamerBackend
from edgevid.video.gstreamer_decoder_child import MAX_HELD_SURFACES
from edgevid.video.hardware_decoder import DecoderSelector, HardwareDecoderError
from edgevid.video.sampling import Grid
from tests.gpu.boards import ORIN_NANO, THOR, write_tree
from tests.live.gstreamer import require_gstreamer
from tests.support import moving_frames

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="GStreamer decoding needs Linux")
SIZE = 72, 90  # the codec crops both sides, and GStreamer pads each row to 92 bytes
DECODERS = {"h264": "avdec_h264 max-threads=1", "hevc": "avdec_h265 max-threads=1"}
BT601_CAPS = "video/x-raw,colorimetry=bt601"
CONVERTER = f"videoconvert dither=none chroma-mode=none ! capsfilter caps={BT601_CAPS}"
PACKAGES = dict.fromkeys(["appsrc", "h264parse", "h265parse", "avdec_h264", "avdec_h265"], "")
B_FRAMES = {"bf": "2", "b_strategy": "0"}
BT709 = dict.fromkeys(["colorspace", "color_primaries", "color_trc"], "bt709")
ENCODINGS = {
    "avcC": {},
    "avcC with B-frames": {"options": B_FRAMES},
    "hvcC with open GOPs": {"codec": "libx265", "options": B_FRAMES},
    "hvcC in 10 bits": {"codec": "libx265", "pixel_format": "yuv420p10le", "options": BT709},
    "Annex B with B-frames": {"name": "video.ts", "options": B_FRAMES},
    "Annex B H.265": {"name": "video.ts", "codec": "libx265"},
    "no PTS": {"name": "video.h264"},
    "no PTS with B-frames": {"name": "video.h264", "options": B_FRAMES},
    "AVI with B-frames": {"name": "video.avi", "options": B_FRAMES},
    "edit list": {"frame_count": 17, "first_pts": -3, "options": B_FRAMES},
    "BT.709": {"options": BT709},
}


@pytest.fixture(autouse=True)
def children(monkeypatch):
    """Install the software elements. Yield the decoder processes, which must all be reaped."""
    require_gstreamer(*PACKAGES)
    monkeypatch.setattr(gstreamer_decoder, "DECODER_ELEMENTS", dict(DECODERS))
    monkeypatch.setattr(gstreamer_decoder, "CONVERTER_ELEMENT", CONVERTER)
    monkeypatch.setattr(gstreamer_decoder, "FRAME_TIMEOUT_S", 2.0)  # for a loaded machine
    processes = []

    def start_process(*arguments, **options):
        processes.append(subprocess.Popen(*arguments, **options))
        return processes[-1]

    recorder = types.SimpleNamespace(**vars(subprocess) | {"Popen": start_process})
    monkeypatch.setattr(gstreamer_decoder_process, "subprocess", recorder)
    yield processes
    if any(process.returncode is None for process in processes):
        gc.collect()
    assert all(process.returncode is not None for process in processes)


@pytest.fixture
def encode_video(tmp_path):
    def encode(
        name="video.mp4",
        frame_count=14,
        fps=1,
        size=SIZE,
        codec="libx264",
        pixel_format="yuv420p",
        options=None,
        pixel_aspect=1,
        first_pts=0,
    ):
        settings = {"g": "6", "bf": "0", "sc_threshold": "0"}  # a keyframe every 6 frames
        if codec == "libx265":
            settings["x265-params"] = "log-level=none:pools=none:scenecut=0:b-adapt=0"
        with av.open(path := tmp_path / name, "w") as container:
            stream = container.add_stream(codec, fps, settings | (options or {}))
            context = stream.codec_context
            (context.height, context.width), context.pix_fmt = size, pixel_format
            context.sample_aspect_ratio = Fraction(pixel_aspect)
            for pts, pixels in enumerate(moving_frames(frame_count, *size), first_pts):
                (frame := av.VideoFrame.from_ndarray(pixels, "rgb24")).pts = pts
                container.mux(stream.encode(frame))
            container.mux(stream.encode())
        return path

    return encode


def create_recorder(path):
    """Return pipeline elements that append every buffer that passes through them to `path`."""
    return (
        f"tee name=t ! filesink location={path} append=true buffer-mode=unbuffered async=false t."
    )


@pytest.fixture
def count_conversions(monkeypatch, tmp_path):
    """Record every frame that enters the converter. Return a function that counts them."""
    path = tmp_path / "converted.yuv"
    converter = f"{create_recorder(path)} ! {CONVERTER}"
    monkeypatch.setattr(gstreamer_decoder, "CONVERTER_ELEMENT", converter)
    return lambda height, width: path.stat().st_size / (height * width * 3 // 2)


def read_file(path, decoder, spacing=None):
    """Return each frame's time and I-frame flag, the sampled images, and the final decoder."""
    backend = None if decoder == "software" else GStreamerBackend
    selector = DecoderSelector("video", backend, is_required=decoder == "nvdec")
    times, images = [], []
    grid, planning_grid = Grid(spacing or 1e-3, 100.0), Grid(spacing or 1e-3, 100.0)
    with VideoFile(path, decoders=selector) as video:
        for frame in video.frames(planning_grid.advance):
            times.append((frame.time, frame.is_i_frame))
            if grid.advance(frame.time):
                images.append(frame.picture())
    return types.SimpleNamespace(times=times, images=images, decoder=selector.active_decoder)


def assert_equals_software(actual, path, spacing=None, tolerance=0):
    expected = read_file(path, "software", spacing)
    assert actual.times == expected.times
    assert_same_images(actual.images, expected.images, tolerance)


def assert_same_images(actual, expected, tolerance=0):
    assert len(actual) == len(expected) > 0
    for image, reference in zip(actual, expected, strict=True):
        assert image.pixel_aspect == reference.pixel_aspect
        np.testing.assert_array_equal(image.to_rgb, reference.to_rgb)
        for plane, reference_plane in zip(image.planes, reference.planes, strict=True):
            np.testing.assert_allclose(plane.astype(int), reference_plane, rtol=0, atol=tolerance)


@contextlib.contextmanager
def open_backend(path):
    """Yield a backend, the file's packets, and its software-decoded luma planes by PTS."""
    with av.open(path) as container:
        expected = {f.pts: f.to_ndarray()[: f.height] for f in container.decode(video=0)}
    with av.open(path) as container:
        packets = [packet for packet in container.demux(video=0) if packet.size]
        with contextlib.closing(GStreamerBackend(container.streams.video[0])) as backend:
            yield backend, packets, expected


def decode_packets(backend, packets, expected):
    """Check every frame's pixels. Return, for each packet, the PTS of the frames that it gave."""
    outputs = []
    for packet in packets:
        frames = backend.decode(packet, True)
        for frame in frames:
            luma = backend.convert_frame(frame).planes[0]
            np.testing.assert_array_equal(luma, expected[frame.pts])
        outputs.append([frame.pts for frame in frames])
    return outputs


def flatten_outputs(outputs):
    return list(itertools.chain.from_iterable(outputs))


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_frames_and_times_equal_software_decoding(encode_video, encoding):
    path = encode_video(**ENCODINGS[encoding])
    actual = read_file(path, "nvdec")
    assert (actual.decoder, len(actual.images)) == ("nvdec", 14)
    # FFmpeg dithers 10-bit samples to 8 bits, and GStreamer truncates them.
    assert_equals_software(actual, path, tolerance=1 if "10 bits" in encoding else 0)


@pytest.mark.parametrize("name", ["video.mp4", pytest.param("video.ts", marks=pytest.mark.slow)])
@pytest.mark.parametrize("codec", ["libx264", "libx265"])
def test_decoder_receives_an_sps_of_limited_range_bt601(encode_video, tmp_path, name, codec):
    path = encode_video(name, 1, codec=codec, pixel_format="yuvj420p", options=BT709)
    codec_name = "h264" if codec == "libx264" else "hevc"
    recorder = create_recorder(received_path := tmp_path / f"received.{codec_name}")
    gstreamer_decoder.DECODER_ELEMENTS[codec_name] = f"{recorder} ! {DECODERS[codec_name]}"
    assert_equals_software(read_file(path, "nvdec"), path)
    tags = []
    for video_path in (path, received_path):
        with av.open(video_path) as container:
            tags += [(frame.colorspace, frame.color_range) for frame in container.decode(video=0)]
    assert tags == [(1, 2), (6, 1)]  # AVColorSpace and AVColorRange


@pytest.mark.slow
def test_converter_changes_colors_if_the_sps_is_not_relabelled(encode_video, monkeypatch):
    monkeypatch.setattr(gstreamer_decoder, "_BT601_FILTER_OPTIONS", "aud=pass")
    with pytest.raises(edgevid.VideoError, match="differs from FFmpeg's"):
        read_file(encode_video(options=BT709), "nvdec")


@pytest.mark.parametrize("options", [pytest.param({}, marks=pytest.mark.slow), B_FRAMES])
def test_only_sampled_frames_are_converted(encode_video, count_conversions, options):
    """The file's skip planner declines the other frames, and the decoder outputs them anyway."""
    path = encode_video(frame_count=36, size=(64, 96), options=options | {"g": "12"})
    actual = read_file(path, "auto", spacing=5.0)
    assert (actual.decoder, len(actual.times), len(actual.images)) == ("nvdec", 36, 8)
    assert count_conversions(64, 96) == 8
    assert_equals_software(actual, path, spacing=5.0)


def test_frames_referenced_beyond_the_surface_limit_are_converted_and_stay_valid(
    encode_video, count_conversions
):
    with open_backend(encode_video(size=(64, 96))) as (backend, packets, expected):
        frames = [frame for packet in packets for frame in backend.decode(packet, True)]
        assert count_conversions(64, 96) == len(packets) - MAX_HELD_SURFACES > 0
        for frame in frames:
            luma = backend.convert_frame(frame).planes[0]
            np.testing.assert_array_equal(luma, expected[frame.pts])


@pytest.mark.parametrize("options", [{}, B_FRAMES])
def test_each_frame_is_returned_by_the_same_packet_as_in_software(encode_video, options):
    with av.open(path := encode_video(options=options)) as container:
        container.streams.video[0].codec_context.thread_count = 1
        expected_outputs = [[f.pts for f in p.decode()] for p in container.demux(video=0)]
    with open_backend(path) as (backend, packets, expected):
        assert decode_packets(backend, [*packets, None], expected) == expected_outputs


@pytest.mark.slow
def test_decoder_with_an_unstated_delay_times_out_only_until_it_is_measured(
    encode_video, monkeypatch
):
    gstreamer_decoder.DECODER_ELEMENTS["h264"] = "avdec_h264 max-threads=3 thread-type=frame"
    monkeypatch.setattr(gstreamer_decoder, "FRAME_TIMEOUT_S", 0.2)
    with open_backend(encode_video(frame_count=30)) as (backend, packets, expected):
        outputs = decode_packets(backend, packets[:5], expected)
        monkeypatch.setattr(gstreamer_decoder, "FRAME_TIMEOUT_S", 60.0)  # beyond REPLY_TIMEOUT_S
        outputs += decode_packets(backend, [*packets[5:], None], expected)
    assert outputs[0] == [] and flatten_outputs(outputs) == sorted(expected)


@pytest.mark.parametrize("name", [pytest.param("video.mp4", marks=pytest.mark.slow), "video.ts"])
def test_restart_discards_pending_frames_and_resumes_at_a_keyframe(encode_video, name):
    path = encode_video(name, frame_count=18, options=B_FRAMES)
    with open_backend(path) as (backend, packets, expected):
        assert len(flatten_outputs(decode_packets(backend, packets[:4], expected))) < 4
        backend.restart()
        outputs = decode_packets(backend, [*packets[9:], None], expected)
    assert flatten_outputs(outputs) == sorted(expected)[12:]


@pytest.mark.parametrize(
    ("options", "is_stated", "expected_values"),
    [({}, True, ["true"]), (B_FRAMES, True, ["false"]), (B_FRAMES, False, ["true", "false"])],
)
@pytest.mark.slow
def test_picture_buffer_is_disabled_only_while_no_b_frames_are_known(
    encode_video, monkeypatch, options, is_stated, expected_values
):
    process_class, values = gstreamer_decoder_process.DecoderProcess, []
    open_pipelines, probe_sequence = process_class.open_pipelines, GStreamerBackend._probe_sequence

    def record_properties(process, caps, decoder, properties, converter):
        values.append(properties["disable-dpb"])
        open_pipelines(process, caps, decoder, properties, converter)

    def probe_without_reorder_depth(backend, access_unit):  # x264 always states it
        return probe_sequence(backend, access_unit)._replace(reorder_depth=0)

    monkeypatch.setattr(process_class, "open_pipelines", record_properties)
    if not is_stated:
        monkeypatch.setattr(GStreamerBackend, "_probe_sequence", probe_without_reorder_depth)
        monkeypatch.setattr(gstreamer_decoder, "FRAME_TIMEOUT_S", 0.05)
    path = encode_video(options=options)
    with open_backend(path) as (backend, packets, expected):
        outputs = decode_packets(backend, [*packets, None], expected)
    assert values == expected_values
    assert flatten_outputs(outputs)[-8:] == sorted(expected)[6:]  # from the second keyframe


@pytest.mark.slow
def test_first_packet_without_a_pts_keeps_the_other_frames_pts(encode_video):
    """FFmpeg's RTSP demuxer gives such a packet."""
    with open_backend(encode_video("video.ts", options=B_FRAMES)) as (backend, packets, expected):
        later_pts = sorted(expected)[1:]
        expected[None], packets[0].pts = expected[packets[0].pts], None
        outputs = decode_packets(backend, [*packets, None], expected)
    assert flatten_outputs(outputs) == [None, *later_pts]


def test_parameter_sets_may_arrive_only_in_band_after_undecodable_packets(encode_video):
    with open_backend(path := encode_video("video.ts")) as (_, packets, expected):
        with av.open(path) as container:
            (stream := container.streams.video[0]).codec_context.extradata = None
            backend = GStreamerBackend(stream)
        with contextlib.closing(backend):
            outputs = decode_packets(backend, packets[2:], expected)
    assert flatten_outputs(outputs) == sorted(expected)[6:]


def test_joined_files_change_size_colors_and_pixel_aspect_and_restart_their_pts(
    encode_video, tmp_path
):
    first = encode_video("first.ts", 7, options=B_FRAMES)
    second = encode_video("second.ts", 7, size=(96, 128), options=B_FRAMES | BT709, pixel_aspect=2)
    (path := tmp_path / "joined.ts").write_bytes(first.read_bytes() + second.read_bytes() * 2)
    actual = read_file(path, "nvdec")
    assert [image.width for image in actual.images] == [90] * 7 + [128] * 14
    assert actual.images[-1].pixel_aspect == 2
    assert actual.times == read_file(path, "software").times
    # In the joined file, FFmpeg gives the first part's delayed frames the second part's matrix.
    first_images, second_images = (read_file(part, "software").images for part in (first, second))
    assert_same_images(actual.images, first_images + second_images * 2)


@pytest.mark.slow
def test_new_extradata_changes_the_frame_size(encode_video):
    with av.open(second := encode_video("second.mp4", size=(96, 128))) as container:
        extradata = container.streams.video[0].codec_context.extradata
    with open_backend(second) as (_, packets, expected), open_backend(encode_video()) as first:
        backend = first[0]
        decode_packets(*first)
        side_data_type = av.packet.packet_sidedata_type_from_literal("new_extradata")
        side_data = av.packet.PacketSideData(side_data_type, len(extradata))
        side_data.update(extradata)
        packets[0].set_sidedata(side_data)
        assert flatten_outputs(decode_packets(backend, packets, expected)) == sorted(expected)


def test_corrupt_sps_raises_invalid_data_and_the_next_keyframe_decodes(encode_video):
    path = encode_video("video.ts", codec="libx265")
    with open_backend(path) as (backend, packets, expected):
        before_sps, sps_header, after_header = bytes(packets[0]).partition(b"\0\0\1\x42\1")
        (corrupt := av.Packet(before_sps + sps_header + b"\xff" + after_header)).is_keyframe = True
        with pytest.raises(av.InvalidDataError):
            backend.decode(corrupt, True)
        outputs = decode_packets(backend, packets[1:], expected)
    assert flatten_outputs(outputs) == sorted(expected)[6:]


def test_truncated_packet_raises_invalid_data_and_decoding_continues(encode_video):
    with open_backend(encode_video()) as (backend, packets, expected):
        with pytest.raises(av.InvalidDataError):
            backend.decode(av.Packet(bytes(packets[0])[:-10]), True)
        assert flatten_outputs(decode_packets(backend, packets, expected)) == sorted(expected)


@pytest.mark.parametrize(
    ("encoding", "decoder_element", "cause"),
    [
        ({"codec": "mpeg4"}, "avdec_h264", "its codec is mpeg4"),
        ({"pixel_format": "yuv444p"}, "avdec_h264", "its pixel format is yuv444p"),
        ({}, "absentdecoder", 'no element "absentdecoder"'),
        pytest.param(
            {}, "identity error-after=1 ! avdec_h264", "Failed after", marks=pytest.mark.slow
        ),
        pytest.param(
            {}, f"{DECODERS['h264']} ! videocrop top=2", "90×70, not 90×72", marks=pytest.mark.slow
        ),
    ],
)
def test_auto_falls_back_with_the_cause_and_nvdec_raises_it(
    encode_video, caplog, monkeypatch, encoding, decoder_element, cause
):
    monkeypatch.setenv("LC_ALL", "C")  # for GStreamer's messages
    gstreamer_decoder.DECODER_ELEMENTS["h264"] = decoder_element
    actual = read_file(path := encode_video(**encoding), "auto")
    assert actual.decoder == "software" and cause in caplog.text
    assert_equals_software(actual, path)
    with pytest.raises(edgevid.VideoError, match=f"cannot be decoded with nvdec: .*{cause}"):
        read_file(path, "nvdec")


@pytest.mark.parametrize(
    ("signal_number", "cause"),
    [(signal.SIGKILL, "exited with status -9"), (signal.SIGSTOP, r"no output for 0\.2 s")],
)
def test_crashed_or_hung_child_raises_and_is_reaped(
    encode_video, children, monkeypatch, signal_number, cause
):
    with open_backend(encode_video()) as (backend, packets, expected):
        assert all(decode_packets(backend, packets[:2], expected))
        monkeypatch.setattr(gstreamer_decoder_process, "REPLY_TIMEOUT_S", 0.2)
        children[0].send_signal(signal_number)
        os.waitid(os.P_PID, children[0].pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
        with pytest.raises(HardwareDecoderError, match=cause):
            backend.decode(packets[2], True)
        assert children[0].returncode == -signal.SIGKILL


@pytest.mark.slow
def test_decoder_that_outputs_nothing_times_out(encode_video, monkeypatch):
    gstreamer_decoder.DECODER_ELEMENTS["h264"] = "avdec_h264 ! identity drop-probability=1"
    monkeypatch.setattr(gstreamer_decoder, "FRAME_TIMEOUT_S", 0.001)
    limit = gstreamer_decoder.MAX_PENDING_PACKETS
    with open_backend(encode_video(frame_count=limit + 1)) as (backend, packets, expected):
        assert not any(decode_packets(backend, packets[:limit], expected))
        monkeypatch.setattr(gstreamer_decoder_process, "REPLY_TIMEOUT_S", 0.2)
        with pytest.raises(HardwareDecoderError, match=r"no output for 0\.2 s"):
            backend.decode(packets[limit], True)


def test_child_ends_when_its_backend_is_dropped(encode_video, children):
    with av.open(encode_video()) as container:
        backend = GStreamerBackend(container.streams.video[0])
        frames = backend.decode(next(container.demux(video=0)), True)
    assert len(frames) == 1 and children[0].poll() is None
    del backend
    assert children[0].returncode is not None


def test_blocked_child_exits_when_its_parent_closes_the_socket(children):
    """The kernel closes the socket of a parent that is killed."""
    process = gstreamer_decoder_process.DecoderProcess()
    process.open_pipelines("ANY", "identity", {}, "identity")
    request = {"command": "pull", "referenced_ids": [], "timeout_s": None}
    gstreamer_decoder_process.send_message(process._socket, request)
    assert children[0].poll() is None
    process._socket.close()
    assert children[0].wait(10) == 0


@pytest.fixture
def become_board(monkeypatch, tmp_path):
    monkeypatch.setattr(decoders, "APT_PACKAGES", PACKAGES)
    monkeypatch.setattr(decoders, "_log_once", functools.cache(decoders._log_once.__wrapped__))
    return lambda files: monkeypatch.setattr(jetson, "ROOT", write_tree(tmp_path, files))


@pytest.mark.parametrize(
    ("files", "has_nvdec_library", "expected"),
    [
        ({}, False, False),
        (ORIN_NANO, True, True),
        ({"etc/nv_tegra_release": ORIN_NANO["etc/nv_tegra_release"]}, True, True),
        (THOR, False, True),
        (THOR, True, False),
    ],
)
def test_gstreamer_is_selected_on_a_jetson_without_the_nvdec_api(
    become_board, monkeypatch, files, has_nvdec_library, expected
):
    become_board(files)
    monkeypatch.setattr(decoders, "MIN_PYAV_VERSION", 0)
    library_name = "libc.so.6" if has_nvdec_library else "libabsent.so.1"
    monkeypatch.setattr("edgevid.video.nvdec.LIBRARY_NAME", library_name)
    assert decoders.needs_gstreamer_decoder() == expected


def test_auto_on_orin_gives_a_cpu_model_the_logits_of_software_decoding(
    become_board, bundle, encode_video
):
    become_board(ORIN_NANO)
    path, logits = encode_video(options=BT709), {}
    with edgevid.load(bundle, "cpu") as model:
        for decoder in ("auto", "software"):
            with model.watch(edgevid.Camera(path, "file", decoder=decoder)) as watch:
                outputs = [prediction.logits for prediction in watch]
                logits[watch.stats()["file"].decoder] = outputs
    assert len(logits["nvdec"]) == 14
    np.testing.assert_allclose(logits["nvdec"], logits["software"], rtol=0, atol=1e-5)


def test_missing_element_is_named_and_only_auto_continues(
    become_board, bundle, encode_video, monkeypatch, caplog
):
    become_board(ORIN_NANO)
    monkeypatch.setattr(decoders, "APT_PACKAGES", PACKAGES | {"absentdecoder": "absent-package"})
    with edgevid.load(bundle, "cpu") as model:
        with model.watch(edgevid.Camera(path := encode_video(), "file")) as watch:
            next(watch)
            assert watch.stats()["file"].decoder == "software"
        assert "GStreamer has no absentdecoder." in caplog.text
        with pytest.raises(edgevid.DeviceError, match=r"GStreamer has no absentdecoder\."):
            model.watch(edgevid.Camera(path, decoder="nvdec"))


@contextlib.contextmanager
def serve_files(paths, may_disconnect):
    """Send each file to one connection, which is dropped when `may_disconnect` is released."""

    def serve():
        for path in paths:
            with server.accept()[0] as connection:
                connection.sendall(Path(path).read_bytes())
                may_disconnect.acquire(timeout=30)

    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(30)
        thread = threading.Thread(target=serve, daemon=True)
        thread.start()
        yield f"tcp://127.0.0.1:{server.getsockname()[1]}"
        may_disconnect.release(len(paths))
        thread.join()


def wait_until(condition, timeout_s=20.0):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_reconnect_starts_a_new_child_and_ends_the_old_one(
    become_board, bundle, encode_video, children
):
    become_board(ORIN_NANO)
    paths = [
        encode_video(name, 20, fps=10, size=size, options={"g": "20"})
        for name, size in (("first.ts", SIZE), ("second.ts", (96, 128)))
    ]
    may_disconnect = threading.Semaphore(0)
    with (
        edgevid.load(bundle, "cpu") as model,
        serve_files(paths, may_disconnect) as url,
        model.watch(edgevid.Camera(url, "door", decoder="nvdec", timeout=20.0)) as watch,
    ):
        consumer = threading.Thread(target=list, args=(watch,), daemon=True)
        consumer.start()
        wait_until(lambda: watch.stats()["door"].frames >= 10)
        assert children[0].poll() is None
        may_disconnect.release()
        wait_until(lambda: watch.stats()["door"].frames >= 30)
        stats = watch.stats()["door"]
        assert (stats.decoder, stats.reconnects) == ("nvdec", 1)
        assert [child.returncode is None for child in children] == [False, True]
        may_disconnect.release()
    consumer.join()
