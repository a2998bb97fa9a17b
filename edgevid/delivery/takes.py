"""Record examples from the camera that will be deployed, where `train` reads them.

Whoever acts is in front of the camera and not at the keys, so takes follow a countdown. Labels
take turns, so that a change of light or place during the sitting tells nothing about the label.
"""

import contextlib
import itertools
import logging
import math
import time as clock
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from difflib import get_close_matches
from pathlib import Path
from typing import NamedTuple

import numpy as np

from edgevid.bundle.spec import is_background_name
from edgevid.datasets import BACKGROUND
from edgevid.datasets.folders import VAL_NAMES, holds_clips
from edgevid.delivery.saving import folder_name, keep, prepare, scratch_in, writing
from edgevid.errors import UsageError, VideoError, require_range
from edgevid.files import PathLike
from edgevid.runtime.feeds import CameraFeed
from edgevid.runtime.frame_sampler import FrameSampler
from edgevid.video.footage import Footage, Recording, Stretch
from edgevid.video.sampling import Grid
from edgevid.video.sources import Camera, Source, one_camera, require_file
from edgevid.video.write import VideoWriter

log = logging.getLogger(__name__)

_BUSY = "move about as usual, but do none of the actions"
_QUIET = "keep still, or leave the picture"
_MAX_GAP = 0.34  # of a take, without a frame
_HEALTH_INTERVAL_S = 0.25  # between the frames that are checked for darkness and freezing
_ATTEMPTS = 3
_TO_MOVE = 2.5  # times the countdown, to get into the picture or out of it
_EDGE_S = 0.002  # the frame at a take's very end belongs to the next


class _Take(NamedTuple):
    label: str
    words: str  # what to do
    counts_down: bool = True


def record(
    data: PathLike,
    labels: str | Sequence[str],
    source: Source | Sequence[Source],
    *,
    takes: int = 10,
    seconds: float = 2.0,
    pause: float = 2.0,
    background: int | None = None,
    sitting: str | None = None,
    prompt: Callable[[str], None] = log.info,
    wait: Callable[[], object] = lambda: None,
) -> list[Path]:
    """Save `takes` clips of each label as data/label/sitting/001.mp4, and return their paths.

    `background` more show none of the labels: by default as many, unless a label is a background.
    `prompt` shows each instruction. `wait` is called once a camera works, before the first take.
    A file in place of a camera is cut without waiting, and all its countdowns last `pause`.
    """
    labels = [labels] if isinstance(labels, str) else list(labels)
    if background is None:
        background = 0 if any(map(is_background_name, labels)) else takes
    require_range("takes", takes, 1, 1000)
    require_range("background", background, 0, 1000)
    require_range("seconds", seconds, 0.2, 3600)
    require_range("pause", pause, 0, 3600)
    if (camera := one_camera(source, "a recording")).kind == "file":
        require_file(str(camera.url))
    with writing(Path(data)):
        root = _training_folder(Path(data))
        plan = _plan(root, labels, takes, background)
    sitting = _checked("sitting", sitting or datetime.now().strftime("%Y-%m-%d_%H-%M-%S"))
    saved: list[Path] = []
    with _opened(camera, prompt) as stage:
        prepare(root)
        if stage.live:
            wait()
        for number, take in enumerate(plan, 1):
            title = f"Take {number} of {len(plan)}: {take.words}"
            moves = stage.live and (number == 1 or take.words in (_BUSY, _QUIET))
            countdown = pause * take.counts_down * (_TO_MOVE if moves else 1)
            with writing(root), scratch_in(root) as scratch:
                if not stage.shoot(scratch, title, countdown, seconds):
                    break
                names = (root / take.label / sitting / f"{n:03}.mp4" for n in itertools.count(1))
                saved.append(next(p for p in names if not p.exists() and keep(scratch, p)))
            prompt(f"Saved {saved[-1]}")
    if not saved:
        raise VideoError(
            f"{camera.name} ends before the first take, which lasts from {pause:g} s to "
            f"{pause + seconds:g} s. Give a longer video, or shorten the pause or the take."
        )
    if len(saved) < len(plan):
        log.warning("%s ended after %d of %d takes.", camera.name, len(saved), len(plan))
    return saved


def _folders(root: Path) -> list[Path]:
    return sorted(path for path in root.iterdir() if path.is_dir()) if root.is_dir() else []


