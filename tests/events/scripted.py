"""A model whose scores a test writes: the newest frame's brightness picks a row of a table."""

import numpy as np

from edgevid import Model
from edgevid.bundle import BackboneSpec, Branch, HeadSpec, ModelSpec, Output, Preprocess
from edgevid.runtime.engines.base import Engine, State
from edgevid.video.write import write_video

FALLS = Output("action", ("fall", "idle", "wave"))
ROWS = [[0.02, 0.96, 0.02], [0.9, 0.05, 0.05], [0.05, 0.05, 0.9], [0.7, 0.25, 0.05]]
IDLE, FALL, WAVE, STUMBLE = range(4)


def spec_of(*outputs, frames=8, window=2.0):
    preprocess = Preprocess((8, 8), (0.0,) * 3, (1.0,) * 3)
    branch = Branch(preprocess, BackboneSpec("scripted", 1), HeadSpec("avg", 1))
    return ModelSpec((branch,), outputs or (FALLS,), frames, window)


def frame(row):
    return np.full((16, 16, 3), 30 + 50 * row, np.uint8)


def row_of(picture):
    value = float(picture.planes[0][8, 8])
    return round(((value if picture.to_rgb is None else (value - 16) * 255 / 219) - 30) / 50)


class Scripted(Engine):
    name, device, precision, identity = "scripted", "cpu", "fp32", "scripted"

    def __init__(self, logits):
        self.logits = logits

    def new_state(self, slots):
        return State(np.zeros(slots, int))

    def step(self, batch):
        for work in batch:
            if work.inputs:
                work.state.ring[work.slot] = row_of(*work.inputs)
        rows = [work.state.ring[list(work.window)] for work in batch if work.window is not None]
        return [np.asarray(self.logits(window), np.float32) for window in rows]


def scripted_model(logits=lambda rows: np.log(ROWS[rows[-1]]), spec=None):
    """`logits` is a function of the rows of a window's frames."""
    return Model(spec or spec_of(), Scripted(logits), 1)


def film(path, rows, fps=4):
    write_video(path, map(frame, rows), fps)
    return path
