"""Video whose true motion is known exactly, and small models that read it."""

import dataclasses

import numpy as np

from edgevid.bundle import Preprocess


def panning(count, fps, speed, size=(128, 128), seed=0):
    """A smooth texture that moves `speed` = (x, y) pixels in 1/25 s, sampled at `fps`.

    It is a sum of waves, so a frame at any moment is exact.
    """
    rng = np.random.default_rng(seed)
    waves, phases = rng.normal(0, 0.16, (2, 24)), rng.uniform(0, 2 * np.pi, 24)
    y, x = (np.arange(side)[:, None] for side in size)
    frames = []
    for time in np.arange(count) / fps:
        down = np.exp(1j * (waves[1] * (y - speed[1] * 25 * time) + phases))
        across = np.exp(1j * waves[0] * (x - speed[0] * 25 * time))
        frames.append(128 + 12 * (down @ across.T).real)
    return (np.stack(frames)[..., None] * (1, 0.9, 0.7)).clip(0, 255).astype(np.uint8)


def flow_network(steps=3, **output):
    import torch

    from edgevid.models.network import Network
    from tests.support import small_network

    spec = small_network("avg").spec
    preprocess = Preprocess((64, 64), (128.0,) * 2 * steps, (8.0,) * 2 * steps)
    branch = dataclasses.replace(spec.branch, preprocess=preprocess, input="flow")
    outputs = (dataclasses.replace(spec.outputs[0], **output),)
    network = Network(dataclasses.replace(spec, branches=(branch,), outputs=outputs))
    with torch.no_grad():
        network.backbone.net.conv1[0].weight.normal_(0, 0.1)  # x and y would else weigh the same
        network.head.embed.weight *= 10
    return network
