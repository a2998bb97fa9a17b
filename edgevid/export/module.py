"""`export_module`: from a user's own torch modules to a bundle."""

import contextlib
import copy
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from edgevid.bundle import BackboneSpec, Branch, ModelSpec, Output, Preprocess
from edgevid.bundle.spec import MAX_FRAMES
from edgevid.datasets.names import checked
from edgevid.errors import ModelError, UsageError, require_range
from edgevid.export.pipeline import export_network
from edgevid.export.source import destination
from edgevid.files import PathLike
from edgevid.models.custom import CustomHead
from edgevid.models.head import Head
from edgevid.models.network import Network, build_head, head_class

_BATCH = 3


def create_head(kind: str, features: int, frames: int, classes: int) -> Head:
    """One of edgevid's heads, untrained: [batch, frames, features] → [batch, classes]."""
    return build_head(head_class(kind).default_spec(kind, classes), features, frames, classes)


def export_module(
    backbone: nn.Module,
    head: nn.Module,
    output: PathLike,
    *,
    preprocess: Preprocess,
    labels: Sequence[str] | Mapping[str, Sequence[str]],
    frames: int,
    window: float,
    activation: str = "softmax",
    precision: str = "auto",
    calibrate: PathLike | None = None,
    target: str = "cpu",
    onnx_dir: PathLike | None = None,
) -> Path:
    """Write a bundle of two trained modules, which are left as they are, and return its path.

    `backbone` takes normalised frames [batch, 3, H, W] to [batch, features]. `head`, from
    `create_head` or your own, takes [batch, frames, features] to logits [batch, classes]. With a
    dict of `labels`, those logits are each output's, one after another.
    """
    output = destination(output)
    outputs = _outputs(labels, activation)
    require_range("frames", frames, 1, MAX_FRAMES)
    preprocess = _checked_preprocess(preprocess)
    if isinstance(head, Head) and head.sees_order and head.frames != frames:
        raise UsageError(f"The head was made for {head.frames} frames, and frames is {frames}.")
    backbone, head = _for_inference(backbone, "backbone"), _for_inference(head, "head")

    with _plain_attention():
        noise = torch.Generator().manual_seed(0)
        pictures = torch.randn(_BATCH, 3, *preprocess.size, generator=noise)
        features = _probe(backbone, pictures, "backbone", "frames")
        windows = features[torch.randint(_BATCH, (_BATCH, frames), generator=noise)]
        logits = _probe(head, windows, "head", "windows")
        width = features.shape[1]
        if not isinstance(head, Head):
            head = CustomHead(head, width, frames)
        described = BackboneSpec(type(backbone).__name__, width, "custom")
        spec = ModelSpec((Branch(preprocess, described, head.spec),), outputs, frames, window)
        if logits.shape[1] != spec.classes:
            raise UsageError(
                f"The head gives {logits.shape[1]} logits, and there are {spec.classes} labels."
            )
        network = Network(spec, nn.Sequential(backbone, nn.Flatten()), head)
        return export_network(
            network,
            output,
            precision=precision,
            calibrate=calibrate,
            target=target,
            onnx_dir=onnx_dir,
        )


def _outputs(
    labels: Sequence[str] | Mapping[str, Sequence[str]], activation: str
) -> tuple[Output, ...]:
    lists = labels if isinstance(labels, Mapping) else {"action": labels}
    try:
        if any(isinstance(names, str | Path | set) for names in lists.values()):
            raise ValueError("it is not a list")
        return tuple(Output(key, checked(list(names)), activation) for key, names in lists.items())
    except UsageError:
        raise
    except (TypeError, ValueError) as error:
        raise UsageError(f"labels must list one name for each logit, in order: {error}.") from error


def _checked_preprocess(given: Preprocess) -> Preprocess:
    if not isinstance(given, Preprocess) or len(given.mean) != 3 or len(given.size) != 2:
        raise UsageError(
            "preprocess must be an edgevid.export.Preprocess with a height, a width and three "
            "channels."
        )
    mean, std = (tuple(map(float, values)) for values in (given.mean, given.std))
    if max(std) < 1 and max(mean) <= 1:
        raise UsageError(
            f"The mean {mean} and std {std} are for pixels from 0 to 1, and Preprocess takes them "
            "for 0 to 255. Multiply both by 255."
        )
    size = int(given.size[0]), int(given.size[1])
    return dataclasses.replace(given, size=size, mean=mean, std=std)


def _for_inference(module: nn.Module, role: str) -> nn.Module:
    if not isinstance(module, nn.Module):
        hint = " For one of edgevid's, train what create_head returns." if role == "head" else ""
        raise UsageError(f"The {role} must be a torch.nn.Module; got {module!r:.40}.{hint}")
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        module = module.module
    module = getattr(module, "_orig_mod", module)  # from under torch.compile
    try:
        return copy.deepcopy(module).cpu().float().eval()
    except (RuntimeError, TypeError) as error:
        raise ModelError(f"The {role} cannot be copied for export: {error}") from error


@contextlib.contextmanager
def _plain_attention() -> Iterator[None]:
    """torch's transformer layers otherwise run as one operator, which ONNX lacks."""
    before = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(before)


@torch.no_grad()
def _probe(module: nn.Module, batch: Tensor, role: str, items: str) -> Tensor:
    """The module's output [batch, values], once it is seen to be fit for export."""
    together = _run(module, batch, role)
    if not _same(_run(module, batch[1:2], role), together[1:2]):
        raise ModelError(
            f"The {role} gives other values for one of its {items} alone than in a batch, so it "
            f"mixes {items} or draws at random. edgevid computes each on its own: keep what mixes "
            "frames, such as TSM's shift, out of the backbone, and turn dropout off in eval mode."
        )
    return together


def _same(actual: Tensor, expected: Tensor) -> bool:
    tolerance = 1e-3 * float(expected.nan_to_num().abs().max())
    return actual.shape == expected.shape and torch.allclose(actual, expected, 0, tolerance, True)


def _run(module: nn.Module, batch: Tensor, role: str) -> Tensor:
    try:
        result = module(batch.clone())
    except Exception as error:  # the user's code
        raise ModelError(
            f"The {role} fails on an input of {list(batch.shape)}: {error}\nA backbone takes any "
            "number of single frames of preprocess.size, and a head [batch, frames, features]."
        ) from error
    shape = list(result.shape) if isinstance(result, Tensor) else []
    rest = shape[2:] if role == "head" else [side for side in shape[2:] if side != 1]
    if len(shape) < 2 or shape[0] != len(batch) or rest:
        raise ModelError(
            f"The {role} turns {list(batch.shape)} into {shape or type(result).__name__}, where "
            f"[{len(batch)}, values] is needed. Pool or flatten its output inside it."
        )
    return result.flatten(1).contiguous()
