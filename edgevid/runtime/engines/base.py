"""What the runtime asks of an engine.

Weights belong to the engine, and all that changes belongs to a stream's `State`. The stream
decides which ring slot a frame goes to and which slots form a window; the engine only computes.
"""

import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgevid.video.picture import Picture, from_array

if TYPE_CHECKING:
    from edgevid.runtime.cuda.driver import Device

Floats = NDArray[np.float32]


class State:
    """One stream's ring, in whatever form its engine keeps it, and its time in each stage."""

    def __init__(self, ring: Any) -> None:
        self.ring = ring
        self.stage_s: defaultdict[str, float] = defaultdict(float)

    def spent(self, stage: str, since: float) -> float:
        """Charge a stage with the time from `since`, a `perf_counter` reading, and return now."""
        now = time.perf_counter()
        self.stage_s[stage] += now - since
        return now


class Work(NamedTuple):
    state: State
    inputs: Sequence[Picture]  # one for each branch; none to predict from stored frames alone
    slot: int  # where in the ring the frame goes
    window: Sequence[int] | None  # the slots to predict from, oldest first; None only stores
    afresh: bool = False  # nothing kept from earlier frames may stand in for this one's work


class Engine(ABC):
    name: str  # "onnxruntime", "tensorrt" or "torch"
    device: str  # "cpu", "cuda" or "jetson"
    precision: str
    identity: str  # changes whenever results might: library version and processor
    gpu: "Device | None" = None
    batches = False  # whether one step over several streams is faster than a step for each
    cores = 1  # how many streams of a batch it computes side by side
    batch_sizes: tuple[int, ...] = (1,)  # those for which it has code of their own
    max_batch_size = 8  # the most streams that a watch gives to one step
    reads_device_images = False  # whether `step` accepts a DeviceImage on `gpu`

    @property
    def backbone_runtime(self) -> str:
        """What computes the backbone: "edgevid" for its own int8 kernels, and else `name`."""
        return self.name

    def picture(self, frame: Any, layout: str) -> Picture:
        """Wrap an app's frame for `step`. A GPU engine also takes frames that are on its device."""
        return from_array(frame, layout)

    def prefetch_image(self, image: Picture) -> Picture:
        """Start moving `image` to where `step` reads it. Called on the thread that decoded it."""
        return image

    @abstractmethod
    def new_state(self, slots: int) -> State: ...

    @abstractmethod
    def step(self, batch: Sequence[Work]) -> list[Floats]:
        """Store each frame, in order, and return fresh logits for each item that has a window.

        Any thread may call this, provided that no two use one state at once.
        """

    def close(self) -> None:  # noqa: B027
        """Free what the garbage collector might hold for long, such as device memory."""
