"""Endless sampled frames for the timing loop."""

import itertools
import threading
import time

import numpy as np

from edgevid.datasets.synthetic import draw_scene
from edgevid.errors import VideoError
from edgevid.inputs import create_modalities
from edgevid.runtime import Model
from edgevid.runtime.feeds import CameraFeed, FileFeed, SampledFrames
from edgevid.runtime.frame_sampler import FrameSampler, SampledFrame
from edgevid.video.picture import from_channels
from edgevid.video.sources import Camera

_CAMERA_TIMEOUT_S = 30.0  # in addition to the time between sampled frames


def generate_frames(model: Model) -> SampledFrames:
    """Yield 1280×720 frames, each of another scene than the last, so that no work is reused."""
    rng = np.random.default_rng(0)
    scenes = [from_channels(draw_scene(rng).repeat(4, axis=0).repeat(4, axis=1)) for _ in range(3)]
    modalities = create_modalities(model.spec)
    histories = [modality.create_history() for modality in modalities]
    # An input that reads several frames converts each of them.
    offsets = max((modality.get_context_offsets() for modality in modalities), key=len)
    for index in itertools.count():
        arrival, seconds = time.perf_counter(), index * model.window / model.frames
        for scene_index, offset in enumerate(offsets, index):
            image = scenes[scene_index % len(scenes)]
            for history in histories:
                history.append(lambda: image, seconds + offset, offset == offsets[0])  # noqa: B023
        inputs = tuple(history.get_input(image) for history in histories)
        yield SampledFrame(image, inputs, seconds, 1, index == 0, arrival)


def loop_recording(model: Model, recording: Camera, sampler: FrameSampler) -> SampledFrames:
    """Decode on this thread, so that the time can be measured."""
    while True:
        sampler.grid.reset()
        feed = FileFeed(recording, sampler, threads=1, engine=model.engine)
        try:
            yield from iter(feed.take, None)
        finally:
            feed.stop()


def read_camera_frames(model: Model, camera: Camera, sampler: FrameSampler) -> SampledFrames:
    arrived = threading.Event()
    feed = CameraFeed(camera, sampler, arrived.set, must_exist=True, engine=model.engine)
    feed.start()
    try:
        while arrived.wait(_CAMERA_TIMEOUT_S + model.window / model.frames):
            arrived.clear()
            if sampled := feed.take():
                yield sampled
        raise VideoError(f"{camera.name} stopped sending video. Check it, and time it again.")
    finally:
        feed.stop()
        feed.join()
