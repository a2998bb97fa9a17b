"""Give a trained network other classes."""

import dataclasses
from collections.abc import Sequence

import torch

from edgevid.bundle import HeadSpec, Output
from edgevid.models.network import Network, build_head


def with_outputs(network: Network, outputs: Sequence[Output]) -> Network:
    """The same backbone and head. A class keeps its weights if the network has one of its name."""
    old, branch = network.spec, network.spec.branch

    def head_spec(classes: int) -> HeadSpec:
        if network.head.sees_order:
            return branch.head
        return dataclasses.replace(branch.head, width=classes)  # its embedding is its logits

    names = _names(outputs)
    branch = dataclasses.replace(branch, head=head_spec(len(names)))
    spec = dataclasses.replace(old, branches=(branch,), outputs=tuple(outputs))
    changed = Network(spec, network.backbone)

    more = old.classes + 1
    wider = build_head(head_spec(more), branch.backbone.features, old.frames, more).state_dict()
    rows = kept_classes(old.outputs, outputs)
    weights = changed.head.state_dict()
    with torch.no_grad():
        for name, trained in network.head.state_dict().items():
            if wider[name].shape == trained.shape:
                weights[name].copy_(trained)
            else:
                weights[name].zero_()[list(rows)] = trained[list(rows.values())]
    return changed


def kept_classes(old: Sequence[Output], new: Sequence[Output]) -> dict[int, int]:
    """For each class of `new` that `old` has too, its place there."""
    before = _names(old)
    places = {(output, name.casefold()): i for i, (output, name) in enumerate(before)}
    places |= {key: i for i, key in enumerate(before)}
    found = (places.get(key, places.get((key[0], key[1].casefold()))) for key in _names(new))
    return {index: place for index, place in enumerate(found) if place is not None}


def _names(outputs: Sequence[Output]) -> list[tuple[int, str]]:
    return [(index, label) for index, output in enumerate(outputs) for label in output.labels]
