"""Choose between int8 and floating point on a GPU, by timing both on the first load.

`export` accepts int8 on accuracy alone. Its quantization layers can make it slower than fp16.
"""

import logging
from collections.abc import Callable, Sequence

from edgevid.bundle import Variant
from edgevid.files import digest
from edgevid.kernels.gpu import cache
from edgevid.runtime.engines.cuda import CudaEngine

log = logging.getLogger(__name__)


def load_fastest_precision(
    variants: Sequence[Variant],
    load_first_passing: Callable[[Sequence[Variant]], CudaEngine],
    platform_identity: str,
) -> CudaEngine:
    """Return an int8 engine only if it passes its check and is faster than the next variant.

    The choice is cached beside the engines, for these `variants` and this `platform_identity`.
    """
    float_variants = [variant for variant in variants if variant.precision != "int8"]
    if len(float_variants) == len(variants):
        return load_first_passing(variants)
    cache_name = f"{digest(variants, platform_identity)}.precision"
    if choice := cache.read(cache_name):
        return load_first_passing(variants if choice == b"int8" else float_variants)

    engine = load_first_passing(variants)
    if engine.precision != "int8":
        return engine
    try:
        int8_seconds = engine.measure_backbone_seconds()
    finally:
        engine.close()  # a Jetson may not have the memory for two engines
    engine = load_first_passing(float_variants)
    float_seconds = engine.measure_backbone_seconds()
    choice_name = "int8" if int8_seconds < float_seconds else engine.precision
    log.info(
        "The backbone takes %.3g ms per frame in int8 and %.3g ms in %s on this GPU. Using %s.",
        1000 * int8_seconds,
        1000 * float_seconds,
        engine.precision,
        choice_name,
    )
    cache.write(cache_name, choice_name.encode())
    if choice_name != "int8":
        return engine
    engine.close()
    return load_first_passing(variants)
