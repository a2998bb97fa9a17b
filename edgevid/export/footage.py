"""The video that `export` calibrates on, and the other video that it checks on."""

import dataclasses
import itertools
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import TypeVar

import numpy as np

from edgevid.bundle import Branch, ModelSpec, Preprocess
from edgevid.datasets import Clip, read_footage, readable
from edgevid.datasets.origin import recall_clips
from edgevid.datasets.synthetic import DIRECTIONS, crossing, draw_scene
from edgevid.errors import DataError
from edgevid.files import PathLike
from edgevid.inputs import create_modality
from edgevid.kernels import Preprocessor
from edgevid.runtime import Camera, Model, Prediction
from edgevid.runtime.engines.base import Floats
from edgevid.runtime.feature_queue import FeatureQueue, step_feature_queues
from edgevid.runtime.frame_sampler import SampledFrame
from edgevid.runtime.reuse import against_limits, contrast_of
from edgevid.video.clip import Span, sample_clip
from edgevid.video.picture import Picture, from_channels
from edgevid.video.sampling import segment_centres

CALIBRATION_FRAMES = 128
MAX_CHECKED_CLIPS = 300
# For each kind of version. Clips differ tenfold in cost, so with fewer the verdict is luck.
_STILL_CLIPS, _STILL_PICTURES = 12, 120
_MAX_WINDOW_FRACTION = 0.75  # of a span, so that a short span still gives different windows
T = TypeVar("T")
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Footage:
    calibration: list[Clip]
    held_out: list[Clip]  # used neither to fit nor to calibrate


def find_footage(fingerprint: str, calibrate: PathLike | None) -> Footage | None:
    """From `calibrate`, or else from where this machine trained the model."""
    fitted, held_out = recall_clips(fingerprint)
    calibration = fitted
    if calibrate is not None:
        data = read_footage(calibrate)
        if not fitted and not data.val:
            log.info(
                "Half of %s will check accuracy. They must not be clips that the model was "
                "trained on, which this machine has no record of.",
                calibrate,
            )
        seen = {clip.path for clip in fitted}
        fresh = [clip for clip in data.val or data.train if clip.path.resolve() not in seen]
        taken = set(fresh)
        calibration, held_out = [clip for clip in data.train if clip not in taken], fresh
        if not calibration:
            calibration, held_out = fresh[1::2], fresh[::2]
        if not calibration or not held_out:
            raise DataError(
                f"{calibrate} needs clips to calibrate on and others, not used in training, to "
                "check on. Add clips to it."
            )
    if not calibration or not held_out:
        return None
    return Footage(spread(calibration, CALIBRATION_FRAMES), spread(held_out, MAX_CHECKED_CLIPS))


def spread(items: Sequence[T], most: int) -> list[T]:
    """Clips are listed class by class, so even steps keep every class."""
    return [items[int(p * len(items))] for p in segment_centres(min(most, len(items)))]


def calibration_frames(branch: Branch, clips: Sequence[Clip]) -> Floats:
    """Up to CALIBRATION_FRAMES normalised frames [n, C, H, W], from all parts of the clips."""
    preprocess = Preprocessor(branch.preprocess)
    each = -(-CALIBRATION_FRAMES // len(clips))
    rng = np.random.default_rng(0)

    def read(clip: Clip) -> list[Floats]:
        positions = [(i + Fraction(rng.random())) / each for i in range(each)]
        modality = create_modality(branch)
        return modality.sample_clip_or_stored_input(clip, positions, preprocess, threads=None).items

    frames = [frame for _, frames in readable(clips, read) for frame in frames]
    if not frames:
        raise DataError("None of the clips to calibrate on decodes. Give others with --calibrate.")
    return np.stack(spread(frames, CALIBRATION_FRAMES))


def generated_predictions(model: Model, count: int = 52) -> list[Prediction]:
    """A model's predictions on one generated stream of a patch crossing scenes."""
    rng = np.random.default_rng(1)
    channels = np.arange(len(model.spec.branch.preprocess.mean)) % 3
    frames = [
        from_channels(frame[..., channels])
        for direction in DIRECTIONS
        for frame in crossing(draw_scene(rng), direction, rng, count // len(DIRECTIONS))
    ]
    return stream_through(model, frames)


def predict_sliding_windows(model: Model, clip: Clip, count: int) -> list[Prediction]:
    """Return up to `count` predictions of overlapping windows that lie inside `clip`."""
    if clip.span is None:
        camera = Camera(clip.path, fps=clip.fps, decoder="software")
        with model.watch(camera, rate=2 * model.frames / model.window) as watch:
            return list(itertools.islice(watch, count))
    # The rest of the recording may have been used for training or calibration.
    start, end = clip.span
    length = min(model.window, _MAX_WINDOW_FRACTION * (end - start))
    offsets = np.linspace(start, end - length, count).tolist()
    windows = (dataclasses.replace(clip, span=Span(offset, offset + length)) for offset in offsets)
    return [prediction for _, prediction in readable(windows, model.predict)]


def stream_through(model: Model, pictures: Sequence[Picture]) -> list[Prediction]:
    """Return the predictions of one queue that receives `pictures` as consecutive inputs."""
    queue, spacing = FeatureQueue(model.spec, model.engine), model.window / model.frames
    frames = (
        SampledFrame(image, (image,), index * spacing, 1, index == 0, 0.0)
        for index, image in enumerate(pictures)
    )
    return [step_feature_queues([(queue, frame)])[0] for frame in frames]


def nearly_still(spec: ModelSpec, clips: Sequence[Clip], slack: float) -> Iterator[list[Picture]]:
    """Versions of a few clips that test reuse with this `slack` at its worst, under sensor noise.

    Each gives two in turn. One fades from its first frame towards its last, so slowly that about
    every fourth picture is just past what counts as unchanged. In the other, the clip plays to and
    fro in the middle of the picture while its surroundings stand still.
    """
    height, width = size = spec.branch.preprocess.size
    levels = Preprocessor(Preprocess(size, (0.0,) * 3, (1.0,) * 3))
    middle = np.zeros(size, bool)
    middle[height // 4 : -height // 4, width // 4 : -width // 4] = True
    count = max(spec.frames, -(-_STILL_PICTURES // min(len(clips), _STILL_CLIPS)))
    rng = np.random.default_rng(0)

    def read(clip: Clip) -> list[Floats]:
        sample = sample_clip(clip, segment_centres(spec.frames), levels)
        return [sample.items[index] for index in sample.order]

    for _, frames in readable(spread(clips, _STILL_CLIPS), read):
        start, contrast = frames[0], contrast_of(frames[0])
        distance = max(float(against_limits(frames[-1], start, contrast).max()) / slack, 1)
        fading = (start + (frames[-1] - start) * min(i / distance / 4, 1) for i in range(count))
        to_and_fro = itertools.islice(itertools.cycle(frames + frames[-2:0:-1]), count)
        for version in (fading, (np.where(middle, frame, start) for frame in to_and_fro)):
            noisy = (frame + rng.normal(0, slack * contrast / 50, start.shape) for frame in version)
            yield [Picture(tuple(frame.round().clip(0, 255).astype(np.uint8))) for frame in noisy]
