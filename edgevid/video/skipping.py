"""Decide, ahead of the decoder, which of a recording's frames a stream will not want.

Whether a frame is the first to reach a grid point depends on the one shown before it, which may
be stored after it. So packets are read a little ahead and their stamps put in display order.
The plan is checked against what the decoder gives, and abandoned at the first difference.
"""

import heapq
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import av

from edgevid.video.frame import Timeline

REORDER_DEPTH = 20  # packets; encoders put at most 16 frames between two references
PROOF_FRAMES = 3  # decoded in full, to see that each packet is one frame
_MAX_UNPLANNED = 600  # packets for which the decoder has given no frame with a stamp


class Skipper:
    def __init__(self, timeline: Timeline, wanted: Callable[[float], object], depth: int) -> None:
        self._timeline = timeline
        self._wanted = wanted
        self._depth = depth
        self._unplanned: list[int] = []  # a heap
        self._plan: dict[int, bool] = {}  # in display order: whether each stamp is wanted
        self._planned_to = self._stored_to = float("-inf")
        self._planning = True
        self._proved = 0

    def plan(self, packets: Iterable["av.Packet[Any]"]) -> Iterator[tuple["av.Packet[Any]", bool]]:
        """Each packet, and whether its frame is wanted."""
        ahead: deque[av.Packet[Any]] = deque()
        for packet in packets:
            if self._planning and packet.size and not packet.is_discard:
                self._note(packet.pts, packet.dts)
            ahead.append(packet)
            if len(ahead) > self._depth:
                yield self._decide(ahead.popleft())
        while ahead:
            yield self._decide(ahead.popleft())

    def skipped_before(self, stamp: int | None) -> list[int]:
        """The stamps of the frames left out before this one, which the decoder has just given."""
        if stamp is not None and not self._proved:
            self._timeline.start_at(stamp)
            self._unplanned = sorted(s for s in self._unplanned if s >= stamp)
            self._planned_to = stamp - 1
        self._extend(stamp)
        skipped: list[int] = []
        for planned, wanted in self._plan.items():
            if planned == stamp:
                for done in (*skipped, planned):
                    del self._plan[done]
                self._proved += 1
                return skipped
            if wanted or self._proved < PROOF_FRAMES:
                break
            skipped.append(planned)
        self._planning = False
        self._plan.clear()
        return []

    def is_planning(self) -> bool:
        return self._planning

    def rest(self) -> list[int] | None:
        """The frames left out after the last one decoded; None if a wanted one never came."""
        return None if any(self._plan.values()) else list(self._plan)

    def _note(self, stamp: int | None, stored: int | None) -> None:
        stored_at = self._stored_to if stored is None else stored
        stuck = len(self._unplanned) > _MAX_UNPLANNED
        if stuck or stamp is None or stamp <= self._planned_to or stamp in self._unplanned:
            self._planning = False
        else:
            heapq.heappush(self._unplanned, stamp)
            self._planning, self._stored_to = stored_at >= self._stored_to, stored_at

    def _extend(self, until: int | None) -> None:
        unplanned = self._unplanned
        while self._planning and until is not None and unplanned and unplanned[0] <= until:
            self._planned_to = stamp = heapq.heappop(unplanned)
            self._plan[stamp] = bool(self._wanted(self._timeline.seconds(stamp)))

    def _decide(self, packet: "av.Packet[Any]") -> tuple["av.Packet[Any]", bool]:
        if self._proved < PROOF_FRAMES or (stamp := packet.pts) is None or not self._planning:
            return packet, True
        self._extend(stamp)
        return packet, self._plan.get(stamp, True)
