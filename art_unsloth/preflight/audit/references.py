"""Rewards that give the tasks' own answers nothing, so that no model can earn them."""

import random
from collections.abc import Iterator, Sequence

from art_unsloth.preflight.audit.terms import Finding
from art_unsloth.preflight.audit.trials import Trial
from art_unsloth.rewards.forms import COMMON, asked_forms
from art_unsloth.rewards.references import reference_answer
from art_unsloth.types import Reward, Task

_TASKS = 24


def unpaid_references(tasks: Sequence[Task], reward: Reward) -> Iterator[Finding]:
    sample = random.Random(0).sample(tasks, min(len(tasks), _TASKS))
    answered = [(task, answer) for task in sample if (answer := reference_answer(task))]
    unpaid = [(task, answer) for task, answer in answered if not _is_paid(task, answer, reward)]
    if 2 * len(unpaid) > len(answered):
        (task, answer), counts = unpaid[0], f"{len(unpaid)} of {len(answered)}"
        cause = f"{reward.name} gives a task's own answer 0, in every form, on {counts} tasks."
        fix = (
            "See with `tasks` whether the right column is read, and with `score` what the reward "
            "makes of it. If a reply should not be the answer itself, set health.audit: false."
        )
        yield Finding("reference_scores_0", (reward.name,), cause, fix, task.label, answer)


def _is_paid(task: Task, answer: str, reward: Reward) -> bool:
    """A reward that goes up to 0 pays if it gives nonsense less."""
    forms = [*asked_forms(task, answer.startswith("{")), *COMMON]
    for some in (forms[:1], forms[1:]):  # the first nearly always settles it
        scored = Trial(task).score(["?", *(form.write("", answer) for form in some)], [reward])
        nonsense, *scores = (rollout.scores.get(reward.name) for rollout in scored)
        if any(score != 0 or (nonsense or 0) < 0 for score in scores):
            return True
    return False


def grading_reward(rewards: Sequence[Reward]) -> Reward | None:
    """`correctness`, or else the heaviest of the user's own, if that costs nothing to ask."""
    own = [r for r in rewards if r.weight > 0 and r.span is None and r.name != "env"]
    found = next((r for r in rewards if r.name == "correctness" and r.weight > 0), None)
    found = found or max(own, key=lambda reward: reward.weight, default=None)
    return found if found and not (found.model or found.is_async) else None
