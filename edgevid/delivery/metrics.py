"""A watch's statistics in Prometheus's text format."""

from collections.abc import Iterator

from edgevid.delivery.board import Board
from edgevid.runtime.health import STATES
from edgevid.runtime.stats import peak_memory_mb

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})
_FIELDS = {  # a metric's name: its field of Stats, the factor to base units, and its meaning
    "frames_total": ("frames", 1, "Frames that the source has given."),
    "key_frames_total": ("key_frames", 1, "Frames that the model has run on."),
    "dropped_total": ("dropped", 1, "Key frames lost because inference fell behind."),
    "reconnects_total": ("reconnects", 1, "Times that the camera has come back."),
    "fps": ("fps", 1, "Key frames per second of processing."),
    "latency_median_seconds": ("latency_ms", 1e-3, "From frame in to prediction out, lately."),
    "latency_p99_seconds": ("latency_p99_ms", 1e-3, "The 99th percentile of the same."),
}


def metrics(board: Board) -> str:
    return "".join(f"{line}\n" for line in _lines(board))


def _lines(board: Board) -> Iterator[str]:
    stats = {feed: board.stats(feed) for feed in board.shown()}
    for name, (field, factor, meaning) in _FIELDS.items():
        yield from _header(name, meaning)
        for feed, own in stats.items():
            yield _sample(name, getattr(own, field) * factor, source=feed.name)
    yield from _header("state", "1 for the state that the source is in.")
    for feed, own in stats.items():
        for state in STATES:
            yield _sample("state", int(own.state == state), source=feed.name, state=state)
    # A counter that first appears at 1 shows no increase, and its first event would be missed.
    labels = dict.fromkeys(x for output in board.spec.outputs for x in output.event_thresholds())
    yield from _header("events_total", "Events confirmed.")
    for feed in stats:
        for label in labels:
            yield _sample("events_total", board.counts[feed][label], source=feed.name, label=label)
    yield from _header("events_open", "Events that have not ended.")
    for feed in stats:
        yield _sample("events_open", len(board.going[feed]), source=feed.name)
    yield from _header("peak_memory_bytes", "The process's peak resident memory.")
    yield f"edgevid_peak_memory_bytes {round(peak_memory_mb() * 1e6)}"


def _header(name: str, meaning: str) -> Iterator[str]:
    yield f"# HELP edgevid_{name} {meaning}"
    yield f"# TYPE edgevid_{name} {'counter' if name.endswith('_total') else 'gauge'}"


def _sample(name: str, value: float, **labels: str) -> str:
    pairs = ",".join(f'{key}="{text.translate(_ESCAPES)}"' for key, text in labels.items())
    return f"edgevid_{name}{{{pairs}}} {value}"
