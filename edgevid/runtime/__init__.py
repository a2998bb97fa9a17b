"""Run a model on clips and streams."""

from edgevid.runtime.events import Event
from edgevid.runtime.loading import load
from edgevid.runtime.model import Model
from edgevid.runtime.prediction import Prediction
from edgevid.runtime.stats import Stats
from edgevid.runtime.stream import Stream
from edgevid.runtime.watch import Watch
from edgevid.video.sources import Camera

__all__ = ["Camera", "Event", "Model", "Prediction", "Stats", "Stream", "Watch", "load"]
