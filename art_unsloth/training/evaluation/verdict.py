"""Comparing two evaluations task by task, and saying in words what that shows."""

import math
import statistics
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from art_unsloth.errors import excerpt
from art_unsloth.rewards.rule_based import FIELD
from art_unsloth.rewards.scoring import mean_of_scored
from art_unsloth.runs.files import Row
from art_unsloth.training.job.context import Decoding
from art_unsloth.types import TOTAL, Reward

Comparison = dict[str, Any]  # as summary.json holds it
Pair = tuple[float | None, float | None]

FEWEST_TASKS = 6  # five wins in a row still happen by chance once in 32 times
# A task in twenty may lose more than all the others gain. So many tasks nearly always show one.
_TASKS_THAT_SHOW_THE_SPAN = 64
_NEGLIGIBLE = 0.01  # of a score of 1, or of a larger one
_Z = 1.96


def compare(
    before: Sequence[Row],
    after: Sequence[Row],
    metric: str,
    rewards: Sequence[Reward] = (),
    constant: Sequence[Row] = (),
) -> Comparison:
    """Row by row, the same tasks. `constant` are those of a model that always says the same."""
    shares = [(abs(r.weight) if metric == TOTAL else r.name == metric, r.span) for r in rewards]
    least_span = sum(share * (span or 1) for share, span in shares) or 1
    by_task = pairs_by_task(before, after, metric, rewards)
    comparison = paired(map(mean_pair, by_task.values()), metric, least_span)
    scores = {score for pairs in by_task.values() for pair in pairs for score in pair}
    is_open_ended = any(share and span is None for share, span in shares) and scores - {0, 1, None}
    if is_open_ended and comparison["n"] < _TASKS_THAT_SHOW_THE_SPAN:
        comparison |= {"interval": None, "tasks_needed": _TASKS_THAT_SHOW_THE_SPAN}
    unfinished = {row["task"] for row in before if row.get("needed_room")}
    if unfinished and _moved(comparison) > 0:
        fair = ((task, mean_pair(pairs)) for task, pairs in by_task.items())
        ties = ((new, new) if task in unfinished else (old, new) for task, (old, new) in fair)
        comparison["rests_on_cut_off"] = _moved(paired(ties, metric, least_span)) <= 0
    if after and "decoding" in after[0]:
        sides = {"before": before, "after": after}
        cut_off = {s: statistics.fmean(row["cut_off"] for row in sides[s]) for s in sides}
        comparison |= {"decoding": after[0]["decoding"], "cut_off": cut_off}
    if constant and (beside := compare(constant, after, metric, rewards))["n"]:
        reply = constant[0]["completion"][0]["content"] if constant[0]["completion"] else ""
        comparison["constant"] = {
            "reply": reply,
            "score": beside["before"],
            "interval": beside["interval"],
        }
    return comparison


def score_names(rows: Sequence[Row]) -> list[str]:
    return [*dict.fromkeys(name for row in rows for name in row["scores"]), TOTAL]


def compare_by(
    value_of: Callable[[Row], str],
    before: Sequence[Row],
    after: Sequence[Row],
    metric: str,
    rewards: Sequence[Reward],
) -> dict[str, Comparison]:
    """The comparison for each value, the commonest first."""
    groups: dict[str, list[tuple[Row, Row]]] = {}
    for pair in zip(before, after, strict=True):
        groups.setdefault(value_of(pair[1]), []).append(pair)
    return {
        value: compare([old for old, _ in own], [new for _, new in own], metric, rewards)
        for value, own in sorted(groups.items(), key=lambda item: (-len(item[1]), item[0]))
    }


def parts(
    before: Sequence[Row], after: Sequence[Row], metric: str, rewards: Sequence[Reward]
) -> dict[str, Any]:
    """The comparison for each source of tasks, field and reward, where there are several."""
    sources = compare_by(lambda row: row.get("source", ""), before, after, metric, rewards)
    names = [name for name in score_names(after) if name.startswith(FIELD)]
    fields = {name.removeprefix(FIELD): compare(before, after, name, rewards) for name in names}
    found = {"sources": sources if len(sources) > 1 else {}, "fields": fields}
    if metric == TOTAL and len(rewards) > 1:  # or a gain in format would pass for one in skill
        found["rewards"] = {x.name: compare(before, after, x.name, rewards) for x in rewards}
    return {key: comparisons for key, comparisons in found.items() if comparisons}


