"""From a torch model to a checked bundle."""

import logging
from pathlib import Path

from edgevid.bundle.manifest import require_export_options
from edgevid.export.budget import Judge
from edgevid.export.cpu import cpu_variants
from edgevid.export.draft import Draft
from edgevid.export.footage import find_footage
from edgevid.export.gpu import gpu_variants
from edgevid.export.graphs import write_plain_graphs
from edgevid.files import PathLike, atomic
from edgevid.models.checkpoint import fingerprint
from edgevid.models.network import Network

log = logging.getLogger(__name__)


def export_network(
    network: Network,
    output: PathLike,
    *,
    precision: str = "auto",
    calibrate: PathLike | None = None,
    target: str = "cpu",
    onnx_dir: PathLike | None = None,
) -> Path:
    """Write a bundle. Nothing is written unless it matches the torch model.

    Every bundle runs on every device. `target` says where `precision` must be met, and whether
    GPUs get int8.
    """
    require_export_options(precision, target)
    footage = find_footage(fingerprint(network), calibrate)
    with atomic(Path(output)) as scratch:
        draft = Draft(network, scratch)
        log.info("fp32 matches the torch model to %.0e of the largest logit.", draft.verify())
        judge = Judge(draft, footage.held_out if footage else ())
        for_gpu = target != "cpu"
        faster = gpu_variants(draft, footage, judge, precision, for_gpu)
        on_cpu = "auto" if for_gpu and precision == "int8" else precision
        for_cpu = cpu_variants(draft, footage, judge, on_cpu)
        draft.write([*for_cpu, *faster])
        cpu, gpu = (next(iter(found), draft.exact) for found in (for_cpu, faster))
        reuse = ", reusing work between frames," if cpu.reuse else ","
        log.info("A CPU will run %s%s and a GPU %s.", cpu.precision, reuse, gpu.precision)
        if onnx_dir is not None:
            write_plain_graphs(network, Path(onnx_dir))
    return Path(output)
