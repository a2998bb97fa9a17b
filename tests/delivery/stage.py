"""Video for a scripted model: its top half says what happens, and its bottom half when."""

import dataclasses

import av
import numpy as np

from edgevid.runtime.outlet import Outlet
from tests.events.scripted import FALLS, IDLE, scripted_model, spec_of
from tests.live import probe, rig
from tests.video.tools import encode

FPS = 10


def quick_model(labels=FALLS.labels):
    """A window of 0.4 s, so that tests of live cameras are short."""
    output = dataclasses.replace(FALLS, labels=labels)
    return scripted_model(spec=spec_of(output, frames=4, window=0.4))


def paint(row, seconds):
    picture = probe.bars(seconds)
    picture[: probe.HEIGHT // 2] = 30 + 50 * row
    return picture


def recording(path, *acts):
    """Each act is (row, seconds)."""
    rows = [row for row, seconds in acts for _ in range(round(seconds * FPS))]
    grey = np.stack([paint(row, index / FPS) for index, row in enumerate(rows)])
    options = "-c:v libx264 -preset veryfast -crf 10 -pix_fmt yuv420p -g 25"
    return encode(grey[..., None].repeat(3, axis=3), path, options, FPS)


def decoded(path):
    """A file's times and RGB frames, by PyAV alone."""
    with av.open(str(path)) as video:
        frames = [(f.time, f.to_ndarray(format="rgb24")) for f in video.decode(video=0)]
    return np.array([time for time, _ in frames]), np.stack([frame for _, frame in frames])


def made_at(frames):
    """When each frame was painted."""
    columns = ((np.arange(probe.BITS) + 0.5) * probe.WIDTH / probe.BITS).astype(int)
    return (frames[:, -6, columns, 1] > 128) @ (1 << np.arange(probe.BITS)) / 1000


class Stage(rig.MjpegCamera):
    """A camera that shows `row`, and remembers when it painted each frame."""

    def __init__(self):
        super().__init__(fps=20)
        self.row, self.painted, self.paint = IDLE, [], self._paint

    def _paint(self):
        self.painted.append(now := round(probe.now(), 3))
        return paint(self.row, now)


class Listener(Outlet):
    def __init__(self):
        self.predictions, self.events, self.states, self.closed = [], [], [], 0

    def on_prediction(self, feed, prediction):
        self.predictions.append(prediction)

    def on_event(self, feed, event):
        self.events.append(event)

    def on_state(self, feed, state):
        self.states.append(state)

    def close(self):
        self.closed += 1


def until(watch, condition):
    """Iterate to the first prediction that meets `condition`."""
    deadline = probe.now() + 30
    for prediction in watch:
        if condition(prediction):
            return prediction
        assert probe.now() < deadline
    raise AssertionError("the watch ended first")


def act(watch, stage, row):
    """Change the scene, and return the event that this confirms or ends."""
    stage.row = row
    return until(watch, lambda p: p.events).events[-1]
