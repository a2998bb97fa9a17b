"""Cameras on loopback, and ways to break them. The soak benchmarks use these too."""

import base64
import contextlib
import http.server
import json
import select
import shutil
import signal
import socket
import ssl
import subprocess
import threading
import time
from pathlib import Path
from urllib.parse import quote

import av

from tests.live import probe

HOST = "127.0.0.1"
USER, PASSWORD = "viewer", "s3cr#t@Zq9"
_INSTALLED = Path(__file__).resolve().parents[2] / "build" / "mediamtx" / "bin"
MEDIAMTX = shutil.which("mediamtx") or shutil.which("mediamtx", path=_INSTALLED)
_QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


def wait_until(condition, seconds=15):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still not so after {seconds} s"
        time.sleep(0.02)
    return value


def reserve_port():
    """A socket that holds a port and refuses connections, until it is closed or told to listen."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind((HOST, 0))
    return holder


def rtsp_url(port, path, password=PASSWORD):
    return f"rtsp://{USER}:{quote(password, safe='')}@{HOST}:{port}/{path}"


def certify(folder):
    """The files of a self-signed certificate for HOST, and of its key."""
    certificate, key = folder / "certificate.pem", folder / "key.pem"
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    names = ["-addext", f"subjectAltName=IP:{HOST}", "-keyout", key, "-out", certificate]
    subprocess.run([*make.split(), *names], check=True, capture_output=True)
    return certificate, key


class Closing(contextlib.AbstractContextManager):
    def __exit__(self, *_):
        self.close()


class RtspServer(Closing):
    """mediamtx, with RTSP over TCP as its only listener. Reading needs a password."""

    def __init__(self, folder, **more):
        self._holder = reserve_port()  # so that the port stays ours while the server is down
        self.port = self._holder.getsockname()[1]
        off = ("rtmp", "hls", "webrtc", "srt", "api", "metrics", "pprof", "playback")
        settings = dict.fromkeys(off, False) | {
            "rtspAddress": f"{HOST}:{self.port}",
            "rtspTransports": ["tcp"],
            "readTimeout": "60s",
            "authInternalUsers": [
                {"user": "any", "permissions": [{"action": "publish"}]},
                {"user": USER, "pass": PASSWORD, "permissions": [{"action": "read"}]},
            ],
            "paths": {"all_others": {}},
        }
        self._settings = Path(folder) / f"mediamtx-{self.port}.yml"
        self._settings.write_text(json.dumps(settings | more))
        self.start()

    def url(self, path, password=PASSWORD):
        return rtsp_url(self.port, path, password)

    def start(self):
        self._process = subprocess.Popen([MEDIAMTX, self._settings], **_QUIET)
        wait_until(self._listens)

    def kill(self):
        self._process.kill()
        self._process.wait()

    def close(self):
        self.kill()
        self._holder.close()

    def has(self, path):
        """Whether something is being published at `path`."""
        login = base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()
        request = f"DESCRIBE rtsp://{HOST}:{self.port}/{path} RTSP/1.0\r\nCSeq: 1\r\n"
        with socket.create_connection((HOST, self.port), 5) as client:
            client.sendall(f"{request}Authorization: Basic {login}\r\n\r\n".encode())
            return client.recv(100).startswith(b"RTSP/1.0 200")

    def _listens(self):
        with socket.socket() as client:
            return client.connect_ex((HOST, self.port)) == 0


def paced(fps, stop):
    """Yield `fps` times a second until `stop` is set, without catching up after a delay."""
    due = time.monotonic()
    while not stop.wait(max(due - time.monotonic(), 0)):
        yield
        due = max(due + 1 / fps, time.monotonic())


class Publisher(Closing):
    """ffmpeg, sending the probe's bar codes to the server, or else a file over and over."""

    def __init__(
        self, server, path, codec="libx264", fps=20, stamped_fps=None, file=None, paint=None
    ):
        self._server, self._path, self._fps = server, path, fps
        self.paint = paint or (lambda: probe.bars(probe.now()))
        source = f"-f rawvideo -pix_fmt gray -s {probe.WIDTH}x{probe.HEIGHT} -probesize 32"
        encode = f"-c:v {codec} -preset ultrafast -tune zerolatency -pix_fmt yuv420p -g {fps}"
        self._arguments = f"{source} -r {stamped_fps or fps} -i - {encode} -threads 1".split()
        if codec == "libx265":
            self._arguments += ["-x265-params", "pools=none:frame-threads=1"]
        if codec == "mjpeg":  # in the one form that RTP carries
            self._arguments += [
                "-pix_fmt",
                "yuvj420p",
                "-huffman",
                "default",
                "-force_duplicated_matrix",
                "1",
            ]
        if file:
            self._arguments = ["-re", "-stream_loop", "-1", "-i", file, "-an", "-c", "copy"]
        self._paints = not file
        self.start()

    def start(self):
        target = f"-f rtsp -rtsp_transport tcp rtsp://{HOST}:{self._server.port}/{self._path}"
        command = ["ffmpeg", "-nostdin", *self._arguments, *target.split()]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0, **_QUIET)
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._feed)
        self._thread.start()
        try:
            wait_until(lambda: self._server.has(self._path), 30)
        except BaseException:
            self.close()
            raise

    def stall(self):
        self._process.send_signal(signal.SIGSTOP)

    def resume(self):
        self._process.send_signal(signal.SIGCONT)

    def close(self):
        self._stop.set()
        self._process.kill()
        self._process.wait()
        self._thread.join()
        self._process.stdin.close()

    def _feed(self):
        with contextlib.suppress(BrokenPipeError):
            for _ in paced(self._fps, self._stop) if self._paints else ():
                self._process.stdin.write(self.paint().tobytes())


