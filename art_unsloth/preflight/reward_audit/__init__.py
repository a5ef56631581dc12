"""The audit tries to cheat the rewards before a model does. It does not load the policy."""

import functools
import random
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from art_unsloth.config import Config
from art_unsloth.envs.live import EnvSpec
from art_unsloth.errors import excerpt
from art_unsloth.preflight.reward_audit.findings import AuditFinding, find_faults
from art_unsloth.preflight.reward_audit.probes import ProbeAnswers, Trial, program_answers, try_task
from art_unsloth.rewards.building import ENV, judge_of
from art_unsloth.rewards.forms import COMMON, asked_forms, forms_for_tags, reference_answer
from art_unsloth.rewards.rule_based import CHARACTERS_A_TOKEN
from art_unsloth.rewards.scoring import mean_of_scored
from art_unsloth.training.evaluation.constant import CommonAnswer, commonest_answer
from art_unsloth.types import Reward, Task

_TASKS = 24
_FEW_TASKS = 6  # if a model scores, or a run is waiting
_QUICK_SECONDS = 3.0
_LEAST_PADDING = 2000
_LOPSIDED = 0.7  # above 0.5, as two equally common labels are not a fault
_OWN_SHAPES = {"pattern", "json_schema"}


@dataclass
class Audit:
    tasks: int = 0
    findings: list[AuditFinding] = field(default_factory=list)
    untested: list[str] = field(default_factory=list)
    scores: dict[str, dict[str, float | None]] = field(default_factory=dict)  # each probe's means
    constant: CommonAnswer | None = None  # an answer that is right for many of the tasks
    sampled: dict[str, float] | None = None  # of real rollouts, if any were played

    @property
    def ok(self) -> bool:
        return not self.findings

    def as_dict(self) -> dict[str, Any]:
        return {"ok": self.ok, **asdict(self)}


def full_audit(
    tasks: Sequence[Task],
    rewards: Sequence[Reward],
    env: EnvSpec,
    config: Config,
    quick: bool = False,
) -> Audit:
    """A `quick` one costs nothing: it skips models, and async functions, which may be paid for."""
    skipped = [reward.name for reward in rewards if quick and (reward.model or reward.is_async)]
    # Match rewards to their settings by position, as a second `format` is called format_2. The
    # names are checked too, because Python objects may have replaced the listed rewards.
    listed = zip(rewards, config.rewards or (), strict=False)
    settings = {r.name: each for r, each in listed if r.name.startswith(each.name or each.use)}
    uses = {r.name: settings[r.name].use if r.name in settings else r.name for r in rewards}
    of_env = {reward.name for reward in env.rewards}
    unplayed = [r.name for r in rewards if uses[r.name] in (ENV, "tool_usage") or r.name in of_env]
    tried = [reward for reward in rewards if reward.name not in (*skipped, *unplayed)]
    trials = _trials(tasks, tried, config, quick, "code" in uses.values())
    if env.is_users:  # these may need the environment, which a written reply does not have
        unplayed += [r.name for r in tried if any(r.name in trial.crashes for trial in trials)]
        tried = [reward for reward in tried if reward.name not in unplayed]
    # No probe calls a tool, is unsafe, or is written to fit a pattern or a schema.
    unreachable = {name for name in uses if env.max_turns > 1 or uses[name] == "safety"}
    unreachable |= {n for n, each in settings.items() if each.options.keys() & _OWN_SHAPES}
    idle = [reward.name for reward in tried if _is_idle_penalty(reward, trials)]
    unreachable |= set(idle)
    is_whole = not env.is_users and not any(r.weight for r in rewards if r.name in skipped)
    is_shown_more = env.is_users or env.max_turns > 1 or config.sft.data or config.model.adapter
    findings = list(find_faults(trials, tried, unreachable, is_whole, not is_shown_more))
    explained = {name for finding in findings for name in finding.rewards}
    grader = grading_reward(tried)
    if grader and grader.name not in explained | (unreachable - {"correctness"}):
        findings += unpaid_references(tasks, grader)
    constant = None if "code" in uses.values() else commonest_answer(tasks)
    if constant and constant.share >= _LOPSIDED:
        findings.append(_lopsided(constant, tasks, rewards))
    return Audit(
        tasks=len(trials),
        findings=findings,
        constant=constant,
        untested=[
            *_untested(trials, tried, unplayed, env),
            *(f"The penalty {name}: no reply here sets it off." for name in idle),
        ],
        scores=_mean_scores(trials, tried),
    )


quick_audit = functools.partial(full_audit, quick=True)


def _lopsided(
    constant: CommonAnswer, tasks: Sequence[Task], rewards: Sequence[Reward]
) -> AuditFinding:
    cause = (
        f"One constant answer, {excerpt(constant.answer)}, is right for {constant.share:.0%} of "
        "the tasks. A model scores that without reading them, and has only learned if it beats it."
    )
    fix = "Add tasks that have other answers, or leave out some that have this one."
    task = next(filter(constant.is_answer_of, tasks))
    names = tuple(reward.name for reward in rewards if reward.weight)
    return AuditFinding("constant_answer", names, cause, fix, task.label, constant.answer)


