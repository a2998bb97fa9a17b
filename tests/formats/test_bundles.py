"""Bundles of earlier releases give what they gave. These tests need only the base install."""

import numpy as np
import onnxruntime
import pytest

from edgevid.bundle import Bundle
from tests.formats.expected import BUNDLES, HERE, assert_as_released, name_of
from tests.formats.observe import MODES, observe


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("path", BUNDLES, ids=name_of)
def test_a_released_bundle_gives_what_it_gave(path, mode):
    assert_as_released(path, observe(path, mode), mode)


@pytest.mark.parametrize("path", sorted(HERE.glob("*/trn.edgevid")), ids=name_of)
def test_a_released_fp16_graph_unpacks_as_a_gpu_needs_it(path, tmp_path):
    frames = np.sin(np.arange(3 * 32 * 32, dtype=np.float32) / 50).reshape(1, 3, 32, 32)

    def embed(variant):
        session = onnxruntime.InferenceSession(bundle.unpack(variant.graphs[0], tmp_path))
        return session.run(None, {"frames": frames})[0]

    with Bundle(path) as bundle:
        (half,) = [variant for variant in bundle.parts.variants if variant.precision == "fp16"]
        assert half.graphs[0].halved
        expected = embed(bundle.exact_variant)
        np.testing.assert_allclose(embed(half), expected, atol=0.01 * np.abs(expected).max())
