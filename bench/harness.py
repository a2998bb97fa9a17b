"""Timing in turns, and reporting ratios against their targets."""

import statistics
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from edgevid.bench.machine import describe_machine

SHARED = Path(__file__).resolve().parents[2] / "shared"


def race(
    runners: Mapping[str, Callable[[], object]], rounds: int, calls: int = 1
) -> dict[str, float]:
    """Median CPU seconds a call. The runners take turns, so a busy spell hits all of them."""
    samples: dict[str, list[float]] = {name: [] for name in runners}
    for _ in range(rounds):
        for name, run in runners.items():
            if calls > 1:
                run()  # brings its data back into the cache
            started = time.process_time()
            for _ in range(calls):
                run()
            samples[name].append((time.process_time() - started) / calls)
    return {name: statistics.median(values) for name, values in samples.items()}


class Targets:
    """Prints each result beside its target. The script's exit status says whether all were met."""

    def __init__(self) -> None:
        self._missed = 0
        print(describe_machine(), flush=True)

    def at_least(self, name: str, value: float, target: float) -> None:
        self._report(name, value, f"≥ {target:g}", value >= target)

    def at_most(self, name: str, value: float, target: float) -> None:
        self._report(name, value, f"≤ {target:g}", value <= target)

    def _report(self, name: str, value: float, target: str, met: bool) -> None:
        self._missed += not met
        print(f"{'met   ' if met else 'MISSED'} {name}: {value:.3g} (target {target})", flush=True)

    def exit(self) -> None:
        sys.exit(int(self._missed > 0))
