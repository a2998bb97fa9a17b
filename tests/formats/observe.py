"""What a model file gives on a fixed video, as plain data.

It needs only a base install, in which `python observe.py FILE...` prints a line for each bundle.
"""

import json
import sys

import numpy as np

import edgevid

MODES = ("exact", "default")


def video():
    """A square crosses stripes that change colour. Integers alone, so it is the same anywhere."""
    rows, columns, channels = np.ogrid[:48, :64, :3]
    for step in range(14):
        frame = (rows * (channels + 1) + columns * (step % 3) + 47 * step * (channels + 1)) % 256
        frame[3 * step : 3 * step + 12, 4 * step : 4 * step + 12] = 255 * (step % 2)
        yield frame.astype(np.uint8)


def _joined(values):
    return np.concatenate([*values.values()] if isinstance(values, dict) else [values]).tolist()


def observe(path, mode):
    with edgevid.load(path, "cpu", 1, exact=mode == "exact") as model:
        stream, spacing = model.stream("rgb"), model.window / model.frames
        seen = [stream.push(frame, time=i * spacing) for i, frame in enumerate(video())]
        return {
            "precision": model.engine.precision,
            "labels": model.labels,
            "frames": model.frames,
            "window": model.window,
            "events": sorted({event.label for p in seen for event in p.events}),
            "logits": [_joined(p.logits) for p in seen],
            "scores": [_joined(p.event_scores) for p in seen],
        }


if __name__ == "__main__":
    for path in sys.argv[1:]:
        print(json.dumps({mode: observe(path, mode) for mode in MODES}))
