"""Recognise actions in live video.

model = edgevid.load("ckpt.edgevid")
for prediction in model.watch("door.mp4"):
    print(prediction.time, prediction.label)
"""

import importlib
import logging
import os
from typing import TYPE_CHECKING, Any

from edgevid.errors import (
    DataError,
    DeliveryError,
    DeviceError,
    Error,
    FrameError,
    ModelError,
    UsageError,
    VideoError,
)

if TYPE_CHECKING:
    from edgevid.runtime import Camera, Event, Model, Prediction, Stats, Stream, Watch, load

__all__ = [
    "Camera",
    "DataError",
    "DeliveryError",
    "DeviceError",
    "Error",
    "Event",
    "FrameError",
    "Model",
    "ModelError",
    "Prediction",
    "Stats",
    "Stream",
    "UsageError",
    "VideoError",
    "Watch",
    "load",
]

# Both libraries report usage to their makers unless this is set before they are imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
logging.getLogger(__name__).addHandler(logging.NullHandler())


def __getattr__(name: str) -> Any:
    # The runtime is imported on first use, so that `edgevid --help` does not wait for numpy.
    if name in __all__:
        return getattr(importlib.import_module("edgevid.runtime"), name)
    raise AttributeError(f"module 'edgevid' has no attribute {name!r}")
