import numpy as np
import pytest

import edgevid
from edgevid.datasets.synthetic import write_clips
from edgevid.export import export
from tests.support import moving_frames
from tests.video.tools import encode

FPS = 7  # so that key frames do not fall on the grid
H264 = "-c:v libx264 -preset veryfast -pix_fmt yuv420p -crf 12 -g 47"


def scenes(seconds):
    """Stretches of movement, and of stillness with enough noise that reuse changes the scores."""
    rng, moving, frames = np.random.default_rng(0), moving_frames(40, 48, 64), []
    while len(frames) < seconds * FPS:
        shown = moving[: rng.integers(10, 40)] * rng.uniform(0.2, 1, 3)
        frames += list(shown if rng.random() < 0.6 else shown[:1].repeat(len(shown), axis=0))
    frames = np.stack(frames[: seconds * FPS])
    # Across the end of a period, a change too slow to be noticed.
    frames[50 * FPS : 65 * FPS] = moving[0] + np.linspace(0, 3, 15 * FPS).reshape(-1, 1, 1, 1)
    return (frames + rng.normal(0, 0.3, frames.shape)).clip(0, 255).astype(np.uint8)


@pytest.fixture(scope="session")
def long_video(tmp_path_factory):
    return encode(scenes(150), tmp_path_factory.mktemp("long") / "long.mp4", H264, FPS)


@pytest.fixture(scope="session")
def reusing(models, tmp_path_factory):
    """A bundle whose results depend on earlier frames, which is what a piece must get right."""
    write_clips(footage := tmp_path_factory.mktemp("footage"), 2, np.random.default_rng(0))
    output = footage.with_suffix(".edgevid")
    return export(models("trn").checkpoint, output, precision="fp16", calibrate=footage)


@pytest.fixture(scope="session")
def thresholds(reusing, long_video):
    """Such that the random model raises and ends many events."""
    with edgevid.load(reusing, "cpu", 1) as model:
        scores = np.array([p.event_scores for p in model.watch(long_video)])
        return dict(zip(model.labels, np.quantile(scores, 0.9, axis=0).tolist(), strict=True))
