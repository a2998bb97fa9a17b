"""`train`: from labelled video to a checkpoint."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from edgevid.bundle import HeadSpec, ModelSpec
from edgevid.bundle.spec import MAX_FRAMES, MAX_WIDTH
from edgevid.datasets import Dataset, read_dataset
from edgevid.datasets.origin import remember_clips
from edgevid.errors import UsageError, require_choice, require_range
from edgevid.files import PathLike, atomic, require_new
from edgevid.models.backbone import TimmBackbone, create_timm
from edgevid.models.checkpoint import fingerprint, save_checkpoint
from edgevid.models.network import build_head, head_class
from edgevid.training.examples import read_examples
from edgevid.training.finetune.pipeline import Tuning, fine_tune
from edgevid.training.finetune.settings import Finetune
from edgevid.training.finetune.start import Start, default_head, read_initial
from edgevid.training.ranks import joined
from edgevid.training.study import Recipe, Scores, Study, Trained


@dataclass(frozen=True)
class Report:
    spec: ModelSpec
    epochs: int
    fitted_clips: int
    held_out_clips: int  # `val/`, or else a fifth of the clips; never used for any choice
    skipped: int  # clips that would not decode
    scores: Scores | None  # None where there were too few clips to hold any out
    tuning: Tuning | None = None  # of a fine-tuned model


DEFAULT_BACKBONE = "resnet18"


def train(
    data: PathLike | Dataset,
    output: PathLike = "ckpt.pt",
    *,
    backbone: str | None = None,
    head: str | None = None,
    frames: int | None = None,
    window: float | None = None,
    features: str = "auto",
    size: int | None = None,
    background: str | Sequence[str] = (),
    shuffle: bool = False,
    width: int | None = None,
    hidden: int | None = None,
    layers: int | None = None,
    attention_heads: int | None = None,
    positions: str | None = None,
    weights: PathLike | None = None,
    finetune: bool | Finetune = False,
    seed: int = 0,
    force: bool = False,
) -> Report:
    """Train a model and write its checkpoint. See docs/training.md and docs/finetuning.md."""
    output = Path(output)
    require_new(output, force)
    require_choice("features", features, ("auto", "pooled"))
    require_range("seed", seed, 0, 2**32 - 1)
    settings = Finetune() if finetune is True else finetune or None
    initial = read_initial(settings, bool(backbone or weights or size))
    backbone = backbone or DEFAULT_BACKBONE
    head = head or default_head(settings, initial)
    frames = initial.spec.frames if initial and frames is None else frames
    frames = head_class(head).default_frames if frames is None else frames
    require_range("frames", frames, 1, MAX_FRAMES)
    if window is not None:
        require_range("window", window, 0.01, 3600)
    if size is not None:
        require_range("size", size, 32, 1024)
    quiet = [background] if isinstance(background, str) else background
    examples = read_examples(read_dataset(data), window, quiet)
    labels = examples.output.labels
    head_spec = _head_spec(
        head,
        len(labels),
        width=width,
        hidden=hidden,
        layers=layers,
        heads=attention_heads,
        positions=positions,
    )
    build_head(head_spec, 1, frames, len(labels))  # refuses a bad shape before the long work

    recipe = Recipe(
        backbone,
        head_spec,
        frames,
        auto=features == "auto",
        fixed_size=size is not None,
        fixed_shape=bool(width or hidden),
        shuffle=shuffle,
        seed=seed,
    )

    module, tuning = partial(_backbone, backbone, weights, size), None

    def frozen() -> Trained:
        with atomic(output) as scratch:
            trained = Study(examples, module(), recipe).run()
            save_checkpoint(trained.network, scratch)
        return trained

    with joined(settings.device if settings else "cpu") as ranks, torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        if settings:
            start = Start(examples, recipe, module, initial, settings)
            trained, tuning = fine_tune(start, ranks, output, force)
        else:
            trained = ranks.once(frozen)

    network, fitted, held_out = trained.network, trained.fitted, trained.held_out
    remember_clips(fingerprint(network), fitted, held_out)
    counts = len(fitted), len(held_out), trained.skipped
    return Report(network.spec, trained.epochs, *counts, trained.scores, tuning)


def _backbone(name: str, weights: PathLike | None, size: int | None) -> TimmBackbone:
    file = None if weights in (None, "random") else Path(str(weights))
    module = TimmBackbone(create_timm(name, weights != "random", file))
    if size is None:
        return module
    if (resized := module.resized(size)) is None:
        raise UsageError(f"{name} cannot take pictures of {size}×{size}. Leave out --size.")
    return resized


def _head_spec(kind: str, classes: int, **shape: Any) -> HeadSpec:
    given = {name: value for name, value in shape.items() if value is not None}
    if unused := given.keys() - set(head_class(kind).options):
        option = min(unused).replace("heads", "attention-heads")
        raise UsageError(f"The {kind} head has no use for --{option}. Leave it out.")
    require_range("hidden", given.get("hidden", 1), 1, MAX_WIDTH)
    return dataclasses.replace(head_class(kind).default_spec(kind, classes), **given)
