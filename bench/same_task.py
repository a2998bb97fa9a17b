"""The default `train` and `export` against the papers' pooled ResNet-18 on the tuned peer.

    python bench/same_task.py WORK_DIR

Accuracy is top-1 on `val`: of the exported bundle with its shortcuts on, and of the pooled model in
float. Speed is CPU time on one thread, on a video of the `val` clips one after another.
"""

import argparse
import dataclasses
import statistics
from pathlib import Path

import av
import torch
from accuracy import dataset, describe
from harness import Targets, race
from peers import Tuned

import edgevid
from edgevid.analysis import evaluate
from edgevid.bundle import Branch, HeadSpec, ModelSpec
from edgevid.export import export
from edgevid.models.backbone import TimmBackbone, create_timm
from edgevid.models.network import Network
from edgevid.training import train
from edgevid.video.write import write_video

WANTED = {"skate": 0.85, "fight": 0.75, "directions": 0.95}
SECONDS = 20


def write_stream(data: Path, video: Path) -> None:
    """At the size and rate of the first clip, with the classes in turn."""
    paths = sorted((data / "val").glob("*/*.mp4"), key=lambda path: path.stem[::-1])
    with av.open(paths[0]) as first:
        codec, fps = first.streams.video[0].codec_context, float(first.streams[0].average_rate)
        size = {"width": codec.width, "height": codec.height}

    def frames():
        for path in paths:
            with av.open(path) as clip:
                yield from (f.to_ndarray(format="rgb24", **size) for f in clip.decode(video=0))

    count = range(round(SECONDS * fps))
    write_video(video, (frame for _, frame in zip(count, frames(), strict=False)), fps)


def pooled_network(spec: ModelSpec) -> Network:
    """For timing the peer, which the head's weights have no say in."""
    backbone, head = TimmBackbone(create_timm("resnet18", True)), HeadSpec("trn", 256, 256)
    branch = Branch(backbone.preprocess(), backbone.spec("resnet18", 512), head)
    return Network(dataclasses.replace(spec, branches=(branch,)), backbone)


def defaults(name: str, folder: Path, seeds: int, targets: Targets) -> float:
    data, video = dataset(name, folder), folder / f"{name}.mp4"
    found, models = [], []
    for seed in range(seeds):
        report = train(data, checkpoint := folder / f"{name}-{seed}.pt", seed=seed, force=True)
        models.append(model := edgevid.load(export(checkpoint), "cpu", threads=1))
        found.append(evaluate(model, data).top1)
        print(f"{name}, seed {seed}: {describe(report)}; {model.engine.precision} {found[-1]:.1%}")
    targets.at_least(f"{name}: accuracy", statistics.mean(found), WANTED[name])

    write_stream(data, video)
    torch.set_num_threads(1)
    peer = Tuned(pooled_network(report.spec), video)
    runners = {str(i): lambda m=model: list(m.watch(video)) for i, model in enumerate(models)}
    spent = race({**runners, "peer": lambda: peer.follow(video, SECONDS)}, rounds=3)
    cost = {key: 1000 * seconds / SECONDS for key, seconds in spent.items()}
    theirs = cost.pop("peer")
    each = ", ".join(f"{ms:.1f}" for ms in cost.values())
    print(f"{name}, ms a second of video: {each}; the peer ({peer.name}) {theirs:.1f}")
    targets.at_least(f"{name}: speed of the slowest seed", theirs / max(cost.values()), 3)
    return statistics.mean(found)


def pooled(name: str, folder: Path, seeds: int) -> float:
    data, found = dataset(name, folder), []
    for seed in range(seeds):
        report = train(data, folder / "pooled.pt", features="pooled", seed=seed, force=True)
        found.append(report.scores.accuracy)
        print(f"{name}, seed {seed}, pooled: {describe(report)}", flush=True)
    return statistics.mean(found)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="WORK_DIR")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=WANTED, default=list(WANTED))
    options = parser.parse_args()

    folder, seeds, targets = options.folder, options.seeds, Targets()
    ours = {name: defaults(name, folder, seeds, targets) for name in options.only}
    for name, accuracy in ours.items():
        targets.at_least(f"{name}: against pooled", accuracy, pooled(name, folder, seeds))
    targets.exit()
