"""A model that tells which frames it was given.

Each frame carries the time at which it was made, as a bar code. The probe's logits are the codes
of its window's frames, oldest first, so a test knows a prediction's true age and contents.
"""

import time

import numpy as np

from edgevid import Model
from edgevid.bundle import BackboneSpec, Branch, HeadSpec, ModelSpec, Output, Preprocess
from edgevid.runtime.engines.base import Engine, State

WIDTH, HEIGHT, BITS = 192, 32, 24  # float32 holds 24 bits exactly
_EPOCH = time.monotonic()


def now():
    """Seconds, on the clock that the frames carry."""
    return time.monotonic() - _EPOCH


def bars(seconds):
    """A grey picture [HEIGHT, WIDTH] that spells a time in milliseconds."""
    bits = round(seconds * 1000) >> np.arange(BITS) & 1
    return np.tile((40 + 180 * bits).astype(np.uint8).repeat(WIDTH // BITS), (HEIGHT, 1))


def made_at(prediction):
    """When each frame of the prediction's window was made."""
    return prediction.logits.astype(float) / 1000


class Probe(Engine):
    name, device, precision, identity = "probe", "cpu", "fp32", "probe"

    def __init__(self, seconds, batches):
        self.seconds, self.batches = seconds, batches
        self.batch_sizes = set()
        self.closed = False

    def new_state(self, slots):
        return State(np.zeros(slots, np.float32))

    def step(self, batch):
        self.batch_sizes.add(len(batch))
        for state, (picture,), slot, *_ in batch:
            columns = ((np.arange(BITS) + 0.5) * picture.width / BITS).astype(int)
            bits = picture.planes[0][picture.height // 2, columns] > 128
            state.ring[slot] = bits @ (1 << np.arange(BITS))
        if self.seconds:
            time.sleep(self.seconds)
        return [work.state.ring[list(work.window)] for work in batch if work.window is not None]

    def close(self):
        self.closed = True


def probe_model(seconds=0.0, batches=False, window=0.8):
    """Eight frames a window. Each step takes `seconds`."""
    preprocess = Preprocess((8, 8), (0.0,) * 3, (1.0,) * 3)
    branch = Branch(preprocess, BackboneSpec("probe", 1), HeadSpec("avg", 1))
    spec = ModelSpec((branch,), (Output("frames", tuple("01234567")),), 8, window)
    return Model(spec, Probe(seconds, batches), 1)
