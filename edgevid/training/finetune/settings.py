"""What a user may set about fine-tuning."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from edgevid.datasets.clips import speller
from edgevid.errors import UsageError, require_choice, require_range
from edgevid.files import PathLike
from edgevid.models.network import Network

_HANDED = re.compile(r"(?<![a-z])(left|right|(counter|anti)?-?clockwise)(?![a-z])", re.IGNORECASE)
_CAMEL = re.compile(r"(?<=[a-z])(?=[A-Z])")  # between the words of SwipeLeft


@dataclass(frozen=True)
class Finetune:
    """How `train` goes on to train the backbone too. See docs/finetuning.md."""

    init: PathLike | Network | None = None  # to start from: edgevid's, or another project's
    init_labels: PathLike | None = None  # the names of its classes, where it has none
    flow: bool = False  # read optical flow, not RGB
    epochs: int = 30  # at most
    patience: int = 8  # epochs with no gain before it stops; 0 never stops, and keeps the last
    batch: int = 8  # clips a step, over all ranks
    learning_rate: float = 5e-5  # the backbone's, at its peak
    dropout: float = 0.1
    crop: float = 0.9  # the least share of each side that a crop keeps
    flip: Mapping[str, str] | None = None  # labels that a mirror swaps; {} mirrors and swaps none
    workers: int | None = None  # processes that load clips
    device: str = "auto"

    def __post_init__(self) -> None:
        if self.init_labels is not None and not isinstance(self.init, str | os.PathLike):
            raise UsageError(
                "--init-labels names the classes of a checkpoint. Give it with --init."
            )
        require_range("epochs", self.epochs, 1, 100_000)
        require_range("patience", self.patience, 0, 100_000)
        require_range("batch", self.batch, 1, 65_536)
        require_range("The learning rate", self.learning_rate, 1e-9, 1)
        require_range("dropout", self.dropout, 0, 0.95)
        require_range("crop", self.crop, 0.1, 1)
        require_range("workers", self.workers or 0, 0, 256)

    def mirrored_labels(self, labels: Sequence[str]) -> dict[str, str] | None:
        """What each label becomes in a mirror, or None if clips are not to be mirrored."""
        if self.flip is None:
            return None
        spell = speller(labels)
        swaps: dict[str, str] = {}
        for pair in self.flip.items():
            a, b = (spell(name) or name for name in pair)
            for label, other in ((a, b), (b, a)):
                require_choice("A label of --flip", label, labels)
                if swaps.setdefault(label, other) != other:
                    raise UsageError(
                        f"--flip turns {label!r} into both {swaps[label]!r} and {other!r}. "
                        "Give each label one partner."
                    )
        for label in labels:
            if label not in swaps and _HANDED.search(_CAMEL.sub(" ", label)):
                raise UsageError(
                    f"A mirror may change the meaning of {label!r}. Name what it becomes, or the "
                    f"label itself if it stays: --flip '{label}=OTHER'"
                )
        return {label: swaps.get(label, label) for label in labels}
