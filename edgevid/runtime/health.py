"""Tell a broken camera from a quiet one.

Only key frames are looked at, and of each only some 3,000 pixels.
"""

import logging
import zlib
from collections.abc import Callable

import numpy as np

from edgevid.video.picture import Picture, Pixels

log = logging.getLogger(__name__)

DARK_LEVEL = 24  # of 255: all but 1% of a dark picture is at or below it
DARK_S = 2.0
FROZEN_S = 5.0  # of repeated frames that include an I-frame
FROZEN_WITHOUT_I_FRAME_S = 60.0  # of repeated frames that do not; longer than a dynamic GOP
_RECOVERY_FRAME_COUNT = 4  # new frames, with no repeated I-frame between them, that end `frozen`
_CODING_NOISE = 24  # how far a codec moves a pixel of a picture that does not change
_REMEMBERED = 256  # samples
_RECENT = 0xFFFF  # a bit for each of the last 16 key frames
_OVERLOADED_DROPS = 4
STATES = ("ok", "lost", "dark", "frozen", "overloaded")
_MEANING = {
    "ok": "",
    "dark": "the picture is black. Check the lens and the light",
    "frozen": "it sends the same picture again and again",
    "overloaded": "key frames are being dropped. Use fewer cameras, or their smaller streams",
}


class Health:
    """One camera's state, which is one of STATES. Changes are logged."""

    def __init__(self, name: str) -> None:
        self.state = "ok"
        self.changed: Callable[[str], None] | None = None
        self._name = name
        self._announced: str | None = "ok"
        self._dark = self._frozen = self._overloaded = False
        self._drops = self._new_frame_count = 0
        self._has_repeated_i_frame = False  # since the last new frame
        self._seen: dict[int, None] = {}
        self._anchor: list[Pixels] = []
        self._lit_at = self._new_at = self._time = float("inf")

    def await_connection(self) -> None:
        """Be `lost`, without logging it, until the first frame."""
        self.state, self._announced = "lost", None

    def see(self, picture: Picture, time: float, has_new_i_frame: bool = True) -> None:
        """Update the state with a sampled frame.

        `has_new_i_frame` is whether this frame, or one since the previous call, was an I-frame.
        """
        if time < self._time:
            self._lit_at = self._new_at = time
        self._time = time
        steps = picture.height // 48 or 1, picture.width // 64 or 1
        plane_count = len(picture.planes) if picture.to_rgb is None else 1
        samples = [picture.read_plane(index, *steps).copy() for index in range(plane_count)]
        if not _is_dark(samples, picture):
            self._lit_at = time
        self._dark = time - self._lit_at >= DARK_S
        self._check_frozen(samples, time, has_new_i_frame)
        self._drops = self._drops << 1 & _RECENT
        self._overloaded &= self._drops > 0
        states = {"dark": self._dark, "frozen": self._frozen, "overloaded": self._overloaded}
        state = next((name for name, holds in states.items() if holds), "ok")
        self._enter(state, _MEANING[state])

    def dropped(self, count: int) -> None:
        self._drops |= _RECENT >> max(16 - count, 0)
        self._overloaded |= self._drops.bit_count() >= _OVERLOADED_DROPS

    def lost(self, cause: str) -> None:
        self._enter("lost", cause)

    def _check_frozen(self, samples: list[Pixels], time: float, has_new_i_frame: bool) -> None:
        # Sensor noise makes every I-frame unique. The P-frames of a static scene can consist of
        # skipped macroblocks only, so their identical pixels do not show that the sensor stopped.
        # A re-encoded still image cycles through a few similar versions, hence the set of hashes.
        mark = zlib.crc32(b"".join(sample.data for sample in samples))
        if mark in self._seen and _are_close(samples, self._anchor):
            self._has_repeated_i_frame |= has_new_i_frame
            timeout_s = FROZEN_S if self._has_repeated_i_frame else FROZEN_WITHOUT_I_FRAME_S
            has_timed_out = time - self._new_at >= timeout_s
            if has_new_i_frame or has_timed_out:
                self._new_frame_count = 0
            self._frozen |= has_timed_out
            return
        self._new_frame_count += 1
        self._has_repeated_i_frame = False
        self._frozen = (
            self._frozen
            and self._new_frame_count < _RECOVERY_FRAME_COUNT
            and _are_close(samples, self._anchor)
        )
        self._anchor, self._new_at, self._seen[mark] = samples, time, None
        if len(self._seen) > _REMEMBERED:
            del self._seen[next(iter(self._seen))]

    def _enter(self, state: str, why: str) -> None:
        self.state = state
        if state != self._announced:
            self._announced = state
            level = logging.INFO if state == "ok" else logging.WARNING
            details = {"camera": self._name, "state": state}
            log.log(level, "%s is %s%s.", self._name, state, why and f": {why}", extra=details)
            if changed := self.changed:
                changed(state)


def _is_dark(samples: list[Pixels], picture: Picture) -> bool:
    limited = picture.to_rgb is not None and picture.to_rgb[0, 0] > 1.01
    level = 16 + DARK_LEVEL * 219 // 255 if limited else DARK_LEVEL
    return all(np.count_nonzero(sample > level) <= sample.size // 100 for sample in samples)


def _are_close(samples: list[Pixels], others: list[Pixels]) -> bool:
    return all(
        a.shape == b.shape and (np.maximum(a, b) - np.minimum(a, b)).max() <= _CODING_NOISE
        for a, b in zip(samples, others, strict=False)
    )
