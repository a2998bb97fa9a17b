"""Scenes in which skipping work could hide what matters, each judged by a model trained on it.

    python bench/hard_cases.py WORK_DIR

Each case is a pair of generated actions over real scenes. A model is trained and exported with the
defaults, and follows a video of the actions in a scene that it has not seen, with pauses between.
"""

import argparse
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from accuracy import real_scenes
from harness import Targets
from speed_cell import events_of, wrong_events

import edgevid
from edgevid.export import export
from edgevid.export.budget import Cost, compare
from edgevid.training import train
from edgevid.video.write import write_video

FPS, SECONDS, ACTIONS = 8, 2, 16
CLIPS = {"train": 20, "val": 26}  # of each class
Rng = np.random.Generator
# A scene, another one and a sign → the picture at each share of the action, from 0 to 1.
Action = Callable[[np.ndarray, np.ndarray, int, Rng], Callable[[float], np.ndarray]]


def mover(height: int, width: int) -> Action:
    """A dark and light figure that walks across the lower part of a 180×320 picture."""

    def action(scene: np.ndarray, _: np.ndarray, sign: int, rng: Rng) -> Callable:
        top = rng.integers(100, 125)

        def at(share: float) -> np.ndarray:
            frame, left = scene.copy(), round(150 + sign * (share - 0.5) * 240)
            if 0 < share < 1:
                frame[top : top + height, left : left + width] = 15
                frame[top + height // 3 : top + 2 * height // 3, left : left + width] = 240
            return frame

        return at

    return action


def fade(scene: np.ndarray, _: np.ndarray, sign: int, rng: Rng) -> Callable:
    """By 2% of the light a key frame: about one limit on change, and less in the shadows."""
    return lambda share: scene * (1 - 0.16 * (share if sign > 0 else 1 - share))


def pan(scene: np.ndarray, _: np.ndarray, sign: int, rng: Rng) -> Callable:
    return lambda share: np.roll(scene, round(sign * share * 96), axis=1)


def cut(scene: np.ndarray, other: np.ndarray, sign: int, rng: Rng) -> Callable:
    """To a darker scene, or from it."""
    before, after = (scene, other * 0.5)[::sign]
    return lambda share: before if share < 0.5 else after


class Case(NamedTuple):
    action: Action
    light: float = 1.0
    noise: float = 2.0  # grey levels


CASES = {
    "a small, distant mover": Case(mover(15, 7)),  # 0.2% of the picture
    "dusk with noise": Case(mover(45, 20), light=0.15, noise=3.0),
    "a slow fade": Case(fade),
    "a pan": Case(pan),
    "a scene cut": Case(cut),
}


class Verdict(NamedTuple):
    cost: Cost
    frozen: Cost  # of never computing again: this must break the budget
    events: int
    events_wrong: int
    reused: float


def _filmed(case: Case, at: Callable, shares: np.ndarray, rng: Rng) -> Iterator[np.ndarray]:
    for share in shares:
        noise = rng.standard_normal((180, 320, 1), np.float32) * case.noise
        yield (at(share) * case.light + noise).round().clip(0, 255).astype(np.uint8)


def _write(case: Case, folder: Path) -> None:
    rng, during = np.random.default_rng(0), np.linspace(0, 1, FPS * SECONDS)
    for split, count in CLIPS.items():
        scenes = real_scenes(split)
        for label, sign in (("one way", 1), ("other way", -1)):
            for index in range(count):
                at = case.action(scenes(rng), scenes(rng), sign, rng)
                path = folder / "clips" / split / label / f"{index}.mp4"
                write_video(path, _filmed(case, at, during, rng), FPS)
    frames, paused = [], np.pad(during, 12, "edge")
    for _ in range(ACTIONS // 4):
        pair = scenes(rng), scenes(rng)
        for sign in (1, -1, 1, -1):
            frames += _filmed(case, case.action(*pair, sign, rng), paused, rng)
    write_video(folder / "video.mp4", frames, FPS)


def judge(name: str, work: Path) -> Verdict:
    folder = work / "hard" / name
    video, checkpoint, bundle = (folder / n for n in ("video.mp4", "model.pt", "model.edgevid"))
    if not video.exists():
        _write(CASES[name], folder)
    if not checkpoint.exists():
        train(folder / "clips", checkpoint)
    if not bundle.exists():
        export(checkpoint)

    logits, states = [], []
    for exact in (True, False):
        with edgevid.load(bundle, "cpu", threads=1, exact=exact) as model:
            spec, engine = model.spec, model.engine
            states.append(engine.new_state(spec.frames))
            engine.new_state = lambda _: states[-1]
            logits.append(np.array([prediction.logits for prediction in model.watch(video)]))
    expected, found = logits
    return Verdict(
        compare(spec.outputs, expected, found),
        compare(spec.outputs, expected, expected[np.zeros(len(expected), int)]),
        len(events_of(spec, expected)),
        wrong_events(spec, expected, found),
        1 - states[1].work / states[0].work,
    )


def report(work: Path, targets: Targets, names: list[str] = list(CASES)) -> None:  # noqa: B006
    verdicts = {name: judge(name, work) for name in names}
    print("\n| case | reused | scores move | if never recomputed | clear labels held | events |")
    print("|---|---|---|---|---|---|")
    for name, v in verdicts.items():
        shifts = f"{v.cost.score_shift:.3f} | {v.frozen.score_shift:.2f}"
        print(f"| {name} | {v.reused:.0%} | {shifts} | {v.cost.agreement:.1%} | {v.events} |")
    found = verdicts.values()
    targets.at_most(
        "hard cases outside the budget", sum(not v.cost.within_budget for v in found), 0
    )
    targets.at_most("hard cases that cannot fail", sum(v.frozen.within_budget for v in found), 0)
    targets.at_most("their clear events lost or added", sum(v.events_wrong for v in found), 0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="WORK_DIR")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    options, results = parser.parse_args(), Targets()
    report(options.folder, results, options.cases)
    results.exit()
