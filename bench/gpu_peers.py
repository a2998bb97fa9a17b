"""The published method on a GPU, in torch: resize, backbone, a feature queue and 19 tuples."""

import copy
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from edgevid.models.network import Network
from edgevid.models.trn import RelationHead
from edgevid.video.picture import BT709, yuv_to_rgb

Run = Callable[[], object]


class Published:
    """In fp16 and channels-last, with every stream in one batch and every buffer made once."""

    def __init__(self, network: Network, frames: np.ndarray, device: str) -> None:
        self.network = copy.deepcopy(network).to(
            device, torch.float16, memory_format=torch.channels_last
        )
        spec, branch = network.spec, network.spec.branch
        self._size = branch.preprocess.size
        self._mean, self._std = (
            torch.tensor(values, device=device).view(-1, 1, 1)
            for values in (branch.preprocess.mean, branch.preprocess.std)
        )
        self._frames = frames
        self._pinned = torch.empty(frames.shape, dtype=torch.uint8, pin_memory=device != "cpu")
        self.pixels = torch.tensor(frames, device=device)
        shape = len(frames), spec.frames, branch.head.width
        self.queue = torch.zeros(shape, dtype=torch.float16, device=device)
        self.embeddings = torch.randn_like(self.queue[:, 0])
        self.logits = self.queue.new_zeros(len(frames), spec.classes)

    def resize(self, pixels: Tensor) -> Tensor:
        return torch.nn.functional.interpolate(
            pixels.float(), self._size, mode="bilinear", antialias=True
        )

    def normalize(self, x: Tensor) -> Tensor:
        return ((x - self._mean) / self._std).to(torch.float16, memory_format=torch.channels_last)

    def preprocess(self, pixels: Tensor) -> Tensor:
        return self.normalize(self.resize(pixels.permute(0, 3, 1, 2)))

    def head(self, embeddings: Tensor) -> None:
        queue, head = torch.cat([self.queue[:, 1:], embeddings[:, None]], dim=1), self.network.head
        self.queue.copy_(queue)
        if not isinstance(head, RelationHead):
            self.logits.copy_(head.combine(queue))
            return
        x = queue.relu()
        # A scale's tuples go through as one batch, so that its weights are read once.
        scales = (s.last(s.first(x[:, s.tuples[:3]].flatten(2)).relu()) for s in head.scales)
        self.logits.copy_(sum(scale.sum(dim=1) for scale in scales))

    def from_host(self, run: Run) -> Run:
        """`run`, between frames in host memory and logits there."""

        def step() -> np.ndarray:
            np.copyto(self._pinned.numpy(), self._frames)
            self.pixels.copy_(self._pinned, non_blocking=True)
            run()
            return self.logits.cpu().numpy()

        return step


class PublishedOnNv12(Published):
    """For a decoder's frames. It resizes each plane first, and converts color at the small size."""

    def __init__(self, network: Network, frames: np.ndarray, device: str) -> None:
        super().__init__(network, frames, device)
        self._to_rgb = torch.tensor(yuv_to_rgb(BT709, False), device=device)

    def preprocess(self, pixels: Tensor) -> Tensor:
        height = pixels.shape[1] * 2 // 3
        luma, chroma = pixels[:, None, :height], pixels[:, height:].unflatten(2, (-1, 2))
        planes = [self.resize(luma), self.resize(chroma.permute(0, 3, 1, 2))]
        weights, offsets = self._to_rgb[:, :3, None, None], self._to_rgb[:, 3, None, None]
        rgb = (torch.cat(planes, dim=1)[:, None] * weights).sum(dim=2) + offsets
        return self.normalize(rgb.clamp(0, 255))


def compile_function(function: Callable[..., object], device: str) -> Callable[..., object]:
    return torch.compile(
        function, dynamic=False, backend="eager" if device == "cpu" else "inductor"
    )


def capture_graph(run: Run, device: str) -> Run:
    """One CUDA graph on fixed buffers, which beats mode="reduce-overhead" and its copies."""
    for _ in range(3):
        run()
    if device == "cpu":
        return run
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    return graph.replay
