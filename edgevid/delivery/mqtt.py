"""Publish events and camera states to an MQTT broker, through its restarts.

Nothing here waits for the network: the client has a thread of its own, and events wait in memory
while the broker is away.
"""

import contextlib
import json
import logging
import re
import secrets
import socket
import ssl
import sys
import threading
import time
from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, unquote, urlsplit

from edgevid.bundle import ModelSpec
from edgevid.errors import DeliveryError, UsageError, require_extra
from edgevid.runtime.events import Event
from edgevid.runtime.feeds import Feed
from edgevid.runtime.outlet import Outlet
from edgevid.video.passwords import redact

if TYPE_CHECKING:
    from paho.mqtt.reasoncodes import ReasonCode

log = logging.getLogger(__name__)

MAX_WAITING = 10_000  # announcements; past this the oldest are dropped
KEEPALIVE_S = 10
GRACE_S = 3.0  # for subscribers to return to a broker that has, before it is sent what waited
PATIENCE_S = 5.0  # for the broker's first answer, and at the end for what still waits
_IN_FLIGHT = 20
_MAX_LEVEL = 1000  # characters of a name in a topic
_PORTS = {"mqtt": 1883, "mqtts": 8883}
_ONCE_AT_LEAST = 1


def topic_level(name: str) -> str:
    """A name as one level of a topic, percent-encoded where MQTT would give it a meaning."""
    return "".join(
        quote(c, safe="", errors="replace") if c in "/+#%$" or not c.isprintable() else c
        for c in name[:_MAX_LEVEL]
    )


