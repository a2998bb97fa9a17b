"""An evaluation as one HTML page, which has no script and fetches nothing.

It holds frames of the footage, in the film strips. Every name goes through `markup`.
"""

import base64
import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from edgevid.analysis import summary
from edgevid.analysis.chart import markup, svg
from edgevid.analysis.evaluation import Evaluation, Outcome
from edgevid.analysis.recordings import Alarms
from edgevid.analysis.strips import film_strip, small, timed_frames
from edgevid.datasets import Clip
from edgevid.errors import VideoError
from edgevid.files import PathLike, atomic
from edgevid.progress import track
from edgevid.video.sampling import segment_centres

log = logging.getLogger(__name__)
MAX_STRIPS = 20  # of each kind of mistake
_PAIRS = 15
_COUNTED = 30  # classes, up to which a cell has room for its count
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #222; background: #fff; max-width: 1120px;
       margin: 2em auto; padding: 0 1em; overflow-wrap: anywhere }
h2 { margin-top: 1.8em } p, figcaption small { color: #555 }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .25em .8em; text-align: left; border-bottom: 1px solid #e4e4e4 }
th { position: sticky; top: 0; background: #f3f4f6; white-space: nowrap }
td:not(:first-child, :last-child) { white-space: nowrap }
.rows { max-height: 32em; overflow: auto; width: fit-content; max-width: 100%; margin: 1em 0 }
figure { margin: 1.2em 0 } img, svg { max-width: 100%; height: auto; display: block }
#large:checked ~ div { overflow: auto; max-height: 90vh }
#large:checked ~ div svg { max-width: none }
"""
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def write_report(
    path: PathLike,
    clips: Evaluation | None = None,
    alarms: Alarms | None = None,
    *,
    title: str = "Evaluation",
    chosen: Mapping[str, float] | None = None,
) -> None:
    """Write what `evaluate` or `evaluate_recordings` found, or both."""
    with atomic(Path(path)) as scratch:
        body = [
            *(_alarms(alarms, chosen or alarms.choose()) if alarms else ()),
            *(_clips(clips) if clips else ()),
        ]
        scratch.write_text(
            f'<!doctype html><html lang="en"><meta charset="utf-8">'
            f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
            '<meta name="viewport" content="width=device-width, initial-scale=1">'
            f"<title>{markup(title)}</title><style>{_STYLE}</style><h1>{markup(title)}</h1>\n"
            + "\n".join(body),
            encoding="utf-8",
        )


def write_plot(path: PathLike, alarms: Alarms, chosen: Mapping[str, float] | None = None) -> None:
    """Draw each label's recall against its false alarms, as SVG."""
    with atomic(Path(path)) as scratch:
        charts = summary.trade_offs(alarms, chosen or alarms.choose())
        scratch.write_text(svg(charts), encoding="utf-8")


def _clips(result: Evaluation) -> Iterator[str]:
    yield "<h2>Accuracy on clips</h2>"
    yield _table(summary.overall_table(result))
    yield _table(summary.class_table(result))

    outcomes = [outcome for outcome in result.outcomes if outcome.truth]
    cells = Counter((o.truth[0] if o.wrong else o.label, o.label) for o in outcomes)
    used = {label for cell in cells for label in cell}
    labels = [label for label in result.labels if label in used]
    yield "<h2>Confusion matrix</h2><p>A row is the true label, and a column the model's.</p><div>"
    if len(labels) > _COUNTED:
        yield '<input type="checkbox" id="large"> <label for="large">Full size</label>'
    yield f"<div>{''.join(_matrix(labels, cells))}</div></div>"
    pairs = [[*cell, str(count)] for cell, count in cells.most_common() if cell[0] != cell[1]]
    if len(labels) > _COUNTED and pairs:
        yield _table([["label", "taken for", "clips"], *pairs[:_PAIRS]])

    wrong = sorted((o for o in outcomes if o.wrong), key=lambda o: -o.confidence)
    yield from _strips("Worst mistakes", [(o.clip, _mistaken(o)) for o in wrong])


def _mistaken(outcome: Outcome) -> str:
    truth = markup(", ".join(outcome.truth))
    return f"<b>{truth}</b> taken for <b>{markup(outcome.label)}</b>, {outcome.confidence:.0%}"


def _alarms(alarms: Alarms, chosen: Mapping[str, float]) -> Iterator[str]:
    yield f"<h2>Alerts</h2><p>{summary.watched(alarms)}. {summary.ALARM_KEY}</p>"
    yield _table(summary.alarm_table(alarms, alarms.thresholds))
    if chosen != alarms.thresholds:
        yield f"<p>{summary.CHOSEN}</p>"
        yield _table(summary.alarm_table(alarms, chosen))
    yield svg(summary.trade_offs(alarms, chosen))
    false = sorted((m for m in alarms.mistakes if m.confidence), key=lambda m: -(m.confidence or 0))
    missed = [mistake for mistake in alarms.mistakes if mistake.confidence is None]
    yield from _strips(
        "False alarms", [(m.clip, f"<b>{markup(m.label)}</b>, {m.confidence:.0%}") for m in false]
    )
    yield from _strips("Missed events", [(m.clip, f"<b>{markup(m.label)}</b>") for m in missed])


def _table(rows: summary.Rows) -> str:
    lines = (
        f"<tr>{''.join(f'<{tag}>{markup(cell)}</{tag}>' for cell in row)}</tr>"
        for tag, row in zip(["th"] + ["td"] * len(rows), rows, strict=False)
    )
    return f'<div class="rows"><table>{"".join(lines)}</table></div>'


def _matrix(labels: Sequence[str], cells: Counter[tuple[str, str]]) -> Iterable[str]:
    """Only the cells that have clips are drawn, so the page grows with those."""
    side, place = 30 if len(labels) <= _COUNTED else 13, {x: i for i, x in enumerate(labels)}
    margin = 12 + 7 * min(max(map(len, labels)), 40)
    full, totals = margin + side * len(labels), Counter[str]()
    for (truth, _), count in cells.items():
        totals[truth] += count
    yield (
        f'<svg id="matrix" width="{full}" height="{full}" viewBox="0 0 {full} {full}" '
        f'font-size="12"><path d="M{margin} {margin}H{full}V{full}H{margin}z" fill="#f3f4f6"/>'
    )
    for label, index in place.items():
        middle, name = margin + side * (index + 0.5) + 4, markup(label, 40)
        yield f'<text x="{margin - 6}" y="{middle}" text-anchor="end">{name}</text>'
        yield f'<text x="{6 - margin}" y="{middle}" transform="rotate(-90)">{name}</text>'
    for (truth, label), count in cells.items():
        x, y = margin + side * place[label], margin + side * place[truth]
        depth = 0.06 + 0.94 * (count / totals[truth]) ** 0.6
        yield (
            f"<g><title>{markup(truth)} → {markup(label)}: {count} of {totals[truth]}</title>"
            f'<rect x="{x}" y="{y}" width="{side}" height="{side}" opacity="{depth:.2f}" '
            f'fill="{"#1f6fb2" if truth == label else "#c2410c"}"/>'
        )
        if len(labels) <= _COUNTED:
            ink = "#fff" if depth > 0.65 else "#000"
            yield f'<text x="{x + 15}" y="{y + 19}" text-anchor="middle" fill="{ink}">{count}'
            yield "</text>"
        yield "</g>"
    yield "</svg>"


def _strips(title: str, mistakes: Sequence[tuple[Clip, str]]) -> Iterator[str]:
    from edgevid.video.draw import jpeg

    shown = mistakes[:MAX_STRIPS]
    yield f"<h2>{title}</h2>"
    yield f"<p>Showing {len(shown)} of {len(mistakes)}.</p>" if shown else "<p>None.</p>"
    for clip, words in track(shown, "Drawing mistakes", len(shown)):
        where = f"{clip.path.parent.name}/{clip.path.name}"
        where += " from {:g} to {:g} s".format(*clip.span) if clip.span else ""
        yield f"<figure><figcaption>{words} <small>{markup(where)}</small></figcaption>"
        try:
            times, images, _ = timed_frames(clip, segment_centres(8), lambda p: small(p, 96))
        except VideoError as error:
            log.warning("Not drawn: %s", error)
        else:
            data = base64.b64encode(jpeg(film_strip(images, [f"{t:.2f} s" for t in times])))
            yield f'<img alt="Eight frames" src="data:image/jpeg;base64,{data.decode()}">'
        yield "</figure>"
