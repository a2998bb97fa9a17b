"""An input modality, a head and a sink are each one class and at most one table entry."""

import dataclasses

import numpy as np
import torch

import edgevid
from edgevid.bundle import HeadSpec
from edgevid.delivery import Outlet
from edgevid.inputs import INPUT_MODALITIES
from edgevid.inputs.rgb import RgbInput
from edgevid.models.checkpoint import save_checkpoint
from edgevid.models.head import Head
from edgevid.models.network import HEADS, Network
from edgevid.video.picture import Picture
from tests.support import assert_close, moving_frames, small_network


def flip_vertically(image):
    return Picture(tuple(plane[::-1] for plane in image.planes), image.to_rgb, image.pixel_aspect)


class FlippedInput(RgbInput):
    def create_history(self):
        return self

    def append(self, get_image, time, restarts):
        pass

    def get_input(self, image):
        return lambda: flip_vertically(image)

    def sample_clip(self, clip, positions, transform, threads=1):
        return super().sample_clip(
            clip, positions, lambda i: transform(flip_vertically(i)), threads
        )

    def create_sequence_reader(self, get_image, times):
        return lambda index: flip_vertically(get_image(index))


class DifferenceHead(Head):
    @classmethod
    def default_spec(cls, kind, classes):
        return HeadSpec(kind, width=classes)

    def combine(self, embeddings):
        return embeddings[:, -1] - embeddings[:, 0]


class RecordingSink(Outlet):
    def __init__(self):
        self.logits = []

    def on_prediction(self, feed, prediction):
        self.logits.append(prediction.logits)


def test_new_modality_head_and_sink_run_through_every_interface(monkeypatch, tmp_path):
    from PIL import Image

    monkeypatch.setitem(INPUT_MODALITIES, "flipped", FlippedInput)
    monkeypatch.setitem(HEADS, "difference", DifferenceHead)
    spec = small_network("difference", frames=3, window=3.0, centred=0).spec
    branch = dataclasses.replace(spec.branch, input="flipped")
    network = Network(dataclasses.replace(spec, branches=(branch,)))
    save_checkpoint(network, checkpoint := tmp_path / "model.pt")
    frames, preprocess = moving_frames(3, *branch.preprocess.size), branch.preprocess
    normalized = (frames[:, ::-1] - np.array(preprocess.mean)) / preprocess.std
    with torch.no_grad():
        expected = network(torch.tensor(normalized).float().permute(0, 3, 1, 2)[None])[0].numpy()
    (directory := tmp_path / "frames").mkdir()
    for index, frame in enumerate(frames):
        Image.fromarray(frame).save(directory / f"{index}.png")

    with edgevid.load(checkpoint, "cpu") as model:
        stream, sink = model.stream("rgb"), RecordingSink()
        pushed = [stream.push(frame, time=index).logits for index, frame in enumerate(frames)]
        list(model.watch(edgevid.Camera(directory, fps=1), outlets=[sink]))
        predicted = model.predict(frames, "rgb").logits, model.predict(directory).logits
    for logits in (pushed[-1], sink.logits[-1], *predicted):
        assert_close(logits, expected)
