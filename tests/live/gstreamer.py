"""Skip a test whose GStreamer plugins are not installed."""

import functools

from edgevid.video.gstreamer import REQUIRED_ELEMENTS, list_missing_elements
from tests.support import missing

_list_missing_elements = functools.cache(list_missing_elements)


def require_gstreamer(*element_names):
    """Require `element_names`, and the elements that edgevid appends to every pipeline."""
    if missing_names := _list_missing_elements((*element_names, *REQUIRED_ELEMENTS)):
        missing(f"GStreamer has no {', '.join(missing_names)}; see .ci/install-for-cameras")
