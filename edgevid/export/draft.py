"""A bundle under construction, on which variants are tried through the real runtime."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from edgevid.bundle import BranchParts, Bundle, BundleWriter, Graph, Manifest, Variant
from edgevid.datasets.synthetic import crossing, draw_scene
from edgevid.errors import ModelError
from edgevid.export.graphs import get_frame_shape, store_graph
from edgevid.export.onnx_export import MethodModule, export_onnx
from edgevid.models.network import Network
from edgevid.runtime import Model
from edgevid.runtime.check import reference_logits, relative_error
from edgevid.runtime.engines.base import Engine
from edgevid.runtime.engines.host import PlainHead
from edgevid.runtime.engines.onnxruntime import OnnxRuntimeEngine, open_graphs
from edgevid.runtime.engines.torch import TorchEngine

_REFERENCE_PICTURES = 4


class Draft:
    def __init__(self, network: Network, path: Path) -> None:
        """`path` is a scratch file, written again for each trial."""
        self.network = network
        self.spec = spec = network.spec
        self._path = path
        self._writer = writer = BundleWriter()
        shape, window_shape = get_frame_shape(network), (spec.frames, spec.branch.head.width)
        embed = MethodModule(network, network.embed)
        combine = MethodModule(network.head, network.head.combine)
        self.float_graph = export_onnx(embed, shape, "frames", "embeddings", role="backbone")
        head = export_onnx(combine, window_shape, "embeddings", "logits", role="head")
        self.exact = Variant("fp32", (self.store(self.float_graph),))

        rng = np.random.default_rng(0)
        pictures = np.stack(
            [*crossing(draw_scene(rng, 108, 144), "right", rng, _REFERENCE_PICTURES)]
        )
        self._pictures = pictures[..., np.arange(shape[0]) % 3]
        self._logits = reference_logits(TorchEngine(network), self._pictures, spec.frames)
        weights = network.head.kernel_weights()
        self._parts = BranchParts(
            variants=(),
            head=self.store(head),
            head_weights={name: writer.add_array(array) for name, array in weights.items()},
            reference_pictures=writer.add_array(self._pictures),
            reference_logits=writer.add_array(self._logits),
        )

    def store(self, model: onnx.ModelProto) -> Graph:
        return store_graph(self._writer, model)

    def store_array(self, array: NDArray[Any]) -> str:
        return self._writer.add_array(array)

    def write(self, faster: Sequence[Variant] = ()) -> None:
        parts = dataclasses.replace(self._parts, variants=(*faster, self.exact))
        self._writer.write(self._path, Manifest(self.spec, (parts,)))

    def open(self, variant: Variant, threads: int | None = None) -> Model:
        """The variant on ONNX Runtime, as a device would load it."""
        self.write([variant])
        with Bundle(self._path) as bundle:
            return Model(self.spec, OnnxRuntimeEngine(bundle, variant, threads), threads)

    def error(self, engine: Engine) -> float:
        """How far an engine is from the torch model on the reference pictures."""
        logits = reference_logits(engine, self._pictures, self.spec.frames)
        return relative_error(logits, self._logits)

    def verify(self) -> float:
        """Compare the fp32 graphs and kernels with the torch model; return the worst error."""
        self.write()
        with Bundle(self._path) as bundle:
            engine = OnnxRuntimeEngine(bundle, self.exact, None)
            with_kernel = self.error(engine)
            combine = open_graphs(bundle, [bundle.parts.head], 1)
            engine.head = PlainHead(combine, self.spec.branch.head.width)
        if (error := max(with_kernel, self.error(engine))) > self.exact.tolerance:
            raise ModelError(
                f"The exported model differs from the torch model by {error:.2g} of its largest "
                "logit, so nothing was written. Check its weights for NaNs, or change backbone."
            )
        return error
