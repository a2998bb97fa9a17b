"""What both GPU engines do around their backbone.

A stream's ring buffer is on the device. For each batch the CPU writes one row per frame into two
tables, and replays one graph. Where a kernel is missing, the CPU runs that stage.
"""

import logging
import statistics
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from edgevid.bundle import ModelSpec
from edgevid.errors import DeviceError, FrameError, UsageError
from edgevid.inputs import create_modality
from edgevid.kernels import Preprocessor
from edgevid.kernels.gpu.heads import HeadProgram
from edgevid.kernels.gpu.preprocess import create_preprocess_sequence
from edgevid.runtime.cuda.dlpack import is_on_gpu, wrap_foreign_frame
from edgevid.runtime.cuda.driver import Device
from edgevid.runtime.cuda.filter_cache import FilterCache
from edgevid.runtime.cuda.kernels import LoadedKernels, load_kernels
from edgevid.runtime.cuda.step import CapturedStep, DeviceBackbone, DeviceHead, TuningInput
from edgevid.runtime.cuda.upload import Uploader
from edgevid.runtime.engines.base import Engine, Floats, State, Work
from edgevid.runtime.engines.host import RingHead
from edgevid.runtime.jetson import find_jetson
from edgevid.video.device_image import DeviceImage, DevicePlane
from edgevid.video.picture import Picture

TUNING_FRAME_SIZE = (1080, 1920)  # tile sizes are timed on this height and width
log = logging.getLogger(__name__)


class DeviceRingBuffer(NamedTuple):
    address: int
    slot_count: int