def _training_folder(data: Path) -> Path:
    splits = (f for f in _folders(data) if f.name.lower() == "train" and not holds_clips(f))
    return next(splits, data)


def _checked(what: str, name: str) -> str:
    name = unicodedata.normalize("NFC", name.strip())
    if folder_name(name) != name:
        raise UsageError(
            f"The {what} {name!r} cannot name a folder. Use letters, digits, spaces and dashes."
        )
    return name


def _plan(root: Path, labels: Sequence[str], takes: int, background: int) -> list[_Take]:
    """Labels go to the folders that are there already, in whatever letter case."""
    if not labels:
        raise UsageError("Name what to record, such as: --label wave")
    present = [unicodedata.normalize("NFC", folder.name) for folder in _folders(root)]
    known = {name.casefold(): name for name in present}
    names = []
    for label in (_checked("label", label) for label in labels):
        if label.lower() in ("train", *VAL_NAMES):
            raise UsageError(f"A folder called {label!r} is read as a split. Use another label.")
        if "," in label and label not in present:
            raise UsageError(f"{label!r} would be one label. Give --label once for each.")
        if label.casefold() not in known and (near := get_close_matches(label, present, 1, 0.75)):
            log.warning("%r is a new label. If you meant %r, press Ctrl-C.", label, near[0])
        names.append(label if label in present else known.setdefault(label.casefold(), label))
    plan = [_Take(name, name) for name in dict.fromkeys(names)] * takes
    idle = next(filter(is_background_name, [*names, *present]), BACKGROUND)
    for words, count in ((_BUSY, background - background // 3), (_QUIET, background // 3)):
        plan += [_Take(idle, words, counts_down=not index) for index in range(count)]
    return plan


def _save(camera: Camera, footage: Footage, path: Path, start: float, seconds: float) -> bool:
    """False if frames are missing."""
    stretch, times = Stretch(start), [start]
    stretch.reach(start + seconds - _EDGE_S, over=True)
    with VideoWriter(path) as writer:
        for frame in footage.frames(stretch):
            writer.write(camera.view(frame.picture()), frame.time)
            times.append(frame.time)
    return bool(np.diff([*times, start + seconds]).max() <= max(_MAX_GAP * seconds, 0.15))


class _FileStage:
    live = False

    def __init__(self, camera: Camera) -> None:
        self._camera, self._time = camera, 0.0
        self.footage = Recording(camera)

    def shoot(self, path: Path, title: str, pause: float, seconds: float) -> bool:
        self._time += pause + seconds
        return _save(self._camera, self.footage, path, self._time - seconds, seconds)


class _LiveStage:
    live = True

    def __init__(self, camera: Camera, prompt: Callable[[str], None]) -> None:
        self._prompt = prompt
        sampler = FrameSampler(Grid(_HEALTH_INTERVAL_S, math.inf), (), camera.name)
        self.feed = CameraFeed(camera, sampler, self._discard, must_exist=True)
        self._tape = self.feed.footage(1.0)

    def await_picture(self) -> None:
        while self.feed.health.state == "lost":
            self.feed.take()  # raises for a camera that is not there
            clock.sleep(0.05)

    def shoot(self, path: Path, title: str, pause: float, seconds: float) -> bool:
        camera = self.feed.camera
        for _ in range(_ATTEMPTS):
            self.await_picture()
            for left in range(math.ceil(pause), 0, -1):
                self._prompt(f"{title}, in {left}")
                clock.sleep(min(pause - left + 1, 1))
            self._prompt(f"{title}, NOW")
            if _save(camera, self._tape, path, self._tape.now(), seconds):
                return True
            self._prompt("Frames are missing from that take. Once more.")
        raise VideoError(
            f"{camera.name} left frames out of {_ATTEMPTS} takes in a row. Check its connection, "
            "or record longer takes if it sends few frames."
        )

    def _discard(self) -> None:
        """Key frames serve only to tell a dark or frozen camera. Left, they count as dropped."""
        with contextlib.suppress(VideoError):
            self.feed.take()


@contextlib.contextmanager
def _opened(camera: Camera, prompt: Callable[[str], None]) -> Iterator[_FileStage | _LiveStage]:
    if camera.is_recording:
        with contextlib.closing((file := _FileStage(camera)).footage):
            yield file
        return
    stage = _LiveStage(camera, prompt)
    stage.feed.start()
    try:
        stage.await_picture()
        yield stage
    finally:
        stage.feed.stop()
        stage.feed.join()
