"""What people run without edgevid: the published demos' way, and the same pipeline well tuned.

Both predict once for each key frame, on one thread, with the model's own weights.
"""

import json
import tempfile
from pathlib import Path

import cv2
import numpy as np
import torch
from harness import race
from peer_engines import write_engines
from PIL import Image
from tuned import Deployed, Peer, key_frames, open_engine

from edgevid.models.network import Network
from edgevid.models.trn import RelationHead


class PublishedHead(torch.nn.Module):
    """A head over a queue of embeddings. A TRN takes three tuples a scale, 19 for eight frames."""

    def __init__(self, head: torch.nn.Module, tuples: int | None = 3) -> None:
        super().__init__()
        self.head, self.tuples = head, tuples

    def forward(self, embeddings: torch.Tensor) -> torch.Tensor:
        if not isinstance(self.head, RelationHead):
            return self.head.combine(embeddings)
        x = embeddings[0].relu()
        # A scale's tuples go through as one batch, so that its weights are read once.
        logits = 0
        for scale in self.head.scales:
            tuples = scale.tuples[: self.tuples]
            hidden = scale.first(x[tuples].flatten(1)).relu().mean(dim=0, keepdim=True)
            logits = logits + scale.last(hidden) * min(len(tuples), 3)
        return logits


def fastest(module: torch.nn.Module, samples: list[np.ndarray], folder: Path, calls: int) -> Path:
    engines = {path: open_engine(path) for path in write_engines(module, samples, folder)}
    times = race({path: lambda run=run: run(samples[0]) for path, run in engines.items()}, 5, calls)
    return min(times, key=times.get)


def _facts(network: Network) -> dict:
    spec, preprocess = network.spec, network.spec.branch.preprocess
    picture = {"size": preprocess.size, "mean": preprocess.mean, "std": preprocess.std}
    return {"frames": spec.frames, "window": spec.window, **picture}


class Usual(Peer):
    """OpenCV reads every frame, Pillow resizes, and torch computes the whole window again."""

    def __init__(self, network: Network) -> None:
        super().__init__(**_facts(network))
        self.network = network

    @torch.inference_mode()
    def follow(self, video: Path, seconds: float) -> list[np.ndarray]:
        frames = map(self.prepare, key_frames(video, self.spacing, seconds, read_all=True))
        head, embed = PublishedHead(self.network.head), self.network.embed
        return [head(embed(torch.from_numpy(clip))[None]).numpy() for clip in self.queued(frames)]

    def prepare(self, bgr: np.ndarray) -> np.ndarray:
        image = Image.fromarray(cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB))
        return self.normalise(np.asarray(image.resize(self.size, Image.BILINEAR)))


class Tuned(Deployed):
    """On the fastest of six engines, calibrated on `video`. A `folder` keeps the choice."""

    def __init__(self, network: Network, video: Path, folder: Path | None = None) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            folder = folder or Path(scratch)
            if not (folder / "peer.json").exists():
                _tune(network, video, folder)
            super().__init__(folder)


def _tune(network: Network, video: Path, folder: Path) -> None:
    peer = Peer(**_facts(network))
    samples = [peer.prepare(frame) for frame in key_frames(video, 2, 16, read_all=False)]
    module = torch.nn.Sequential(network.backbone, network.head.embed)
    backbone = fastest(module, samples, folder / "backbone", calls=2)
    embed = open_engine(backbone)
    window = next(peer.queued(embed(sample)[0].copy() for sample in samples))[None]
    head = fastest(PublishedHead(network.head), [window], folder / "head", calls=20)
    chosen = {"backbone": backbone, "head": head}
    facts = {key: str(path.relative_to(folder)) for key, path in chosen.items()}
    (folder / "peer.json").write_text(json.dumps({"model": _facts(network), **facts}))
