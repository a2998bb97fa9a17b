"""Read a checkpoint file, edgevid's or another project's, as a Network."""

import dataclasses
import logging
import os
from collections.abc import Sequence
from pathlib import Path

from edgevid.bundle import Branch, ModelSpec, Output, is_bundle
from edgevid.bundle.spec import is_background_name
from edgevid.datasets.names import Names
from edgevid.errors import UsageError
from edgevid.files import PathLike
from edgevid.importers import import_network
from edgevid.importers.label_order import family_order, recognise
from edgevid.importers.labels import read_labels
from edgevid.importers.result import ImportedModel
from edgevid.models.checkpoint import is_native, restore
from edgevid.models.network import Network
from edgevid.models.safe_load import read_torch_file

Labels = PathLike | Sequence[PathLike] | None
log = logging.getLogger(__name__)


def import_checkpoint(
    checkpoint: PathLike,
    *,
    labels: Labels = None,
    keep_label_order: bool = False,
    frames: int | None = None,
    window: float | None = None,
    config: PathLike | None = None,
    consensus: str | None = None,
    flow_fps: float | None = None,
    assumed: ModelSpec | None = None,
    to_train: bool = False,
) -> Network:
    """The torch model that `export` would write. What had to be assumed is logged.

    `assumed` is a model whose frames and window serve where the file has none. A model that is
    read `to_train` gets its window and classes from the data, so nothing is said of them.
    """
    path = Path(checkpoint)
    reject_bundle(path)
    content = read_torch_file(path)
    if not is_native(content):
        network, found = import_network(
            path,
            content,
            assumed.frames if assumed else frames,
            Path(config) if config else None,
            consensus,
        )
    elif config is None and consensus is None:
        network, found = restore(content, path), None
    else:
        raise UsageError(f"{path} is edgevid's own. Leave out --config and --consensus.")
    spec = network.spec
    if frames not in (None, spec.frames) and network.head.sees_order:
        raise UsageError(
            f"The head of {path} was trained on {spec.frames} frames and cannot take "
            f"{frames}. Leave out --frames, or train one on {frames}."
        )

    outputs = spec.outputs
    if files := [labels] if isinstance(labels, str | os.PathLike) else labels:
        lists = read_labels([Path(file) for file in files], outputs)
        outputs = tuple(
            _renamed(output, names if keep_label_order else _order(names, output.labels, found))
            for output, names in zip(outputs, lists, strict=True)
        )
    elif found and not to_train:
        log.info("The file has no class names, so classes are numbered. Name them with --labels.")
    if found and window is None and assumed:
        window = assumed.window
    elif found and window is None and not to_train:
        known = recognise(outputs[0].labels)
        window = known.window_s if known else spec.window
        log.info(
            "The file has no window: assumed %g s, %s. Set it with --window.",
            window,
            f"the length of a {known.name} clip" if known else "for the length of a training clip",
        )
    network.spec = dataclasses.replace(
        spec,
        branches=(_flow_step(spec.branch, flow_fps, path, announce=bool(found) and not to_train),),
        outputs=outputs,
        frames=spec.frames if frames is None else frames,
        window=spec.window if window is None else window,
    )
    return network


def _renamed(output: Output, labels: Names) -> Output:
    """What the checkpoint says of a class follows the class."""
    name = dict(zip(output.labels, labels, strict=True))
    silent = output.background_labels
    return dataclasses.replace(
        output,
        labels=labels,
        background=tuple(name[label] for label in silent if not is_background_name(name[label])),
        thresholds={name[label]: value for label, value in output.thresholds.items()},
    )


def _flow_step(branch: Branch, fps: float | None, path: Path, announce: bool) -> Branch:
    if branch.input != "flow":
        if fps is not None:
            raise UsageError(f"{path} reads RGB, not optical flow. Leave out --flow-fps.")
    elif fps is not None:
        return dataclasses.replace(branch, flow_fps=fps)
    elif announce:
        log.info(
            "The file has no frame rate: assumed flow from video of %g frames a second. Set it "
            "with --flow-fps (12 for Jester and Something-Something).",
            branch.flow_fps,
        )
    return branch


def reject_bundle(path: Path) -> None:
    if is_bundle(path):
        raise UsageError(f"{path} is already a bundle. Export the checkpoint it came from.")


def _order(names: Names, stored: Names, found: ImportedModel | None) -> Names:
    if found:
        return family_order(names, found)
    # The checkpoint's own names, listed in another order, cannot be meant to swap its classes.
    spellings = {name.casefold(): name for name in names}
    if spellings.keys() == {name.casefold() for name in stored} and len(spellings) == len(stored):
        log.info("The labels are the checkpoint's own, so its order of them was kept.")
        return tuple(spellings[name.casefold()] for name in stored)
    return names
