"""The speed matrix's models: pooled features, trained and exported with the defaults."""

from pathlib import Path

from harness import SHARED

from edgevid.export import export
from edgevid.training import train

MODELS = {
    "ResNet-18 + TRN": {"backbone": "resnet18", "head": "trn", "frames": 8, "window": 2},
    "ResNet-50 + TRN": {"backbone": "resnet50", "head": "trn", "frames": 8, "window": 2},
    "ViT-S + ReT": {"backbone": "vit_small_patch16_224", "head": "ret", "frames": 20, "window": 4},
}
DATASET_DIRECTORY = SHARED / "data/fight"


def create_subset(work_directory: Path, clip_stride: int) -> Path:
    """Return a dataset of links to every `clip_stride`-th clip of each class in each split."""
    if clip_stride == 1:
        return DATASET_DIRECTORY
    subset_directory = work_directory / f"fight-stride-{clip_stride}"
    for class_directory in DATASET_DIRECTORY.glob("*/*/"):
        for clip in sorted(class_directory.glob("*.mp4"))[::clip_stride]:
            link = subset_directory / clip.relative_to(DATASET_DIRECTORY)
            link.parent.mkdir(parents=True, exist_ok=True)
            if not link.exists():
                link.symlink_to(clip.resolve())
    return subset_directory


def prepare_checkpoint(name: str, work_directory: Path, clip_stride: int) -> Path:
    """Return the checkpoint of model `name`. Train it if `work_directory` does not contain it."""
    checkpoint = work_directory / f"{MODELS[name]['backbone']}.pt"
    if not checkpoint.exists():
        dataset = create_subset(work_directory, clip_stride)
        train(dataset, checkpoint, features="pooled", **MODELS[name])
    return checkpoint


def prepare_bundle(checkpoint: Path) -> Path:
    """Return the bundle next to `checkpoint`. Export it if it does not exist."""
    bundle = checkpoint.with_suffix(".edgevid")
    return bundle if bundle.exists() else export(checkpoint)
