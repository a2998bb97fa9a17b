"""RTSP cameras that send parameter sets only in band, or that require a Digest login."""

import contextlib
import os
import threading

import av
import numpy as np
import pytest

import edgevid
from edgevid import Camera, delivery
from edgevid.video.connect import connect, video_packets
from edgevid.video.decoder import Decoder
from tests.delivery.stage import decoded, made_at
from tests.live import probe, rig
from tests.live.probe import probe_model
from tests.live.rtsp_camera import RtspCamera, encode_h264

FPS, GOP_LENGTH = 20, 10


def encode_bar_codes(**options):
    """The bar code of frame N reads N seconds."""
    return encode_h264([probe.bars(index) for index in range(GOP_LENGTH)], GOP_LENGTH, **options)


def decode_first_frame(decoder, packets):
    for packet in packets:
        with contextlib.suppress(av.InvalidDataError):  # slices that precede the first IDR frame
            if frames := decoder.decode(packet):
                return frames[0]
    raise AssertionError("no frame was decoded")


def test_record_joins_mid_gop_without_parameter_sets(tmp_path):
    access_units = encode_bar_codes(x264opts="sar=2/1")
    with RtspCamera(access_units, FPS, first_frame_index=1) as camera:
        source = Camera(camera.url, timeout=10)
        (clip_path,) = delivery.record(
            tmp_path, "wave", source, takes=1, background=0, seconds=1.5, pause=0
        )
    frames = decoded(clip_path)[1]
    # The sample aspect ratio is also unknown at connection.
    assert frames.shape[1:3] == (probe.HEIGHT, 2 * probe.WIDTH)
    assert set(np.diff(made_at(frames[:, :, ::2])) % GOP_LENGTH) == {1}


@pytest.mark.parametrize("first_frame_index", [0, GOP_LENGTH - 2], ids=["idr", "mid-gop"])
@pytest.mark.parametrize(
    ("shape", "expected_thread_count"), [((1080, 1920), 1), ((1440, 2560), 4)], ids=str
)
def test_decoder_thread_count_follows_frame_size(
    monkeypatch, first_frame_index, shape, expected_thread_count
):
    monkeypatch.setattr(os, "cpu_count", lambda: 8)
    images = [np.full(shape, 20 * index, np.uint8) for index in range(GOP_LENGTH)]
    with RtspCamera(encode_h264(images, GOP_LENGTH), FPS, first_frame_index) as server:
        camera = Camera(server.url, timeout=10)
        with connect(camera, threading.Event()) as container:
            stream = container.streams.video[0]
            assert stream.codec_context.width == (0 if first_frame_index else shape[1])
            decoder = Decoder(stream, "camera", threads=None, live=True)
            packets = filter(None, video_packets(container, stream, camera))
            frame = decode_first_frame(decoder, packets)
            assert stream.codec_context.thread_count == expected_thread_count
    # The IDR frame that reveals the size must not be lost.
    assert frame.key_frame
    np.testing.assert_array_equal(frame.to_ndarray(format="gray"), images[0])


def read_first_prediction(url):
    with probe_model().watch(Camera(url, timeout=10)) as watch:
        return next(watch)


def test_md5_digest_login_accepts_only_the_correct_password():
    with RtspCamera(encode_bar_codes(), FPS) as camera:
        assert read_first_prediction(camera.url).time == 0
        with pytest.raises(edgevid.VideoError, match=r"refused the login.*password.*MD5"):
            read_first_prediction(rig.rtsp_url(camera.port, "live", "incorrect"))


def test_sha256_digest_login_succeeds_or_recommends_md5_on_pyav_17():
    with RtspCamera(encode_bar_codes(), FPS, digest_algorithm="SHA-256") as camera:
        if av.__version__.startswith("17."):
            with pytest.raises(edgevid.VideoError, match="digest algorithm to MD5"):
                read_first_prediction(camera.url)
        else:
            assert read_first_prediction(camera.url).time == 0
