"""edgevid's own checkpoint: plain data and tensors, which load with `weights_only=True`."""

import hashlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from edgevid.bundle import ModelSpec
from edgevid.bundle.schema import UnknownFieldError, parse, serialize
from edgevid.errors import ModelError
from edgevid.models.network import Network
from edgevid.models.safe_load import read_torch_file

FORMAT = "edgevid"
FORMAT_VERSION = 1


def fingerprint(module: nn.Module) -> str:
    """Identifies a module's weights, whatever file they came from."""
    digest = hashlib.sha256()
    for tensor in module.state_dict().values():
        digest.update(tensor.cpu().contiguous().numpy().data)
    return digest.hexdigest()[:32]


def save_checkpoint(network: Network, path: Path) -> None:
    content = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "model": serialize(network.spec),
        "branches": [{name: t.cpu().contiguous() for name, t in network.state_dict().items()}],
    }
    with path.open("wb") as file:  # given a path, torch would store the file's name inside it
        torch.save(content, file)


def is_native(content: object) -> bool:
    return isinstance(content, dict) and content.get("format") == FORMAT


def load_checkpoint(path: Path) -> Network:
    content = read_torch_file(path)
    if not is_native(content):
        raise ModelError(
            f"{path} is not an edgevid checkpoint. If another project trained it, make a bundle "
            f"of it first: edgevid export {path}"
        )
    return restore(content, path)


def restore(content: dict[str, Any], path: Path) -> Network:
    try:
        if content["format_version"] > FORMAT_VERSION:
            raise ModelError(
                f"{path} has format version {content['format_version']}, and this edgevid reads "
                f"up to {FORMAT_VERSION}. Upgrade edgevid."
            )
        spec, state_dict = parse(ModelSpec, content["model"]), content["branches"][0]
        _check_weight_shapes(spec, state_dict)
        network = Network(spec)
        network.load_state_dict(state_dict)
    except UnknownFieldError as error:
        raise ModelError(f"{path} has {error}. Upgrade edgevid.") from error
    except (LookupError, TypeError, ValueError, RuntimeError) as error:
        raise ModelError(f"{path} is corrupt ({error}). Copy or train it again.") from error
    return network


def _check_weight_shapes(spec: ModelSpec, state_dict: dict[str, Any]) -> None:
    """Raise ValueError unless `state_dict` has every weight of `spec`, with the expected shape.

    The network is built on the meta device, so the dimensions in `spec` allocate no memory.
    """
    with torch.device("meta"):
        expected_state_dict = Network(spec).state_dict()
    for name, expected in expected_state_dict.items():
        if name not in state_dict or not isinstance(state_dict[name], Tensor):
            raise ValueError(f"the weight {name} is missing")
        if state_dict[name].shape != expected.shape:
            raise ValueError(
                f"{name} has shape {list(state_dict[name].shape)}, and the model's description "
                f"requires {list(expected.shape)}"
            )
