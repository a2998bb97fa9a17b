"""Files omit default fields, so each default is a part of the format and never changes."""

import dataclasses

import pytest

from edgevid import bundle

STORED_DEFAULTS = {
    "Preprocess": {
        "channels": "rgb",
        "filter": "antialias",
        "short_side": None,
        "rounding": "torchvision",
    },
    "BackboneSpec": {"library": "timm", "stages": (), "grid": (1, 1), "stripes": False},
    "HeadSpec": {
        "hidden": 0,
        "layers": 1,
        "heads": 1,
        "positions": "sinusoidal",
        "centred": 0,
        "direct": 0,
    },
    "Branch": {"input": "rgb", "flow_fps": 25.0},
    "Output": {
        "activation": "softmax",
        "gated": False,
        "background": (),
        "smoothing": 0.08,
        "min_length": 0.15,
        "event_labels": (),
    },
    "Graph": {"halved": ()},
    "Layer": {
        "source": -1,
        "other": -1,
        "activation": "none",
        "kernel": (1, 1),
        "stride": (1, 1),
        "padding": (0, 0),
        "epsilon": 0.0,
        "sparse": False,
        "needed": None,
    },
    "Variant": {
        "target": "any",
        "half_head": False,
        "tolerance": 1e-3,
        "reuse": 0.0,
        "updates": 7,
        "program": None,
    },
}


@pytest.mark.parametrize(("class_name", "expected"), STORED_DEFAULTS.items())
def test_defaults_equal_those_of_stored_files(class_name, expected):
    fields = dataclasses.fields(getattr(bundle, class_name))
    actual = {f.name: f.default for f in fields if f.default is not dataclasses.MISSING}
    assert actual == expected
