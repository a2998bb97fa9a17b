"""A checkpoint's tensors, and the all-or-nothing move of them into a network."""

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from edgevid.errors import ModelError

# A layer here → the file's layers that fill it. Several are stacked, output after output.
Sources = dict[str, Sequence[str]]

_CONTAINERS = ("state_dict", "model_state_dict", "model_state", "model")
_COUNTER = "num_batches_tracked"  # of no use after training, and absent from old files
_LISTED = 20


class StateDictReader:
    def __init__(self, path: Path, content: Any) -> None:
        self.path = path
        self.fields: Mapping[Any, Any] = content if isinstance(content, dict) else {}
        inside = (self.fields.get(name) for name in _CONTAINERS)
        state = next((found for found in inside if isinstance(found, dict)), self.fields)
        tensors = {str(key): value for key, value in state.items() if isinstance(value, Tensor)}
        if not tensors:
            raise ModelError(
                f"{path} holds no state dict. If it is a whole pickled model, which cannot be read "
                "without running it, save its weights alone: torch.save(model.state_dict(), path)"
            )
        # Wrappers (DataParallel, torch.compile, Lightning) put their own names in front.
        roots = (re.match(r"(.*?\.)??(base_model|backbone)\.", key) for key in tensors)
        wrapper = next((root[1] or "" for root in roots if root), "module.")
        self.tensors = {
            key.removeprefix(wrapper): tensor
            for key, tensor in tensors.items()
            if not key.endswith(_COUNTER)
        }
        self.layers = {key.rpartition(".")[0] for key in self.tensors}

    def has(self, pattern: str) -> bool:
        """Whether a key starts with this regular expression."""
        return any(re.match(pattern, key) for key in self.tensors)

    def numbers(self, pattern: str) -> range:
        """From 0 to the highest number that the pattern's group matches in a key."""
        found = (re.match(pattern, key) for key in self.tensors)
        return range(max((int(match[1]) + 1 for match in found if match), default=0))

    def shape(self, layer: str, dimensions: int) -> Sequence[int]:
        """Of a layer's weight, which the network cannot be sized without."""
        tensor = self.tensors.get(key := f"{layer}.weight")
        if tensor is None:
            raise self._misfit(missing=[key])
        if tensor.ndim != dimensions or not tensor.numel():
            raise self._misfit(misshapen=[f"{key} is {list(tensor.shape)}"])
        return tensor.shape

    def create_state_dict(
        self, module: nn.Module, sources: Sources, unused: Collection[str] = ()
    ) -> dict[str, Tensor]:
        """Return the file's tensor for every weight of `module`, except batch norm counters.

        Raises ModelError unless this uses all of the file's tensors outside the `unused` layers.
        """
        state, missing, misshapen = {}, [], []
        left = {key for key in self.tensors if key.rpartition(".")[0] not in unused}
        for name, expected in module.state_dict().items():
            layer, _, part = name.rpartition(".")
            if part == _COUNTER:
                continue
            keys = [f"{source}.{part}" for source in sources[layer]]
            left.difference_update(keys)
            if absent := [key for key in keys if key not in self.tensors]:
                missing += absent
            elif (tensor := _stack([self.tensors[key] for key in keys], expected)) is None:
                shapes = " + ".join(str(list(self.tensors[key].shape)) for key in keys)
                misshapen.append(f"{' + '.join(keys)} is {shapes}, not {list(expected.shape)}")
            else:
                state[name] = tensor
        if missing or left or misshapen:
            raise self._misfit(missing, sorted(left), misshapen)
        return state

    def _misfit(
        self, missing: Sequence[str] = (), left: Sequence[str] = (), misshapen: Sequence[str] = ()
    ) -> ModelError:
        groups = {"Missing": missing, "Left over": left, "Of the wrong shape": misshapen}
        lists = "".join(
            f"\n  {title}: {listed([*dict.fromkeys(keys)])}"
            for title, keys in groups.items()
            if keys
        )
        return ModelError(
            f"The weights in {self.path} do not fit the model that its keys describe, so none was "
            f"loaded.{lists}\nIf the network was changed, build it in Python and export it with "
            "edgevid.export.export_module."
        )


def _stack(tensors: Sequence[Tensor], like: Tensor) -> Tensor | None:
    if like.ndim == 1:  # Inception weights converted from Caffe have [1, C] batch norms
        tensors = [tensor.squeeze(0) if tensor.ndim == 2 else tensor for tensor in tensors]
    if any(tensor.ndim != like.ndim or tensor.shape[1:] != like.shape[1:] for tensor in tensors):
        return None
    stacked = torch.cat(list(tensors))
    return stacked if stacked.shape == like.shape else None


def listed(items: Sequence[str], most: int = _LISTED) -> str:
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(items[:most]) + more
