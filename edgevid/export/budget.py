"""Measure what a variant costs in accuracy against exact fp32, and hold it to the budget."""

import dataclasses
import functools
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from edgevid.bundle import Output, Variant
from edgevid.datasets import Clip, readable
from edgevid.export.draft import Draft
from edgevid.export.footage import (
    generated_predictions,
    nearly_still,
    predict_sliding_windows,
    spread,
    stream_through,
)
from edgevid.progress import track
from edgevid.runtime import Model, Prediction
from edgevid.runtime.engines.base import Floats
from edgevid.runtime.prediction import split_logits, to_scores
from edgevid.video.picture import Picture

MIN_PREDICTIONS = 50
MAX_SCORE_SHIFT = 0.03
MIN_AGREEMENT = 0.99
CLEAR_LEAD = 0.2
_SAMPLE_CLIPS = 10
_PLAIN_ODDS = 3
# Multiples of the runtime's limits on change, with the partial updates allowed in a row. Fewer
# updates come first: sensor noise passes tighter limits, and then nothing is saved.
_REUSE = ((1.0, 7), (1.0, 3), (1.0, 1), (0.5, 1), (0.25, 0))
Labels = tuple[str, ...]  # those that are right for one clip
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Cost:
    predictions: int
    score_shift: float  # the mean, over predictions, of the largest change in any score
    agreement: float  # of the label, where the exact top score leads by CLEAR_LEAD
    clear: int  # such predictions
    labelled_clips: int
    clips_lost: int  # right answers, less this variant's

    @property
    def within_budget(self) -> bool:
        return (
            self.score_shift <= MAX_SCORE_SHIFT
            and self.agreement >= MIN_AGREEMENT
            and self.clips_lost <= max(1, self.labelled_clips // 100)
        )

    def __str__(self) -> str:
        text = (
            f"over {self.predictions} predictions, scores move {self.score_shift:.4f} (limit "
            f"{MAX_SCORE_SHIFT}) and {self.agreement:.1%} of {self.clear} clear labels hold "
            f"(limit {MIN_AGREEMENT:.0%})"
        )
        if self.labelled_clips:
            text += f"; right answers change by {-self.clips_lost:+} of {self.labelled_clips} clips"
        return text


def compare(
    outputs: Sequence[Output], exact: Floats, fast: Floats, truth: Sequence[Labels] = ()
) -> Cost:
    """Compare logits [predictions, classes]. `truth` labels the first rows, where it can."""
    shifts, agreements, clear, labelled, lost = [], [], 0, 0, 0
    for output, a, b in zip(
        outputs, split_logits(outputs, exact), split_logits(outputs, fast), strict=True
    ):
        if output.gated:
            agreements.append(_agreement_on_activity(a, b))
        a, b = to_scores(output, a), to_scores(output, b)
        shifts.append(np.abs(a - b).max(axis=1))
        ranked = np.sort(np.pad(a, ((0, 0), (1, 0))), axis=1)
        same = (a.argmax(axis=1) == b.argmax(axis=1))[ranked[:, -1] - ranked[:, -2] >= CLEAR_LEAD]
        agreements.append(same.mean() if len(same) else 1.0)
        clear += len(same)
        for labels, x, y in zip(truth, a.argmax(axis=1), b.argmax(axis=1), strict=False):
            labelled += not set(labels).isdisjoint(output.labels)
            lost += (output.labels[x] in labels) - (output.labels[y] in labels)
    shift = round(float(np.max(shifts, axis=0).sum()) / max(len(exact), 1), 5)
    return Cost(len(exact), shift, float(min(agreements)), clear, labelled, lost)


def _agreement_on_activity(exact: Floats, fast: Floats) -> float:
    """The share of predictions in which "something is happening" does not plainly turn over.

    That is not a score: it is steep by design, and only decides whether there are events.
    """
    a, b = (np.logaddexp.reduce(logits, axis=1) for logits in (exact, fast))
    turned = (a * b < 0) & (np.minimum(np.abs(a), np.abs(b)) >= math.log(_PLAIN_ODDS))
    return 1 - float(turned.sum()) / max(len(turned), 1)


class Judge:
    """Runs variants on held-out clips or, given none, on generated video."""

    def __init__(self, draft: Draft, clips: Sequence[Clip] = ()) -> None:
        self._draft = draft
        self._clips = clips
        self._stills: dict[float, list[tuple[list[list[Picture]], Floats]]] = {}  # and logits

    @property
    def predictions(self) -> int:
        """How many the clips give. A verdict needs MIN_PREDICTIONS."""
        return len(self._exact[0])

    def admit(self, variant: Variant, name: str) -> Variant | None:
        """The variant with its figures and its tolerance, if it holds the budget."""
        exact, truth = self._exact
        model = self._draft.open(variant)
        cost = compare(self._draft.spec.outputs, exact, self._run(model, name)[0], truth)
        footage = "held-out clips" if self._clips else "generated video"
        error = self._draft.error(model.engine)
        if not _report(name, footage, cost) or not math.isfinite(error):
            return None
        # Another processor rounds differently, which makes an error of this size but not this one.
        return dataclasses.replace(
            variant,
            tolerance=float(f"{3 * error + 0.02:.2g}"),
            measured={"footage": footage, **dataclasses.asdict(cost), **variant.measured},
        )

    def admit_mild(self, variant: Variant, name: str) -> Variant | None:
        """As `admit`, for a variant expected to change almost nothing, such as fp16.

        A few clips settle it if it stays within a tenth of the budget on them. With too few
        clips for any verdict, generated video stands in.
        """
        sample = self._sample
        if len(self._clips) > _SAMPLE_CLIPS and sample.predictions >= MIN_PREDICTIONS:
            admitted = sample.admit(variant, name)
            if admitted and admitted.measured["score_shift"] <= MAX_SCORE_SHIFT / 10:
                return admitted
        judge = self if self.predictions >= MIN_PREDICTIONS else self._generated
        return judge.admit(variant, name)

    def with_most_reuse(
        self,
        variant: Variant,
        name: str,
        admit: Callable[[Variant, str], Variant | None],
        worthwhile: bool = True,
    ) -> Variant | None:
        """The variant as `admit` passes it, with as much reuse between frames as is safe.

        Ordinary clips may never stand still, so reuse must also pass on versions that do. A variant
        that is not `worthwhile` without reuse is then dropped.
        """

        @functools.cache
        def plain() -> Variant | None:
            return admit(variant, name)

        @functools.cache
        def shift_on_stills(slack: float) -> float:
            return self._cost_on_stills(variant, slack).score_shift

        def shift_on_clips() -> float:
            return found.measured["score_shift"] if (found := plain()) else MAX_SCORE_SHIFT

        can_check = self._clips and self._draft.spec.branch.input == "rgb"
        levels = _REUSE if variant.program else dict.fromkeys((slack, 0) for slack, _ in _REUSE)
        for slack, updates in levels if can_check else ():
            trial = dataclasses.replace(variant, reuse=slack, updates=updates)
            title = f"{name} with reuse (limits ×{slack:g}, {updates} partial updates)"
            if (cost := self._cost_on_stills(trial, slack)).predictions < MIN_PREDICTIONS:
                break
            if not _report(title, "versions of held-out clips from a fixed camera", cost):
                continue
            if _leaves_room(cost.score_shift, partial(shift_on_stills, slack)):
                trial = dataclasses.replace(trial, measured={"on_stills": dataclasses.asdict(cost)})
                admitted = admit(trial, title)
                if admitted and _leaves_room(admitted.measured["score_shift"], shift_on_clips):
                    return admitted
                if not plain():
                    return None
            log.info("That leaves too little room for other footage.")
        return plain() if worthwhile else None

    def _cost_on_stills(self, variant: Variant, slack: float) -> Cost:
        """On whichever kind is worse. A camera may show the one all day."""

        def run(variant: Variant, stills: list[list[Picture]]) -> Floats:
            with self._draft.open(variant) as model:
                return stack_logits(
                    model, [p for one in stills for p in stream_through(model, one)]
                )

        spec = self._draft.spec
        if slack not in self._stills:
            stills = list(nearly_still(spec, self._clips, slack))
            kinds = stills[::2], stills[1::2]
            self._stills[slack] = [(kind, run(self._draft.exact, kind)) for kind in kinds]
        costs = [compare(spec.outputs, a, run(variant, kind)) for kind, a in self._stills[slack]]
        return max(costs, key=lambda cost: (not cost.within_budget, cost.score_shift))

    @functools.cached_property
    def _sample(self) -> "Judge":
        return Judge(self._draft, spread(self._clips, _SAMPLE_CLIPS))

    @functools.cached_property
    def _generated(self) -> "Judge":
        return Judge(self._draft) if self._clips else self

    @functools.cached_property
    def _exact(self) -> tuple[Floats, list[Labels]]:
        return self._run(self._draft.open(self._draft.exact), "fp32")

    def _run(self, model: Model, name: str) -> tuple[Floats, list[Labels]]:
        if not self._clips:
            return stack_logits(model, generated_predictions(model)), []
        clips = track(self._clips, f"Checking {name}", len(self._clips))
        whole = list(readable(clips, model.predict))
        self._clips = [clip for clip, _ in whole] or self._clips  # name a bad clip only once
        predictions = [prediction for _, prediction in whole]
        if 0 < len(whole) < MIN_PREDICTIONS and model.spec.branch.input == "rgb":
            each = max(math.ceil(MIN_PREDICTIONS / len(whole)), 2 * model.frames)
            for clip in self._clips:
                predictions += predict_sliding_windows(model, clip, each)
                if len(predictions) >= 2 * MIN_PREDICTIONS:
                    break
        return stack_logits(model, predictions), [clip.labels for clip, _ in whole]


def _leaves_room(shift: float, without_reuse: Callable[[], float]) -> bool:
    """What reuse costs varies with the scene, so it may take only 60% of what rounding leaves."""
    share = 0.6
    return shift <= share * MAX_SCORE_SHIFT or (
        shift <= share * MAX_SCORE_SHIFT + (1 - share) * without_reuse()
    )


def _report(name: str, footage: str, cost: Cost) -> bool:
    verdict = "holds" if cost.within_budget else "breaks"
    log.info("%s %s the accuracy budget on %s: %s.", name, verdict, footage, cost)
    return cost.within_budget


def stack_logits(model: Model, predictions: Sequence[Prediction]) -> Floats:
    rows = [
        np.concatenate([*p.logits.values()]) if isinstance(p.logits, dict) else p.logits
        for p in predictions
    ]
    return np.array(rows, np.float32).reshape(-1, model.spec.classes)
