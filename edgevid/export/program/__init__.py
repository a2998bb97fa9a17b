"""Build a program for the int8 kernels from torch modules.

    tracing          the modules' data flow, with every weight resolved to a tensor
    cnn, vit         match that data flow to the kernels' layers, which gives a FloatProgram
    pooling_fusion   append the pooling and the embedding, if nothing else follows
    equalization     rescale and reorder the FloatProgram's channels
    quantization     convert it to a bundle's Program

No step reads an ONNX graph. Operators that follow the last layer are exported as a small one.
"""

from torch import nn

from edgevid.export.program.cnn import CnnProgramBuilder
from edgevid.export.program.equalization import equalize_program
from edgevid.export.program.float_program import FloatProgram
from edgevid.export.program.quantization import quantize_program
from edgevid.export.program.tracing import TracedModule, UnsupportedGraphError
from edgevid.export.program.vit import VitProgramBuilder

__all__ = ["UnsupportedGraphError", "build_float_program", "equalize_program", "quantize_program"]


def build_float_program(module: nn.Module, frame_shape: tuple[int, ...]) -> FloatProgram:
    """Express `module`, which maps [batch, *frame_shape] to [batch, width], as kernel layers.

    Raises UnsupportedGraphError, which names the first layer that the kernels cannot run.
    """
    traced = TracedModule(module, frame_shape)
    builders = CnnProgramBuilder(traced), VitProgramBuilder(traced)
    return max(builders, key=lambda builder: len(builder.list_weight_nodes())).build()