def with_spans(rewards: Sequence[Reward], rollouts: Iterable[Row]) -> list[Reward]:
    """A run's rollouts show how far a user's own reward goes, if they cover enough tasks."""
    extremes, groups = {r.name: (0.0, 0.0) for r in rewards if r.span is None}, set()
    for row in rollouts if extremes else ():
        groups.add((row["step"], row["group"]))
        for name, (low, high) in extremes.items():
            score = row["scores"].get(name) or 0
            extremes[name] = min(low, score), max(high, score)
    if 2 * len(groups) < _TASKS_THAT_SHOW_THE_SPAN:  # a group has two scores or more
        return list(rewards)
    spans = {name: high - low for name, (low, high) in extremes.items()}
    return [replace(reward, span=spans.get(reward.name, reward.span)) for reward in rewards]


def pairs_by_task(
    before: Sequence[Row], after: Sequence[Row], metric: str, rewards: Sequence[Reward]
) -> dict[Hashable, list[Pair]]:
    """Copies of a task and further attempts at it are not independent, so they count as one."""
    pairs = [
        (_score(old, metric), _score(new, metric)) for old, new in zip(before, after, strict=True)
    ]
    if metric == TOTAL:
        pairs = list(_complete_totals(before, after, pairs, rewards))
    by_task: dict[Hashable, list[Pair]] = {}
    for place, (row, pair) in enumerate(zip(after, pairs, strict=True)):
        by_task.setdefault(row.get("task", place), []).append(pair)
    return by_task


def _score(row: Row, metric: str) -> float | None:
    return None if "error" in row else row[TOTAL] if metric == TOTAL else row["scores"].get(metric)


def _complete_totals(
    before: Sequence[Row], after: Sequence[Row], pairs: list[Pair], rewards: Sequence[Reward]
) -> Iterable[Pair]:
    """A total that lacks a reward is unscored, unless that reward does not apply to the task.

    It is taken not to apply if it asks no model, and has never failed on just one side.
    """

    def lacking(row: Row) -> set[str]:
        return {name for name in weighted if "error" not in row and row["scores"][name] is None}

    weighted = {reward.name for reward in rewards if reward.weight}
    gaps = [(lacking(old), lacking(new)) for old, new in zip(before, after, strict=True)]
    fallible = {reward.name for reward in rewards if reward.model}.union(*(a ^ b for a, b in gaps))
    for sides, totals in zip(gaps, pairs, strict=True):
        old, new = (
            None if gap and (gap & fallible or gap == weighted) else total
            for gap, total in zip(sides, totals, strict=True)
        )
        yield old, new


def mean_pair(pairs: Sequence[Pair]) -> Pair:
    """Over those that were scored on both sides, if any were."""
    both = [pair for pair in pairs if None not in pair]
    return (
        (mean_of_scored([old for old, _ in both]), mean_of_scored([new for _, new in both]))
        if both
        else next((pair for pair in pairs if pair != (None, None)), (None, None))
    )


def paired(scores: Iterable[Pair], metric: str, least_span: float = 1.0) -> Comparison:
    """One pair for each task. Only those that were scored on both sides count."""
    scores = list(scores)
    pairs = [(old, new) for old, new in scores if old is not None and new is not None]
    one_sided = sum((old is None) != (new is None) for old, new in scores)
    # What is left after most have dropped out may be only the easy tasks, or the short replies.
    can_tell = len(pairs) >= max(2, one_sided)
    return {
        "metric": metric,
        "n": len(pairs),
        "unscored": len(scores) - len(pairs),
        "before": mean_of_scored([old for old, _ in pairs]),
        "after": mean_of_scored([new for _, new in pairs]),
        "interval": gain_interval(pairs, least_span) if can_tell else None,
    }


def direction(comparison: Comparison) -> int:
    """1 for better and -1 for worse, beyond noise; else 0."""
    moved = _moved(comparison)
    is_doubtful = comparison.get("rests_on_cut_off") or _falls_short_of_constant(comparison)
    return 0 if moved > 0 and is_doubtful else moved


def _moved(comparison: Comparison) -> int:
    if comparison["interval"] is None or comparison["n"] < FEWEST_TASKS:
        return 0
    low, high = comparison["interval"]
    return (low > 0) - (high < 0)


def _falls_short_of_constant(comparison: Comparison) -> bool:
    constant = comparison.get("constant")
    if not constant or constant["score"] <= comparison["before"]:
        return False
    return not constant["interval"] or constant["interval"][0] <= 0


def verdict(comparison: Comparison) -> str:
    if comparison["interval"] is None or comparison["n"] < FEWEST_TASKS:
        if comparison.get("unscored"):
            return "Too few tasks were scored on both sides to tell."
        if needed := comparison.get("tasks_needed"):
            return f"That is too few tasks to tell. A score with no known limits needs {needed}."
        return "That is too few tasks to tell."
    if not (moved := _moved(comparison)):
        return "The difference is within noise."
    if comparison.get("rests_on_cut_off"):
        return (
            "There is no verdict, as the gain rests on replies that the untrained model could not "
            "finish. Run `eval` with a higher eval.max_completion_length, or with your real limit."
        )
    if not direction(comparison):
        return "That is no real gain, as the model does not clearly beat one constant answer."
    gain, size = comparison["after"] - comparison["before"], max(1, abs(comparison["before"]))
    if abs(gain) < _NEGLIGIBLE * size:
        return "The difference is real, but too small to matter."
    return "The model got better." if moved > 0 else "The model got worse."


