"""What a step's rollouts show. The names are TRL's where TRL has one."""

import statistics
from collections.abc import Sequence

from art_unsloth.rewards.scoring import Group, is_dead, mean_of_scored


def rollout_metrics(groups: Sequence[Group]) -> dict[str, float]:
    rollouts = [rollout for group in groups for rollout in group]
    mean = statistics.fmean
    metrics = {
        "reward": mean(r.total for r in rollouts),
        # Within groups: the spread across a whole batch would hide the dead ones.
        "reward_std": mean(statistics.stdev(r.total for r in group) for group in groups),
        "dead_groups": mean(is_dead(group) for group in groups),
        "completions/mean_length": mean(len(r.completion_ids) for r in rollouts),
        "completions/max_length": max(len(r.completion_ids) for r in rollouts),
        "completions/clipped_ratio": mean(r.stop_reason == "token_limit" for r in rollouts),
    }
    for name in rollouts[0].scores:
        scores = [rollout.scores[name] for rollout in rollouts]
        if (average := mean_of_scored(scores)) is not None:
            metrics[f"rewards/{name}/mean"] = average
        metrics[f"rewards/{name}/unscored"] = scores.count(None)
    if sampled := sum(sum(rollout.loss_mask) for rollout in rollouts):
        # The mean surprise of the sampled tokens estimates it without any logits.
        metrics["entropy"] = -sum(sum(rollout.logprobs) for rollout in rollouts) / sampled
    for name in dict.fromkeys(name for rollout in rollouts for name in rollout.metrics):
        metrics.setdefault(name, mean(r.metrics[name] for r in rollouts if name in r.metrics))
    return metrics
