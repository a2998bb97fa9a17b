"""Open a model file and choose the device, engine and variant that serve it."""

import contextlib
import logging
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from edgevid.bundle import Bundle, Variant, is_bundle
from edgevid.errors import Error, ModelError, require_extra, require_range
from edgevid.files import PathLike
from edgevid.runtime.check import check_once
from edgevid.runtime.devices import EngineT, best_engine, on_gpu, require_device
from edgevid.runtime.engines.base import Engine
from edgevid.runtime.engines.ensemble import EnsembleEngine
from edgevid.runtime.engines.onnxruntime import OnnxRuntimeEngine
from edgevid.runtime.model import Model

log = logging.getLogger(__name__)


def load(
    path: PathLike, device: str = "auto", threads: int | None = None, exact: bool = False
) -> Model:
    """Load a bundle, or a checkpoint to run in torch.

    `device` "auto" takes the GPU if the model works there, and else the CPU; any other is used or
    raises. `threads` bounds the CPU threads of one inference; None uses every core. `exact` runs
    fp32 with no shortcut.
    """
    require_device(device)
    if threads is not None:
        require_range("threads", threads, 1, 1024)
    path = Path(path)
    if not is_bundle(path):
        if path.suffix.lower() in (".toml", ".mp4", ".avi", ".mkv", ".mov", ".csv"):
            raise ModelError(f"{path} is not a model. Give the bundle or checkpoint first.")
        return _load_checkpoint(path, device, threads)
    with Bundle(path) as bundle:
        engine = best_engine(
            device,
            cpu=lambda: _load_branches(bundle, partial(_load_on_cpu, exact=exact, threads=threads)),
            gpu=lambda: _load_branches(bundle, partial(_load_on_gpu, exact=exact)),
        )
    return Model(bundle.spec, engine, threads)


def _load_branches(bundle: Bundle, load_branch: Callable[[Bundle], Engine]) -> Engine:
    if len(bundle.spec.branches) == 1:
        return load_branch(bundle)
    engines = []
    with contextlib.ExitStack() as on_failure:
        for index in range(len(bundle.spec.branches)):
            engines.append(engine := load_branch(bundle.branch(index)))
            on_failure.callback(engine.close)
        on_failure.pop_all()
    return EnsembleEngine(bundle.spec, engines)


def _load_on_cpu(bundle: Bundle, exact: bool, threads: int | None) -> Engine:
    create_engine = partial(OnnxRuntimeEngine, bundle, threads=threads)
    return first_passing(bundle, suitable(bundle, "cpu", exact), create_engine)


def _load_on_gpu(bundle: Bundle, exact: bool) -> Engine:
    from edgevid.runtime.engines.tensorrt import TensorRtEngine, get_platform_identity
    from edgevid.runtime.precision import load_fastest_precision

    def create_engine(variant: Variant) -> TensorRtEngine:
        return on_gpu(lambda gpu: TensorRtEngine(gpu, bundle, variant))

    return load_fastest_precision(
        suitable(bundle, "gpu", exact),
        lambda variants: first_passing(bundle, variants, create_engine),
        get_platform_identity(),
    )


def _load_checkpoint(path: Path, device: str, threads: int | None) -> Model:
    require_extra(f"{path} is not a bundle, and running a checkpoint")
    from edgevid.runtime.engines.torch import TorchEngine
    from edgevid.runtime.engines.torch_cuda import TorchCudaEngine

    reference = TorchEngine(path, threads)
    engine = best_engine(
        device, cpu=lambda: reference, gpu=lambda: on_gpu(lambda g: TorchCudaEngine(g, reference))
    )
    return Model(reference.spec, engine, threads)


def suitable(bundle: Bundle, target: str, exact: bool) -> list[Variant]:
    """The variants to try on a "cpu" or "gpu" engine, best first."""
    faster = [v for v in bundle.parts.variants[:-1] if v.target in (target, "any") and not exact]
    return [*faster, bundle.exact_variant]


def first_passing(
    bundle: Bundle, variants: Sequence[Variant], build: Callable[[Variant], EngineT]
) -> EngineT:
    """A variant that fails gives way to the next more precise one; the last one must pass."""

    def checked(variant: Variant) -> EngineT:
        engine = build(variant)
        try:
            check_once(engine, bundle, variant)
        except Error:
            engine.close()
            raise
        return engine

    for variant in variants[:-1]:
        try:
            return checked(variant)
        except ModelError as error:
            log.warning("Not using the %s variant. %s", variant.precision, error)
    return checked(variants[-1])