class CudaEngine(Engine):
    """Owns `gpu`, and frees it when closed or collected. Steps are serialized.

    Every batch size is captured here, because another thread's device synchronization would
    invalidate a capture in the middle of a run.
    """

    gpu: Device
    batches = True

    def __init__(
        self,
        gpu: Device,
        spec: ModelSpec,
        create_backbone: Callable[[], DeviceBackbone],
        head: HeadProgram | None,
        create_host_head: Callable[[], RingHead],
    ) -> None:
        self.gpu, self.spec = gpu, spec
        self.device = "jetson" if find_jetson() else "cuda"
        self._lock = threading.Lock()
        self._idle_rings: defaultdict[int, list[DeviceRingBuffer]] = defaultdict(list)
        self._uploader = Uploader(gpu)
        self._filters = FilterCache(gpu, spec.branch.preprocess)
        self._host_preprocess = Preprocessor(spec.branch.preprocess)
        with gpu.current():
            self._backbone = create_backbone()
            self._preprocess, self._head = self._load_kernels(head)
            self._host_head = None if self._head else create_host_head()
            accepts_device_images = create_modality(spec.branch).accepts_device_images
            self.reads_device_images = self._preprocess is not None and accepts_device_images
            self.steps = self._capture_steps()
        self.batch_sizes = tuple(sorted(self.steps))
        self.max_batch_size = self.batch_sizes[-1]
        weakref.finalize(self, gpu.close).atexit = False

    def _load_kernels(
        self, head: HeadProgram | None
    ) -> tuple[LoadedKernels | None, DeviceHead | None]:
        sequences = [create_preprocess_sequence(self.spec.branch.preprocess)]
        if head:
            sequences += head.store, head.predict
        try:
            preprocess, *head_kernels = load_kernels(self.gpu, sequences)
        except DeviceError as error:
            log.warning("Preprocessing and the head run on the CPU. %s", error)
            return None, None
        if head is None:
            log.info(
                "The %s head has no GPU kernel and runs on the CPU.", self.spec.branch.head.kind
            )
            return preprocess, None
        return preprocess, DeviceHead(head_kernels, head.slot_size, head.padded_classes)

    def _capture_steps(self) -> dict[int, CapturedStep]:
        gpu, spec = self.gpu, self.spec
        height, width = TUNING_FRAME_SIZE
        slot_bytes = 4 * self._head.slot_size if self._head else 4
        pixels, ring = gpu.allocate(height * width), gpu.allocate(spec.frames * slot_bytes)
        tuning_input = None
        if self._preprocess:
            planes = [DevicePlane(pixels, (height, width), (width, 1))]
            planes *= len(spec.branch.preprocess.mean)
            image = DeviceImage.from_planes(planes, Picture(()), None, gpu)
            window = [ring + slot * slot_bytes for slot in range(spec.frames)]
            (source_row,) = self._filters.create_source_rows([image])
            tuning_input = TuningInput(source_row, [ring, *window])
        step_arguments = self._backbone, self._preprocess, self._head, tuning_input
        steps = {}
        # Largest first, so that the smaller batches reuse its memory.
        for size in self._backbone.batch_sizes[::-1]:
            try:
                steps[size] = CapturedStep(gpu, spec, size, *step_arguments)
            except DeviceError as error:  # usually for lack of memory
                if size == 1:
                    raise
                log.warning("Not using batches of %d. %s", size, error)
        gpu.free(pixels)
        gpu.free(ring)
        return steps

    @property
    def stages_on_gpu(self) -> list[str]:
        stages = {"preprocess": self._preprocess, "backbone": True, "head": self._head}
        return [name for name, on_gpu in stages.items() if on_gpu]

    def measure_backbone_seconds(self) -> float:
        """Return the backbone's GPU time per frame, as a geometric mean over the batch sizes."""
        with self._lock, self._require_open().current():
            return statistics.geometric_mean(
                self.gpu.measure_seconds(*step.stages["backbone"]) / size
                for size, step in self.steps.items()
            )

    def picture(self, frame: Any, layout: str) -> Picture:
        if isinstance(frame, np.ndarray) or not is_on_gpu(frame):
            return super().picture(frame, layout)
        if not self.reads_device_images:
            raise FrameError(
                "A frame on the GPU needs an RGB model, and the Triton kernels to have loaded. "
                "Pass a numpy array, or see: edgevid doctor"
            )
        with self._lock, self._require_open().current():
            return wrap_foreign_frame(self.gpu, frame, layout)

    def prefetch_image(self, image: Picture) -> Picture:
        return self._uploader.upload(image) if self._preprocess else image

    def new_state(self, slots: int) -> State:
        if self._host_head:
            return State(np.zeros((slots, self._host_head.slot_size), np.float32))
        assert self._head
        with self._lock, self._require_open().current():
            idle = self._idle_rings[slots]
            size = 4 * slots * self._head.slot_size
            state = State(idle.pop() if idle else DeviceRingBuffer(self.gpu.allocate(size), slots))
        # `predict` uses one ring buffer per clip, and freeing one would stall the whole GPU.
        weakref.finalize(state, idle.append, state.ring)
        return state

    def step(self, batch: Sequence[Work]) -> list[Floats]:
        chunks = [
            chunk
            for independent in _split_at_slot_conflicts(batch)
            for chunk in _split_by_batch_size(independent, self.batch_sizes)
        ]
        results: list[Floats] = []
        with self._lock, self._require_open().current():
            next_images = self._prepare_inputs(chunks[0][1]) if chunks else []
            for index, (size, requests) in enumerate(chunks):
                # `images` keeps the frames' memory valid until the step has read it.
                step, images = self.steps[size], next_images
                started = time.perf_counter()
                self._fill_inputs(step, requests, images)
                try:
                    self.gpu.wait_for_transfers()
                    step.replay()
                    if index + 1 < len(chunks):
                        next_images = self._prepare_inputs(chunks[index + 1][1])
                finally:
                    self.gpu.synchronize()
                _add_stage_time(requests, "gpu", started)
                results += self._read_results(step, requests)
        return results

    def _prepare_inputs(self, requests: Sequence[Work]) -> Sequence[Any]:
        """Return each input as a DeviceImage, or as a tensor where the CPU preprocesses."""
        started, images = (
            time.perf_counter(),
            [request.inputs[0] for request in requests if request.inputs],
        )
        if self._preprocess:
            inputs: Sequence[Any] = self._uploader.upload_batch(images)
        else:
            inputs = list(map(self._host_preprocess, images))
        _add_stage_time(requests, "upload" if self._preprocess else "preprocess", started)
        return inputs

    def _fill_inputs(
        self, step: CapturedStep, requests: Sequence[Work], images: Sequence[Any]
    ) -> None:
        step.tables.fill(0)
        if self._head:
            slot_size = self._head.slot_size
            step.slots[: len(requests)] = [self._create_slot_row(r, slot_size) for r in requests]
        rows = [row for row, request in enumerate(requests) if request.inputs]
        if rows and self._preprocess:
            step.sources[rows] = self._filters.create_source_rows(images)
        elif rows:
            step.frames[rows] = images

    def _read_results(self, step: CapturedStep, requests: Sequence[Work]) -> list[Floats]:
        results = []
        for result, (state, inputs, slot, window, _) in zip(step.results, requests, strict=False):
            if self._host_head:
                started = time.perf_counter()
                if inputs:
                    self._host_head.project(state.ring, slot, result)
                if window is not None:
                    results.append(self._host_head.predict(state.ring, window))
                state.spent("head", started)
            elif window is not None:
                results.append(result[: self.spec.classes].copy())
        return results

    def _create_slot_row(self, request: Work, slot_size: int) -> list[int]:
        """Return a row of the table "slots", validated because the kernels dereference it."""
        ring, window = request.state.ring, request.window
        slots = [request.slot, *(() if window is None else window)]
        is_complete = window is None or len(window) == self.spec.frames
        if not is_complete or min(slots) < 0 or max(slots) >= ring.slot_count:
            raise ValueError(
                f"slots {slots} are not one frame and a window of {self.spec.frames} in a ring "
                f"buffer of {ring.slot_count}"
            )
        row = [ring.address + 4 * slot_size * slot for slot in slots]
        if not request.inputs:
            row[0] = 0
        return row + [0] * (1 + self.spec.frames - len(row))

    def _require_open(self) -> Device:
        if self.gpu.closed:
            raise UsageError("This model has been closed. Load it again.")
        return self.gpu

    def close(self) -> None:
        with self._lock:
            self._uploader.close()
            self.steps.clear()
            self.gpu.close()
            self._backbone.close()


def _add_stage_time(requests: Sequence[Work], stage: str, started: float) -> None:
    seconds = (time.perf_counter() - started) / len(requests)
    for request in requests:
        request.state.stage_s[stage] += seconds


def _split_at_slot_conflicts(batch: Sequence[Work]) -> Iterator[list[Work]]:
    """A replay stores all its frames before it predicts, so none may overwrite a slot in use."""
    chunk: list[Work] = []
    used_slots: defaultdict[State, set[int]] = defaultdict(set)
    for request in batch:
        if request.inputs and request.slot in used_slots[request.state]:
            yield chunk
            chunk = []
            used_slots.clear()
        chunk.append(request)
        window = () if request.window is None else request.window
        used_slots[request.state].update([request.slot], window)
    yield chunk


def _split_by_batch_size(
    requests: list[Work], sizes: Sequence[int]
) -> Iterator[tuple[int, list[Work]]]:
    """Yield each batch size with its requests. At most half of a batch is padding."""
    while requests:
        usable = [size for size in sizes if size <= 2 * len(requests)]
        size = next((size for size in usable if size >= len(requests)), usable[-1])
        yield size, requests[:size]
        requests = requests[size:]
