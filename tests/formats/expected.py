"""Compare what a release's files give now with what they gave then."""

import json
from pathlib import Path

import numpy as np

HERE = Path(__file__).parent
BUNDLES = sorted(HERE.glob("*/*.edgevid"))


def name_of(path):
    return path.relative_to(HERE).as_posix()


def record_of(path):
    return path.with_name(path.name.partition(".")[0] + ".json")


def assert_as_released(path, found, mode):
    expected, exact = json.loads(record_of(path).read_text())[mode], mode == "exact"
    # The precision too, because a variant that has stopped working gives way to fp32.
    for key in ("precision", "labels", "frames", "window", *["events"] * exact):
        assert found[key] == expected[key], f"{path.name}: {key}"
    for key in ("logits", "scores"):
        # Against how far the outputs move over the video, so that no constant answer passes.
        # Processors differ by a grey level in a few resized pixels, and in how int8 rounds.
        allowed = (0.005 if exact else 0.1) * np.ptp(expected[key], axis=0).max()
        np.testing.assert_allclose(
            found[key], expected[key], rtol=0, atol=allowed, err_msg=f"{path.name}: {key}"
        )
