"""Kernels and their weights, loaded on a device."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from edgevid.kernels.gpu.binaries import binaries
from edgevid.kernels.gpu.launch import KernelSignature, LaunchSequence, get_table_row_count
from edgevid.runtime.cuda.driver import Action, Device, Function


class BoundLaunch(NamedTuple):
    signature: KernelSignature
    enqueue: Action


class LoadedKernels:
    def __init__(
        self,
        device: Device,
        sequence: LaunchSequence,
        functions: Mapping[KernelSignature, Function],
    ) -> None:
        self._device, self._sequence, self._functions = device, sequence, functions
        self._weights = {name: device.put(array) for name, array in sequence.weights.items()}

    def bind(self, item_count: int, buffers: Mapping[str, int]) -> list[list[BoundLaunch]]:
        """Return each stage's candidate launches, for `item_count` items at these addresses."""
        scratch = {
            name: self._device.allocate(4 * item_count * element_count)
            for name, element_count in self._sequence.scratch.items()
        }
        addresses = {**self._weights, **scratch, **buffers}
        stages: list[list[BoundLaunch]] = []
        for candidates in self._sequence.stages:
            stages.append([])
            for launch in candidates:
                if launch.items_per_program > get_table_row_count(item_count):
                    continue  # it would read past the end of the table
                signature = self._sequence.get_signature(launch)
                enqueue = functools.partial(
                    self._device.launch,
                    self._functions[signature],
                    launch.get_grid(item_count),
                    [addresses[name] for name in launch.buffer_names],
                )
                stages[-1].append(BoundLaunch(signature, enqueue))
        return stages


def load_kernels(device: Device, sequences: Sequence[LaunchSequence]) -> list[LoadedKernels]:
    """Load `sequences` together, so that one child process compiles whatever is not cached."""
    signatures = [signature for sequence in sequences for signature in sequence.list_signatures()]
    compiled = binaries(signatures, device.sm, device.driver)
    functions = {signature: device.load(binary) for signature, binary in compiled.items()}
    return [LoadedKernels(device, sequence, functions) for sequence in sequences]
