"""Save a source's video with the scores, the open events and the part that the model sees."""

import itertools
import logging
import math
import os
import threading
import time as clock
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from edgevid.bundle import ModelSpec
from edgevid.delivery.board import leaders, seen_part, whole
from edgevid.delivery.saving import prepare, slug, writing
from edgevid.errors import DeliveryError, Error, UsageError, VideoError
from edgevid.files import PathLike
from edgevid.runtime.feeds import Feed
from edgevid.runtime.outlet import Outlet
from edgevid.runtime.prediction import Prediction
from edgevid.video import draw
from edgevid.video.footage import Footage, Stretch
from edgevid.video.frame import Frame
from edgevid.video.picture import Picture, Pixels
from edgevid.video.write import VideoWriter, bears_comment

log = logging.getLogger(__name__)

BAR, ALERT, OUTLINE = (38, 104, 178), (196, 48, 43), (255, 210, 60)
_MARKS = {False: "Annotated by edgevid", True: "Recorded and annotated by edgevid"}  # by `live`
_BARS = 3
_AHEAD = 8  # predictions that a file may run ahead of its video
_LATE_S = 2.0  # a camera's frame that is this far behind the predictions is left out
_START_S = 3.0  # for the first inference


class AnnotatedVideo(Outlet):
    """Writes `path`; with several sources, one file each, such as out-door.mp4 for out.mp4.

    A camera's video cannot be made again, so it stays, and the new one is then out-2.mp4.
    """

    def __init__(self, path: PathLike) -> None:
        self._path = Path(path)
        if self._path.suffix.lower() != ".mp4":
            raise UsageError(f"Annotated video is saved as MP4. End {path} in .mp4.")

    def open(self, spec: ModelSpec, feeds: Sequence[Feed]) -> None:
        paths = _paths(self._path, feeds)
        for index, path in enumerate(paths):
            if bears_comment(path, _MARKS[True]):
                others = (path.with_stem(f"{path.stem}-{n}") for n in itertools.count(2))
                paths[index] = next(p for p in others if p not in paths and not os.path.lexists(p))
                log.info("%s holds a camera's earlier video. Saving to %s.", path, paths[index])
        sources = {os.path.realpath(str(feed.camera.url)) for feed in feeds if not feed.live}
        for path in paths:
            if os.path.lexists(path) and (os.path.realpath(path) in sources or not _is_spare(path)):
                raise UsageError(
                    f"{path} exists, and is a source or not an annotated video. "
                    "Give another name, or remove it."
                )
        prepare(self._path.parent)
        self._may_wait = not any(feed.live for feed in feeds)
        self._reels = {
            feed: _Reel(spec, feed, feed.footage(_START_S), path)
            for feed, path in zip(feeds, paths, strict=True)
        }

    def on_prediction(self, feed: Feed, prediction: Prediction) -> None:
        (reel := self._reels[feed]).add(prediction)
        while self._may_wait and len(reel.predictions) > _AHEAD and reel.thread.is_alive():
            clock.sleep(0.005)

    def on_end(self, feed: Feed) -> None:
        self._reels[feed].stretch.reach(math.inf if not feed.live else 0.0, over=True)

    def close(self) -> None:
        reels, self._reels = self._reels.values(), {}
        for reel in reels:
            reel.stretch.end()
        for reel in reels:
            if reel.thread.is_alive():
                reel.thread.join()
        if failed := [str(reel.path) for reel in reels if reel.failed]:
            raise DeliveryError(f"{', '.join(failed)} could not be written to the end.")


def _is_spare(path: Path) -> bool:
    """Whether it is empty, or the annotated copy of a file."""
    return (path.is_file() and not path.stat().st_size) or bears_comment(path, _MARKS[False])


def _paths(path: Path, feeds: Sequence[Feed]) -> list[Path]:
    if len(feeds) == 1:
        return [path]
    names = [slug(f.name if f.live else Path(f.name).name.removesuffix(".mp4")) for f in feeds]
    if len({name.casefold() for name in names}) < len(names):
        names = [f"{number}-{name}" for number, name in enumerate(names, 1)]
    return [path.with_stem(f"{path.stem}-{name}") for name in names]


