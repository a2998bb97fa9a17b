"""Open a live source, with a time limit on every wait.

FFmpeg's exceptions hold the address, password included, so none may reach the app, not even as
another's cause: `explain` turns each into a `Lost`, which holds only words.
"""

import contextlib
import errno
import ssl
import threading
import time
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any, cast

import av

from edgevid.video.cameras import DRIVER, device_name, list_cameras, modes
from edgevid.video.decoder import ANY_TAGS, LIMITS
from edgevid.video.gstreamer import Pipeline, assume_colours
from edgevid.video.passwords import escaped
from edgevid.video.sources import SCHEMES, Camera

START_S = 10.0  # on top of the camera's timeout, for one that answers but starts slowly
# FFmpeg would hold frames back to work out their times, and study seconds of video first.
_PROMPT = {"fflags": "-genpts", "fpsprobesize": "0", "analyzeduration": "500000"}
_DESCRIBED = {"probesize": "32"}  # for sources that say what they carry
_PROTOCOLS = ",".join((*SCHEMES, "rtp", "tls", "httpproxy"))  # no local files
_OVER_TLS = ("rtsps", "https", "rtmps")
# A blocking read of a device cannot time out. `fflags` has no named constant for this flag, and
# V4L2 reads it only when it opens the device.
_AVFMT_FLAG_NONBLOCK = 4
# `nobuffer` discards the packets that probing reads. FFmpeg would otherwise free any that are still
# unread after it has closed the device.
_DEVICE_FLAGS = f"-genpts+nobuffer+{_AVFMT_FLAG_NONBLOCK}"
SYSTEM_CA_FILES = (
    "/etc/ssl/certs/ca-certificates.crt",  # Debian, Ubuntu, Arch
    "/etc/pki/tls/certs/ca-bundle.crt",  # Red Hat
    "/etc/ssl/ca-bundle.pem",  # SUSE
    "/etc/ssl/cert.pem",  # Alpine, macOS
)


class Lost(Exception):
    """Why a connection failed or ended: a sentence without its subject, and the way out."""

    def __init__(self, cause: str, advice: str, refused: bool = False) -> None:
        super().__init__(cause)
        self.cause, self.advice = cause, advice
        self.refused = refused  # the camera turned the login down


def explain(error: av.FFmpegError, camera: Camera) -> Lost:
    if isinstance(error, av.error.HTTPUnauthorizedError | av.error.HTTPForbiddenError):
        # PyAV 17's FFmpeg implements only MD5 digests, and reports any other challenge as a 401.
        advice = (
            "Check the user name and password. If they are correct, set the camera's digest "
            "algorithm to MD5."
        )
        return Lost("refused the login", advice, refused=True)
    if isinstance(error, av.error.ExitError | TimeoutError):
        return silent(camera)
    advice = "Check the address, and that the camera is on."
    if camera.kind == "device":
        advice = {
            errno.EBUSY: "Close the program that is using it.",
            errno.EACCES: "Add this user to the video group, or allow access to the camera.",
        }.get(error.errno or 0, "Check that it is a camera, and offers any size and fps asked for.")
    elif error.errno == errno.EIO and camera.verify and camera.scheme in _OVER_TLS:
        advice = (  # FFmpeg has no error of its own for this
            "Its certificate may not be trusted. Name that, or its authority's, in SSL_CERT_FILE, "
            "or give the camera verify = false in a .toml file."
        )
    return Lost(f"cannot be read ({error.strerror})", advice)


def silent(camera: Camera) -> Lost:
    return Lost(
        f"timed out: it sent no video for {camera.timeout:g} s",
        "Check the address, and that the camera is on. A slow one needs a longer timeout.",
    )


@contextlib.contextmanager
def connect(camera: Camera, stop: threading.Event) -> Iterator[av.container.InputContainer]:
    """The open source. Errors from FFmpeg, here or in the block, are for `explain`."""
    if camera.kind != "pipeline":
        with _open_device(camera) if camera.kind == "device" else _open_stream(camera) as container:
            if container.format.name in ("hls", "dash"):
                raise Lost("comes in segments, seconds late", "Use the camera's RTSP address.")
            if container.duration and camera.scheme.startswith("http"):
                raise Lost("is a recording, not a live stream", "Download it and give the file.")
            yield container
        return
    pipeline = Pipeline(camera, START_S + camera.timeout, stop)
    try:
        with _open(pipeline, "matroska", _DESCRIBED, buffer_size=1 << 18) as container:
            assume_colours(container.streams.video[0])
            yield container
    except (av.FFmpegError, Lost):
        pass
    finally:
        reason = pipeline.close()
    if pipeline.timed_out:
        raise silent(camera)
    advice = "Check the pipeline with gst-launch-1.0."
    if camera.address.startswith("csi:"):
        advice = "A CSI camera needs a Jetson, with nvargus-daemon running."
    raise Lost(f"stopped ({reason or 'it ended'})", advice)


