"""What `run` shows in a terminal."""

import sys
from collections.abc import Sequence

from rich.console import Console
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from edgevid.bundle import ModelSpec
from edgevid.cli.lines import announcement, one_line
from edgevid.delivery.board import Board, leaders
from edgevid.runtime import Event
from edgevid.runtime.feeds import Feed

_FRAME_ROWS = 4  # of a terminal, that the table's headings and the cursor take
_NAME_WIDTH = 20


def _tail(name: str) -> str:
    """Paths and addresses differ at their ends."""
    return name if len(name) <= _NAME_WIDTH else f"…{name[1 - _NAME_WIDTH :]}"


class LiveTable(Board):
    """A row a source, redrawn by a thread of its own. Events and messages scroll above it."""

    def open(self, spec: ModelSpec, feeds: Sequence[Feed]) -> None:
        super().open(spec, feeds)
        self._console = Console(highlight=False)
        self._live = Live(
            console=self._console, get_renderable=self._table, redirect_stderr=sys.stderr.isatty()
        )
        self._live.start(refresh=True)

    def on_event(self, feed: Feed, event: Event) -> None:
        super().on_event(feed, event)
        self._console.print(Text(announcement(feed, event, len(self.feeds) > 1)))

    def close(self) -> None:
        self._stats.clear()
        self._live.stop()

    def _table(self) -> Table:
        figures = ("confidence", "time", "fps", "latency", "memory")
        table = Table(
            Column("source", no_wrap=True),
            Column("state", no_wrap=True),
            Column("label", no_wrap=True, ratio=1),
            *(Column(name, justify="right", no_wrap=True) for name in figures),
            box=None,
            expand=True,
            pad_edge=False,
            width=min(self._console.width, 110),
        )
        feeds, room = self.shown(), max(self._console.height - _FRAME_ROWS, 1)
        if len(feeds) > room:
            feeds = sorted(feeds, key=lambda f: (not self.going[f], f.health.state == "ok"))
            table.caption = f"and {len(feeds) - room} more"
        for feed in feeds[:room]:
            table.add_row(*self._row(feed))
        return table

    def _row(self, feed: Feed) -> list[Text]:
        stats, prediction = self.stats(feed), self.current(feed)
        label = confidence = time = ""
        if prediction:
            best = [rank[0] for rank in leaders(self.spec, prediction, 1)]
            label = ", ".join(name for name, _ in best)
            confidence = ", ".join(f"{score:.0%}" for _, score in best)
            time = f"{prediction.time:.1f} s"
        emphasis = (
            "bold red" if self.going[feed] else "" if prediction and prediction.ready else "dim"
        )
        state = "ended" if feed.ended else stats.state
        figures = f"{stats.fps:.0f}", f"{stats.latency_ms:.1f} ms", f"{stats.memory_mb:.0f} MB"
        figures = ("", "", figures[2]) if state == "lost" else figures
        return [
            Text(_tail(one_line(feed.name))),
            Text(state, {"ok": "green", "ended": "dim"}.get(state, "yellow")),
            Text(one_line(label), emphasis),
            *map(Text, (confidence, time, *figures)),
        ]
