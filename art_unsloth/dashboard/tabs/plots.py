"""Which metrics are plotted, and with which of their points. static/plots.js draws them."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from art_unsloth.dashboard.metrics import Points

MAX_RUNS = 8  # the style sheet has a colour for each, as the class series-N
_STRETCHES = 200  # a long run is cut into this many, and shows each one's lowest and highest value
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
    "episodes/segments": ("Segments", "per episode; 1 is the cheapest to train"),
    "loss": ("Loss", "near 0 is normal in GRPO"),
}
_NOT_SCORES = ("mean_length", "completions/", "tools/", "runtime", "samples_per", "steps_per")


def charts(
    runs: Mapping[str, Mapping[str, Points]], smoothing: float, span: tuple[float, float]
) -> tuple[list[dict[str, Any]], list[str]]:
    """The charts for the steps within `span`, and the titles of those that no run has logged."""
    evaluations, rewards = {}, {}
    for key in (key for run in runs.values() for key in run):
        section, _, name = key.partition("/")
        if section == "eval" and not name.startswith(_NOT_SCORES):
            evaluations[key] = (f"Evaluation: {name}", "held-out tasks")
        elif section == "rewards" and name.endswith("/mean"):
            rewards[key] = (f"Reward: {name.removesuffix('/mean')}", "before its weight")
    titles = {"reward": ("Reward", "mean total, which should rise")}
    titles |= (evaluations or {"eval/total": ("Evaluation", "")}) | rewards | _HEALTH | _OPTIONAL
    drawn, absent = [], []
    for key, (title, hint) in titles.items():
        curves = {place: run[key] for place, run in enumerate(runs.values()) if key in run}
        if key == "episodes/segments" and all(x.max() == 1 for _, x in curves.values()):
            continue
        if curves:
            # Evaluations are few and each is a mean already, so a trend would only hide the gain.
            lines = _lines(curves, 0 if key.startswith("eval/") else smoothing, span)
            drawn.append({"title": title, "hint": hint, "lines": lines})
        elif key not in _OPTIONAL:
            absent.append(title)
    return drawn, absent


def _lines(
    curves: Mapping[int, Points], smoothing: float, span: tuple[float, float]
) -> list[dict[str, Any]]:
    """Every run shows the same steps, as far as it has them, so that they can be compared."""
    shared = np.unique(np.concatenate([x[_telling(x, y, span)] for x, y in curves.values()]))
    lines = []
    for place, (steps, values) in curves.items():
        found = np.searchsorted(steps, shared).clip(max=len(steps) - 1)
        shown = found[steps[found] == shared]
        line = {"run": place, "steps": steps[shown].tolist(), "values": values[shown].tolist()}
        trend = smoothed(values, shown, smoothing).tolist() if smoothing else None
        lines.append(line | {"trend": trend, "last": float(values[-1])})
    return lines


def _telling(steps: np.ndarray, values: np.ndarray, span: tuple[float, float]) -> np.ndarray:
    """The indices of the points to draw. No value is averaged, so a spike keeps its height."""
    first, end = np.searchsorted(steps, span[0]), np.searchsorted(steps, span[1], "right")
    if (count := int(end - first)) <= 2 * _STRETCHES:
        return np.arange(first, end)
    width = math.ceil(count / _STRETCHES)
    stretches = np.pad(values[first:end], (0, -count % width), "edge").reshape(-1, width)
    starts = first + width * np.arange(len(stretches))
    ends = np.array([first, end - 1])
    return np.concatenate([ends, starts + stretches.argmin(1), starts + stretches.argmax(1)])


def smoothed(values: np.ndarray, at: np.ndarray, weight: float) -> np.ndarray:
    """An exponential moving average at those indices, which does not start from zero."""
    back = np.arange(math.ceil(math.log(1e-3, weight)))  # earlier values weigh next to nothing
    earlier = at[:, None] - back
    weights = weight**back * (earlier >= 0)
    return (values[earlier.clip(0)] * (weights / weights.sum(1, keepdims=True))).sum(1)
