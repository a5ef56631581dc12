"""Line plots as plain SVG: no script, and the page's own colours in light and dark."""

import math

from art_unsloth.dashboard.services.charts import Chart, Line
from art_unsloth.dashboard.ui.text import Html, escape, join, tag

COLOURS = 8  # runs.css has a class for each
_WIDTH, _HEIGHT = 300, 150
_LEFT, _RIGHT, _TOP, _BOTTOM = 40, 14, 8, 20
_MOST_DOTS = 12


def plot(chart: Chart) -> Html:
    steps = [step for line in chart.lines for step in (line.steps[0], line.steps[-1])]
    x_ticks = _ticks(0, max(*steps, 4), whole=True)
    y_ticks = _ticks(
        min(min(line.values) for line in chart.lines), max(max(line.values) for line in chart.lines)
    )

    def x(step: float) -> float:
        return round(_LEFT + step / x_ticks[-1] * (_WIDTH - _LEFT - _RIGHT), 1)

    def y(value: float) -> float:
        share = (y_ticks[-1] - value) / (y_ticks[-1] - y_ticks[0])
        return round(_TOP + share * (_HEIGHT - _TOP - _BOTTOM), 1)

    def curve(line: Line, values: list[float], kind: str) -> str:
        points = " ".join(f"{x(s)},{y(v)}" for s, v in zip(line.steps, values, strict=True))
        return f'<polyline class="{kind} {colour(line.run)}" points="{points}"/>'

    parts = [
        f'<line x1="{_LEFT}" x2="{_WIDTH - _RIGHT}" y1="{y(tick)}" y2="{y(tick)}"/>'
        f'<text x="{_LEFT - 5}" y="{y(tick) + 3}" text-anchor="end">{_label(tick)}</text>'
        for tick in y_ticks
    ]
    parts += [
        f'<text x="{x(tick)}" y="{_HEIGHT - 5}" text-anchor="middle">{_label(tick)}</text>'
        for tick in x_ticks
    ]
    for line in chart.lines:
        if line.smoothed != line.values:
            parts.append(curve(line, line.values, "raw"))
        parts.append(curve(line, line.smoothed, "smoothed"))
        points = list(zip(line.steps, line.smoothed, strict=True))
        parts += [
            f'<circle class="{colour(line.run)}" cx="{x(step)}" cy="{y(value)}" r="2.5">'
            f"<title>{value:.4g} at step {step:,.0f}</title></circle>"
            for step, value in (points if len(points) <= _MOST_DOTS else points[-1:])
        ]
    opening = (
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(chart.title)}">'
    )
    latest = (
        tag("b", f"{round(line.smoothed[-1], 6):.3g}", classes=colour(line.run))
        for line in chart.lines
    )
    return tag(
        "figure",
        tag("div", tag("h3", chart.title), tag("span", *latest), classes="plot-title"),
        tag("div", chart.hint, classes="plot-hint muted"),
        join(Html(opening), *map(Html, parts), Html("</svg>")),
        classes="plot",
    )


def colour(run: int) -> str:
    return f"series-{run % COLOURS}"


def _ticks(low: float, high: float, whole: bool = False) -> list[float]:
    """Round numbers, of which the first and last enclose the range."""
    if high - low <= 1e-6 * max(abs(low), abs(high), 1e-6):  # a flat line
        margin = abs(high) / 10 or 1
        low, high = low - margin * (low != 0), high + margin
    rough = high / 4 - low / 4
    unit = 10 ** math.floor(math.log10(rough))
    multiples = (1, 2, 5, 10) if whole else (1, 2, 2.5, 5, 10)
    gap = next((unit * each for each in multiples if unit * each >= rough), rough)
    return [gap * n for n in range(math.floor(low / gap), math.ceil(high / gap) + 1)]


def _label(value: float) -> str:
    return f"{value / 1000:g}k" if 1000 <= abs(value) < 1e7 else f"{value:.4g}"
