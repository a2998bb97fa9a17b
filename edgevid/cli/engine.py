"""`edgevid export BUNDLE --engine`: do a GPU's first-load work ahead of time. Needs no torch."""

from pathlib import Path

import edgevid
from edgevid.cli import console
from edgevid.errors import require_choice


def build_ahead(bundle: Path, device: str) -> None:
    """Build, check and cache all that `load` needs on this machine's GPU."""
    from edgevid.files import cache_dir
    from edgevid.runtime.cuda import has_driver
    from edgevid.runtime.cuda.driver import Device

    require_choice("The device for --engine", device, ("auto", "cuda", "jetson"))
    if not has_driver():
        raise edgevid.DeviceError(
            "An engine is built on the machine that runs it, and this one has no NVIDIA driver. "
            f"Copy {bundle} there, and repeat the command."
        )
    try:
        Device().close()
    except edgevid.DeviceError as error:
        raise edgevid.DeviceError(
            f"Cannot build an engine for {bundle}. {error} For the remedy, run: edgevid doctor"
        ) from error
    with edgevid.load(bundle, "cuda" if device == "auto" else device) as model:
        engine = model.engine
    console.say(
        f"{bundle} is ready in {engine.precision} on {engine.name} ({engine.device}). "
        f"The engine is kept in {cache_dir()}."
    )