class Relay(Closing):
    """A port in front of another. When `mute`, it accepts connections and says nothing."""

    def __init__(self, port):
        self._target = HOST, port
        self._listener = reserve_port()
        self._listener.listen(64)
        self.port = self._listener.getsockname()[1]
        self.mute = False
        self.accepted = 0
        self._peers = {}
        self._stop, self._cut = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._serve)
        self._thread.start()

    def cut(self):
        """Close every connection."""
        self._cut.set()
        wait_until(lambda: not self._cut.is_set())

    def close(self):
        self.cut()
        self._stop.set()
        self._thread.join()
        self._listener.close()

    def _serve(self):
        while not self._stop.is_set():
            if self._cut.is_set():
                while self._peers:
                    self._drop(next(iter(self._peers)))
                self._cut.clear()
            for end in select.select([self._listener, *self._peers], [], [], 0.02)[0]:
                if end is self._listener:
                    self._accept()
                elif end in self._peers:
                    self._forward(end)

    def _accept(self):
        client = self._listener.accept()[0]
        self.accepted += 1
        self._peers[client] = None
        if not self.mute:
            try:
                server = socket.create_connection(self._target, 5)
                self._peers |= {client: server, server: client}
            except OSError:
                self._drop(client)

    def _forward(self, end):
        with contextlib.suppress(OSError):
            if data := end.recv(1 << 16):
                if self._peers[end] and not self.mute:
                    self._peers[end].sendall(data)
                return
        self._drop(end)

    def _drop(self, end):
        for one in filter(None, (end, self._peers[end])):
            del self._peers[one]
            one.close()


class MjpegCamera(Closing):
    """JPEGs over HTTP, with no times, behind a password. `paint` returns grey pictures."""

    def __init__(self, fps=30, certificate=()):
        self.paint = lambda: probe.bars(probe.now())
        self._stop = stop = threading.Event()
        camera, login = self, base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                allowed = self.headers["Authorization"] == f"Basic {login}"
                self.send_response(200 if allowed else 401)
                self.send_header("WWW-Authenticate", 'Basic realm="camera"')
                self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
                self.end_headers()
                with contextlib.suppress(OSError):
                    for _ in paced(fps, stop) if allowed else ():
                        body = jpeg(camera.paint())
                        head = f"Content-Type: image/jpeg\r\nContent-Length: {len(body)}"
                        self.wfile.write(f"--frame\r\n{head}\r\n\r\n".encode() + body + b"\r\n")

            def log_message(self, *_):
                pass

        self._server = http.server.ThreadingHTTPServer((HOST, 0), Handler)
        self.port = self._server.server_port
        scheme = "https" if certificate else "http"
        self.url = rtsp_url(self.port, "video").replace("rtsp", scheme, 1)
        if certificate:
            (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(*certificate)
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        threading.Thread(target=self._server.serve_forever, args=[0.02]).start()

    def close(self):
        self._stop.set()
        self._server.shutdown()
        self._server.server_close()


def jpeg(grey):
    encoder = av.CodecContext.create("mjpeg", "w")
    encoder.height, encoder.width = grey.shape
    encoder.pix_fmt, encoder.thread_count = "yuvj420p", 1
    frame = av.VideoFrame.from_ndarray(grey, "gray").reformat(format="yuvj420p", threads=1)
    return bytes(encoder.encode(frame)[0])


class Follower(Closing):
    """Iterates a watch in a thread. `seen` gathers (when, prediction), on the probe's clock."""

    def __init__(self, watch):
        self.watch, self.seen, self._error, self._closing = watch, [], None, False
        self._thread = threading.Thread(target=self._follow)
        self._thread.start()

    def first(self, condition, seconds=15):
        """The first (when, prediction) whose prediction meets `condition`."""

        def found():
            assert self._error is None, self._error
            return next((item for item in list(self.seen) if condition(item[1])), None)

        return wait_until(found, seconds)

    def states(self):
        return [stats.state for stats in self.watch.stats().values()]

    def close(self):
        self._closing = True
        self.watch.close()
        self._thread.join()
        if self._error:
            raise self._error

    def _follow(self):
        try:
            for prediction in self.watch:
                if not self._closing:  # else it is an old one again, which ends the open events
                    self.seen.append((probe.now(), prediction))
        except Exception as error:
            self._error = error


def resources(pid="self"):
    """A process's resident MB, threads and file descriptors."""
    fields = dict(
        line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines()
    )
    descriptors = len(list(Path(f"/proc/{pid}/fd").iterdir()))
    return int(fields["VmRSS"].split()[0]) * 1024 / 1e6, int(fields["Threads"]), descriptors
