"""What a step's rollouts show. The names are TRL's where TRL has one."""

import math
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import get_args

from art_unsloth.rewards.scoring import Group, is_dead, mean_of_scored
from art_unsloth.types import Message, ToolError


def rollout_metrics(groups: Sequence[Group], metric: str = "total") -> dict[str, float]:
    """`metric` names the reward that counts as success."""
    rollouts = [rollout for group in groups for rollout in group]
    mean = statistics.fmean
    metrics = {
        "reward": mean(r.total for r in rollouts),
        # Within groups: the spread across a whole batch would hide the dead ones.
        "reward_std": mean(statistics.stdev(r.total for r in group) for group in groups),
        **dead_group_metrics(groups, metric),
        "completions/mean_length": mean(r.completion_tokens for r in rollouts),
        "completions/max_length": max(r.completion_tokens for r in rollouts),
        "completions/clipped_ratio": mean(r.stop_reason == "token_limit" for r in rollouts),
    }
    metrics |= {
        "episodes/turns": mean(_count(r.completion, "assistant") for r in rollouts),
        "episodes/segments": mean(len(r.segments) for r in rollouts),
        "episodes/turn_limit_ratio": mean(r.stop_reason == "turn_limit" for r in rollouts),
        "episodes/failed": sum(r.failure is not None for r in rollouts),
        "episodes/error_ratio": mean(r.stop_reason == "error" for r in rollouts),
    }
    if any(rollout.tools for rollout in rollouts):
        metrics |= tool_metrics([rollout.completion for rollout in rollouts])
        for kind in get_args(ToolError):
            metrics[f"tools/errors/{kind}"] = mean(r.tool_errors.count(kind) for r in rollouts)
    for source in {rollout.task.source for rollout in rollouts} - {""}:
        own = (rollout.total for rollout in rollouts if rollout.task.source == source)
        metrics[f"sources/{Path(source).name}/reward"] = mean(own)
    for name in dict.fromkeys(name for rollout in rollouts for name in rollout.scores):
        scores = [rollout.scores.get(name) for rollout in rollouts]
        if (average := mean_of_scored(scores)) is not None:
            metrics[f"rewards/{name}/mean"] = average
        metrics[f"rewards/{name}/unscored"] = scores.count(None)
    if sampled := sum(rollout.sampled_tokens for rollout in rollouts):
        # The mean surprise of the sampled tokens estimates it without any logits.
        metrics["entropy"] = -sum(sum(x.logprobs) for r in rollouts for x in r.segments) / sampled
    for name in dict.fromkeys(name for rollout in rollouts for name in rollout.metrics):
        metrics.setdefault(name, mean(r.metrics[name] for r in rollouts if name in r.metrics))
    return metrics


def dead_group_metrics(groups: Sequence[Group], metric: str) -> dict[str, float]:
    """A dead group is too easy if it has the best success in sight, and that is one at all."""

    def successes(group: Group) -> list[float]:
        values = (r.scores.get(metric, r.total) for r in group if not r.error)
        return [value for value in values if value is not None]

    seen = [value for group in groups for value in successes(group)] or [0.0]
    is_any_good = max(seen) > 0 or max(seen) == 0 > min(seen)  # or 0 means no penalty
    dead = [min(successes(group), default=-math.inf) for group in groups if is_dead(group)]
    unscored = sum(all(rollout.error for rollout in group) for group in groups)
    easy = sum(is_any_good and value >= max(seen) - 1e-6 for value in dead)
    return {
        "dead_groups": len(dead) / len(groups),
        "dead_groups/too_hard": (len(dead) - easy - unscored) / len(groups),
        "dead_groups/too_easy": easy / len(groups),
    }


def tool_metrics(completions: Sequence[list[Message]]) -> dict[str, float]:
    """For each rollout. Every call, also one that failed, has one answer."""
    failures = (sum(bool(message.get("error")) for message in each) for each in completions)
    return {
        "tools/calls": statistics.fmean(_count(each, "tool") for each in completions),
        "tools/errors": statistics.fmean(failures),
    }


def _count(messages: list[Message], role: str) -> int:
    return sum(message["role"] == role for message in messages)
