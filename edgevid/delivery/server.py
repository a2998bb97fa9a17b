"""A small read-only HTTP server for pictures that other web pages must not get at.

Binding to loopback does not keep them out: a page can point its own DNS name at 127.0.0.1 and
then read this server as its own. The request still carries that name, so names are checked.
"""

import contextlib
import http.server
import ipaddress
import logging
import re
import socket
import socketserver
import sys
import threading
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from edgevid.errors import DeliveryError, UsageError

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 64
TIMEOUT_S = 10  # for a viewer that stops sending or reading
_PLACE = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]*))(?::([0-9]{1,5}))?", re.ASCII | re.IGNORECASE)
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
_TEXT = "text/plain; charset=utf-8"


class Reply(NamedTuple):
    kind: str
    body: bytes
    status: int = 200


def parse_address(address: int | str) -> tuple[str, int]:
    text = str(address).strip().removeprefix("http://").rstrip("/")
    found = _PLACE.fullmatch(text if ":" in text else f":{text}")
    if not found or not found[3] or int(found[3]) > 65535:
        raise UsageError(
            f"Cannot serve at {address!r}. Give a port, such as 8080, or 0.0.0.0:8080 to let "
            "other machines in."
        )
    return found[1] or found[2] or "127.0.0.1", int(found[3])


class Server(socketserver.ThreadingTCPServer):
    """Runs from its making until `close`. `answer` gives a path's reply, or None."""

    daemon_threads = True
    allow_reuse_address = sys.platform != "win32"  # where it would share a port that is in use
    request_queue_size = MAX_CONNECTIONS

    def __init__(
        self, host: str, port: int, names: Iterable[str], answer: Callable[[str], Reply | None]
    ) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            super().__init__((host, port), _Handler)
        except (OSError, TypeError) as error:
            cause = getattr(error, "strerror", None) or error
            raise DeliveryError(
                f"Cannot serve at {host}:{port} ({cause}). Give another port or address."
            ) from error
        bound = ipaddress.ip_address(self.socket.getsockname()[0])
        self.is_private, machine = bound.is_loopback, socket.gethostname()
        own = [] if self.is_private else [machine, f"{machine.partition('.')[0]}.local"]
        self._names = {name.lower().rstrip(".") for name in ("localhost", host, *own, *names)}
        shown = machine if bound.is_unspecified else f"[{host}]" if ":" in host else host
        self.url = f"http://{shown}:{self.server_address[1]}/"
        self._answer = answer
        self._viewers: set[socket.socket] = set()
        self._thread = threading.Thread(
            target=self.serve_forever, args=[0.2], name="edgevid page", daemon=True
        )
        self._thread.start()

    def close(self) -> None:
        self.shutdown()
        self._thread.join()
        self.server_close()
        for viewer in self._viewers.copy():
            with contextlib.suppress(OSError):
                viewer.shutdown(socket.SHUT_RDWR)

    def reply(self, host: str, path: str) -> Reply:
        if not self._knows(host):
            words = b"edgevid does not answer to this name. Use its IP address, or --serve-name.\n"
            return Reply(_TEXT, words, 403)
        return self._answer(path) or Reply(_TEXT, b"There is nothing here.\n", 404)

    def _knows(self, host: str) -> bool:
        if not (found := _PLACE.fullmatch(host)):
            return False
        name = (found[1] or found[2]).lower().rstrip(".")
        with contextlib.suppress(ValueError):
            return bool(ipaddress.ip_address(name))  # which no DNS has a say in
        return name in self._names

    def verify_request(self, request: Any, _: Any) -> bool:
        self._viewers.add(request)
        return len(self._viewers) <= MAX_CONNECTIONS

    def close_request(self, request: Any) -> None:
        self._viewers.discard(request)
        super().close_request(request)

    def handle_error(self, *_: Any) -> None:
        if not isinstance(sys.exc_info()[1], OSError):  # else a viewer has left
            log.exception("The page failed.")


class _Handler(http.server.BaseHTTPRequestHandler):
    server: Server
    protocol_version = "HTTP/1.1"
    timeout = TIMEOUT_S
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        reply = self.server.reply(self.headers.get("Host", ""), self.path.partition("?")[0])
        self.send_response_only(reply.status)
        length = str(len(reply.body))
        for pair in (*_HEADERS.items(), ("Content-Type", reply.kind), ("Content-Length", length)):
            self.send_header(*pair)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(reply.body)

    do_HEAD = do_GET

    def log_message(self, *_: Any) -> None:
        pass
