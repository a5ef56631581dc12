"""What two models' attempts at the same tasks show."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from art_unsloth.errors import InputError, suggest
from art_unsloth.rewards.builtin.correctness import GIVEN_LABEL
from art_unsloth.rewards.scoring import DEAD_SPREAD
from art_unsloth.runs.step_log import Row
from art_unsloth.training.evaluation.verdict import (
    Comparison,
    compare,
    compare_by,
    mean_pair,
    paired,
    pairs_by_task,
    parts,
    score_names,
    verdict,
)
from art_unsloth.training.job import Job
from art_unsloth.types import Columns, Task, name_key

Rows = Sequence[Row]  # of every attempt at every task, in the same order for both models
_CONFUSIONS = 10


def summarise(job: Job, before: Rows, after: Rows, constant: Rows) -> dict[str, Any]:
    metric, rewards = job.metric, job.rewards
    gains = {
        name: compare(before, after, name, rewards, constant if name == metric else ())
        for name in score_names(after)
    }
    if job.has_win_rate:
        gains[metric]["win_rate"] = gains[metric]["after"]
    firsts = {row["task"]: (old, row) for old, row in reversed([*zip(before, after, strict=True)])}
    changes = []
    for task, pairs in pairs_by_task(before, after, metric, rewards).items():
        (old, new), (old_row, row) = mean_pair(pairs), firsts[task]
        if old is not None and new is not None and abs(new - old) > DEAD_SPREAD:
            replies = {"before": old_row["completion"], "after": row["completion"]}
            scores = {"before": old, "after": new, "completions": replies}
            changes.append({"prompt": row["prompt"], "answer": row["answer"], **scores})
    changes.sort(key=lambda each: -abs(each["after"] - each["before"]))
    return {
        "eval": gains[metric],
        "verdict": verdict(gains[metric]),
        "rewards": gains,
        **parts(before, after, metric, rewards),
        **(_classes(job, before, after) if any(task.labels for task in job.eval_tasks) else {}),
        "better": [each for each in changes if each["after"] > each["before"]],
        "worse": [each for each in changes if each["after"] < each["before"]],
    }


def _classes(job: Job, before: Rows, after: Rows) -> dict[str, Any]:
    """The result for each label, and what each model took it for."""

    def confused(rows: Rows) -> Counter[tuple[str, str | None]]:
        wrong = (row for row in rows if row["scores"].get("correctness") == 0)
        return Counter((str(row["answer"]), row["reasons"].get(GIVEN_LABEL)) for row in wrong)

    earlier = confused(before)
    confusions = [
        {"answer": answer, "given": given, "before": earlier[answer, given], "after": count}
        for (answer, given), count in confused(after).most_common(_CONFUSIONS)
    ]
    return {"classes": by_column(job, before, after, "answer"), "confusions": confusions}


def require_column(tasks: Sequence[Task], column: str) -> None:
    names = dict.fromkeys(str(name) for task in tasks for name in task.info)
    if name_key(column) != "answer" and not any(column in task.info for task in tasks):
        raise InputError(
            f"The tasks have no column {column!r}.", suggest(column, [*names, "answer"]), "--by"
        )


def by_column(job: Job, before: Rows, after: Rows, column: str) -> dict[str, Comparison]:
    """The comparison for each value of the column, the commonest first."""

    def value_of(row: Row) -> str:
        is_answer = name_key(column) == "answer"
        value = row["answer"] if is_answer else Columns(row["info"]).get(column)
        return "" if value is None else str(value).strip()

    return compare_by(value_of, before, after, job.metric, job.rewards)


def pass_at_k(
    job: Job, before: Rows, after: Rows, samples: int, pass_score: float
) -> dict[str, Comparison]:
    by_task = pairs_by_task(before, after, job.metric, job.rewards).values()
    sides = [([old for old, _ in pairs], [new for _, new in pairs]) for pairs in by_task]
    return {
        str(k): paired(
            ((pass_at(k, old, pass_score), pass_at(k, new, pass_score)) for old, new in sides),
            f"pass@{k}",
        )
        for k in sorted({samples, *(2**power for power in range(samples.bit_length()))})
    }


def pass_at(k: int, scores: Sequence[float | None], pass_score: float) -> float | None:
    """The chance that k of the scored attempts hold one that passes (Chen et al. 2021)."""
    scored = [score for score in scores if score is not None]
    failed = sum(score < pass_score - DEAD_SPREAD for score in scored)
    return 1 - math.comb(failed, k) / math.comb(len(scored), k) if len(scored) >= k else None
