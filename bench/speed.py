"""edgevid against the tuned peer, from camera to label: python bench/speed.py WORK_DIR

Prints the tables of docs/benchmarks.md and draws WORK_DIR/speed.svg. Video, models and peers are
made once, into WORK_DIR. The part on cores needs an idle machine.
"""

import argparse
import statistics
from pathlib import Path

import hard_cases
import torch
from harness import Targets, race
from peers import Tuned, Usual
from sources import SETS, Source, sources
from speed_cell import Cell, measure
from speed_machine import memory_mb, two_cores, whole_frame
from speed_models import MODELS, prepare_bundle, prepare_checkpoint

from edgevid.analysis.chart import Chart, Point, Series, svg
from edgevid.models.checkpoint import load_checkpoint

PARTS = ("matrix", "machine", "cores", "hard")
USUAL_SECONDS = 1  # it does the same work for every key frame, and a great deal of it
VISITS = 3  # the source on which the peer is calibrated and single figures are measured


def _open(checkpoint: Path, videos: list[Source]) -> tuple:
    bundle = prepare_bundle(checkpoint)
    network, folder = load_checkpoint(checkpoint), checkpoint.with_suffix(".peer")
    return network, bundle, Tuned(network, videos[VISITS].path, folder)


def matrix(
    work: Path, checkpoints: dict[str, Path], videos: list[Source], rounds: int, targets: Targets
) -> None:
    cells: dict[tuple[str, str], Cell] = {}
    print("\n| model | source | edgevid | tuned | ratio | reused | slowest | scores move | probe |")
    print("|---" * 9 + "|")
    for name, checkpoint in checkpoints.items():
        network, bundle, peer = _open(checkpoint, videos)
        for source in videos:
            ours, theirs, *_ = cell = measure(network, bundle, peer, source, rounds)
            cells[name, source.name] = cell
            print(
                f"| {name} | {source.name} | {ours.ms:.0f} | {theirs.ms:.0f} "
                f"| **{theirs.ms / ours.ms:.2f}** | {cell.reused:.0%} "
                f"| {ours.worst_ms:.0f} / {theirs.worst_ms:.0f} "
                f"| {ours.cost.score_shift:.3f} / {theirs.cost.score_shift:.3f} "
                f"| {ours.probe.score_shift:.3f} / {theirs.probe.score_shift:.3f} |",
                flush=True,
            )
    (work / "speed.svg").write_text(_plot(cells))
    found = cells.values()
    ratios = [cell.peer.ms / cell.ours.ms for cell in found]
    targets.at_least("the ratios' geometric mean", statistics.geometric_mean(ratios), 2)
    targets.at_least("the lowest ratio", min(ratios), 1)
    for head in ("cost", "probe"):
        ours, theirs = (
            sum(not getattr(cell[side], head).within_budget for cell in found) for side in (0, 1)
        )
        title = "with the trained head" if head == "cost" else "with the probe"
        targets.at_most(f"cells outside the budget {title} (the peer: {theirs})", ours, 0)
    targets.at_most("probes that cannot fail", sum(c.frozen.within_budget for c in found), 0)
    events, theirs = sum(c.events for c in found), sum(c.peer.events_wrong for c in found)
    title = f"clear events lost or added, among {events} (the peer: {theirs})"
    targets.at_most(title, sum(cell.ours.events_wrong for cell in found), 0)


def _plot(cells: dict[tuple[str, str], Cell]) -> str:
    def series(x: object, y: object) -> list[Series]:
        return [
            Series(
                name.partition(" ")[0],
                [
                    Point(x(c), y(c), s.partition(",")[0])
                    for (n, s), c in cells.items()
                    if n == name
                ],
            )
            for name in MODELS
        ]

    def ratio(cell: Cell) -> float:
        return cell.peer.ms / cell.ours.ms

    sides = [
        Series(title, [Point(c[side].ms, c[side].probe.score_shift) for c in cells.values()])
        for side, title in enumerate(("edgevid", "tuned"))
    ]
    speed = series(lambda cell: 100 * cell.reused, ratio)
    reused, time = "% of the backbone's work reused", "CPU ms for a second of video"
    return svg(
        [
            Chart("Speed against the tuned peer", reused, "ratio", speed, y_format="{:g}×"),
            Chart("Cost in accuracy", time, "the probe's scores move", sides, y_format="{:.2f}"),
        ]
    )


def machine(checkpoints: dict[str, Path], videos: list[Source], targets: Targets) -> None:
    print("\n| model | the peer's engine | whole frame, ms | of the peak | usual | memory, MB |")
    print("|---" * 6 + "|")
    shares, video = [], videos[VISITS].path
    for name, checkpoint in checkpoints.items():
        network, bundle, peer = _open(checkpoint, videos)
        seconds, share = whole_frame(bundle)
        usual = Usual(network)
        spent = race({"usual": lambda usual=usual: usual.follow(video, USUAL_SECONDS)}, 1)["usual"]
        ours, theirs = memory_mb(bundle, bundle.with_suffix(".peer"), video)
        shares.append(ours / theirs)
        print(
            f"| {name} | {peer.name} | {1000 * seconds:.1f} | {share:.0%} "
            f"| {1000 * spent / USUAL_SECONDS:,.0f} | {ours:.0f} / {theirs:.0f} |",
            flush=True,
        )
    targets.at_most("peak memory, as a share of the peer's", max(shares), 0.5)


def cores(
    checkpoints: dict[str, Path], videos: list[Source], rounds: int, targets: Targets
) -> None:
    bundle = prepare_bundle(next(iter(checkpoints.values())))
    ratio, most = two_cores(bundle, videos[VISITS].path, rounds)
    targets.at_least(f"cameras on two cores against one (two processes: {most:.2f})", ratio, 1.8)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="WORK_DIR")
    parser.add_argument("--footage", choices=SETS, default="check")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--clip-stride",
        type=int,
        default=1,
        metavar="N",
        help="train and calibrate on every Nth clip; applies to models that WORK_DIR lacks",
    )
    options = parser.parse_args()

    torch.set_num_threads(1)
    chosen, results = sources(options.folder, options.footage), Targets()
    names = MODELS if set(options.parts) != {"hard"} else ()
    trained = {n: prepare_checkpoint(n, options.folder, options.clip_stride) for n in names}
    if "matrix" in options.parts:
        matrix(options.folder, trained, chosen, options.rounds, results)
    if "machine" in options.parts:
        machine(trained, chosen, results)
    if "cores" in options.parts:
        cores(trained, chosen, options.rounds, results)
    if "hard" in options.parts:
        hard_cases.report(options.folder, results)
    results.exit()
