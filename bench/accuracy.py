"""Whether default training learns order and sees the edges: python bench/accuracy.py WORK_DIR

Each figure is top-1 accuracy on clips from other recordings than the training ones.
"""

import argparse
import functools
from pathlib import Path

import av
import numpy as np
from harness import SHARED, Targets

from edgevid.datasets.synthetic import DIRECTIONS, FPS, crossing, write_clips
from edgevid.training import Report, train
from edgevid.video.write import write_video

SPLITS = {"train": 30, "val": 15}  # generated clips a class


@functools.cache
def first_frame(path: Path) -> np.ndarray:
    with av.open(path) as video:
        return next(video.decode(video=0)).to_ndarray(format="rgb24", width=320, height=180)


def real_scenes(split: str):
    """First frames of the fight clips, at 16:9."""
    files = sorted((SHARED / "data/fight" / split).glob("*/*.mp4"))
    return lambda rng: first_frame(files[rng.integers(len(files))])


def write_directions(root: Path, rng: np.random.Generator) -> None:
    for split, count in SPLITS.items():
        write_clips(root / split, count, rng, real_scenes(split))


def write_edge(root: Path, rng: np.random.Generator) -> None:
    """Up against down, within the fifth of the picture at either side that a centre crop hides."""
    for split, count in SPLITS.items():
        for direction in (name for name, step in DIRECTIONS.items() if step[0]):
            for index in range(count):
                scene = real_scenes(split)(rng)
                strip = np.s_[:, :64] if rng.random() < 0.5 else np.s_[:, -64:]
                frames = []
                for part in crossing(scene[strip], direction, rng):
                    frames.append(scene.copy())
                    frames[-1][strip] = part
                write_video(root / split / direction / f"{index}.mp4", frames, FPS)


def write_reversed(root: Path, _: np.random.Generator) -> None:
    """Each skate clip both ways. Lossless, so that order is all that the two classes differ in."""
    for path in sorted((SHARED / "data/skate").glob("*/*/*.mp4")):
        with av.open(path) as video:
            frames = [frame.to_ndarray() for frame in video.decode(video=0)]
        for label, ordered in (("forward", frames), ("reversed", frames[::-1])):
            folder = root / path.parts[-3] / label
            folder.mkdir(parents=True, exist_ok=True)
            with av.open(folder / path.name, "w") as video:
                stream = video.add_stream("libx264", 15, {"qp": "0", "preset": "ultrafast"})
                codec = stream.codec_context
                codec.width, codec.height = frames[0].shape[1], len(frames[0]) * 2 // 3
                for frame in ordered:
                    video.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "yuv420p")))
                video.mux(stream.encode())


WRITERS = {"directions": write_directions, "edge": write_edge, "reversed": write_reversed}


def dataset(name: str, folder: Path) -> Path:
    data = folder / name if name in WRITERS else SHARED / "data" / name
    if not data.exists():
        WRITERS[name](data.with_suffix(".partial"), np.random.default_rng(0))
        data.with_suffix(".partial").rename(data)
    return data


def describe(report: Report) -> str:
    branch, scores = report.spec.branch, report.scores
    use = "direct" if branch.head.direct else f"{branch.head.centred} centred"
    return (
        f"{scores.accuracy:.1%} of {report.held_out_clips} clips; one frame "
        f"{scores.single_frame:.1%}; {branch.preprocess.size[0]} pixels, "
        f"{branch.backbone.describe_features()}, {use}"
    )


def accuracy(name: str, head: str, folder: Path, seeds: int) -> float:
    data, found = dataset(name, folder), []
    for seed in range(seeds):
        report = train(data, folder / f"{name}-{head}.pt", head=head, seed=seed, force=True)
        found.append(report.scores.accuracy)
        print(f"{name}, {head}, seed {seed}: {describe(report)}", flush=True)
    return float(np.mean(found))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="WORK_DIR")
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()

    def mean(name: str, head: str = "trn") -> float:
        return accuracy(name, head, options.folder, options.seeds)

    targets = Targets()
    targets.at_least("skate forward against reversed, trn", mean("reversed"), 0.85)
    targets.at_least("skate forward against reversed, ret", mean("reversed", "ret"), 0.85)
    targets.at_most("skate forward against reversed, avg", mean("reversed", "avg"), 0.6)
    targets.at_least("up against down at the edge", mean("edge"), 0.95)
    targets.exit()
