"""Generated clips whose classes differ only in motion: a patch crosses a scene.

Scene, patch, path and pace are drawn without regard to the class, so no single frame tells it.
"""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgevid.datasets.clips import Event
from edgevid.progress import track
from edgevid.video.picture import Pixels
from edgevid.video.write import write_video

DIRECTIONS = {"down": (1, 0), "left": (0, -1), "right": (0, 1), "up": (-1, 0)}  # rows, columns
FPS = 8
SECONDS = 2
Place = NDArray[np.float64]  # row and column, as shares of the room that the patch has


class Performance(NamedTuple):
    frames: Iterator[Pixels]
    events: list[Event]
    seconds: float


def draw_scene(rng: np.random.Generator, height: int = 180, width: int = 320) -> Pixels:
    """A colour gradient under boxes and discs."""
    y, x = np.mgrid[:height, :width]
    top, bottom = rng.uniform(40, 215, (2, 3))
    scene = top + (bottom - top) * (y / height)[..., None]
    for shape in range(14):
        dy = (y - rng.uniform(0, height)) / (rng.uniform(0.04, 0.25) * height)
        dx = (x - rng.uniform(0, width)) / (rng.uniform(0.04, 0.25) * height)
        inside = np.hypot(dy, dx) < 1 if shape % 2 else np.maximum(abs(dy), abs(dx)) < 1
        scene[inside] = 0.4 * scene[inside] + 0.6 * rng.uniform(0, 255, 3)
    return (scene + rng.normal(0, 3, (height, width, 1))).clip(0, 255).astype(np.uint8)


def crossing(
    scene: Pixels, direction: str, rng: np.random.Generator, count: int = FPS * SECONDS
) -> Iterator[Pixels]:
    """`count` frames of a chequered patch that moves across `scene`."""
    patch = _draw_patch(scene, rng)
    for place in np.linspace(*_draw_path(direction, rng), count):
        yield _paste(scene, patch, place)


def performance(
    scene: Pixels, directions: Sequence[str], rng: np.random.Generator, fps: float = FPS
) -> Performance:
    """One gesture after another.

    Between gestures the patch rests, comes back at a half to a third of the pace, and then either
    leaves or drifts to where the next one starts.
    """
    patch, events = _draw_patch(scene, rng), []
    places: list[Place | None] = [None] * round(SECONDS * fps)

    def move(start: Place, end: Place, seconds: float) -> None:
        places.extend(np.linspace(start, end, round(seconds * fps)))
        places.extend([end] * round(rng.uniform(0, 1) * fps))

    for direction in directions:
        start, end = _draw_path(direction, rng)
        if (here := places[-1]) is not None and rng.random() < 0.5:
            move(here, start, float(np.linalg.norm(start - here)) * SECONDS * 4)
        else:
            places.extend([None] * round(rng.uniform(0.5, 2) * fps))
            move(start, start, 0)
        seconds = round(SECONDS * rng.uniform(0.85, 1.15) * fps) / fps
        events.append(Event(direction, len(places) / fps, len(places) / fps + seconds))
        move(start, end, seconds)
        move(end, start, seconds * rng.uniform(2, 3))
    places.extend([None] * round(SECONDS * fps))
    frames = (scene if place is None else _paste(scene, patch, place) for place in places)
    return Performance(frames, events, len(places) / fps)


def _draw_patch(scene: Pixels, rng: np.random.Generator) -> Pixels:
    side = int(min(scene.shape[:2]) * rng.uniform(0.2, 0.3))
    cells = np.arange(side) * 4 // side
    colours = np.array([rng.integers(0, 90, 3), rng.integers(165, 256, 3)], np.uint8)
    return colours[(cells[:, None] + cells) % 2]


def _draw_path(direction: str, rng: np.random.Generator) -> tuple[Place, Place]:
    step = np.array(DIRECTIONS[direction])
    middle = np.where(step, 0.5, rng.uniform(0.1, 0.9))
    start, end = (middle + sign * step * rng.uniform(0.3, 0.5) for sign in (-1, 1))
    return start, end


def _paste(scene: Pixels, patch: Pixels, place: Place) -> Pixels:
    top, left = (place * (np.array(scene.shape[:2]) - len(patch))).astype(int)
    frame = scene.copy()
    frame[top : top + len(patch), left : left + len(patch)] = patch
    return frame


def write_clips(
    root: Path,
    per_class: int,
    rng: np.random.Generator,
    scene: Callable[[np.random.Generator], Pixels] = draw_scene,
    fps: int = FPS,
) -> None:
    """Write one class folder a direction."""
    jobs = [(direction, index) for direction in DIRECTIONS for index in range(per_class)]
    for direction, index in track(jobs, "Drawing clips", len(jobs)):
        frames = crossing(scene(rng), direction, rng, fps * SECONDS)
        write_video(root / direction / f"{index:03}.mp4", frames, fps)
