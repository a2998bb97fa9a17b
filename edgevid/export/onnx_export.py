"""Convert a torch module to an ONNX model with torch's `torch.export`-based exporter."""

import warnings
from collections.abc import Callable

import onnx
import torch
from torch import Tensor, nn

from edgevid.errors import ModelError

# The exporter implements its operators in opset 18, so this version needs no conversion.
# TensorRT 10 parses opsets 9 to 20.
OPSET = 18
BATCH_AXIS_NAME = "batch"  # the CPU engine fixes the axis of this name to 1
# torch.export reports this for the weight cache of every nn.LSTM and nn.GRU. It restores the cache.
_RNN_WEIGHT_CACHE_WARNING = r"The tensor attributes .*\._flat_weights\["
_REMEDY = (
    "Use only operators that ONNX has, do not loop over the batch, and write torch.where for an "
    "`if` on a tensor's values."
)


class MethodModule(nn.Module):
    """Expose `method` of `owner` as `forward`, because torch exports only that method."""

    def __init__(self, owner: nn.Module, method: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.owner = owner
        self.method = method
        self.eval()

    def forward(self, x: Tensor) -> Tensor:
        return self.method(x)


def export_onnx(
    module: nn.Module,
    item_shape: tuple[int, ...],
    input_name: str,
    output_name: str,
    *,
    role: str,
    dynamic_batch: bool = True,
) -> onnx.ModelProto:
    """Export `module`, which takes [batch, *item_shape]. `role` names it in error messages.

    Without `dynamic_batch` the batch size is 1. A call takes a second or more, even for one layer.
    """
    example = torch.zeros(2 if dynamic_batch else 1, *item_shape)
    try:
        with warnings.catch_warnings(), torch.no_grad():
            warnings.filterwarnings("ignore", _RNN_WEIGHT_CACHE_WARNING, UserWarning)
            program = torch.onnx.export(
                module,
                (example,),
                opset_version=OPSET,
                input_names=[input_name],
                output_names=[output_name],
                dynamic_shapes=({0: BATCH_AXIS_NAME},) if dynamic_batch else None,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise ModelError(
            f"The {role} cannot be exported to ONNX opset {OPSET} ({_format_root_cause(error)}). "
            f"{_REMEDY}"
        ) from error
    assert program is not None
    model = program.model_proto
    opsets = {entry.domain: entry.version for entry in model.opset_import}
    if opsets != {"": OPSET}:
        raise ModelError(
            f"torch {torch.__version__} exported the {role} with the opsets {opsets}; expected "
            f"only the default domain at version {OPSET}. Use only standard ONNX operators."
        )
    # After some constraint violations the exporter retries with a static shape and succeeds.
    batch_axis = model.graph.input[0].type.tensor_type.shape.dim[0]
    if dynamic_batch and batch_axis.dim_param != BATCH_AXIS_NAME:
        raise ModelError(
            f"The {role} fixes its ONNX graph's batch size at {batch_axis.dim_value}. {_REMEDY}"
        )
    _remove_metadata(model.graph)
    return model


def _format_root_cause(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    return str(error).strip().partition("\n")[0][:200]


def _remove_metadata(graph: onnx.GraphProto) -> None:
    """Remove the exporter's annotations, which contain stack traces with source file paths."""
    graph.ClearField("metadata_props")
    for values in (graph.node, graph.input, graph.output, graph.value_info, graph.initializer):
        for value in values:
            value.ClearField("metadata_props")
            value.ClearField("doc_string")
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.type == onnx.AttributeProto.GRAPH:
                _remove_metadata(attribute.g)