def figures(comparison: Comparison) -> tuple[str, str, str, str]:
    """Before, after, the gain and its interval, with enough digits to show the gain."""
    before, after, interval = (comparison[key] for key in ("before", "after", "interval"))
    shown = [abs(x) for x in (after - before, *(interval or ())) if abs(x) > 1e-9]
    digits = max([3, *(-math.floor(math.log10(x)) for x in shown)])
    span = f"{interval[0]:+.{digits}f} to {interval[1]:+.{digits}f}" if interval else ""
    return f"{before:.{digits}f}", f"{after:.{digits}f}", f"{after - before:+.{digits}f}", span


def describe_gain(comparison: Comparison | None, tasks: str = "held-out tasks") -> str:
    if comparison and comparison.get("unscored") and not comparison["n"]:
        return f"None of the {tasks} was scored on both sides, so there is no verdict."
    if not comparison or not comparison["n"]:
        return "Nothing was evaluated, so it is not known whether training helped."
    before, after, gain, span = figures(comparison)
    metric, count = comparison["metric"], comparison["n"]
    line = f"{metric} on {count} {tasks}: {before} -> {after} ({gain}"
    if "win_rate" in comparison:
        line = (
            f"By {metric}, the adapter wins {comparison['after']:.0%} of {count} {tasks} "
            f"against its start ({gain} over a tie"
        )
    return f"{line}{f', 95% interval {span}' if span else ''}). {verdict(comparison)}"


def describe_conditions(comparison: Comparison | None) -> list[str]:
    """What a reader needs beside the gain, a sentence each."""
    lines, comparison = [], comparison or {}
    if decoding := comparison.get("decoding"):
        cut_off = comparison["cut_off"]
        advice = " A higher eval.max_completion_length shows whether those would have finished."
        lines.append(
            f"Both models answered {Decoding(**decoding)}. Of their replies, "
            f"{cut_off['before']:.0%} were cut off before and {cut_off['after']:.0%} after."
            + advice
            * (max(cut_off.values()) >= 0.1)
        )
    if (unscored := comparison.get("unscored")) and comparison["n"]:
        lines.append(f"{unscored} more tasks went unscored on one side or both, and do not count.")
    if constant := comparison.get("constant"):
        reply = excerpt(constant["reply"]) if "reply" in constant else "the commonest answer"
        lines.append(
            f"One constant answer, always replying {reply}, scores {constant['score']:.3f}."
        )
    return lines


def describe_retention(retention: Comparison) -> str:
    return (
        f"The model got worse at other things. It answered {retention['before']:.0%} of "
        f"{retention['n']} general questions before training, and {retention['after']:.0%} after. "
        "If that matters to you, train with a lower learning rate or a higher grpo.beta."
    )


def gain_interval(pairs: Sequence[tuple[float, float]], least_span: float = 1.0) -> list[float]:
    """The 95% interval of a mean gain, which also allows for what a few tasks did not show.

    Student's t trusts the spread that it sees, so rare successes or rare large losses fool it.
    This is Gaffke's bound (Gaffke 2005; Learned-Miller and Thomas 2019): the tasks, and one made-up
    task that went as badly as possible, get random weights that add up to 1. The lower end is the
    2.5% quantile of their weighted mean, and the upper end is its mirror image. No task is taken to
    gain or lose more than the span of the scores, counted from 0.
    """
    scores = [0.0, *(score for pair in pairs for score in pair)]
    span = max(max(scores) - min(scores), least_span)
    gains = [(new - old) / span for old, new in pairs]
    return [span * _lower_end(gains), -span * _lower_end([-gain for gain in gains])]


def _lower_end(gains: list[float]) -> float:
    """Gains are between -1 and 1. The quantile comes from three moments, by Wilson and Hilferty."""
    padded = [*gains, -1.0]
    count, mean = len(padded), statistics.fmean(padded)
    second, third = (statistics.fmean((x - mean) ** power for x in padded) for power in (2, 3))
    deviation = math.sqrt(second / (count + 1))
    if deviation < 1e-12:
        return -1.0
    skew = 2 * third / ((count + 1) * (count + 2)) / deviation**3
    shift = -_Z / 6 - skew / 36
    quantile = 2 * shift * (3 + 3 * skew * shift + (skew * shift) ** 2)
    return max(-1.0, min(mean + deviation * quantile, statistics.fmean(gains)))
