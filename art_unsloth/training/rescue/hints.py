"""Playing a task that was too hard again, with the start of its solution in the prompt."""

import statistics
from dataclasses import replace

from art_unsloth.rewards.scoring import Groups, is_dead
from art_unsloth.training.job import Job
from art_unsloth.training.rescue.plan import success_scores
from art_unsloth.training.rescue.references import hint_words
from art_unsloth.types import Task

HINT_TOKENS = 128  # that a job leaves free beside its longest prompt
_LEAD_IN = "Hint: a solution starts like this."
_CHANGE = 0.05  # of the hint's share, after each group


def hinted_tasks(job: Job, groups: Groups, share: float) -> list[Task]:
    """Those of the groups in which no attempt earned anything, with that share of their hints."""
    failed = (g[0].task for g in groups if max(success_scores(g, job.metric), default=1) <= 0)
    return [hinted for task in failed if (hinted := _with_hint(job, task, share))]


def _with_hint(job: Job, task: Task, share: float) -> Task | None:
    words, room = hint_words(task), job.episode.context_length - job.episode.max_completion_length
    for count in range(round(share * len(words)), 0, -1):
        text = f"{task.prompt[-1]['content']}\n\n{_LEAD_IN}\n{''.join(words[:count]).rstrip()}"
        prompt = [*task.prompt[:-1], {**task.prompt[-1], "content": text}]
        if len(job.chat.prompt_ids(prompt)) <= room:
            return replace(task, prompt=prompt)
    return None


def faded(share: float, hinted: Groups, metric: str) -> float:
    """Hints shrink while most attempts succeed with them, and grow again while none does."""
    for scores in filter(None, (success_scores(group, metric) for group in hinted)):
        successes = statistics.fmean(score > 0 for score in scores)
        share += _CHANGE * ((successes == 0) - (successes >= 0.5))
    return min(1.0, max(_CHANGE, share))


def hint_metrics(hinted: Groups, share: float) -> dict[str, float]:
    """They are kept apart, so that the step's reward stays that of the model with no help."""
    totals = [rollout.total for group in hinted for rollout in group]
    return {
        "hints/share": share,
        "hints/groups": len(hinted),
        "hints/live_groups": sum(not is_dead(group) for group in hinted),
        **({"hints/reward": statistics.fmean(totals)} if totals else {}),
    }
