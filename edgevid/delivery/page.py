"""One page that shows a headless device's cameras, scores and events, and its /metrics.

Viewers ask, on threads of the server's own, for whatever is newest. Nothing is queued for them,
so a slow one only sees fewer pictures, and nothing is drawn while nobody looks.
"""

import dataclasses
import json
import logging
import re
import threading
import time
from collections.abc import Sequence
from importlib import resources
from typing import Any

from edgevid.bundle import ModelSpec
from edgevid.delivery import metrics
from edgevid.delivery.board import Board, leaders, seen_part, whole
from edgevid.delivery.server import Reply, Server, parse_address
from edgevid.runtime.feeds import Feed
from edgevid.video import draw

log = logging.getLogger(__name__)

_FILES = {
    "/": ("index.html", "text/html; charset=utf-8"),
    "/page.css": ("page.css", "text/css; charset=utf-8"),
    "/page.js": ("page.js", "text/javascript; charset=utf-8"),
}
_BARS = 5
_HEIGHT = 480
_FRESH_S = 0.1  # an answer is made no more often than this, however many ask


class Page(Board):
    """Serves on a port of loopback, or on "host:port". Port 0 takes any that is free: see `url`.

    It answers to IP addresses, localhost, this machine's name and `names`, and to no others.
    """

    def __init__(self, address: int | str = 8080, names: Sequence[str] = ()) -> None:
        self._address = parse_address(address)
        self._names = [names] if isinstance(names, str) else names
        self.url = ""

    def open(self, spec: ModelSpec, feeds: Sequence[Feed]) -> None:
        super().open(spec, feeds)
        for feed in feeds:
            feed.keeps_picture = True
        self._numbers = {feed: number for number, feed in enumerate(feeds)}
        self._thresholds = [output.event_thresholds() for output in spec.outputs]
        self._making = threading.Lock()  # all viewers together get one core at most
        self._made: dict[str, tuple[float, object, Reply]] = {}
        self._server = Server(*self._address, self._names, self._answer)
        self.url = self._server.url
        log.info("The page is at %s", self.url)
        if not self._server.is_private:
            log.warning("Anyone who can reach that port can see the cameras: it has no login.")

    def on_end(self, feed: Feed) -> None:
        if not self.shows(feed):
            feed.picture = None
            self._made.pop(f"/picture/{self._numbers[feed]}.jpg", None)

    def close(self) -> None:
        self._server.close()

    def _answer(self, path: str) -> Reply | None:
        if path in _FILES:
            name, kind = _FILES[path]
            return Reply(kind, (resources.files(__package__) / "static" / name).read_bytes())
        feed = picture = None
        if asked := re.fullmatch(r"/picture/(0|[1-9][0-9]{0,8})\.jpg", path):
            feed = self.feeds[int(asked[1])] if int(asked[1]) < len(self.feeds) else None
            if (picture := feed and feed.picture) is None:
                return None
        elif path not in ("/state.json", "/metrics"):
            return None
        with self._making:
            then, before, reply = self._made.get(path, (0.0, None, None))
            if reply and (time.monotonic() - then < _FRESH_S or (feed and before is picture)):
                return reply
            if feed and picture:
                small = draw.thumbnail(whole(feed.camera, picture), min(picture.height, _HEIGHT))
                reply = Reply("image/jpeg", draw.jpeg(small))
            elif path == "/metrics":
                reply = Reply(metrics.CONTENT_TYPE, metrics.metrics(self).encode(errors="replace"))
            else:
                reply = Reply("application/json", json.dumps(self._state()).encode())
            self._made[path] = time.monotonic(), picture, reply
        return reply

    def _state(self) -> dict[str, Any]:
        newest = {
            (feed, event.id): event.as_dict() | {"source": feed.name}
            for feed, event in list(self.recent)
        }
        return {
            "sources": list(map(self._source, self.shown())),
            "events": [*newest.values()][::-1],
        }

    def _source(self, feed: Feed) -> dict[str, Any]:
        prediction, picture = self.current(feed), feed.picture
        ranks = leaders(self.spec, prediction, _BARS) if prediction else []
        return {
            "number": self._numbers[feed],
            "name": feed.name,
            "ended": feed.ended,
            "time": prediction and prediction.time,
            "ready": bool(prediction and prediction.ready),
            "seen": picture and seen_part(self.spec, feed.camera, picture),
            "scores": [
                {"output": output.name, "label": label, "score": score, "threshold": own.get(label)}
                for output, own, rank in zip(
                    self.spec.outputs, self._thresholds, ranks, strict=False
                )
                for label, score in sorted(rank)
            ],
            "open": [event.label for event in self.going[feed].values()],
            "stats": dataclasses.asdict(self.stats(feed)),
        }
