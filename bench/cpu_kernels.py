"""Each C++ kernel against its best peer, on one thread: python bench/cpu_kernels.py"""

import itertools

import numpy as np
import torch
from harness import Targets, race
from peer_engines import peer_engines
from peers import PublishedHead
from PIL import Image

from edgevid.bundle import Preprocess
from edgevid.kernels import Preprocessor, fused_head
from edgevid.models.network import build_head, head_class
from edgevid.video.picture import from_array

CLASSES = 27  # as in Jester


def head_step(kind: str, tuples: int | None = 3) -> float:
    """From a new frame's embedding to the logits. The peer has its queue ready as one array."""
    spec, frames = head_class(kind).default_spec(kind, CLASSES), head_class(kind).default_frames
    head = build_head(spec, 512, frames, CLASSES).eval()
    # Fresh embeddings each step, or the kernel would find the rows that it needs in the cache.
    windows = np.random.default_rng(0).normal(size=(16, 1, frames, spec.width)).astype(np.float32)
    turns = itertools.cycle(windows)
    kernel = fused_head(spec, frames, head.kernel_weights(), half=True)
    ring, slots = np.zeros((frames, kernel.slot_size), np.float32), list(range(frames))

    def ours() -> np.ndarray:
        slots.append(slots.pop(0))
        kernel.project(ring, slots[-1], next(turns)[0, 0])
        return kernel.predict(ring, slots)

    engines = peer_engines(PublishedHead(head, tuples), list(windows))
    peers = {name: lambda run=run: run(next(turns)) for name, run in engines.items()}
    return compare(f"{kind} step", race({"edgevid": ours, **peers}, rounds=21, calls=100))


def preprocessing() -> float:
    """1080p RGB to the backbone's input. Pillow is charged for its resize alone."""
    frame = np.random.default_rng(0).integers(0, 256, (1080, 1920, 3), np.uint8)
    kernel = Preprocessor(Preprocess((224, 224), (124.0, 116.0, 104.0), (58.0, 57.0, 57.0)))
    image = Image.fromarray(frame)
    runners = {
        "edgevid": lambda: kernel(from_array(frame, "rgb")),
        "Pillow": lambda: image.resize((224, 224), Image.BILINEAR),
    }
    return compare("1080p preprocessing", race(runners, rounds=15, calls=5))


def compare(title: str, seconds: dict[str, float]) -> float:
    print(f"{title}, µs: " + ", ".join(f"{name} {1e6 * s:.0f}" for name, s in seconds.items()))
    ours = seconds.pop("edgevid")
    return min(seconds.values()) / ours


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(1)
    targets = Targets()
    targets.at_least("247 TRN tuples against the best peer's 19", head_step("trn"), 2)
    targets.at_least("247 TRN tuples against the best peer's 247", head_step("trn", None), 4)
    targets.at_least("ReT against the best peer", head_step("ret"), 2)
    targets.at_least("preprocessing against Pillow", preprocessing(), 5)
    targets.exit()