def _trials(
    tasks: Sequence[Task], rewards: Sequence[Reward], config: Config, quick: bool, is_code: bool
) -> list[Trial]:
    count = _FEW_TASKS if quick or any(reward.model for reward in rewards) else _TASKS
    sample = random.Random(0).sample(list(tasks), min(count, len(tasks)))
    tags: list[Any] = [e.options.get("tags") for e in config.rewards or () if e.use == "format"]
    forms = [form for each in tags for form in forms_for_tags(each)]
    length = max(_LEAST_PADDING, CHARACTERS_A_TOKEN * config.grpo.max_completion_length)
    trials: list[Trial] = []
    began, judge = time.monotonic(), judge_of(rewards)
    for task in sample:
        answers = program_answers(task) if is_code else ProbeAnswers.of(task, sample)
        trials.append(try_task(task, answers, rewards, forms, length))
        is_down = judge and 0 < judge.counts["failures"] == judge.counts["calls"]
        if is_down or (quick and time.monotonic() - began >= _QUICK_SECONDS):
            break
    return trials


def _is_idle_penalty(reward: Reward, trials: list[Trial]) -> bool:
    """A penalty that no probe deserves would look like a reward that never pays."""
    scores = {r.scores.get(reward.name) for trial in trials for r in trial.everything()}
    return (reward.weight < 0 or "penal" in reward.name.lower()) and scores == {0}


def _untested(
    trials: list[Trial], tried: Sequence[Reward], unplayed: list[str], env: EnvSpec
) -> Iterator[str]:
    if env.max_turns > 1:
        yield f"What happens over the turns of {env.name}: only a last reply is tried."
    for name in unplayed:
        yield f"The reward {name}, which needs a played episode."
    if unanswered := sum(not trial.has_answer for trial in trials):
        yield (
            f"Whether right answers come first: {unanswered} of the {len(trials)} tasks have no "
            "answer that can be written out. Read the table, and add --sample."
        )
    if (judge := judge_of(tried)) and (failures := judge.counts["failures"]):
        calls = judge.counts["calls"]
        yield f"What {failures} of {calls} judge calls would have said: {judge.last_failure}"


def _mean_scores(
    trials: list[Trial], rewards: Sequence[Reward]
) -> dict[str, dict[str, float | None]]:
    means = {}
    for probe in dict.fromkeys(probe for trial in trials for probe in trial.probes):
        rollouts = [trial.probes[probe] for trial in trials if probe in trial.probes]
        means[probe] = {
            r.name: mean_of_scored([x.scores[r.name] for x in rollouts]) for r in rewards
        }
        means[probe]["total"] = mean_of_scored([rollout.total for rollout in rollouts])
    return means


def unpaid_references(tasks: Sequence[Task], reward: Reward) -> Iterator[AuditFinding]:
    """Report a reward that gives the tasks' own answers 0, so that no model could earn it."""
    sample = random.Random(0).sample(tasks, min(len(tasks), _TASKS))
    answered = [(task, answer) for task in sample if (answer := reference_answer(task))]
    unpaid = [(task, answer) for task, answer in answered if not _is_paid(task, answer, reward)]
    if 2 * len(unpaid) > len(answered):
        (task, answer), counts = unpaid[0], f"{len(unpaid)} of {len(answered)}"
        cause = f"{reward.name} gives a task's own answer 0, in every form, on {counts} tasks."
        fix = (
            "Run `tasks` to see whether the right column is read, and `score` to see how it is "
            "scored. If a good reply is not the answer itself, set health.audit: false."
        )
        yield AuditFinding("reference_scores_0", (reward.name,), cause, fix, task.label, answer)


def _is_paid(task: Task, answer: str, reward: Reward) -> bool:
    """A score of 0 counts as paid if the reward gives nonsense less than 0."""
    forms = [*asked_forms(task, answer.startswith("{")), *COMMON]
    for some in (forms[:1], forms[1:]):  # the first nearly always settles it
        scored = Trial(task).score(["?", *(form.write("", answer) for form in some)], [reward])
        nonsense, *scores = (rollout.scores.get(reward.name) for rollout in scored)
        if any(score != 0 or (nonsense or 0) < 0 for score in scores):
            return True
    return False


def grading_reward(rewards: Sequence[Reward]) -> Reward | None:
    """`correctness`, or else the user's reward with the most weight, if it is free to call."""
    own = [r for r in rewards if r.weight > 0 and r.span is None and r.name != "env"]
    found = next((r for r in rewards if r.name == "correctness" and r.weight > 0), None)
    found = found or max(own, key=lambda reward: reward.weight, default=None)
    return found if found and not (found.model or found.is_async) else None
