"""Remember, on this machine only, which clips a checkpoint was trained on.

A checkpoint holds no paths, and `export` still needs clips to calibrate on and others to check on.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from edgevid.datasets.clips import Clip
from edgevid.files import recall, remember
from edgevid.video.clip import Span


def remember_clips(fingerprint: str, fitted: Sequence[Clip], held_out: Sequence[Clip]) -> None:
    sides = [
        [(str(c.path.resolve()), c.labels, c.span, c.fps) for c in clips]
        for clips in (fitted, held_out)
    ]
    remember("clips", fingerprint, sides)


def recall_clips(fingerprint: str) -> tuple[list[Clip], list[Clip]]:
    """The fitted and the held-out clips that are still where they were."""
    sides: list[list[Any]] = recall("clips", fingerprint) or [[], []]
    fitted, held_out = (
        [
            Clip(Path(path), tuple(labels), span=span and Span(*span), fps=fps)
            for path, labels, span, fps in side
            if Path(path).exists()
        ]
        for side in sides
    )
    return fitted, held_out
