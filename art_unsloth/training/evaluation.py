"""Scores on held-out tasks, and the paired gain between two evaluations."""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from art_unsloth.memory_plan.estimates import evaluated_at_once
from art_unsloth.rewards.scoring import add_up, mean_of_scored, score_groups
from art_unsloth.rollout.episodes import play
from art_unsloth.runs.folder import rollout_row
from art_unsloth.runs.step_log import Row
from art_unsloth.training.job import Job
from art_unsloth.training.metrics import tool_metrics
from art_unsloth.training.workload import TOTAL
from art_unsloth.types import Reward, Rollout, Sampler, derive_seed

T = TypeVar("T")

# Student's t for a two-sided 95% interval, at 1 to 10 degrees of freedom.
_T_95 = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228)


def evaluate(
    job: Job, sampler: Sampler, baseline: Sequence[Row] | None = None, attempt: int = 0
) -> list[Row]:
    """A row for each task. Every call draws the same random numbers for a task and `attempt`.

    A relative reward scores a win over `baseline`, the rows of the run's first evaluation.
    """
    grpo, sampling = job.config.grpo, job.sampling(job.config.eval.temperature)
    rules = replace(job.rules, rewards=[each for each in job.rules.rewards if not each.relative])
    rollouts: list[Rollout] = []
    # vLLM and Unsloth's own sampler queue what they have no room for.
    queues = job.choice.backend == "unsloth" or grpo.uses_server
    size = max(1, len(job.eval_tasks)) if queues else evaluated_at_once(rules.context_length)
    for start in range(0, len(job.eval_tasks), size):
        tasks, seed = (
            job.eval_tasks[start : start + size],
            derive_seed(grpo.seed + attempt * 2**32, "eval", start),
        )
        with sampler.session():
            rollouts += [rollout for (rollout,) in play(tasks, 1, rules, sampler, sampling, seed)]
    for reward in job.rules.rewards:
        if reward.relative:
            _score_wins(reward, rollouts, baseline)
    for rollout in rollouts:
        add_up([rollout], job.rules.rewards)
    return [rollout_row(rollout) for rollout in rollouts]


def _score_wins(reward: Reward, rollouts: list[Rollout], baseline: Sequence[Row] | None) -> None:
    """1 for a win, 0 for a loss and a half for a tie, which the baseline has with itself."""
    for rollout in rollouts:
        rollout.scores[reward.name] = 0.5
    if baseline is None:
        return
    pairs = [(_as_played(row, new), new) for new, row in zip(rollouts, baseline, strict=True)]
    score_groups(pairs, [reward])
    for old, new in pairs:
        theirs, ours = old.scores[reward.name], new.scores[reward.name]
        won = None if theirs is None or ours is None else ((ours > theirs) + (ours >= theirs)) / 2
        new.scores[reward.name] = won


def _as_played(row: Row, like: Rollout) -> Rollout:
    messages, opening = row["prompt"] + row["completion"], len(row["prompt"])
    return Rollout(
        task=like.task, messages=messages, opening_length=opening, error=row.get("error")
    )


def choosing_half(items: Sequence[T]) -> Sequence[T]:
    """Of the evaluation tasks or their rows: those that pick the best checkpoint."""
    return items[::2]


def measuring_half(items: Sequence[T]) -> Sequence[T]:
    return items[1::2]


def evaluation_metrics(rows: Sequence[Row]) -> dict[str, float]:
    means = {name: mean_of_scored(scores_of(rows, name)) for name in [*rows[0]["scores"], TOTAL]}
    means["mean_length"] = statistics.fmean(row["tokens"] for row in rows)
    if any("tools" in row for row in rows):
        means |= tool_metrics([row["completion"] for row in rows])
    return {f"eval/{name}": mean for name, mean in means.items() if mean is not None}


def compare(before: Sequence[Row], after: Sequence[Row], metric: str) -> dict[str, Any]:
    """Over the tasks that were scored both times."""
    both = zip(scores_of(before, metric), scores_of(after, metric), strict=True)
    return paired(both, metric)


def paired(scores: Iterable[tuple[float | None, float | None]], metric: str) -> dict[str, Any]:
    pairs = [(old, new) for old, new in scores if old is not None and new is not None]
    return {
        "metric": metric,
        "n": len(pairs),
        "before": mean_of_scored([old for old, _ in pairs]),
        "after": mean_of_scored([new for _, new in pairs]),
        "interval": paired_interval(pairs),
    }


def direction(comparison: dict[str, Any]) -> int:
    """1 for better and -1 for worse, beyond noise; else 0."""
    low, high = comparison["interval"] or (0, 0)
    return (low > 0) - (high < 0)


def verdict(comparison: dict[str, Any]) -> str:
    if comparison["interval"] is None:
        return "That is too few tasks to tell."
    words = ("The difference is within noise.", "The model got better.", "The model got worse.")
    return words[direction(comparison)]


def paired_interval(pairs: Sequence[tuple[float, float]]) -> list[float] | None:
    """The 95% interval of the mean gain; None where there is too little to tell."""
    gains = [new - old for old, new in pairs]
    values = {value for pair in pairs for value in pair}
    has_ties = len({round(gain, 9) for gain in gains}) < len(gains)
    if pairs and (values <= {0, 1} or has_ties):
        return _stepped_interval(gains, span=max(max(values) - min(values), 1.0))
    if len(gains) < 2:
        return None
    degrees = len(gains) - 1
    t = _T_95[degrees - 1] if degrees <= len(_T_95) else 1.96 + 2.372 / degrees + 3.1 / degrees**2
    mean, margin = statistics.fmean(gains), t * statistics.stdev(gains) / math.sqrt(len(gains))
    return [mean - margin, mean + margin]


def _stepped_interval(gains: list[float], span: float) -> list[float]:
    """For scores that come in steps, where a few equal gains would look certain.

    One made-up win and one loss are added. For pass or fail this is Bonett and Price's interval.
    `span` bounds a gain, and sizes the made-up ones if no score changed.
    """
    gain, step = statistics.fmean(gains), max(map(abs, gains)) or span
    padded = [*gains, step, -step]
    centre = statistics.fmean(padded)
    margin = 1.96 * statistics.pstdev(padded) / math.sqrt(len(padded))
    return [min(gain, max(-span, centre - margin)), max(gain, min(span, centre + margin))]


def scores_of(rows: Sequence[Row], name: str) -> list[float | None]:
    return [None if "error" in row else row["scores"].get(name, row[TOTAL]) for row in rows]
