"""Which metrics are plotted, and their plots as plain SVG in the page's own colours."""

import math
from collections.abc import Mapping, Sequence

from art_unsloth.dashboard import html

Points = tuple[list[float], list[float]]  # steps and values

MAX_RUNS = 8  # runs.css has a colour for each, as the class series-N
_WIDTH, _HEIGHT = 300, 150
_LEFT, _RIGHT, _TOP, _BOTTOM = 40, 14, 8, 20
_MOST_DOTS = 12
# Each metric's title and a hint on reading it. They follow the rewards and the evaluations.
_HEALTH = {
    "dead_groups": ("Dead groups", "share of groups whose scores are all equal"),
    "kl": ("KL", "distance from the starting model"),
    "entropy": ("Entropy", "near 0, the model stops exploring"),
    "completions/mean_length": ("Length", "tokens per completion"),
    "completions/clipped_ratio": ("Cut off", "share that hit the length limit"),
    "step_time": ("Step time", "seconds"),
    "tokens_per_second": ("Speed", "tokens per second"),
    "memory/peak_gib": ("Memory", "peak GiB"),
}
_OPTIONAL = {
    "tools/errors": ("Failed tool calls", "per episode"),
    "loss": ("Loss", "near 0 is normal in GRPO"),
}
_NOT_SCORES = ("mean_length", "completions/clipped_ratio", "tools/calls", "tools/errors")


def draw_plots(runs: Sequence[Mapping[str, Points]], smoothing: float) -> html.Html:
    if not runs:
        return html.empty("Pick a run above, or start one in the Runs tab.")
    evaluations, rewards = {}, {}
    for key in (key for run in runs for key in run):
        section, _, name = key.partition("/")
        if section == "eval" and name not in _NOT_SCORES:
            evaluations[key] = (f"Evaluation: {name}", "held-out tasks")
        elif section == "rewards" and name.endswith("/mean"):
            rewards[key] = (f"Reward: {name.removesuffix('/mean')}", "before its weight")
    charts = {"reward": ("Reward", "mean total, which should rise")}
    charts |= (evaluations or {"eval/total": ("Evaluation", "")}) | rewards | _HEALTH | _OPTIONAL
    plots, absent = [], []
    for key, (title, hint) in charts.items():
        if lines := {place: run[key] for place, run in enumerate(runs) if key in run}:
            # Evaluations are few and each is a mean already, so smoothing would only hide the gain.
            plots.append(plot(title, hint, lines, 0 if key.startswith("eval/") else smoothing))
        elif key not in _OPTIONAL:
            absent.append(title)
    if not plots:
        return html.empty("There are no steps yet. The plots appear with the first one.")
    note = "Steps run along the bottom. A faint line is the value before smoothing."
    if absent:
        note += f" Not logged so far: {', '.join(absent)}."
    if "KL" in absent:
        note += " KL is measured only when grpo.beta is above 0."
    return html.join(html.div("plots", *plots), html.tag("p", note, classes="muted footnote"))


def smooth(values: Sequence[float], weight: float) -> list[float]:
    """An exponential moving average, corrected so that it does not start from zero."""
    total, mass, smoothed = 0.0, 0.0, []
    for value in values:
        total, mass = weight * total + value, weight * mass + 1
        smoothed.append(total / mass)
    return smoothed


def plot(title: str, hint: str, lines: Mapping[int, Points], smoothing: float) -> html.Html:
    """`lines` has each run's points under its place in the legend."""
    x_ticks = _ticks(0, max(4, *(steps[-1] for steps, _ in lines.values())), whole=True)
    all_values = [value for _, values in lines.values() for value in values]
    y_ticks = _ticks(min(all_values), max(all_values))

    def x(step: float) -> float:
        return round(_LEFT + step / x_ticks[-1] * (_WIDTH - _LEFT - _RIGHT), 1)

    def y(value: float) -> float:
        share = (y_ticks[-1] - value) / (y_ticks[-1] - y_ticks[0])
        return round(_TOP + share * (_HEIGHT - _TOP - _BOTTOM), 1)

    def curve(steps: list[float], values: list[float], classes: str) -> str:
        points = " ".join(f"{x(s)},{y(v)}" for s, v in zip(steps, values, strict=True))
        return f'<polyline class="{classes}" points="{points}"/>'

    svg = f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{html.escape(title)}">'
    for tick in y_ticks:
        svg += f'<line x1="{_LEFT}" x2="{_WIDTH - _RIGHT}" y1="{y(tick)}" y2="{y(tick)}"/>'
        svg += f'<text x="{_LEFT - 5}" y="{y(tick) + 3}" text-anchor="end">{_label(tick)}</text>'
    for tick in x_ticks:
        svg += f'<text x="{x(tick)}" y="{_HEIGHT - 5}" text-anchor="middle">{_label(tick)}</text>'
    latest = []
    for place, (steps, values) in lines.items():
        colour, smoothed = f"series-{place}", smooth(values, smoothing)
        if smoothed != values:
            svg += curve(steps, values, f"raw {colour}")
        svg += curve(steps, smoothed, f"smoothed {colour}")
        points = list(zip(steps, smoothed, strict=True))
        for step, value in points if len(points) <= _MOST_DOTS else points[-1:]:
            svg += f'<circle class="{colour}" cx="{x(step)}" cy="{y(value)}" r="2.5">'
            svg += f"<title>{value:.4g} at step {step:,.0f}</title></circle>"
        latest.append(html.tag("b", f"{round(smoothed[-1], 6):.3g}", classes=colour))
    head = html.div("plot-title", html.tag("h3", title), html.tag("span", *latest))
    picture = html.Html(f"{svg}</svg>")
    return html.tag("figure", head, html.div("plot-hint muted", hint), picture, classes="plot")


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
