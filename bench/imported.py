"""An imported model's streaming speed against a native one's, and its int8 against the budget.

    python bench/imported.py WORK_DIR

A TRN is trained on a pretrained ResNet, once, into WORK_DIR. Its weights are written again in
TRN-pytorch's and mmaction2's layouts, and all three files are exported with --calibrate.
"""

import argparse
import itertools
import re
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from harness import SHARED, Targets, race

import edgevid
from edgevid.cli.info import describe
from edgevid.export import export
from edgevid.export.budget import MAX_SCORE_SHIFT, MIN_AGREEMENT
from edgevid.models.checkpoint import load_checkpoint
from edgevid.training import train

# family → substitutions, in turn, from edgevid's keys to its own
LAYOUTS = {
    "trn-pytorch": [
        (r"^backbone\.net\.", "module.base_model."),
        (r"^head\.embed", "module.new_fc"),
        (r"^head\.scales", "module.consensus.fc_fusion_scales"),
    ],
    "mmaction2": [
        (r"^backbone\.net\.", "backbone."),
        (r"(conv|bn)(\d)\.", r"conv\2.\1."),
        (r"downsample\.0", "downsample.conv"),
        (r"downsample\.1", "downsample.bn"),
        (r"^head\.embed", "cls_head.fc_cls"),
        (r"^head\.scales", "cls_head.consensus.fc_fusion_scales"),
    ],
}


def prepare(backbone: str, data: Path, folder: Path) -> dict[str, Path]:
    native, labels = folder / f"{backbone}-native.pt", folder / "labels.txt"
    if not native.exists():
        train(data, native, backbone=backbone, features="pooled")
    network = load_checkpoint(native)
    if network.spec.branch.head.centred:
        raise SystemExit(f"{native} has centred channels, which other projects' heads lack.")
    labels.write_text("\n".join(network.spec.outputs[0].labels))
    checkpoints = {"native": native}
    for family, layout in LAYOUTS.items():
        state = network.state_dict()
        for old, new in [*layout, (r"\.first\.", ".1."), (r"\.last\.", ".3.")]:
            state = {re.sub(old, new, key): tensor for key, tensor in state.items()}
        checkpoints[family] = folder / f"{backbone}-{family}.pth"
        torch.save({"state_dict": state}, checkpoints[family])
    for checkpoint in checkpoints.values():
        if not checkpoint.with_suffix(".edgevid").exists():
            export(checkpoint, calibrate=data, labels=labels, window=network.spec.window)
    return {name: path.with_suffix(".edgevid") for name, path in checkpoints.items()}


def key_frames(model: edgevid.Model) -> Callable[[], object]:
    """Each call pushes one 720p key frame, unlike the last so that none is reused."""
    frames = itertools.cycle(np.random.default_rng(0).integers(0, 256, (2, 720, 1280, 3), np.uint8))
    stream, times = model.stream("bgr"), itertools.count(0, model.window / model.frames)
    return lambda: stream.push(next(frames), next(times))


def measure(backbone: str, bundles: dict[str, Path], rounds: int, targets: Targets) -> None:
    for exact in (True, False):
        models = {name: edgevid.load(path, "cpu", 1, exact) for name, path in bundles.items()}
        spent = race({name: key_frames(model) for name, model in models.items()}, rounds, 4)
        times = (f"{n} ({m.engine.precision}) {1000 * spent[n]:.1f}" for n, m in models.items())
        print(f"{backbone}, ms a key frame: {', '.join(times)}")
        for family in LAYOUTS:
            if (precision := models[family].engine.precision) == models["native"].engine.precision:
                name = f"{backbone} from {family}, {precision}, time over native"
                targets.at_most(name, spent[family] / spent["native"], 1.1)
    for family in LAYOUTS:
        name = f"{backbone} from {family}, int8"
        kept = [v for v in describe(bundles[family])["variants"] if v["precision"] == "int8"]
        targets.at_least(f"{name} variants kept", len(kept), 1)
        for cost in kept[:1]:
            print(f"{name}: {cost}")
            targets.at_most(f"{name} score shift", cost["score_shift"], MAX_SCORE_SHIFT)
            targets.at_least(f"{name} clear labels held", cost["agreement"], MIN_AGREEMENT)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="WORK_DIR")
    parser.add_argument("--data", type=Path, default=SHARED / "data/fight")
    parser.add_argument("--backbones", nargs="+", default=["resnet18"])
    parser.add_argument("--rounds", type=int, default=30)
    options = parser.parse_args()

    targets = Targets()
    for backbone in options.backbones:
        bundles = prepare(backbone, options.data, options.folder)
        measure(backbone, bundles, options.rounds, targets)
    targets.exit()
