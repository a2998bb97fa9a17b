import numpy as np
import pytest
import torch

from edgevid.models.checkpoint import save_checkpoint
from tests.finetune.tools import swipe, tiny_network
from tests.support import write_video


@pytest.fixture(scope="package", autouse=True)
def one_thread():
    """Tiny models gain nothing from more, and a rank that torchrun starts has one."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="package")
def swipes(tmp_path_factory):
    """A patch crosses a scene to the left or to the right: 10 clips of each, and 4 in val/."""
    root, rng = tmp_path_factory.mktemp("swipes"), np.random.default_rng(0)
    for split, count in (("train", 10), ("val", 4)):
        for direction in ("left", "right"):
            for index in range(count):
                write_video(root / split / direction / f"{index}.mp4", swipe(direction, rng), 8)
    return root


@pytest.fixture(scope="package")
def initial(tmp_path_factory):
    """A checkpoint of other classes."""
    save_checkpoint(tiny_network(), path := tmp_path_factory.mktemp("initial") / "initial.pt")
    return path