def video_packets(
    container: av.container.InputContainer, stream: av.VideoStream, camera: Camera
) -> Generator["av.Packet[Any] | None", None, None]:
    """Yield the stream's packets, and None after a read that returns no video.

    The packets stay valid after `container` is closed. Close this generator before `container`.
    """
    deadline = time.monotonic() + START_S + camera.timeout
    is_device = camera.kind == "device"
    while True:
        packets = container.demux()
        try:
            for packet in map(_copy_packet, packets) if is_device else packets:
                # Sound may go on without a picture, and when a read times out FFmpeg first hands
                # over what it had held back.
                if (now := time.monotonic()) > deadline:
                    raise silent(camera)
                if packet.size and packet.stream is stream:
                    deadline = now + camera.timeout
                    yield packet
                else:
                    yield None
            raise Lost("ended its stream", "Check that the camera is on.")
        except BlockingIOError:  # a local camera's way to say "not yet"
            if time.monotonic() > deadline:
                raise silent(camera) from None
            time.sleep(0.005)
            yield None
        finally:
            # The demuxer references its last packet, and a traceback can outlive the container.
            cast(Generator[Any, None, None], packets).close()


def _copy_packet(packet: "av.Packet[Any]") -> "av.Packet[Any]":
    """Copy a capture device's packet to the heap.

    A V4L2 packet points into the driver's memory-mapped buffers. Once the container is closed,
    reading the packet segfaults, and freeing it is a use after free.
    """
    copy: av.Packet[Any] = av.Packet(packet.size)
    if packet.size:
        copy.update(packet)
    copy.stream, copy.time_base = packet.stream, packet.time_base
    copy.pts, copy.dts, copy.is_keyframe = packet.pts, packet.dts, packet.is_keyframe
    return copy


def _find_ca_file() -> str | None:
    """Return the CA bundle: `SSL_CERT_FILE`, else OpenSSL's default, else the distribution's.

    On Ubuntu 22.04, OpenSSL has only a default directory, which FFmpeg has no option for.
    """
    candidates = (ssl.get_default_verify_paths().cafile, *SYSTEM_CA_FILES)
    return next((path for path in candidates if path and Path(path).is_file()), None)


def _open_stream(camera: Camera) -> av.container.InputContainer:
    scheme, rest = camera.scheme, escaped(camera.address).partition("://")[2]
    limit = str(int(camera.timeout * 1e6))
    options = {"protocol_whitelist": _PROTOCOLS, "rw_timeout": limit}
    # FFmpeg's default depends on its version, and PyAV's build may not know where authorities are.
    options["tls_verify"] = str(int(camera.verify))
    if ca_file := _find_ca_file():
        options["ca_file"] = ca_file
    if not scheme.startswith("rtmp"):  # where a timeout means "listen"
        options["timeout"] = limit
    if scheme.startswith("rtsp"):
        options |= _DESCRIBED | {"rtsp_transport": camera.transport, "allowed_media_types": "video"}
    deadline = time.monotonic() + camera.timeout
    try:
        return _open(f"{scheme}://{rest}", None, options, timeout=_timeouts(camera))
    except av.InvalidDataError:  # RTSP's word for no answer, too
        if time.monotonic() < deadline:
            raise
        raise silent(camera) from None


def _open_device(camera: Camera) -> av.container.InputContainer:
    if (name := device_name(camera)) is None:
        found = "; ".join(list_cameras()) or "none"
        raise Lost("is not a file or an attached camera", f"The cameras here are: {found}.")
    options = _DESCRIBED | {"fflags": _DEVICE_FLAGS}
    *preferred, last = modes(camera)
    for mode in preferred:
        with contextlib.suppress(av.FFmpegError):
            return _open(name, DRIVER, options | mode, timeout=_timeouts(camera))
    return _open(name, DRIVER, options | last, timeout=_timeouts(camera))


def _timeouts(camera: Camera) -> tuple[float, float]:
    return START_S + camera.timeout, camera.timeout


def _open(
    source: Any, kind: str | None, options: dict[str, str], **more: Any
) -> av.container.InputContainer:
    return av.open(source, "r", kind, LIMITS, _PROMPT | options, **ANY_TAGS, **more)
