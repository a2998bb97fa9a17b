"""An RTSP camera with behaviour that mediamtx cannot reproduce.

Its SDP has no parameter sets, it starts in the middle of a GOP, and it verifies a Digest login with
a given algorithm. It follows RFC 2326 (RTSP), RFC 6184 (H.264 over RTP) and RFC 7616 (Digest).
"""

import contextlib
import hashlib
import itertools
import re
import socketserver
import struct
import threading
from fractions import Fraction

import av

from tests.live import rig

_SDP = (
    f"v=0\r\no=- 0 0 IN IP4 {rig.HOST}\r\ns=camera\r\nt=0 0\r\nm=video 0 RTP/AVP 96\r\n"
    "a=rtpmap:96 H264/90000\r\na=fmtp:96 packetization-mode=1\r\na=control:video\r\n"
)
_REALM, _NONCE = "camera", "5f3a9c1e"
_PAYLOAD_TYPE, _CLOCK_RATE_HZ, _MAX_PAYLOAD_BYTES = 96, 90000, 1400
_FU_A, _FU_START, _FU_END = 28, 0x80, 0x40


def encode_h264(images, gop_length, **options):
    """Return one Annex B access unit per gray image, with parameter sets before each IDR frame."""
    encoder = av.CodecContext.create("libx264", "w")
    encoder.height, encoder.width = images[0].shape
    encoder.pix_fmt, encoder.thread_count, encoder.time_base = "yuv420p", 1, Fraction(1, 25)
    encoder.options = {"preset": "ultrafast", "tune": "zerolatency", "g": str(gop_length)} | options
    frames = (av.VideoFrame.from_ndarray(image, "gray") for image in images)
    return [bytes(packet) for frame in frames for packet in encoder.encode(frame)]


def packetize_access_unit(access_unit):
    """Yield the RTP payloads of an Annex B access unit."""
    for unit in filter(None, re.split(b"\0?\0\0\1", access_unit)):
        if len(unit) <= _MAX_PAYLOAD_BYTES:
            yield unit
            continue
        for offset in range(1, len(unit), _MAX_PAYLOAD_BYTES):
            end = offset + _MAX_PAYLOAD_BYTES
            flags = _FU_START * (offset == 1) | _FU_END * (end >= len(unit))
            yield bytes([unit[0] & 0xE0 | _FU_A, flags | unit[0] & 0x1F]) + unit[offset:end]


class _Handler(socketserver.StreamRequestHandler):
    def handle(self):
        with contextlib.suppress(OSError):
            while request_line := self.rfile.readline().decode():
                lines = iter(lambda: self.rfile.readline().decode().strip(), "")
                headers = dict(line.split(": ", 1) for line in lines)
                method = request_line.split()[0]
                if not self._is_authorized(method, headers.get("Authorization", "")):
                    self._send_challenge(headers["CSeq"])
                    continue
                self._send_response(method, headers["CSeq"])
                if method == "PLAY":
                    self._send_video()
                    return

    def _is_authorized(self, method, authorization):
        def compute_hash(*fields):
            algorithm = self.server.camera.digest_algorithm.replace("-", "")
            return hashlib.new(algorithm, ":".join(fields).encode()).hexdigest()

        fields = dict(re.findall(r'(\w+)="([^"]*)"', authorization))
        login_hash = compute_hash(rig.USER, _REALM, rig.PASSWORD)
        request_hash = compute_hash(method, fields.get("uri", ""))
        return fields.get("response") == compute_hash(login_hash, _NONCE, request_hash)

    def _send_challenge(self, sequence_number):
        algorithm = self.server.camera.digest_algorithm
        self.wfile.write(
            f"RTSP/1.0 401 Unauthorized\r\nCSeq: {sequence_number}\r\nWWW-Authenticate: Digest "
            f'realm="{_REALM}", nonce="{_NONCE}", algorithm="{algorithm}"\r\n\r\n'.encode()
        )

    def _send_response(self, method, sequence_number):
        sdp_headers = f"Content-Type: application/sdp\r\nContent-Length: {len(_SDP)}\r\n"
        remainder = {
            "DESCRIBE": f"{sdp_headers}\r\n{_SDP}",
            "SETUP": "Session: 1\r\nTransport: RTP/AVP/TCP;unicast;interleaved=0-1\r\n\r\n",
        }.get(method, "\r\n")
        self.wfile.write(f"RTSP/1.0 200 OK\r\nCSeq: {sequence_number}\r\n{remainder}".encode())

    def _send_video(self):
        camera, sequence_numbers = self.server.camera, itertools.count()
        for index, _ in enumerate(rig.paced(camera.fps, camera.stop), camera.first_frame_index):
            access_unit = camera.access_units[index % len(camera.access_units)]
            payloads = list(packetize_access_unit(access_unit))
            timestamp = index * _CLOCK_RATE_HZ // camera.fps
            for payload_count, payload in enumerate(payloads, 1):
                marker = 0x80 * (payload_count == len(payloads))
                fields = 0x80, marker | _PAYLOAD_TYPE, next(sequence_numbers) & 0xFFFF, timestamp, 1
                packet = struct.pack(">BBHII", *fields) + payload
                self.wfile.write(struct.pack(">cBH", b"$", 0, len(packet)) + packet)


class RtspCamera(rig.Closing):
    """Sends H.264 `access_units` in a loop over TCP, starting at `first_frame_index`."""

    def __init__(self, access_units, fps, first_frame_index=0, digest_algorithm="MD5"):
        self.access_units, self.fps, self.first_frame_index = access_units, fps, first_frame_index
        self.digest_algorithm = digest_algorithm
        self.stop = threading.Event()
        self._server = socketserver.ThreadingTCPServer((rig.HOST, 0), _Handler)
        self._server.camera, self._server.daemon_threads = self, True
        self.port = self._server.server_address[1]
        self.url = rig.rtsp_url(self.port, "live")
        threading.Thread(target=self._server.serve_forever, args=[0.02]).start()

    def close(self):
        self.stop.set()
        self._server.shutdown()
        self._server.server_close()
