"""From training clips to events, with the defaults: python bench/gestures.py WORK_DIR

A generated patch makes gestures over real scenes. The models are trained on scenes from the fight
clips' `train` recordings, and follow video made from those of `val`, with sensor noise.
"""

import argparse
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from accuracy import SPLITS, real_scenes, write_directions
from harness import Targets

import edgevid
from edgevid.datasets import Event
from edgevid.datasets.synthetic import DIRECTIONS, SECONDS, performance
from edgevid.export import export
from edgevid.training import train
from edgevid.video.write import write_video

FPS = 12
A_SCENE = 10  # gestures before the scene changes
NOISE = 3  # levels, of 255


def noisy(frames: Iterable[np.ndarray], rng: np.random.Generator) -> Iterator[np.ndarray]:
    noise = rng.normal(0, NOISE, (360, 640, 1)).round().astype(np.int16)
    for frame in frames:
        top, left = rng.integers(180), rng.integers(320)
        yield (frame + noise[top : top + 180, left : left + 320]).clip(0, 255).astype(np.uint8)


def idle(scene: np.ndarray, seconds: float, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Light that rises and falls by a fifth, about twice a minute."""
    phase = rng.uniform(0, 7)
    for time in np.arange(0, seconds, 1 / FPS):
        yield scene * np.float32(1 + 0.2 * np.sin(phase + time / 5))


def write_gestures(video: Path, split: str, count: int, seed: int) -> list[Event]:
    """One continuous video, with a table of its events beside it."""
    rng, events, frames, length = np.random.default_rng(seed), [], [], 0
    script = rng.permutation(list(itertools.islice(itertools.cycle(DIRECTIONS), count)))
    for part in np.split(script, count // A_SCENE):
        found = performance(real_scenes(split)(rng), part.tolist(), rng, FPS)
        events += [Event(e.label, e.start + length, e.end + length) for e in found.events]
        frames.append(found.frames)
        length += found.seconds
    if not video.exists():
        write_video(video, noisy(itertools.chain(*frames), rng), FPS)
    rows = (f"{video.name},{e.start:.2f},{e.end:.2f},{e.label}\n" for e in events)
    video.with_suffix(".csv").write_text("file,start,end,label\n" + "".join(rows))
    return events


def write_idle(video: Path, minutes: int) -> None:
    """Another scene each minute."""
    rng = np.random.default_rng(2)
    scenes = (idle(real_scenes("val")(rng), 60, rng) for _ in range(minutes))
    if not video.exists():
        write_video(video, noisy(itertools.chain.from_iterable(scenes), rng), FPS)


def write_clips(root: Path) -> None:
    """`plain` has the four directions, and `background` has idle clips beside them."""
    if (root / "background").exists():
        return
    rng = np.random.default_rng(0)
    write_directions(root / "plain", rng)
    for split, count in SPLITS.items():
        for index in range(count):
            frames = noisy(idle(real_scenes(split)(rng), SECONDS, rng), rng)
            write_video(root / "partial" / split / "background" / f"{index}.mp4", frames, FPS)
        for name in DIRECTIONS:
            (root / "partial" / split / name).symlink_to(Path("../../plain", split, name))
    (root / "partial").rename(root / "background")


def alerts(model: edgevid.Model, video: Path) -> list[edgevid.Event]:
    return [event for p in model.watch(video) for event in p.events if event.end is None]


def tally(found: list[edgevid.Event], truth: list[Event], window: float) -> int:
    """The gestures that gave one alert, the right one, in time, and no other before the next."""
    right, delays = 0, []
    for index, gesture in enumerate(truth):
        since = gesture.start if index else 0
        until = truth[index + 1].start if index + 1 < len(truth) else np.inf
        own = [event for event in found if since <= event.time < until]
        if [event.label for event in own] == [gesture.label]:
            delays.append(own[0].time - gesture.end)
            right += delays[-1] <= window / 2
        else:
            print(f"  {gesture.label} at {gesture.start:.1f} s gave", end=" ")
            print(", ".join(f"{e.label} at {e.time:.1f} s" for e in own) or "nothing")
    if delays:
        print(f"  alerts came {np.median(delays):+.2f} s from the end, at most {max(delays):+.2f}")
    return right


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="WORK_DIR")
    parser.add_argument("--seed", type=int, default=0, help="of training")
    parser.add_argument("--video-seed", type=int, default=1)
    parser.add_argument("--only", nargs="+", default=["plain", "background", "recording"])
    options = parser.parse_args()

    folder, targets = options.folder, Targets()
    video, still = folder / f"gestures-{options.video_seed}.mp4", folder / "idle.mp4"
    write_clips(folder)
    write_idle(still, minutes=10)
    truth = write_gestures(video, "val", 100, options.video_seed)
    write_gestures(folder / "recording/long.mp4", "train", 60, seed=100)
    for name in options.only:
        checkpoint = folder / f"{name}.pt"
        branch = train(folder / name, checkpoint, seed=options.seed, force=True).spec.branch
        with edgevid.load(export(checkpoint), "cpu", threads=1) as model:
            size = "{}×{}".format(*branch.preprocess.size)
            print(
                f"{name}: {size}, {branch.backbone.describe_features()}, {model.engine.precision}"
            )
            right = tally(alerts(model, video), truth, model.window)
            targets.at_least(f"{name}: gestures with one right event in time", right, 95)
            targets.at_most(f"{name}: events in ten idle minutes", len(alerts(model, still)), 0)
    targets.exit()
