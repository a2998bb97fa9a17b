"""The variants for GPUs, made and held to the accuracy budget on a machine that has none."""

import dataclasses
import logging

import onnx

from edgevid.bundle import Variant
from edgevid.errors import DataError, ModelError
from edgevid.export.budget import MIN_PREDICTIONS, Judge
from edgevid.export.draft import Draft
from edgevid.export.footage import Footage, calibration_frames
from edgevid.export.gpu_fp16 import rounding_to_half, store_half
from edgevid.export.gpu_int8 import PRODUCTS, SymmetricQuantizer

log = logging.getLogger(__name__)


def gpu_variants(
    draft: Draft, footage: Footage | None, judge: Judge, precision: str, targeted: bool
) -> list[Variant]:
    """Best first. Only a bundle `targeted` at a GPU gets int8, or fails for want of a precision."""
    if precision == "fp32":
        return []
    makers = {"fp16": lambda: _half(draft, judge)}
    if targeted and precision != "fp16":
        makers = {"int8": lambda: _int8(draft, footage, judge, precision == "int8"), **makers}
    variants = []
    for name, make in makers.items():
        try:
            variants.append(make())
        except (DataError, ModelError) as error:
            if targeted and precision == name:
                raise
            log.info("%s", error)
    return variants


def _trial(draft: Draft, precision: str, graph: onnx.ModelProto) -> Variant:
    """The CPU's 16-bit head is bfloat16, eight times as coarse as the GPU's, so it stands in."""
    return Variant(
        precision, (draft.store(graph),), "gpu", bool(draft.network.head.kernel_weights())
    )


def _half(draft: Draft, judge: Judge) -> Variant:
    graph = store_half(draft)
    trial = _trial(draft, "fp16", rounding_to_half(draft.float_graph))
    admitted = judge.admit_mild(trial, "GPU fp16")
    if not admitted and trial.half_head:
        trial = dataclasses.replace(trial, half_head=False)
        admitted = judge.admit_mild(trial, "GPU fp16 with an fp32 head")
    if not admitted:
        raise ModelError("No fp16 for GPUs: it breaks the accuracy budget. They will run fp32.")
    return dataclasses.replace(admitted, graphs=(graph,))


def _int8(draft: Draft, footage: Footage | None, judge: Judge, asked: bool) -> Variant:
    if footage is None or judge.predictions < MIN_PREDICTIONS:
        raise DataError(
            f"No int8 for GPUs: it is kept only after {MIN_PREDICTIONS} predictions on real clips "
            "held out from training. Give some with --calibrate DATA."
        )
    quantizer = SymmetricQuantizer(draft.float_graph)
    if quantizer.is_transformer and not asked:
        raise ModelError(
            "No int8 for GPUs: it leaves a transformer's attention in fp32, which may be slower "
            "than fp16 throughout. To try it, use --precision int8."
        )
    frames = calibration_frames(draft.spec.branch, footage.calibration)[::2]
    for name, graph in quantizer.candidates(frames):
        # The casts also keep ONNX Runtime from fusing integer layers, which saturate on some CPUs.
        if admitted := judge.admit(_trial(draft, "int8", rounding_to_half(graph, PRODUCTS)), name):
            return dataclasses.replace(admitted, graphs=(draft.store(graph),))
    raise ModelError(
        "No int8 for GPUs: it breaks the accuracy budget for this model. Keep to fp16."
    )
