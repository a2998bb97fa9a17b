"""Get a watch's results to people and programs, and get examples to train on.

with model.watch("rtsp://…", outlets=[Clips("clips"), Mqtt("mqtt://broker"), Page(8080)]) as watch:
    for prediction in watch: ...
"""

from edgevid.delivery.annotated import AnnotatedVideo
from edgevid.delivery.clips import Clips
from edgevid.delivery.mqtt import Mqtt
from edgevid.delivery.page import Page
from edgevid.delivery.takes import record
from edgevid.errors import DeliveryError
from edgevid.runtime.outlet import Outlet

__all__ = ["AnnotatedVideo", "Clips", "DeliveryError", "Mqtt", "Outlet", "Page", "record"]