class Mqtt(Outlet):
    """Publishes to mqtt://user:password@host:port/prefix, or to mqtts://… over verified TLS.

    The prefix is by default edgevid/HOSTNAME. Below it are `status`, `CAMERA/state` and
    `CAMERA/event/LABEL`.
    """

    def __init__(self, url: str) -> None:
        require_extra("Publishing to MQTT", "mqtt", ["paho"])
        scheme, _, rest = (
            (url if re.match(r"\s*\w+://", url) else f"://{url}").strip().partition("://")
        )
        login, _, place = rest.rpartition("@")  # people paste passwords unescaped
        self._scheme = scheme.lower() or "mqtt"
        self.name = redact(f"{self._scheme}://{place}")
        try:
            parts = urlsplit(f"//{place}", allow_fragments=False)
            host = (parts.hostname or "").encode("idna").decode()  # else paho's thread would die
            self._address = host, parts.port or _PORTS[self._scheme]
            usable = self._scheme in _PORTS and host and not parts.query
        except (ValueError, KeyError):
            usable = False
        if not usable:
            raise UsageError(
                "The broker's address must be like mqtt://host, or in full "
                "mqtts://user:password@host:8883/prefix."
            )
        user, has_password, password = login.partition(":")
        self._login = (unquote(user), unquote(password) if has_password else None) if user else None
        self.prefix = (
            unquote(parts.path).strip("/") or f"edgevid/{topic_level(socket.gethostname())}"
        )
        if re.search(r"[+#]|^\$", self.prefix) or not self.prefix.isprintable():
            raise UsageError(f"The prefix in {self.name} may not hold + or #, or start with $.")

    def __repr__(self) -> str:
        return f"Mqtt({self.name!r})"

    def open(self, spec: ModelSpec, feeds: Sequence[Feed]) -> None:
        from paho.mqtt.client import Client
        from paho.mqtt.enums import CallbackAPIVersion

        self._heard: dict[str, Feed] = {}  # by topic. One that is still connecting is not "lost"
        self._changed = threading.Condition()
        self._waiting: deque[tuple[str, str]] = deque(maxlen=MAX_WAITING)
        self._stale: dict[str, Feed | None] = {}  # retained topics to publish; None is the status
        self._unconfirmed: dict[int, bool] = {}  # by message id: whether it is an event
        self._confirmed: set[int] = set()
        self._release_at: float | None = None  # None while there is no connection
        self._fault: str | None = None
        self._answered = self._refused = self._closing = self._done = False
        self._dropped = 0
        client = self._client = Client(
            CallbackAPIVersion.VERSION2, f"edgevid{secrets.token_hex(8)}"
        )
        if self._login:
            client.username_pw_set(*self._login)
        if self._scheme == "mqtts":
            client.tls_set_context(ssl.create_default_context())
        client.will_set(f"{self.prefix}/status", "offline", _ONCE_AT_LEAST, retain=True)
        client.reconnect_delay_set(1, 2)
        client.on_connect, client.on_connect_fail = self._connected, self._unreachable
        client.on_disconnect, client.on_publish = self._disconnected, self._published
        client.connect_async(*self._address, keepalive=KEEPALIVE_S)
        self._sender = threading.Thread(target=self._send, name="edgevid mqtt", daemon=True)
        self._sender.start()
        client.loop_start()
        try:
            with self._changed:
                self._changed.wait_for(lambda: self._answered, PATIENCE_S)
            if self._refused:
                raise DeliveryError(f"{self.name} {self._fault}")
        except BaseException:
            self._stop()
            raise

    def on_event(self, feed: Feed, event: Event) -> None:
        topic = f"{self.prefix}/{topic_level(feed.name)}/event/{topic_level(event.label)}"
        with self._changed:
            if len(self._waiting) == MAX_WAITING:
                if not self._dropped:
                    log.error("Too many events wait for %s: the oldest are dropped.", self.name)
                self._dropped += 1
            self._waiting.append((topic, json.dumps(event.as_dict())))
            self._changed.notify_all()

    def on_state(self, feed: Feed, state: str) -> None:
        if feed.live:
            with self._changed:
                topic = f"{self.prefix}/{topic_level(feed.name)}/state"
                self._stale[topic] = self._heard[topic] = feed
                self._changed.notify_all()

    def close(self) -> None:
        try:
            with self._changed:
                self._closing = True
                self._mark_stale()
                if self._release_at is not None or self._owed():
                    self._changed.wait_for(self._is_sent, PATIENCE_S + GRACE_S)
                lost = self._dropped + self._owed()
        finally:
            self._stop()
        if lost:
            raise DeliveryError(
                f"{lost} announcements of events did not reach {self.name}. "
                "Check the address, and that the broker is running."
            )

    def _owed(self) -> int:
        return len(self._waiting) + sum(self._unconfirmed.values())

    def _is_sent(self) -> bool:
        return not (self._waiting or self._stale or self._unconfirmed)

    def _stop(self) -> None:
        with self._changed:
            self._done = True
            self._changed.notify_all()
        self._sender.join()
        self._client.disconnect()
        with contextlib.suppress(AttributeError):  # paho's, if its thread ends at that moment
            self._client.loop_stop()

    def _mark_stale(self) -> None:
        """A broker that starts again may have forgotten what it retained."""
        self._stale.update(self._heard)
        self._stale[f"{self.prefix}/status"] = None
        self._changed.notify_all()

    def _send(self) -> None:
        # paho calls back with its own locks held, so ours is never held around a call to it.
        while message := self._next():
            topic, payload, retain = message
            number = self._client.publish(topic, payload, _ONCE_AT_LEAST, retain).mid
            with self._changed:
                is_event = self._unconfirmed.pop(-1)
                if number not in self._confirmed:
                    self._unconfirmed[number] = is_event
                self._confirmed.clear()
                self._changed.notify_all()

    def _next(self) -> tuple[str, str, bool] | None:
        """Wait for something that can be sent, which then counts as unconfirmed under -1."""
        with self._changed:
            while not self._done:
                delay = None
                if self._release_at is not None and len(self._unconfirmed) < _IN_FLIGHT:
                    delay = self._release_at - time.monotonic() if self._waiting else None
                    if delay is not None and delay <= 0:
                        self._unconfirmed[-1] = True
                        return (*self._waiting.popleft(), False)
                    if self._stale and not (self._closing and self._waiting):
                        self._unconfirmed[-1] = False
                        topic = next(iter(self._stale))
                        return topic, self._state(self._stale.pop(topic)), True
                self._changed.wait(delay)
        return None

    def _state(self, feed: Feed | None) -> str:
        return "offline" if self._closing else feed.health.state if feed else "online"

    def _published(self, _: Any, __: Any, number: int, *___: Any) -> None:
        with self._changed:
            if self._unconfirmed.pop(number, None) is None:  # before `publish` has returned
                self._confirmed.add(number)
            self._changed.notify_all()

    def _connected(self, _: Any, __: Any, ___: Any, reason: "ReasonCode", *____: Any) -> None:
        if reason.is_failure:
            refused = reason in ("Not authorized", "Bad user name or password")
            advice = "Check the user name and password." if refused else "Check its log."
            self._fail(f"refused the connection ({reason}). {advice}", refused)
            return
        with self._changed:
            if self._fault:
                log.info("%s is connected.", self.name)
            self._release_at = time.monotonic() + (GRACE_S if self._fault else 0)
            self._fault, self._answered = None, True
            self._mark_stale()

    def _unreachable(self, *_: Any) -> None:
        error = sys.exc_info()[1]  # paho calls this while it handles the error
        if isinstance(error, ssl.SSLCertVerificationError):
            advice = "Name its authority's certificate in SSL_CERT_FILE."
            self._fail(f"is not trusted ({error.verify_message}). {advice}", refused=True)
        else:
            cause = getattr(error, "strerror", None) or "no answer"
            self._fail(f"cannot be reached ({cause}).")

    def _disconnected(self, *_: Any) -> None:
        if not self._done:
            self._fail("has closed the connection, or fallen silent.")

    def _fail(self, fault: str, refused: bool = False) -> None:
        with self._changed:
            self._refused |= refused and not self._answered
            if not self._refused and (not self._fault or (refused and fault != self._fault)):
                log.warning("%s %s Events wait while it is tried again.", self.name, fault)
            if refused or not self._fault:
                self._fault = fault
            self._release_at, self._answered = None, True
            self._changed.notify_all()
