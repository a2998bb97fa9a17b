"""Give a live camera's frames times that follow the real clock.

A camera's own stamps are free of network jitter, but may be missing, made up or drifting.
Arrival times are real, but jittery. So a frame's time is its stamp plus the smallest delay from
stamp to arrival in the last second. Good stamps keep their spacing exactly. Bad ones move that
delay, and time moves with it: it is never ahead of the arrival, nor over a second behind.
"""

from collections import deque

_MEMORY_S = 1.0


class LiveClock:
    def __init__(self) -> None:
        self._delays: deque[tuple[float, float]] = deque()  # (arrival, delay), the delays rising
        self._stamp = self._time = float("-inf")

    def time(self, stamp: float | None, arrival: float) -> float:
        """A frame's time on the clock that `arrival` was read from. Both are in seconds."""
        delays = self._delays
        if stamp is None or stamp <= self._stamp:
            delays.clear()
        self._stamp = stamp = arrival if stamp is None else stamp
        delay = arrival - stamp
        while delays and delays[-1][1] >= delay:
            delays.pop()
        delays.append((arrival, delay))
        while delays[0][0] < arrival - _MEMORY_S:
            delays.popleft()
        self._time = max(self._time, stamp + delays[0][1])
        return self._time
