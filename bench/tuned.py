"""The *tuned* peer as it would be deployed, with no torch: python bench/tuned.py FOLDER VIDEO

Only key frames are retrieved, each is embedded once, and all runs on one thread. `peers.Tuned`
fills FOLDER. As a program, this follows the video and prints its peak memory in MB.
"""

import collections
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import cv2
import numpy as np

# OpenVINO reports usage through this package, and does without it when it will not import.
sys.modules["openvino_telemetry"] = None
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
cv2.setNumThreads(1)
Engine = Callable[[np.ndarray], np.ndarray]


def open_engine(path: Path) -> Engine:
    """Each library is imported only if it is used, so that the other costs no memory."""
    if path.suffix == ".onnx":
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        return lambda x: session.run(None, {"x": x})[0]
    import openvino

    settings = {
        "INFERENCE_NUM_THREADS": 1,
        "PERFORMANCE_HINT": "LATENCY",
        "ENABLE_CPU_PINNING": False,
    }
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    source, result = request.get_input_tensor().data, request.get_output_tensor().data

    def run(x: np.ndarray) -> np.ndarray:
        source[:] = x  # the request's own buffers: the least work in Python
        request.infer(share_outputs=True)
        return result

    return run


def key_frames(video: Path, spacing: float, seconds: float, read_all: bool) -> Iterator[np.ndarray]:
    capture = cv2.VideoCapture(str(video), cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, 1])
    fps, taken = capture.get(cv2.CAP_PROP_FPS), 0
    for index in range(round(seconds * fps)):
        if not capture.grab():
            break
        is_key = index / fps >= taken * spacing - 1e-6
        frame = capture.retrieve()[1] if is_key or read_all else None
        if is_key:
            taken += 1
            yield frame
    capture.release()


class Peer:
    def __init__(self, frames: int, window: float, size: list, mean: list, std: list) -> None:
        self.frames, self.spacing, self.size = frames, window / frames, tuple(size[::-1])
        self._mean = np.float32(mean)[:, None, None]
        self._scale = 1 / np.float32(std)[:, None, None]

    def normalise(self, rgb: np.ndarray) -> np.ndarray:
        x = np.subtract(rgb.transpose(2, 0, 1), self._mean, order="C")
        return np.multiply(x, self._scale, out=x)

    def prepare(self, bgr: np.ndarray) -> np.ndarray:
        return self.normalise(cv2.resize(bgr, self.size)[..., ::-1])[None]

    def queued(self, items: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        queue = collections.deque(maxlen=self.frames)
        for item in items:
            queue.extend([item] * (1 if queue else self.frames))
            yield np.stack(queue)


class Deployed(Peer):
    def __init__(self, folder: Path) -> None:
        facts = json.loads((folder / "peer.json").read_text())
        super().__init__(**facts["model"])
        self.name = Path(facts["backbone"]).stem
        self.embed, self._head = (open_engine(folder / facts[key]) for key in ("backbone", "head"))

    def predictions(self, frames: Iterable[np.ndarray]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each BGR key frame, its embedding and the logits."""
        embeddings = (self.embed(self.prepare(frame))[0].copy() for frame in frames)
        return ((window[-1], self._head(window[None]).copy()) for window in self.queued(embeddings))

    def follow(self, video: Path, seconds: float) -> list[np.ndarray]:
        frames = key_frames(video, self.spacing, seconds, read_all=False)
        return [logits for _, logits in self.predictions(frames)]


if __name__ == "__main__":
    Deployed(Path(sys.argv[1])).follow(Path(sys.argv[2]), 5)
    print(int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1.024e-3)