class _Reel:
    """One source's file, and the thread that writes it a little behind the predictions."""

    def __init__(self, spec: ModelSpec, feed: Feed, footage: Footage, path: Path) -> None:
        self._spec, self._feed, self._footage, self.path = spec, feed, footage, path
        self.stretch = Stretch(0.0)
        self.predictions: deque[tuple[Prediction, list[str]]] = deque()  # and their open events
        self.thread = threading.Thread(target=self._run, name="edgevid save", daemon=True)
        self.failed = self._warned = False
        self._going: dict[str, str] = {}
        self._frames: Iterator[Frame] | None = None

    def add(self, prediction: Prediction) -> None:
        if not prediction.ready:
            self._going.clear()
        for event in prediction.events:
            self._going[event.id] = event.label
            if event.end is not None:
                del self._going[event.id]
        if self._frames is None or self.thread.is_alive():
            self.predictions.append((prediction, list(self._going.values())))
        self.stretch.reach(prediction.time or 0.0)
        if self._frames is None:
            self._frames = self._footage.frames(self.stretch)
            self.thread.start()

    def _run(self) -> None:
        try:
            with (
                writing(self.path),
                VideoWriter(self.path, True, _MARKS[self._feed.live]) as writer,
            ):
                self._write(writer)
        except VideoError:  # a damaged file, which the watch reports
            pass
        except Exception as error:
            self.failed = True
            log.error("%s", error, exc_info=not isinstance(error, Error))
        finally:
            self._frames = iter(())
            self._footage.close()

    def _write(self, writer: VideoWriter) -> None:
        camera, newest, overlay = self._feed.camera, None, None
        for frame in self._frames or ():
            while self.predictions and (
                not newest or (self.predictions[0][0].time or 0.0) <= frame.time + 1e-3
            ):
                newest, overlay = self.predictions.popleft(), None
            if self._is_late(frame) or not newest:
                continue
            picture = frame.picture()
            overlay = overlay or _Overlay(
                self._spec, *newest, seen_part(self._spec, camera, picture)
            )
            writer.write(whole(camera, picture), frame.time, overlay.paint)

    def _is_late(self, frame: Frame) -> bool:
        window = self._spec.window
        late = self._feed.live and self.stretch.reached - frame.time > _LATE_S + window
        if late and not self._warned:
            self._warned = True
            log.warning("Encoding cannot keep up, so %s has fewer frames.", self.path)
        return late


class _Overlay:
    """Drawn once a prediction and copied into each frame's YUV, which is never converted."""

    def __init__(
        self, spec: ModelSpec, prediction: Prediction, going: list[str], seen: tuple[float, ...]
    ) -> None:
        self._seen = seen
        longest = max(len(label) for output in spec.outputs for label in output.labels)
        self._columns = max(14, longest * 5 // 9 + 5)  # the panel's width, in letter heights
        self._rows = [(label, "EVENT", 1.0, ALERT) for label in going[:_BARS]]
        scores = [
            (label, f"{score:.0%}", score, BAR)
            for ranks in leaders(spec, prediction, _BARS if len(spec.outputs) == 1 else 1)
            for label, score in ranks
        ]
        self._rows[:0] = scores if prediction.ready else [("queue filling", "", 0.0, BAR)]
        self._panel: Sequence[Pixels] = ()

    def paint(self, picture: Picture) -> None:
        if self._seen != (0, 0, 1, 1):
            _outline(picture, self._seen)
        self._panel = self._panel or _to_yuv(self._draw(picture), picture)
        for plane, patch in zip(picture.planes, self._panel, strict=True):
            plane[: patch.shape[0], : patch.shape[1]] = patch[: plane.shape[0], : plane.shape[1]]

    def _draw(self, picture: Picture) -> Image.Image:
        size = max(min(picture.height, picture.width) // 28, 11)
        step, margin = 2 * round(0.75 * size), size // 2
        width = min(self._columns, max(14, picture.width // 2 // size)) * size
        image = Image.new("RGB", (width, step * len(self._rows)), draw.PLATE)
        pen, font = ImageDraw.Draw(image), draw.font(size)
        for index, (label, figure, share, colour) in enumerate(self._rows):
            top, middle = index * step, (index + 0.5) * step
            if share >= 0.005:
                pen.rectangle((0, top + 1, share * width, top + step - 2), colour)
            label = draw.fitted(label, size, width - font.getlength(figure) - 3 * margin)
            pen.text((margin, middle), label, draw.WHITE, font, "lm")
            pen.text((width - margin, middle), figure, draw.WHITE, font, "rm")
        return image


def _to_yuv(image: Image.Image, like: Picture) -> list[Pixels]:
    assert like.to_rgb is not None
    inverse = np.linalg.inv(np.vstack([like.to_rgb, (0, 0, 0, 1)]))[:3]
    y, u, v = image.convert("RGB", tuple(inverse.ravel().tolist())).split()
    return [np.asarray(plane) for plane in (y, u.reduce(2), v.reduce(2))]


def _outline(picture: Picture, box: tuple[float, ...]) -> None:
    colours = _to_yuv(Image.new("RGB", (2, 2), OUTLINE), picture)
    half = max(picture.height // 540, 1)  # a line's width in the planes of colour
    sides = (picture.width // 2, picture.height // 2) * 2
    edges = [round(share * side) for share, side in zip(box, sides, strict=True)]
    for plane, colour, scale in zip(picture.planes, colours, (2, 1, 1), strict=True):
        left, top, right, bottom, line = (scale * value for value in (*edges, half))
        inside = plane[top:bottom, left:right]
        inside[:line] = inside[-line:] = inside[:, :line] = inside[:, -line:] = colour[0, 0]
