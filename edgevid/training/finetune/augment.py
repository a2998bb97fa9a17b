"""Changes to a window [frames, C, H, W].

Each is the same in all frames, or is one that a camera makes. Any other would look like motion.
"""

import numpy as np
import torch
from torch import Tensor, nn

from edgevid.bundle import Preprocess
from edgevid.inputs.flow_stack import STILL
from edgevid.training.examples import UNSHOWN
from edgevid.video.picture import Pixels

_STRETCH = 1.15  # the most that a crop changes the picture's shape
_NOISE_LEVELS = 4.0
_DRIFT = 0.08  # of the light, over a window
_IDLE_SPEED = 0.1  # as a share of an action's


def cropped(
    pictures: Pixels, preprocess: Preprocess, least: float, rng: np.random.Generator
) -> Tensor:
    """One random box, as floats at the model's size, with at least `least` of each side.

    The sides are the whole picture's, or those of its largest box of the model's shape if the
    model is run on a crop.
    """
    shape, size = np.array(pictures.shape[2:]), np.array(preprocess.size)
    largest = shape if preprocess.short_side is None else size * min(shape / size)
    # More often large than small: the model is run on the largest.
    share = 1 - (1 - least) * rng.random() ** 2
    shares = share * _STRETCH ** (rng.uniform(-0.5, 0.5) * np.array([1, -1]))
    height, width = box = (largest * shares.clip(least, 1)).round().clip(1, shape).astype(int)
    top, left = rng.integers(0, shape - box + 1)
    cut = torch.from_numpy(pictures[..., top : top + height, left : left + width]).float()
    return nn.functional.interpolate(cut, preprocess.size, mode="bilinear", antialias=True)


def mirrored(window: Tensor, is_flow: bool) -> Tensor:
    window = window.flip(-1)
    if is_flow:  # motion along x changes sign
        window[:, ::2] = 2 * STILL - window[:, ::2]
    return window


def restless(window: Tensor, rng: np.random.Generator) -> Tensor:
    """With sensor noise and drifting light, so that neither tells an action from a still."""
    light = 1 + rng.normal() * rng.random() * _DRIFT * torch.linspace(-1, 1, len(window))
    noise = rng.standard_normal((len(window), 1, *window.shape[2:]), np.float32)
    level = _NOISE_LEVELS * rng.random() ** 2
    return window * light.view(-1, 1, 1, 1) + torch.from_numpy(noise) * level


def calmed(window: Tensor, rng: np.random.Generator) -> Tensor:
    """Flow that shows nothing: next to no motion, or only an action's first or last moments.

    Holding a frame, which makes a still of RGB, would hold its motion.
    """
    speed = torch.full((len(window),), _IDLE_SPEED * rng.random() ** 2)
    kept = int(rng.integers(int(UNSHOWN * len(window)) + 1)) * (rng.random() < 0.5)
    speed[:kept] = 1
    if rng.random() < 0.5:
        speed = speed.flip(0)
    noise = torch.from_numpy(rng.standard_normal(window.shape, np.float32)) * rng.random() ** 2
    return STILL + (window - STILL) * speed.view(-1, 1, 1, 1) + noise
