"""A loaded model: weights and an engine, shared by any number of streams."""

import contextlib
import os
import threading
import weakref
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from edgevid.bundle import ModelSpec
from edgevid.errors import FrameError, UsageError, require_range
from edgevid.files import PathLike
from edgevid.inputs import create_modalities
from edgevid.runtime.engines.base import Engine, Work
from edgevid.runtime.outlet import Outlet
from edgevid.runtime.prediction import Prediction, by_output, make_prediction
from edgevid.runtime.stream import Stream
from edgevid.runtime.watch import Watch
from edgevid.video.clip import Excerpt, Sample, sample_indices
from edgevid.video.picture import Picture
from edgevid.video.sampling import frames_at, segment_centres
from edgevid.video.sources import Source, cameras_in

BranchImages = Sequence[Picture]  # one sampled frame's input for each branch


class Model:
    """What `edgevid.load` returns. Its methods may be called from several threads."""

    def __init__(self, spec: ModelSpec, engine: Engine, threads: int | None = None) -> None:
        self.spec = spec
        self.threads = threads
        self._engine: Engine | None = engine
        self._modalities = create_modalities(spec)
        self._users: weakref.WeakSet[Stream | Watch] = weakref.WeakSet()
        self._idle = threading.Condition()
        self._callers: list[int] = []  # the threads that are using the engine

    @property
    def engine(self) -> Engine:
        if (engine := self._engine) is None:
            raise UsageError("This model is closed. Load it again.")
        return engine

    @property
    def labels(self) -> Any:
        """A list of names; with several outputs, a dict of such lists."""
        return by_output(self.spec.outputs, lambda i: list(self.spec.outputs[i].labels))

    @property
    def frames(self) -> int:
        return self.spec.frames

    @property
    def window(self) -> float:
        return self.spec.window

    def predict(
        self,
        clip: PathLike | Excerpt | Sequence[Any] | Any,
        layout: str | None = None,
        *,
        positions: Sequence[Fraction] | None = None,
        fps: float | None = None,
    ) -> Prediction:
        """Classify a whole clip: a file, a folder of frames, or uint8 frames and their `layout`.

        `positions` says which frames the model sees, in any order, as shares of the clip's length.
        `fps` tells a flow model the rate of uint8 frames, which are else taken to last a window.
        """
        centres = segment_centres(self.frames) if positions is None else positions
        if len(centres) != self.frames or not all(0 <= position < 1 for position in centres):
            raise UsageError(f"This model needs {self.frames} positions, each from 0 to below 1.")
        if isinstance(clip, str | os.PathLike | Excerpt):
            sample = self._sample(clip, centres)
        else:
            sample = self._sample_frames(clip, layout, centres, fps)
        return self._classify(sample, [range(self.frames)])[0]

    def predict_orders(
        self, clip: PathLike | Excerpt, orders: Sequence[Sequence[int]]
    ) -> list[Prediction]:
        """Classify a clip once for each arrangement of its key frames, which are computed once."""
        known = range(self.frames)
        if not orders or not all(len(o) == self.frames and set(o) <= set(known) for o in orders):
            raise UsageError(f"Each order needs {self.frames} numbers, from 0 to {known[-1]}.")
        return self._classify(self._sample(clip, segment_centres(self.frames)), orders)

    def stream(self, layout: str, *, rate: float | None = None, name: str | None = None) -> Stream:
        """Start a stream of "rgb", "bgr", "nv12" or "yuyv" frames.

        `rate` asks for at least that many predictions a second, where the camera has the frames.
        `name` is for its predictions' `source` and for the log.
        """
        with self._in_use() as engine:
            self._users.add(stream := Stream(self.spec, engine, layout, rate, name))
        return stream

    def watch(
        self,
        *sources: Source | Sequence[Source],
        rate: float | None = None,
        outlets: Sequence[Outlet] = (),
    ) -> Watch:
        """Follow files, folders of frames and cameras, with a prediction for each key frame.

        A source is a path, an address, a camera's index, a `Camera`, a .toml file of cameras,
        or a list of these. `outlets`, from `edgevid.delivery`, save, publish or show the results.
        """
        for modality in self._modalities:
            modality.require_dependencies()
        cameras = cameras_in(sources)
        with self._in_use() as engine:
            self._users.add(watch := Watch(self.spec, engine, cameras, rate, self.threads, outlets))
        return watch

    def close(self) -> None:
        """Close the model's streams and watches, then free its threads and device memory."""
        with self._idle:
            engine, self._engine = self._engine, None
            # Not for this thread, which a signal handler may have interrupted.
            self._idle.wait_for(lambda: set(self._callers) <= {threading.get_ident()})
        for user in list(self._users):
            user.close()
        if engine is not None:
            engine.close()

    def __enter__(self) -> "Model":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextlib.contextmanager
    def _in_use(self) -> Iterator[Engine]:
        """The engine, which `close` leaves alone until the block ends."""
        with self._idle:
            engine = self.engine
            self._callers.append(threading.get_ident())
        try:
            yield engine
        finally:
            with self._idle:
                self._callers.remove(threading.get_ident())
                self._idle.notify_all()

    def _sample(
        self, clip: PathLike | Excerpt, positions: Sequence[Fraction]
    ) -> Sample[BranchImages]:
        # A clip that stores one branch's input lacks the other's.
        modalities = self._modalities
        samples = [
            (m.sample_clip_or_stored_input if len(modalities) == 1 else m.sample_clip)(
                clip, positions, lambda image: image, self.threads
            )
            for m in modalities
        ]
        items: list[BranchImages] = [*zip(*(sample.items for sample in samples), strict=True)]
        return Sample(items, samples[0].order, samples[0].seconds)

    def _sample_frames(
        self, frames: Any, layout: str | None, positions: Sequence[Fraction], fps: float | None
    ) -> Sample[BranchImages]:
        if layout is None:
            raise UsageError('Say how the frames\' pixels are laid out: predict(frames, "rgb").')
        is_array = getattr(frames, "ndim", 0) > 0  # numpy's, or a library's on the GPU
        if not (is_array or isinstance(frames, Sequence)) or not len(frames):
            raise FrameError("A clip is a path, or a list or array of at least one frame.")
        if not any(modality.needs_every_frame for modality in self._modalities):
            fps = None  # which only an input that reads several frames depends on
        if fps is not None:
            require_range("fps", fps, 0.01, 10_000)
        times = np.arange(len(frames)) / (fps or len(frames) / self.window)
        readers = [
            modality.create_sequence_reader(lambda i: self.engine.picture(frames[i], layout), times)
            for modality in self._modalities
        ]
        indices = frames_at(range(len(frames)), positions)
        return sample_indices(indices, lambda index: [read(index) for read in readers], 0)

    def _classify(
        self, sample: Sample[BranchImages], orders: Sequence[Sequence[int]]
    ) -> list[Prediction]:
        with self._in_use() as engine:
            state = engine.new_state(len(sample.items))
            *requests, last = (Work(state, x, slot, None) for slot, x in enumerate(sample.items))
            first_window, *other_windows = ([sample.order[i] for i in order] for order in orders)
            requests.append(last._replace(window=first_window))
            requests += (Work(state, (), last.slot, window) for window in other_windows)
            logits = engine.step(requests)
            return [make_prediction(self.spec.outputs, row) for row in logits]
