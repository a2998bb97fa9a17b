"""Small charts as SVG, which needs no library and goes into a page as it is."""

import bisect
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from html import escape
from typing import NamedTuple

WIDTH, HEIGHT = 440, 320
_LEFT, _RIGHT, _TOP, _BOTTOM = 72, WIDTH - 22, 52, HEIGHT - 46  # of the plot inside a chart
_LETTER = 6.2  # pixels, on average
_COLOURS = ("#1f6fb2", "#d1590f", "#1a8a5a", "#8a4fb0", "#b0305a", "#6b6b6b", "#9a7b00", "#0f8f9f")
Box = tuple[float, float, float, float]  # left, top, right, bottom


class Point(NamedTuple):
    x: float
    y: float
    note: str = ""


@dataclass(frozen=True)
class Series:
    name: str  # for the legend; may be empty
    points: Sequence[Point]
    line: bool = False
    radius: float = 3.5


@dataclass(frozen=True)
class Chart:
    title: str
    x_title: str
    y_title: str
    series: Sequence[Series]
    log_x: bool = False
    y_range: tuple[float, float] | None = None
    y_format: str = "{:.0%}"


def markup(text: object, longest: int | None = None) -> str:
    """Someone's text as XML or HTML text, less its middle if it has over `longest` letters."""
    plain = "".join(c if c.isprintable() else "\ufffd" for c in str(text))
    if longest and len(plain) > longest:
        plain = f"{plain[: longest // 2 - 1]}…{plain[-longest // 2 :]}"
    return escape(plain)


def svg(charts: Sequence[Chart], columns: int = 3) -> str:
    """A grid of charts, as a file's text or part of a page."""
    columns = max(min(columns, len(charts)), 1)
    width, height = columns * WIDTH, max(math.ceil(len(charts) / columns), 1) * HEIGHT
    groups = (
        f'<g transform="translate({index % columns * WIDTH} {index // columns * HEIGHT})">'
        f"{''.join(_elements(chart))}</g>"
        for index, chart in enumerate(charts)
    )
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="11" fill="#222">'
        f'<rect width="{width}" height="{height}" fill="#fff"/>{"".join(groups)}</svg>\n'
    )


def _elements(chart: Chart) -> Iterator[str]:
    points = [point for series in chart.series for point in series.points]
    xs, ys = [point.x for point in points], chart.y_range or [point.y for point in points]
    x_ticks = _decades(xs) if chart.log_x else _ticks([0, *xs])
    y_ticks = _ticks(ys)
    to_x = _scale(x_ticks, _LEFT + 8, _RIGHT, math.log if chart.log_x else float)
    to_y = _scale(y_ticks, _BOTTOM - 8, _TOP + 8, float)

    yield _text(_LEFT, 18, markup(chart.title, 44), 'font-size="13" font-weight="bold"')
    for tick in x_ticks:
        yield f'<path d="M{to_x(tick):.1f} {_TOP}V{_BOTTOM}" stroke="#e6e6e6"/>'
        yield _text(to_x(tick), _BOTTOM + 15, f"{tick:,.10g}", 'text-anchor="middle"')
    for tick in y_ticks:
        yield f'<path d="M{_LEFT} {to_y(tick):.1f}H{_RIGHT}" stroke="#e6e6e6"/>'
        yield _text(_LEFT - 6, to_y(tick) + 4, chart.y_format.format(tick), 'text-anchor="end"')
    yield _text((_LEFT + _RIGHT) / 2, HEIGHT - 12, markup(chart.x_title), 'text-anchor="middle"')
    upright = 'text-anchor="middle" transform="rotate(-90)"'
    yield _text(-(_TOP + _BOTTOM) / 2, 15, markup(chart.y_title), upright)

    legend = float(_LEFT)
    for index, series in enumerate(chart.series):
        colour = _COLOURS[index % len(_COLOURS)]
        places = [(to_x(point.x), to_y(point.y)) for point in series.points]
        if series.line:
            path = " ".join(f"{x:.1f},{y:.1f}" for x, y in places)
            yield f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-opacity=".5"/>'
        if series.name:
            places.append((legend + 5, 34))
            yield _text(legend + 15, 38, markup(series.name, 24))
            legend += 28 + _LETTER * min(len(series.name), 24)
        for x, y in places:
            yield f'<circle cx="{x:.1f}" cy="{y:.1f}" r="{series.radius}" fill="{colour}"/>'
    yield from _notes([Point(to_x(point.x), to_y(point.y), point.note) for point in points])


def _notes(points: Sequence[Point]) -> Iterator[str]:
    """Each note beside its point where there is room, earlier ones first; all as tooltips."""
    taken: list[Box] = [(x - 5, y - 5, x + 5, y + 5) for x, y, _ in points]
    for x, y, note in points:
        if not note:
            continue
        tip = f"<title>{markup(note)}</title>"
        yield f'<circle cx="{x:.1f}" cy="{y:.1f}" r="6" fill-opacity="0">{tip}</circle>'
        width = _LETTER * min(len(note), 32)
        corners = [(x - width / 2, y - 19), (x - width / 2, y + 7)]
        corners += [(left, y - up) for up in (6, 18, -6) for left in (x + 9, x - 9 - width)]
        for left, top in corners:
            box = left - 2, top, left + width + 2, top + 12
            inside = box[0] >= _LEFT and box[2] <= WIDTH and box[3] <= _BOTTOM
            if inside and not any(_meet(box, other) for other in taken):
                taken.append(box)
                yield _text(left + width / 2, top + 10, markup(note, 32), 'text-anchor="middle"')
                break


def _meet(a: Box, b: Box) -> bool:
    return a[0] < b[2] and b[0] < a[2] and a[1] < b[3] and b[1] < a[3]


def _text(x: float, y: float, text: str, attributes: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {attributes}>{text}</text>'


def _ticks(values: Sequence[float]) -> list[float]:
    """Round numbers that span `values`."""
    low, high = min(values, default=0), max(values, default=1)
    high = high if high > low else low + (abs(low) / 10 or 1)
    unit = 10.0 ** math.floor(math.log10((high - low) / 5))
    step = next(unit * k for k in (1, 2, 5, 10) if unit * k * 5.001 >= high - low)
    first, last = math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9)
    return [step * count for count in range(first, last + 1)]


def _decades(values: Sequence[float]) -> list[float]:
    low, high = min(values, default=1), max(values, default=10)
    powers = range(math.floor(math.log10(low)) - 1, math.ceil(math.log10(high)) + 2)
    ticks = [k * 10.0**power for power in powers for k in ((1, 2, 5) if high < 200 * low else (1,))]
    return ticks[bisect.bisect(ticks, low) - 1 : bisect.bisect(ticks, high) + 1]


def _scale(
    ticks: Sequence[float], start: float, end: float, warp: Callable[[float], float]
) -> Callable[[float], float]:
    low, high = warp(ticks[0]), warp(ticks[-1])
    return lambda value: start + (end - start) * (warp(value) - low) / (high - low)
