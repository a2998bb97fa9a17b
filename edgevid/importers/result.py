"""What an importer makes of a file, before the user's labels, frames and window are applied."""

from dataclasses import dataclass

from edgevid.bundle import Preprocess
from edgevid.importers.backbones import ImportedBackbone
from edgevid.importers.heads import ImportedHead

TRN, EPIC, MMACTION = "TRN-pytorch", "EPIC-KITCHENS", "mmaction2"
IMAGENET_MEAN, IMAGENET_STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)


@dataclass(frozen=True)
class ImportedModel:
    family: str
    backbone: ImportedBackbone
    head: ImportedHead
    preprocess: Preprocess
    frames: int | None = None  # as the file states them, for a head that takes any number
    activation: str = "softmax"
    dataset: str = ""  # what the file says of its training data
