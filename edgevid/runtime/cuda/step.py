"""One batch size's whole step, as a CUDA graph: preprocess, backbone, head, download."""

import functools
import logging
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from edgevid.bundle import ModelSpec
from edgevid.errors import DeviceError
from edgevid.files import digest, recall, remember
from edgevid.kernels.gpu.binaries import compiler_identity
from edgevid.kernels.gpu.launch import get_table_row_count
from edgevid.runtime.cuda.driver import Action, Device
from edgevid.runtime.cuda.kernels import BoundLaunch, LoadedKernels
from edgevid.video.device_image import get_address

log = logging.getLogger(__name__)


class BackboneBinding(NamedTuple):
    """A backbone that is ready for one batch size."""

    frames: int  # the address of its input, f32 [size, C, H, W]
    embeddings: int  # the address of its output, f32 [size, width]
    enqueue: Action


class DeviceBackbone(Protocol):
    """The one part of the step in which the GPU engines differ."""

    batch_sizes: tuple[int, ...]  # ascending, from 1
    identity: str  # changes whenever its results might

    def bind(self, size: int) -> BackboneBinding: ...
    def capture(self, enqueue: Action) -> Action: ...
    def close(self) -> None: ...


class DeviceHead(NamedTuple):
    kernels: Sequence[LoadedKernels]  # those that store, then those that predict
    slot_size: int
    padded_classes: int


class TuningInput(NamedTuple):
    """One row of each table, which describes a representative frame and window."""

    source_row: Sequence[int]
    slot_row: Sequence[int]


class CapturedStep:
    """Fill the inputs, call `replay`, synchronize, and read `results`.

    The inputs are the tables `sources` and `slots`, or `frames` where the CPU preprocesses. The
    results are logits, or embeddings where the CPU runs the head. `stages` has each stage's
    actions by name, for benchmarks.
    """

    def __init__(
        self,
        device: Device,
        spec: ModelSpec,
        size: int,
        backbone: DeviceBackbone,
        preprocess: LoadedKernels | None,
        head: DeviceHead | None,
        tuning_input: TuningInput | None,
    ) -> None:
        self._device, self._size = device, size
        binding, branch = backbone.bind(size), spec.branch
        channel_count, row_count = len(branch.preprocess.mean), get_table_row_count(size)
        slots_offset = row_count * (1 + 3 * channel_count)
        element_count = slots_offset + row_count * (1 + spec.frames)
        self.tables = device.allocate_pinned(8 * element_count).view(np.int64)
        self.tables.fill(0)
        self.sources = self.tables[:slots_offset].reshape(row_count, -1)
        self.slots = self.tables[slots_offset:].reshape(row_count, -1)
        if tuning_input:
            self.sources[:size], self.slots[:size] = tuning_input
        tables_address = device.allocate(self.tables.nbytes)
        self.stages: dict[str, list[Action]] = {}
        self._add_stage("tables", self._create_upload(tables_address, self.tables))

        if preprocess:
            buffers = {"sources": tables_address, "frames": binding.frames}
            self._add_launches("preprocess", preprocess.bind(size, buffers))
        else:
            shape = size, channel_count, *branch.preprocess.size
            pinned = device.allocate_pinned(4 * int(np.prod(shape)))
            self.frames = pinned.view(np.float32).reshape(shape)
            self.frames.fill(0)
            self._add_stage("preprocess", self._create_upload(binding.frames, self.frames))
        self._add_stage("backbone", binding.enqueue)

        output_address, width = binding.embeddings, branch.head.width
        if head:
            width = head.padded_classes
            output_address = device.allocate(4 * size * width)
            buffers = {
                "slots": tables_address + 8 * slots_offset,
                "embeddings": binding.embeddings,
                "logits": output_address,
            }
            for kernels in head.kernels:
                self._add_launches("head", kernels.bind(size, buffers))
        pinned = device.allocate_pinned(4 * size * width)
        self.results = pinned.view(np.float32).reshape(size, width)
        download = get_address(pinned), output_address, pinned.nbytes
        self._add_stage("download", functools.partial(device.download, *download))

        device.synchronize()
        actions = [action for stage in self.stages.values() for action in stage]
        self.replay = backbone.capture(functools.partial(run_actions, actions))

    def _create_upload(self, address: int, array: "np.ndarray") -> Action:
        return functools.partial(self._device.upload, address, get_address(array), array.nbytes)

    def _add_stage(self, name: str, action: Action) -> None:
        # Run it once now: later stages are timed on its output, and libraries allocate memory on
        # their first run, which a capture forbids.
        action()
        self.stages.setdefault(name, []).append(action)

    def _add_launches(self, name: str, stages: Sequence[Sequence[BoundLaunch]]) -> None:
        for candidates in stages:
            self._add_stage(name, self._select_fastest(candidates).enqueue)

    def _select_fastest(self, candidates: Sequence[BoundLaunch]) -> BoundLaunch:
        """Time each tile size on this GPU, once. The choice is cached."""
        if len(candidates) == 1:
            return candidates[0]
        signatures = [candidate.signature for candidate in candidates]
        key = digest(self._device.identity, compiler_identity(), signatures, self._size)
        index = recall("tiles", key)
        if index not in range(len(candidates)):
            try:
                durations = [self._device.measure_seconds(c.enqueue) for c in candidates]
            except DeviceError as error:  # cuda-bindings 13 needs a 12.8 driver to time events
                log.debug("Using the default tile size. %s", error)
                return candidates[0]
            index = durations.index(min(durations))
            remember("tiles", key, index)
        return candidates[index]


def run_actions(actions: Sequence[Action]) -> None:
    for action in actions:
        action()
