import contextlib
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import edgevid
from edgevid.cli import console
from edgevid.cli.options import DataPath, Device, Exact, Json, ModelPath, Threads
from edgevid.cli.tuning import Background, Threshold, named_thresholds, tuned
from edgevid.errors import UsageError, require_range, require_suffix

if TYPE_CHECKING:
    from edgevid.analysis import Alarms, Evaluation

_AS = "What a name in DATA is to the model, such as 'Falling*=fall' or 'Walking=none'."
_LIMIT = "Choose each label's threshold to find most, with at most this many false alarms a day."


def evaluate(
    path: ModelPath,
    data: DataPath,
    report: Annotated[
        Path | None, Option(metavar="FILE.html", help="Write a page with the mistakes.")
    ] = None,
    shuffle: Annotated[
        bool, Option("--shuffle", help="Also score each clip with its frames out of order.")
    ] = False,
    fraction: Annotated[
        list[float] | None,
        Option(metavar="SHARE", help="Also score only each clip's start: 0.25. May be repeated."),
    ] = None,
    renames: Annotated[list[str] | None, Option("--as", metavar="NAME=LABEL", help=_AS)] = None,
    events: Annotated[bool, Option(help="Measure alerts, where DATA is long recordings.")] = True,
    rate: Annotated[float | None, Option(metavar="HZ", help="As for run.")] = None,
    threshold: Threshold = None,
    background: Background = None,
    false_alarms: Annotated[float | None, Option(metavar="PER_DAY", help=_LIMIT)] = None,
    plot: Annotated[
        Path | None, Option(metavar="FILE.svg", help="Draw recall against false alarms.")
    ] = None,
    store: Annotated[
        bool, Option("--store", help="Keep the chosen thresholds in the bundle.")
    ] = False,
    exact: Exact = False,
    as_json: Json = False,
    device: Device = "auto",
    threads: Threads = None,
) -> None:
    """Measure accuracy on labelled clips, and alerts on long recordings with a CSV of events.

    DATA's validation part is used, if it has one.
    """
    from edgevid import analysis
    from edgevid.analysis.evaluation import scored_clips
    from edgevid.analysis.naming import held_out
    from edgevid.bundle.amend import require_amendable, store_outputs
    from edgevid.files import atomic

    for file, suffix in ((report, ".html"), (plot, ".svg")):
        if file:
            require_suffix(file, [suffix])
    if false_alarms is not None:
        require_range("--false-alarms", false_alarms, 0, 1e6)
    if store:
        require_amendable(path)
    with contextlib.ExitStack() as stack:
        model = stack.enter_context(edgevid.load(path, device, threads, exact))
        model.spec = tuned(model.spec, threshold, background)
        dataset = held_out(model.spec, data, _renames(renames or ()))
        watch = events and bool(dataset.val_recordings)
        if not watch and (store or plot or threshold or rate or false_alarms is not None):
            raise UsageError(
                "--rate, --threshold, --false-alarms, --plot and --store are about alerts. They "
                "need a CSV of file,start,end,label as DATA, and no --no-events."
            )
        # Opened now, so that a place that cannot be written fails before the work.
        page, picture = (file and stack.enter_context(atomic(file)) for file in (report, plot))

        clips = alarms = None
        if not watch or any(scored_clips(model.spec, dataset.val)[1].values()):
            clips = analysis.evaluate(model, dataset, shuffle=shuffle, fractions=fraction or ())
        if watch:
            alarms = analysis.evaluate_recordings(model, dataset, rate=rate)
        given = named_thresholds(model.spec, threshold)
        chosen = alarms.choose(false_alarms) | given if alarms else {}
        if page:
            title = f"{path.name} on {data.resolve().name}"
            analysis.write_report(page, clips, alarms, title=title, chosen=chosen)
        if picture and alarms:
            analysis.write_plot(picture, alarms, chosen)
    if store and alarms:
        changed = {label: v for label, v in chosen.items() if v != alarms.thresholds[label]}
        store_outputs(path, model.spec.with_thresholds(changed).outputs)

    if as_json:
        record: dict[str, Any] = dict.fromkeys(("top1", "top5"))
        record |= clips.as_dict() if clips else {"clips": 0, "per_class": {}}
        console.emit(record | (alarms.as_dict(chosen) if alarms else {}))
    else:
        _show(clips, alarms, chosen, path if store else None)
    if alarms and false_alarms is not None:
        _warn_of_limit(alarms, chosen, false_alarms)


def _renames(texts: Sequence[str]) -> dict[str, str]:
    if bad := [text for text in texts if "=" not in text]:
        raise UsageError(f"--as is {bad[0]!r}. Give a name and its label: --as 'Falling*=fall'")
    return dict(text.rpartition("=")[::2] for text in texts)


def _show(
    clips: "Evaluation | None", alarms: "Alarms | None", chosen: dict[str, float], kept: Path | None
) -> None:
    from edgevid.analysis import summary

    if clips:
        _columns(summary.overall_table(clips))
        _columns(summary.class_table(clips))
    if not alarms:
        return
    console.say(summary.watched(alarms))
    _columns(summary.alarm_table(alarms, alarms.thresholds))
    if chosen != alarms.thresholds:
        console.say(summary.CHOSEN)
        _columns(summary.alarm_table(alarms, chosen))
    console.say(summary.ALARM_KEY)
    if kept:
        console.say(f"The thresholds are stored in {kept}.")
    elif chosen != alarms.thresholds:
        console.say("Keep the chosen thresholds in the bundle with --store.")


def _columns(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        console.say("  ".join(map(str.ljust, row, widths)).rstrip())
    console.say()


def _warn_of_limit(alarms: "Alarms", chosen: dict[str, float], limit: float) -> None:
    tallies = {label: alarms.sweep[label][value] for label, value in chosen.items()}
    log = logging.getLogger("edgevid")
    if over := [label for label, tally in tallies.items() if tally.per_day > limit]:
        log.warning(
            "No threshold both finds events and keeps to %g false alarms a day for: %s. "
            "Train on the false alarms as background.",
            limit,
            ", ".join(over),
        )
    elif limit and (least := min(t.per_day_at_most for t in tallies.values())) > limit:
        log.warning(
            "It takes at least %.1f hours of recordings to show %g false alarms a day.",
            alarms.hours * least / limit,
            limit,
        )
