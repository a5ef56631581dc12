"""What two models' attempts at the same tasks show."""

import math
from collections.abc import Sequence
from typing import Any

from art_unsloth.rewards.scoring import DEAD_SPREAD, mean_of_scored
from art_unsloth.runs.step_log import Row
from art_unsloth.training.evaluation import paired, scores_of, verdict
from art_unsloth.training.workload import TOTAL

Attempts = Sequence[Sequence[Row]]  # each has a row for every task


def summarise(
    before: Attempts, after: Attempts, metric: str, pass_score: float | None
) -> dict[str, Any]:
    """A task counts once, with the mean of its attempts: they are not independent of each other.

    Without `pass_score` the metric is a win over the other side, and nothing passes or fails.
    """

    def means(name: str) -> list[tuple[float | None, float | None]]:
        sides = ([*map(mean_of_scored, _by_task(side, name))] for side in (before, after))
        return list(zip(*sides, strict=True))

    def passing(k: int, least: float) -> dict[str, Any]:
        old, new = (
            [pass_at(k, scores, least) for scores in _by_task(side, metric)]
            for side in (before, after)
        )
        return paired(zip(old, new, strict=True), f"pass@{k}")

    samples = len(after)
    rewards = {name: paired(means(name), name) for name in [*after[0][0]["scores"], TOTAL]}
    changes = [
        {
            "prompt": row["prompt"],
            "answer": row["answer"],
            "before": old,
            "after": new,
            "completions": {"before": old_row["completion"], "after": row["completion"]},
        }
        for old_row, row, (old, new) in zip(before[0], after[0], means(metric), strict=True)
        if old is not None and new is not None and abs(new - old) > DEAD_SPREAD
    ]
    changes.sort(key=lambda each: -abs(each["after"] - each["before"]))
    if pass_score is None:
        rewards[metric]["win_rate"] = rewards[metric]["after"]
    ks = sorted({samples, *(2**power for power in range(samples.bit_length()))})
    return {
        "eval": rewards[metric],
        "verdict": verdict(rewards[metric]),
        "samples": samples,
        "rewards": rewards,
        "pass_score": pass_score,
        "pass_at_k": {} if pass_score is None else {str(k): passing(k, pass_score) for k in ks},
        "better": [each for each in changes if each["after"] > each["before"]],
        "worse": [each for each in changes if each["after"] < each["before"]],
    }


def pass_at(k: int, scores: Sequence[float | None], pass_score: float) -> float | None:
    """The chance that k of the scored attempts hold one that passes (Chen et al. 2021)."""
    scored = [score for score in scores if score is not None]
    failed = sum(score < pass_score - DEAD_SPREAD for score in scored)
    return 1 - math.comb(failed, k) / math.comb(len(scored), k) if len(scored) >= k else None


def _by_task(attempts: Attempts, name: str) -> list[tuple[float | None, ...]]:
    return list(zip(*(scores_of(rows, name) for rows in attempts), strict=True))
