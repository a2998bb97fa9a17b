"""One plain way to train any head on frozen features, so that only the architecture differs.

`edgevid train` draws windows as a stream does for heads that see order, and centres channels. The
papers do neither, and either would blur a comparison of ordered with orderless heads.
"""

import dataclasses
import time

import numpy as np
import torch
from torch.nn import functional

from edgevid.models.network import build_head, head_class

BATCH, ORDERS = 32, 5
Side = tuple[list[np.ndarray], list[int]]  # each clip's [frames, features], and its class


def both_ways(side: Side) -> Side:
    """Each clip forward and reversed, which have the same frames and so the same features."""
    clips, _ = side
    return [*clips, *(clip[::-1] for clip in clips)], [0] * len(clips) + [1] * len(clips)


def windows(clips, frames, rng=None, share=1, shuffle=None) -> torch.Tensor:
    """From the first `share` of each clip, each segment's middle frame, or with `rng` any of it."""
    rows = []
    for clip in clips:
        offsets = rng.random(frames) if rng else 0.5
        taken = ((np.arange(frames) + offsets) * len(clip) * share / frames).astype(int)
        rows.append(clip[shuffle.permutation(taken) if shuffle else taken])
    return torch.from_numpy(np.stack(rows)).float()


def trial(train: Side, val: Side, kind, frames, seed, steps, shuffle=False, **shape) -> dict:
    """Train a head, and give its CPU seconds and its accuracy under each condition."""
    started, rng = time.process_time(), np.random.default_rng(seed)
    torch.manual_seed(seed)
    clips, truth, classes = train[0], torch.tensor(train[1]), max(train[1]) + 1
    every = torch.from_numpy(np.concatenate(clips)).float()
    mean, spread = every.mean(dim=0), every.std(dim=0)
    scale = 1 / (spread + 0.5 * spread.mean())
    spec = dataclasses.replace(head_class(kind).default_spec(kind, classes), **shape)
    head = build_head(spec, len(mean), frames, classes).train()
    optimiser = torch.optim.AdamW(head.parameters(), 1e-3, weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    disorder = rng if shuffle else None
    for _ in range(steps):
        batch = rng.permutation(len(clips))[:BATCH]
        x = (windows([clips[i] for i in batch], frames, rng, shuffle=disorder) - mean) * scale
        x *= functional.dropout(torch.ones(len(x), 1, x.shape[2]), 0.1)
        optimiser.zero_grad()
        functional.cross_entropy(head(x), truth[batch], label_smoothing=0.1).backward()
        optimiser.step()
        schedule.step()
    seconds = time.process_time() - started

    @torch.no_grad()
    def accuracy(**how) -> float:
        logits = head.eval()((windows(val[0], frames, **how) - mean) * scale)
        return float(np.mean(logits.argmax(dim=1).numpy() == val[1]))

    return {
        "seconds": seconds,
        "whole": accuracy(),
        "half": accuracy(share=0.5),
        "quarter": accuracy(share=0.25),
        "shuffled": float(np.mean([accuracy(shuffle=rng) for _ in range(ORDERS)])),
    }
