"""The Triton kernels on torch tensors, for whole clips. They run on torch's current stream."""

import contextlib
from collections.abc import Mapping

import torch
from torch import Tensor

from edgevid.bundle import ModelSpec, Preprocess
from edgevid.errors import FrameError, UsageError
from edgevid.kernels.gpu import jit
from edgevid.kernels.gpu.heads import Weights, create_head_program
from edgevid.kernels.gpu.launch import LaunchSequence, get_table_row_count
from edgevid.kernels.gpu.preprocess import (
    create_plan,
    create_preprocess_sequence,
    create_source_row,
)
from edgevid.video.device_image import wrap_device_array

MAX_ITEMS = 65535  # CUDA's limit on a grid's second axis


class _TensorLauncher:
    def __init__(self, program: LaunchSequence, device: torch.device) -> None:
        self._program = program
        self._weights = {k: torch.tensor(v, device=device) for k, v in program.weights.items()}
        self._device = device

    def __call__(self, items: int, given: Mapping[str, Tensor]) -> None:
        if items > MAX_ITEMS:
            raise UsageError(f"A batch of {items} is past the limit of {MAX_ITEMS}. Split it.")
        buffers = {**self._weights, **given}
        for name, floats in self._program.scratch.items():
            buffers[name] = torch.empty(items, floats, dtype=torch.float32, device=self._device)
        on_gpu = self._device.type == "cuda"  # else Triton's interpreter runs them
        with torch.cuda.device(self._device) if on_gpu else contextlib.nullcontext():
            for launch, *_ in self._program.stages:
                getattr(jit, launch.name)[launch.get_grid(items)](
                    *(buffers[name] for name in launch.buffer_names),
                    **launch.constants,
                    num_warps=launch.warp_count,
                    enable_fp_fusion=True,
                )


class TritonHead:
    """A TRN or ReT head: embeddings [clips, frames, width] → fp32 logits [clips, classes].

    head = TritonHead(network.spec, network.head.kernel_weights())
    """

    def __init__(
        self,
        spec: ModelSpec,
        weights: Weights,
        device: torch.device | str = "cuda",
        half: bool = False,
    ) -> None:
        head = spec.branch.head
        program = create_head_program(head, spec.frames, spec.classes, weights, half)
        if program is None:
            raise UsageError(f"There is no Triton kernel for the head {head}. Run it in torch.")
        self._spec, self._program = spec, program
        self._device = torch.empty(0, device=device).device
        self._store = _TensorLauncher(program.store, self._device)
        self._predict = _TensorLauncher(program.predict, self._device)

    def __call__(self, embeddings: Tensor) -> Tensor:
        frames, width, device = self._spec.frames, self._spec.branch.head.width, self._device
        if embeddings.shape[1:] != (frames, width) or embeddings.device != device:
            raise UsageError(
                f"This head takes [clips, {frames}, {width}] on {device}; "
                f"got {list(embeddings.shape)} on {embeddings.device}."
            )
        clips, items = len(embeddings), len(embeddings) * frames
        ring = torch.empty(items, self._program.slot_size, dtype=torch.float32, device=device)
        logits = ring.new_empty(clips, self._program.padded_classes)
        addresses = ring.data_ptr() + 4 * ring.shape[1] * torch.arange(items, device=device)
        slots = addresses.new_zeros(get_table_row_count(items), 1 + frames)
        slots[:items, 0] = addresses
        slots[:clips, 1:] = addresses.view(clips, frames)
        if clips:
            self._store(items, {"slots": slots, "embeddings": embeddings.float().contiguous()})
            self._predict(clips, {"slots": slots, "logits": logits})
        return logits[:, : self._spec.classes]


def triton_preprocess(frames: Tensor, layout: str, spec: Preprocess, half: bool = False) -> Tensor:
    """uint8 frames [n, ...] in "rgb", "bgr", "nv12" or "yuyv" → normalised [n, 3, H, W]."""
    if frames.dtype != torch.uint8 or frames.ndim < 3 or not len(frames):
        raise FrameError(
            f"Frames are a uint8 tensor of at least one; got {frames.dtype} {list(frames.shape)}."
        )
    first = wrap_device_array(
        frames.data_ptr(), frames.shape[1:], frames.stride()[1:], layout, frames
    )
    filters = torch.tensor(create_plan(spec, first), device=frames.device)
    offsets = [index * frames.stride(0) for index in range(len(frames))]
    rows = [
        create_source_row(spec, filters.data_ptr(), first.device_planes, offset)
        for offset in offsets
    ]
    dtype = torch.float16 if half else torch.float32
    result = frames.new_empty((len(frames), 3, *spec.size), dtype=dtype)
    given = {"sources": torch.tensor(rows, device=frames.device), "frames": result}
    _TensorLauncher(create_preprocess_sequence(spec), frames.device)(len(frames), given)
    return result
