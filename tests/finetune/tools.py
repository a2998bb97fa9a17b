import dataclasses

import numpy as np

from edgevid.datasets.synthetic import crossing
from edgevid.training import Finetune, train
from tests.support import small_network


def swipe(direction, rng, count=8):
    """Over a plain scene, so that a backbone with random weights learns it in seconds."""
    scene = np.full((48, 64, 3), rng.integers(110, 140, 3), np.uint8)
    return np.stack([*crossing(scene, direction, rng, count)])


def tiny_network(head="trn"):
    shape = {} if head == "avg" else {"width": 16, "hidden": 16, "centred": 16, "heads": 1}
    network = small_network(head, frames=4, **shape)
    preprocess = dataclasses.replace(network.spec.branch.preprocess, size=(32, 32))
    branch = dataclasses.replace(network.spec.branch, preprocess=preprocess)
    network.spec = dataclasses.replace(network.spec, branches=(branch,))
    return network


def tune(data, output, init, force=False, **settings):
    settings = {"epochs": 2, "workers": 0, "device": "cpu", **settings}
    return train(data, output, finetune=Finetune(init=init, **settings), force=force)
