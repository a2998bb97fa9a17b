"""The CPU engine: the C++ kernels, and ONNX Runtime for whatever they do not cover."""

import importlib.util
import platform
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from edgevid.bundle import Bundle, Graph, Variant
from edgevid.errors import DeviceError, ModelError
from edgevid.kernels import Preprocessor, fused_head, instruction_sets
from edgevid.kernels.backbone import Int8Backbone
from edgevid.onnxruntime_guard import import_onnxruntime
from edgevid.runtime.engines.base import Floats
from edgevid.runtime.engines.host import HostEngine, PlainHead, RingHead
from edgevid.runtime.threads import usable_cores


def open_session(
    graph: bytes, tensors: Mapping[str, NDArray[Any]], threads: int | None
) -> Callable[[Floats], Floats]:
    """A graph with one input and one output, as a function of a batch of one."""
    onnxruntime = import_onnxruntime()  # 30 MB, which a model that the kernels cover never pays

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or 0
    options.log_severity_level = 4  # failures arrive as exceptions
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_free_dimension_override_by_name("batch", 1)
    values = [onnxruntime.OrtValue.ortvalue_from_numpy(array) for array in tensors.values()]
    if values:
        options.add_external_initializers(list(tensors), values)  # the session copies them
    session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
    name = session.get_inputs()[0].name
    return lambda batch: session.run(None, {name: batch})[0]


def open_graphs(
    bundle: Bundle, graphs: Sequence[Graph], threads: int | None
) -> Callable[[Floats], Floats]:
    sessions = []
    for graph in graphs:
        data = bundle.read(graph.onnx)
        tensors = {name: bundle.array(part) for name, part in graph.tensors.items()}
        try:
            sessions.append(open_session(data, tensors, threads))
        except DeviceError:
            raise
        except Exception as error:  # its exceptions share no narrower base
            raise ModelError(
                f"ONNX Runtime cannot run {bundle.path} ({error}). "
                "Upgrade onnxruntime, or export the model again."
            ) from error

    def run(batch: Floats) -> Floats:
        for session in sessions:
            batch = session(batch)
        return batch

    return run


def host_head(bundle: Bundle, half: bool) -> RingHead:
    """The head's C++ kernel, or else its ONNX graph."""
    spec = bundle.spec.branch.head
    with bundle.reading():
        fused = fused_head(spec, bundle.spec.frames, bundle.head_weights(), half)
    return fused or PlainHead(open_graphs(bundle, [bundle.parts.head], 1), spec.width)


def _installed() -> list[int]:
    """Changes when ONNX Runtime or the kernels are installed again. Imports neither."""
    found = map(importlib.util.find_spec, ("onnxruntime", "edgevid.kernels._native"))
    return [Path(spec.origin).stat().st_mtime_ns for spec in found if spec and spec.origin]


class OnnxRuntimeEngine(HostEngine):
    name = "onnxruntime"
    identity = f"{_installed()} {platform.node()} {instruction_sets()[0]}"

    def __init__(self, bundle: Bundle, variant: Variant, threads: int | None) -> None:
        self.precision = variant.precision
        self.reuse, self.updates = variant.reuse, variant.updates
        preprocess, cores = Preprocessor(bundle.spec.branch.preprocess), threads or usable_cores()
        head = host_head(bundle, variant.half_head)
        if variant.program:
            with bundle.reading():
                self.kernels = Int8Backbone(variant.program, preprocess.shape, bundle.array, cores)
        embed = open_graphs(bundle, variant.graphs, 1 if variant.program else cores)
        width = bundle.spec.branch.head.width  # a program pads its embedding to whole blocks
        super().__init__(preprocess, lambda x: embed(x)[:, :width], head, cores)
