"""What there is to show of each source, for the terminal's table, the page and saved video."""

import time
from collections import Counter, deque
from collections.abc import Sequence

import numpy as np

from edgevid.bundle import ModelSpec
from edgevid.kernels.preprocess import get_uncropped_size
from edgevid.runtime.events import Event
from edgevid.runtime.feeds import Feed
from edgevid.runtime.outlet import Outlet
from edgevid.runtime.prediction import Prediction
from edgevid.runtime.stats import Stats
from edgevid.video.picture import Picture
from edgevid.video.sources import Camera

NOTHING = "(nothing)"
_FEW = 16  # sources; of more, recordings are shown only while they are read
_RECENT = 100  # announcements
_STATS_S = 1.0


class Board(Outlet):
    """Only stores references, so the stream pays nothing for those who read it from elsewhere."""

    def open(self, spec: ModelSpec, feeds: Sequence[Feed]) -> None:
        self.spec, self.feeds = spec, list(feeds)
        self.latest: dict[Feed, Prediction] = {}
        self.going: dict[Feed, dict[str, Event]] = {feed: {} for feed in feeds}
        self.recent: deque[tuple[Feed, Event]] = deque(maxlen=_RECENT)
        self.counts: dict[Feed, Counter[str]] = {feed: Counter() for feed in feeds}
        self._stats: dict[Feed, tuple[float, Stats]] = {}

    def on_prediction(self, feed: Feed, prediction: Prediction) -> None:
        self.latest[feed] = prediction

    def on_event(self, feed: Feed, event: Event) -> None:
        self.recent.append((feed, event))
        others = {key: other for key, other in self.going[feed].items() if key != event.id}
        self.going[feed] = others if event.end is not None else others | {event.id: event}
        self.counts[feed][event.label] += event.end is None

    def shown(self) -> list[Feed]:
        return list(filter(self.shows, self.feeds))

    def shows(self, feed: Feed) -> bool:
        return len(self.feeds) <= _FEW or feed.live or (feed in self.latest and not feed.ended)

    def current(self, feed: Feed) -> Prediction | None:
        """None for a lost camera, whose last label says nothing of the present."""
        return None if feed.health.state == "lost" else self.latest.get(feed)

    def stats(self, feed: Feed) -> Stats:
        """At most a second old, however many ask."""
        then, stats = self._stats.get(feed, (0.0, None))
        stale = time.monotonic() - then > _STATS_S or feed.ended
        if not stats or stale or not stats.key_frames or stats.state != feed.health.state:
            self._stats[feed] = time.monotonic(), (stats := feed.stats())
        return stats


def leaders(spec: ModelSpec, prediction: Prediction, count: int) -> list[list[tuple[str, float]]]:
    """Each output's highest scores, as events see them, with NOTHING where a model can say so."""
    ranks = []
    for output in spec.outputs:
        labels, scores = output.labels, prediction.event_scores
        if isinstance(scores, dict):
            scores = scores[output.name]
        if output.gated and output.activation == "softmax":
            labels, scores = (*labels, NOTHING), np.append(scores, 1 - scores.sum())
        scores = np.nan_to_num(scores).clip(0, 1)
        best = np.argsort(-scores, kind="stable")[:count]
        ranks.append([(labels[index], float(scores[index])) for index in best])
    return ranks


def whole(camera: Camera, picture: Picture) -> Picture:
    """All of the picture, the way round that the model has it."""
    return Camera(0, mirror=camera.mirror).view(picture)


def seen_part(spec: ModelSpec, camera: Camera, picture: Picture) -> tuple[float, ...]:
    """Left, top, right and bottom of the model's input, as shares of `whole`."""
    left, top, right, bottom = camera.region or (0, 0, 1, 1)
    if camera.mirror:
        left, right = 1 - right, 1 - left
    preprocess = spec.branches[0].preprocess
    resized = get_uncropped_size(preprocess, camera.view(picture))
    down, across = (
        (1 - kept / side) / 2 for kept, side in zip(preprocess.size, resized, strict=True)
    )
    across, down = across * (right - left), down * (bottom - top)
    return left + across, top + down, right - across, bottom - down
