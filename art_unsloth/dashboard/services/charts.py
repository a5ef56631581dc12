"""Which metrics are plotted, and their smoothing."""

from collections.abc import Sequence
from dataclasses import dataclass

from art_unsloth.dashboard.services.following import Follower

MAX_POINTS = 300  # about a plot's width in pixels


@dataclass(frozen=True)
class Line:
    run: int  # its place among the followers
    steps: list[float]
    values: list[float]
    smoothed: list[float]


@dataclass(frozen=True)
class Chart:
    title: str
    hint: str  # how to read it
    lines: list[Line]


# Key, title and hint, in the order shown, after the rewards and the evaluations.
_HEALTH = (
    ("dead_groups", "Dead groups", "share that teaches nothing"),
    ("kl", "KL", "distance from the start"),
    ("entropy", "Entropy", "near 0, it stops exploring"),
    ("completions/mean_length", "Length", "tokens a completion"),
    ("completions/clipped_ratio", "Cut off", "share that hit the cap"),
    ("step_time", "Step time", "seconds"),
    ("tokens_per_second", "Speed", "tokens a second"),
    ("memory/peak_gib", "Memory", "peak GiB"),
)
_EXTRA = (
    ("tools/errors", "Failed tool calls", "an episode"),
    ("loss", "Loss", "near 0 is normal in GRPO"),
)
_NOT_SCORES = (
    *("eval/step", "eval/mean_length", "eval/completions/clipped_ratio"),
    *("eval/tools/calls", "eval/tools/errors"),
)


def make_charts(followers: Sequence[Follower], smoothing: float) -> tuple[list[Chart], list[str]]:
    """The charts that have points, and the titles of the usual ones that have none."""
    keys = list(dict.fromkeys(key for follower in followers for key in follower.keys()))  # noqa: SIM118
    evaluations = [
        (key, f"Evaluation: {key.removeprefix('eval/')}", "held-out tasks")
        for key in keys
        if key.startswith("eval/") and key not in _NOT_SCORES
    ] or [("eval/total", "Evaluation", "")]
    terms = [
        (key, f"Reward: {key.removeprefix('rewards/').removesuffix('/mean')}", "before its weight")
        for key in keys
        if key.startswith("rewards/") and key.endswith("/mean")
    ]
    usual = [("reward", "Reward", "mean total; it should rise"), *evaluations, *terms, *_HEALTH]
    charts = [
        Chart(title, hint, lines)
        for key, title, hint in (*usual, *_EXTRA)
        # Evaluations are few and each is a mean already, so smoothing would only hide the gain.
        if (lines := _lines(followers, key, 0 if key.startswith("eval/") else smoothing))
    ]
    drawn = {chart.title for chart in charts}
    return charts, [title for _, title, _ in usual if title not in drawn]


def smooth(values: Sequence[float], weight: float) -> list[float]:
    """An exponential moving average, corrected so that it does not start from zero."""
    total, mass, smoothed = 0.0, 0.0, []
    for value in values:
        total, mass = weight * total + value, weight * mass + 1
        smoothed.append(total / mass)
    return smoothed


def _lines(followers: Sequence[Follower], key: str, smoothing: float) -> list[Line]:
    series = (follower.series(key, MAX_POINTS) for follower in followers)
    return [
        Line(run, steps, values, smooth(values, smoothing))
        for run, (steps, values) in enumerate(series)
        if steps
    ]
