"""Export torch modules of your own: python examples/own_model.py [FOLDER]

A small CNN learns which way a square moves, first under edgevid's TRN head and then under a head
written here. Each model is exported, loaded back and tried on new clips.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

import edgevid
from edgevid.export import Preprocess, create_head, export_module

FRAMES, SIDE, FEATURES = 6, 32, 32
MEAN, STD = 64.0, 64.0
STEPS = {"left": (0, -3), "right": (0, 3), "up": (-3, 0), "down": (3, 0)}
LABELS = list(STEPS)


class Recurrent(nn.Module):
    """A head takes [batch, frames, features] to logits [batch, classes]."""

    def __init__(self) -> None:
        super().__init__()
        self.gru = nn.GRU(FEATURES, 32, batch_first=True)
        self.classifier = nn.Linear(32, len(LABELS))

    def forward(self, features: Tensor) -> Tensor:
        states, _ = self.gru(features)
        return self.classifier(states[:, -1])


def small_cnn() -> nn.Module:
    """A backbone takes frames [batch, 3, H, W] to [batch, features]."""
    return nn.Sequential(
        nn.Conv2d(3, 8, 4, 4), nn.ReLU(), nn.Flatten(), nn.Linear(8 * (SIDE // 4) ** 2, FEATURES)
    )


def draw_clip(label: str, rng: np.random.Generator) -> NDArray[np.uint8]:
    clip = rng.integers(0, 96, (FRAMES, SIDE, SIDE, 3), np.uint8)
    middle = rng.integers(10, 18, 2)
    for index, frame in enumerate(clip):
        top, left = middle + (index - FRAMES // 2) * np.array(STEPS[label])
        frame[top : top + 6, left : left + 6] = 255
    return clip


def fit(backbone: nn.Module, head: nn.Module, rng: np.random.Generator) -> None:
    optimiser = torch.optim.Adam([*backbone.parameters(), *head.parameters()], 2e-3)
    for _ in range(80):
        classes = rng.integers(len(LABELS), size=16)
        clips = torch.from_numpy(np.stack([draw_clip(LABELS[c], rng) for c in classes]))
        frames = (clips.flatten(0, 1).permute(0, 3, 1, 2) - MEAN) / STD
        logits = head(backbone(frames).view(-1, FRAMES, FEATURES))
        optimiser.zero_grad()
        nn.functional.cross_entropy(logits, torch.from_numpy(classes)).backward()
        optimiser.step()


def main(folder: Path) -> None:
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    heads = {"trn": create_head("trn", FEATURES, FRAMES, len(LABELS)), "gru": Recurrent()}
    for name, head in heads.items():
        backbone = small_cnn()
        fit(backbone, head, rng)
        path = export_module(
            backbone,
            head,
            folder / f"own-{name}.edgevid",
            preprocess=Preprocess((SIDE, SIDE), mean=(MEAN,) * 3, std=(STD,) * 3),
            labels=LABELS,
            frames=FRAMES,
            window=1.0,
        )
        model = edgevid.load(path)
        right = sum(model.predict(draw_clip(x, rng), "rgb").label == x for x in LABELS * 5)
        print(f"{path}: {right} of {len(LABELS) * 5} new clips right")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "."))
