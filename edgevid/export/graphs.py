"""Write ONNX models as parts of a bundle, or as standalone files."""

from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from edgevid.bundle import BundleWriter, Graph
from edgevid.export.onnx_export import BATCH_AXIS_NAME, export_onnx
from edgevid.files import atomic
from edgevid.models.network import Network

_INLINE_BYTES = 4096  # smaller tensors, shapes among them, stay inside their graph


def get_frame_shape(network: Network) -> tuple[int, ...]:
    preprocess = network.spec.branch.preprocess
    return len(preprocess.mean), *preprocess.size


def write_plain_graphs(network: Network, output_directory: Path) -> None:
    """Write the backbone, the head and their composition in fp32, each as one ONNX file."""
    frame_shape = get_frame_shape(network)
    window_shape = network.spec.frames, network.spec.branch.backbone.features
    backbone = export_onnx(network.backbone, frame_shape, "frames", "features", role="backbone")
    head = export_onnx(network.head, window_shape, "features", "logits", role="head")
    clip = _compose_clip_model(backbone, head, frame_shape, window_shape)
    for name, model in {"backbone": backbone, "head": head, "clip": clip}.items():
        with atomic(output_directory / f"{name}.onnx") as temporary_path:
            temporary_path.write_bytes(model.SerializeToString())


def _compose_clip_model(
    backbone: onnx.ModelProto,
    head: onnx.ModelProto,
    frame_shape: tuple[int, ...],
    window_shape: tuple[int, int],
) -> onnx.ModelProto:
    """Chain `backbone` and `head` into `clips` [batch, frames, C, H, W] → `logits`.

    This is faster than exporting the backbone again.
    """
    nodes, initializers, value_name = [], [], "clips"
    for prefix, model, shape in (
        ("backbone/", backbone, frame_shape),
        ("head/", head, window_shape),
    ):
        graph, shape_name = onnx.compose.add_prefix_graph(model.graph, prefix), f"{prefix}.shape"
        initializers.append(numpy_helper.from_array(np.array([-1, *shape], np.int64), shape_name))
        initializers += graph.initializer
        nodes.append(helper.make_node("Reshape", [value_name, shape_name], [graph.input[0].name]))
        nodes += graph.node
        value_name = graph.output[0].name
    nodes.append(helper.make_node("Identity", [value_name], ["logits"]))
    clip_shape: list[str | int] = [BATCH_AXIS_NAME, window_shape[0], *frame_shape]
    clips = helper.make_tensor_value_info("clips", onnx.TensorProto.FLOAT, clip_shape)
    graph = helper.make_graph(nodes, "clip", [clips], head.graph.output, initializers)
    return helper.make_model(graph, opset_imports=head.opset_import, ir_version=head.ir_version)


def store_graph(writer: BundleWriter, model: onnx.ModelProto) -> Graph:
    """Large tensors become `.npy` parts, which the graph names as ONNX external data."""
    stored = onnx.ModelProto()
    stored.CopyFrom(model)
    tensors = {}
    for tensor in stored.graph.initializer:
        if len(tensor.raw_data) < _INLINE_BYTES:
            continue
        part = tensors[tensor.name] = writer.add_array(numpy_helper.to_array(tensor))
        length = len(tensor.raw_data)
        onnx.external_data_helper.set_external_data(
            tensor, part, writer.size(part) - length, length
        )
        tensor.ClearField("raw_data")
    return Graph(writer.add(stored.SerializeToString(), ".onnx"), tensors)
