"""Check that an engine computes, on this device, what the model computed at export."""

import numpy as np

from edgevid.bundle import Bundle, Variant
from edgevid.errors import Error, ModelError
from edgevid.files import digest, recall, remember
from edgevid.runtime.engines.base import Engine, Floats, Work
from edgevid.video.picture import Pixels, from_channels


def _queue(engine: Engine, pictures: Pixels, frames: int) -> list[Work]:
    """Each of `pictures` [n, H, W, C] enters a queue padded with the first."""
    state, ages = engine.new_state(len(pictures)), range(frames)[::-1]
    return [
        Work(state, [from_channels(picture)], slot, [max(slot - age, 0) for age in ages])
        for slot, picture in enumerate(pictures)
    ]


def reference_logits(engine: Engine, pictures: Pixels, frames: int) -> Floats:
    """The logits as each of `pictures` enters a stream."""
    return np.stack([engine.step([work])[0] for work in _queue(engine, pictures, frames)])


def relative_error(actual: Floats, expected: Floats) -> float:
    """The largest difference, relative to the largest expected value; infinite for a NaN."""
    error = float(np.abs(actual - expected).max()) / max(float(np.abs(expected).max()), 1e-6)
    return float("inf") if np.isnan(error) else error


def reference_error(engine: Engine, bundle: Bundle) -> float:
    """The worst over the engine's batch sizes, because each runs different code."""
    pictures, frames = bundle.array(bundle.parts.reference_pictures), bundle.spec.frames
    expected = bundle.array(bundle.parts.reference_logits)
    logits: list[Floats] = []
    rows: list[int] = []
    for size in engine.batch_sizes[1:]:
        queues = [_queue(engine, pictures, frames) for _ in range(0, size, len(pictures))]
        logits += engine.step([work for queue in queues for work in queue][:size])
        rows += (row % len(pictures) for row in range(size))
    # Last, because some TensorRT releases let one profile's context spoil another's.
    logits += list(reference_logits(engine, pictures, frames))
    return relative_error(np.stack(logits), expected[[*rows, *range(len(pictures))]])


def check_once(engine: Engine, bundle: Bundle, variant: Variant) -> None:
    """Raise ModelError if the engine is off. A pass is remembered for this device."""
    key = digest(bundle.digest, variant, engine.name, engine.identity)
    if recall("checks", key):
        return
    try:
        error = reference_error(engine, bundle)
    except Error:
        raise
    except Exception as cause:  # engines' exceptions share no narrower base
        raise ModelError(
            f"{bundle.path} does not run in {variant.precision} ({cause}). Export it again."
        ) from cause
    if error > variant.tolerance:
        raise ModelError(
            f"{bundle.path} gives wrong results in {variant.precision} on this device: "
            f"{error:.2g} from its reference outputs, where {variant.tolerance:.2g} is allowed. "
            f"Try another version of {engine.name}, or export the model again."
        )
    remember("checks", key, True)
