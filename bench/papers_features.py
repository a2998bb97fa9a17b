"""Pooled features of a dataset's frames, each computed once, for bench/papers.py."""

import time
from pathlib import Path

import numpy as np
import torch

from edgevid.datasets import Clip
from edgevid.files import atomic
from edgevid.kernels import Preprocessor
from edgevid.models.backbone import TimmBackbone, create_timm
from edgevid.video.clip import sample_frames
from edgevid.video.sampling import frames_at, segment_centres


def extract(
    name: str, clips: list[Clip], frames: int | None, folder: Path, pretrained: bool = True
) -> tuple[dict[Clip, np.ndarray], float]:
    """[frames, features] for each clip, or for all its frames, and the CPU seconds a frame took."""
    backbone = TimmBackbone(create_timm(name, pretrained)).to(memory_format=torch.channels_last)
    preprocess = Preprocessor(backbone.preprocess())

    def choose(times):
        return frames_at(times, segment_centres(frames)) if frames else range(len(times))

    features, costs = {}, []
    for clip in clips:
        path = folder / f"{name}-{frames or 'all'}" / f"{'-'.join(clip.path.parts[-3:])}.npz"
        if not path.exists():
            started, sample = time.process_time(), sample_frames(clip, choose, preprocess)
            x = torch.from_numpy(np.stack(sample.items))
            with torch.inference_mode():
                batches = x.contiguous(memory_format=torch.channels_last).split(4)
                rows = torch.cat([backbone(batch) for batch in batches]).half().numpy()
            with atomic(path) as scratch:
                cost = (time.process_time() - started) / len(rows)
                np.savez(scratch, rows=rows[sample.order], cost=cost)
        with np.load(path) as stored:
            features[clip] = stored["rows"]
            costs.append(stored["cost"])
    return features, float(np.median(costs))
