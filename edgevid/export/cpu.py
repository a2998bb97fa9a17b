"""Choose the fastest variant for a CPU that holds the accuracy budget."""

import dataclasses
import logging
import time
from collections.abc import Iterator
from itertools import chain

import onnx

from edgevid.bundle import Variant
from edgevid.errors import DataError, ModelError
from edgevid.export.budget import MIN_PREDICTIONS, Judge
from edgevid.export.draft import Draft
from edgevid.export.footage import Footage, calibration_frames
from edgevid.export.onnx_export import MethodModule
from edgevid.export.program import (
    UnsupportedGraphError,
    build_float_program,
    equalize_program,
    quantize_program,
)
from edgevid.export.quantize import OrtQuantizer
from edgevid.runtime.engines.base import Floats
from edgevid.runtime.engines.host import HostEngine

MIN_SPEEDUP = 1.1
log = logging.getLogger(__name__)


def cpu_variants(
    draft: Draft, footage: Footage | None, judge: Judge, precision: str
) -> list[Variant]:
    """`judge` runs on the footage's held-out clips, or on generated video where there is none."""
    has_kernel = bool(draft.network.head.kernel_weights())
    if precision in ("auto", "int8"):
        try:
            return [_int8(draft, footage, judge, has_kernel, must_be_faster=precision == "auto")]
        except (DataError, ModelError) as error:
            if precision == "int8":
                raise
            log.info("%s", error)
    if precision == "fp32":
        return []
    plain = dataclasses.replace(draft.exact, target="cpu", half_head=has_kernel)
    name = "fp32 with a 16-bit head" if has_kernel else "fp32"
    variant = judge.with_most_reuse(plain, name, judge.admit_mild, worthwhile=has_kernel)
    return [variant] if variant else []


def _int8(
    draft: Draft, footage: Footage | None, judge: Judge, half_head: bool, must_be_faster: bool
) -> Variant:
    if footage is None:
        raise DataError(
            "No int8: it is kept only after a check on real clips, and this machine knows of none "
            "held out from this model's training. Give unseen ones with --calibrate DATA."
        )
    if judge.predictions < MIN_PREDICTIONS:
        raise DataError(
            f"No int8: the held-out clips give {judge.predictions} predictions, and its check "
            f"needs {MIN_PREDICTIONS}. Give more with --calibrate DATA."
        )
    frames = calibration_frames(draft.spec.branch, footage.calibration)
    log.info("Calibrating int8 on %d frames.", len(frames))
    candidates = chain(_for_kernels(draft, frames), _for_onnxruntime(draft, frames, must_be_faster))
    for name, variant in candidates:
        variant = dataclasses.replace(variant, half_head=half_head)
        if admitted := judge.with_most_reuse(variant, name, judge.admit):
            return admitted
    raise ModelError(
        "No int8: it breaks the accuracy budget for this model. Keep to fp32, or change backbone."
    )


def _for_kernels(draft: Draft, frames: Floats) -> Iterator[tuple[str, Variant]]:
    embed = MethodModule(draft.network, draft.network.embed)
    try:
        float_program = build_float_program(embed, frames.shape[1:])
    except UnsupportedGraphError as error:
        log.info(
            "edgevid's int8 kernels cannot run this backbone: %s. Trying ONNX Runtime's int8.",
            error,
        )
        return
    equalize_program(float_program, frames[::6])
    # Two predictions near a tie can break the budget, and other frames give other rounding errors.
    for name, subset in (("int8", frames[::2]), ("int8, rounded again,", frames[1::2])):
        program, graphs = quantize_program(float_program, subset, draft.store_array)
        yield name, Variant("int8", tuple(map(draft.store, graphs)), "cpu", program=program)


def _for_onnxruntime(
    draft: Draft, frames: Floats, must_be_faster: bool
) -> Iterator[tuple[str, Variant]]:
    def variant(graph: onnx.ModelProto) -> Variant:
        return Variant("int8", (draft.store(graph),), "cpu")

    def require_speed(name: str, graph: onnx.ModelProto) -> None:
        speedup = _speedup(draft, variant(graph), frames[:1])
        if must_be_faster and speedup < MIN_SPEEDUP:
            raise ModelError(f"No int8: {name} runs at {speedup:.2f}× fp32's speed here.")
        log.info("%s runs at %.1f× fp32's speed here.", name, speedup)

    quantizer = OrtQuantizer(draft.float_graph, frames)
    require_speed("ONNX Runtime's int8", quantizer.rough())
    for index, (name, graph) in enumerate(quantizer.candidates()):
        name = f"ONNX Runtime's {name}"
        if index:
            require_speed(name, graph)
        yield name, variant(graph)


def _speedup(draft: Draft, variant: Variant, frame: Floats) -> float:
    """On one thread, in turns and at its best, so that a busy machine does not decide."""
    engines = [draft.open(v, threads=1).engine for v in (draft.exact, variant)]
    best = [float("inf")] * 2
    for _ in range(8):
        for index, engine in enumerate(engines):
            assert isinstance(engine, HostEngine)
            started = time.perf_counter()
            engine.embed(frame)
            best[index] = min(best[index], time.perf_counter() - started)
    return best[0] / best[1]
