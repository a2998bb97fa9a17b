"""An evaluation as tables of text and as charts, the same in a terminal and on a page."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from itertools import groupby

from edgevid.analysis.accuracy import Accuracy
from edgevid.analysis.alarms import Tally
from edgevid.analysis.chart import Chart, Point, Series
from edgevid.analysis.evaluation import Evaluation
from edgevid.analysis.recordings import Alarms

Rows = list[list[str]]  # the first is the header
MAX_CHARTS = 24
ALARM_KEY = (
    "Delay is the median from an event's start to its alert. False alarms a day are for one "
    "camera,\nand with 95% confidence their true rate is at most the last figure."
)
CHOSEN = "With the thresholds that do best here (expect a little less on new video):"


def _trials(result: Evaluation) -> dict[str, Accuracy]:
    shuffled = {"shuffled": result.shuffled} if result.shuffled else {}
    early = {f"first {share * 100:g}%": part for share, part in result.early.items()}
    return {"whole clip" if early and not shuffled else "in order": result, **shuffled, **early}


def overall_table(result: Evaluation) -> Rows:
    trials = _trials(result)
    skipped = f" ({result.skipped} more would not decode)" if result.skipped else ""
    rows = [[f"{result.clips} clips{skipped}", *(trials if len(trials) > 1 else [""])]]
    rows.append(["top-1", *(f"{trial.top1:.1%}" for trial in trials.values())])
    if len(result.labels) > 5:
        rows.append(["top-5", *(f"{trial.top5:.1%}" for trial in trials.values())])
    if result.map is not None:
        rows.append(["mAP", *(f"{trial.map:.1%}" for trial in trials.values())])
    return rows


def class_table(result: Evaluation) -> Rows:
    """The worst class first."""
    trials, multi_label = _trials(result), result.map is not None
    clips = Counter(x for o in result.outcomes for x in (o.truth if multi_label else o.truth[:1]))
    taken_for = defaultdict[str, Counter[str]](Counter)
    for outcome in result.outcomes:
        if outcome.wrong:
            taken_for[outcome.truth[0]][outcome.label] += 1
    measure = "average precision" if multi_label else "top-1"
    rows = [["label", "clips", measure, *list(trials)[1:], "most taken for"]]
    for label in sorted(result.per_class, key=result.per_class.__getitem__):
        shares = (f"{trial.per_class[label]:.1%}" for trial in trials.values())
        other = "".join(f"{name} ({count})" for name, count in taken_for[label].most_common(1))
        rows.append([label, str(clips[label]), *shares, other])
    return rows


def watched(alarms: Alarms) -> str:
    """Such as "3 recordings, 1.5 hours watched"."""
    count = f"{alarms.recordings} recording{'s' * (alarms.recordings != 1)}"
    skipped = f" ({alarms.skipped} more would not decode)" if alarms.skipped else ""
    false = f"; false alarms lasted {_length(alarms.false_s)}" if alarms.false_s else ""
    return f"{count}{skipped}, {_length(alarms.hours * 3600)} watched{false}"


def _length(seconds: float) -> str:
    unit, size = ("hours", 3600) if seconds >= 5400 else ("min", 60) if seconds >= 90 else ("s", 1)
    return f"{seconds / size:.1f} {unit}"


def alarm_table(alarms: Alarms, thresholds: Mapping[str, float]) -> Rows:
    """What these thresholds give, for each label with an event, an alert or a new threshold."""
    rows = [["label", "threshold", "found", "delay", "repeats", "false", "a day", "at most"]]
    total = Tally(alarms.hours)
    for label, value in thresholds.items():
        total.add(tally := alarms.sweep[label][value])
        if tally.events or tally.false_alarms or value != alarms.thresholds[label]:
            rows.append([label, f"{value:g}", *_cells(tally)])
    return rows if len(rows) == 2 else [*rows, ["all labels", "", *_cells(total)]]


def _cells(tally: Tally) -> list[str]:
    return [
        f"{tally.found} of {tally.events} ({tally.recall:.0%})" if tally.events else "-",
        "-" if tally.delay_s is None else f"{tally.delay_s:.2f} s",
        str(tally.repeats),
        str(tally.false_alarms),
        *(f"{rate:,.{int(0 < rate < 100)}f}" for rate in (tally.per_day, tally.per_day_at_most)),
    ]


def trade_offs(alarms: Alarms, chosen: Mapping[str, float]) -> list[Chart]:
    """A chart a label, up to MAX_CHARTS of those with most mistakes."""
    own = alarms.per_label
    labels = [x for x in own if any(t.events or t.false_alarms for t in alarms.sweep[x].values())]
    labels.sort(key=lambda x: own[x].found - own[x].events - own[x].false_alarms)
    return [
        _trade_off(label, alarms.sweep[label], alarms.thresholds[label], chosen[label])
        for label in sorted(labels[:MAX_CHARTS] or list(own)[:1])
    ]


def _trade_off(label: str, sweep: Mapping[float, Tally], own: float, chosen: float) -> Chart:
    def marks(place: Callable[[float], Point]) -> list[Series]:
        now = Series(f"now, {own:g}", [place(own)], radius=6)
        return [now, Series(f"chosen, {chosen:g}", [place(chosen)], radius=4)][
            : 1 + (own != chosen)
        ]

    axis = "false alarms a camera-day"
    if not sweep[own].events:

        def rate(value: float) -> Point:
            return Point(value, sweep[value].per_day)

        line = Series("", list(map(rate, sweep)), line=True, radius=2.5)
        title = f"{label}: no events"
        return Chart(title, "threshold", axis, [line, *marks(rate)], y_format="{:,.10g}")

    def place(value: float) -> Point:
        return Point(sweep[value].per_day, sweep[value].recall or 0.0)

    points = [point._replace(note=_range(values)) for point, values in groupby(sweep, place)]
    line = Series("thresholds", points[::-1], line=True, radius=2.5)
    title = f"{label}: {sweep[own].events} event{'s' * (sweep[own].events > 1)}"
    return Chart(title, axis, "recall", [line, *marks(place)], y_range=(0, 1))


def _range(values: Iterable[float]) -> str:
    first, *others = values
    return f"{first:g}–{others[-1]:g}" if others else f"{first:g}"
