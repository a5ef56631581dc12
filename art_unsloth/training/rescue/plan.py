"""Judging from a model's first attempts how it can learn a task. `probe` and `train` share this."""

import math
import statistics
from dataclasses import dataclass
from typing import Literal

from art_unsloth.rewards.scoring import DEAD_SPREAD, Groups, is_dead
from art_unsloth.training.job import Job
from art_unsloth.training.rescue.references import ReferenceKind, paid_form, reference_kind
from art_unsloth.types import Rollout

RescuePlan = Literal["grpo", "warm_start", "hints", "longer_cap", "larger_model", "already_solved"]

FIRST_GROUPS = 12
LONGER_CAP = 4  # times the cap that cuts most replies off
_ENOUGH_LIVE = 0.25  # of the groups
_NEARLY_ALL = 0.9
# Below this, imitating a label is many times quicker than guessing it until it is rewarded.
_WORTH_IMITATING = 0.5
# Below this, a few lucky attempts can make a dozen groups look alive, and the run's then are not.
_RARELY_RIGHT = 0.1


@dataclass(frozen=True)
class Diagnosis:
    pass_rate: float  # the mean score of the sampled attempts
    live_groups: float  # the share whose attempts differ in score, and so teach something
    cut_off: float  # the share of attempts that ran into grpo.max_completion_length
    plan: RescuePlan
    advice: str  # the plan and its reason, in words


def own_references(job: Job) -> ReferenceKind | None:
    """A written reply does not show how to use a tool or an environment."""
    is_plain = not (job.env.is_users or job.env.tools)
    return reference_kind(job.tasks) if is_plain else None


def diagnose(job: Job, groups: Groups, can_warm_start: bool = True) -> Diagnosis:
    rollouts = [rollout for group in groups for rollout in group]
    scores = [found for group in groups if (found := success_scores(group, job.metric))]
    every = [score for group in scores for score in group] or [0.0]
    pass_rate = statistics.fmean(every)
    cut_off = statistics.fmean(rollout.stop_reason == "token_limit" for rollout in rollouts)
    # A side reward keeps a group alive without teaching the task, so this goes by the main one.
    mixed = sum(max(group) - min(group) > DEAD_SPREAD for group in scores) / len(groups)
    full_marks = 0 if max(every) == 0 > min(every) else max(1, *every)  # 0 may mean no penalty
    solved_groups = [
        group
        for group in groups
        if min(success_scores(group, job.metric), default=-math.inf) >= full_marks - DEAD_SPREAD
    ]
    solved = len(solved_groups) / len(groups)

    kind = own_references(job)
    is_short = kind in ("labels", "fields")
    # A model that gives every task the commonest label has solved none of them.
    if kind in ("labels", "answers") and len({str(g[0].task.answer) for g in solved_groups}) < 2:
        solved = 0
    is_too_hard = mixed < _ENOUGH_LIVE and solved < (_NEARLY_ALL if is_short else 0.5)
    is_rare = kind == "worked solutions" and 0 <= pass_rate < _RARELY_RIGHT * full_marks
    wants_examples = is_too_hard or is_rare or (is_short and pass_rate < _WORTH_IMITATING)
    if wants_examples and kind and not paid_form(job.tasks, job.rewards, job.metric):
        kind = None
    only_hints = job.config.grpo.rescue == "hints"
    can_warm_start = can_warm_start and not only_hints
    can_hint = kind == "worked solutions" and (job.is_rescued or not job.sft_data)

    plan: RescuePlan = "grpo"
    advice = "GRPO can learn this as it is, as the model's attempts at a task differ in score."
    if not scores:
        error = next((rollout.error for rollout in rollouts if rollout.error), None)
        advice = f"No attempt got a score, so nothing can be said yet. {error or ''}".strip()
    elif solved >= _NEARLY_ALL:
        plan = "already_solved"
        advice = "The model already solves nearly all of these tasks. Give it harder ones."
    elif wants_examples and can_warm_start and (kind or job.config.sft.teacher):
        plan, source = "warm_start", f"the tasks' own {kind}" if kind else "the teacher's episodes"
        advice = f"GRPO alone would learn little, so the model should first imitate {source}."
    elif is_too_hard and can_hint and (cut_off < 0.5 or only_hints):
        plan = "hints"
        advice = "The model is rarely right by itself, so it needs the solutions' starts as hints."
    elif is_too_hard and cut_off >= 0.5:
        plan, cap = "longer_cap", job.config.grpo.max_completion_length
        advice = (
            f"{cut_off:.0%} of the replies are cut off before they end. Raise "
            f"grpo.max_completion_length from {cap} to {LONGER_CAP * cap}, or ask for shorter "
            "replies."
        )
    elif is_too_hard:
        plan = "larger_model"
        advice = (
            "The model never gets some tasks right, so GRPO cannot learn them. Take a larger "
            "model, add a column of worked solutions, or name a stronger model in sft.teacher."
        )
    elif mixed < _ENOUGH_LIVE:
        advice = "GRPO can learn this, but slowly, as the model already solves most of the tasks."
    live = statistics.fmean(not is_dead(group) for group in groups)
    return Diagnosis(pass_rate, live, cut_off, plan, advice)


def success_scores(group: list[Rollout], metric: str) -> list[float]:
    scores = (r.scores.get(metric, r.total) for r in group if not r.error)
    return [score for score in scores if score is not None]
