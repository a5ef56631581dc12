"""Everything that can be settled before any weights load: a Job, or all that stands in its way."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from art_unsloth.backends.architecture import Architecture
from art_unsloth.backends.choice import Choice, choose_backend
from art_unsloth.config import Config
from art_unsloth.errors import InputError, Problem, collecting, suggest
from art_unsloth.rollout.chat import ChatFormat
from art_unsloth.rollout.episodes import Rules
from art_unsloth.training import workload
from art_unsloth.training.context import context_limit, fit_context
from art_unsloth.training.workload import NOTHING_GIVEN, Given
from art_unsloth.types import Env, Reward, Task


@dataclass(frozen=True)
class Job:
    config: Config
    choice: Choice
    architecture: Architecture
    rules: Rules
    tasks: list[Task]
    eval_tasks: list[Task]
    metric: str
    context_length: int


@dataclass
class Report:
    problems: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    facts: dict[str, Any] = field(default_factory=dict)
    job: Job | None = None

    @property
    def ok(self) -> bool:
        return not self.problems

    def as_dict(self) -> dict[str, Any]:
        problems = [asdict(problem) for problem in self.problems]
        return {"ok": self.ok, "problems": problems, "notes": self.notes, **self.facts}

    def require_job(self) -> Job:
        if self.job is None:
            raise InputError.of(self.problems)
        return self.job


def check_job(
    config: Config, given: Given = NOTHING_GIVEN, found: Sequence[Problem] = ()
) -> Report:
    """Each part is checked if what it depends on could be. `found` are the settings' problems."""
    report = Report(list(found), facts={"model": config.model.name})
    problems, notes, facts = report.problems, report.notes, report.facts
    choice = architecture = chat = tasks = evaluation = rewards = metric = context_length = None
    at_fault = {problem.key or "" for problem in found}  # these hold defaults, not what was meant

    with collecting(problems):
        choice = choose_backend(config.model)
        facts |= {"backend": choice.backend, "backend_reason": choice.reason}
    if at_fault & {"model", "model.name"}:
        del facts["model"]
    else:
        with collecting(problems, "model.name"):
            architecture = Architecture.load(config.model.name)
            chat = ChatFormat.load(config.model.name)
    if architecture:
        with collecting(problems):
            _check_target_modules(config, architecture)
        with collecting(problems):
            context_limit(config, architecture)

    if not at_fault & {"data", "data.train"}:
        with collecting(problems, "data.train"):
            tasks = workload.read_training_tasks(config, given)
    with collecting(problems, "data.eval"):
        evaluation = workload.read_evaluation_tasks(config, given)
        if tasks and evaluation:
            workload.require_like_tasks(config, given, evaluation)
    with collecting(problems):
        rewards = workload.choose_rewards(config, tasks and tasks + (evaluation or []), given)
        facts["rewards"] = {reward.name: reward.weight for reward in rewards}
    if rewards and not any(key.startswith("rewards") for key in at_fault):
        if not any(reward.weight for reward in rewards):
            problems.append(Problem("Every weight is 0.", "Give one reward a weight.", "rewards"))
        with collecting(problems):
            metric = workload.choose_metric(config, rewards)

    if tasks:
        with collecting(problems, "data.train"):
            tasks, evaluation = workload.separate(tasks, evaluation, config, notes)
            if rewards:
                _check_side("training", tasks, rewards, config, given, report)
                _check_side("evaluation", evaluation, rewards, config, given, report)
            if architecture and chat:
                tasks, evaluation, context_length = fit_context(
                    tasks, evaluation, chat, config, architecture, notes
                )
            facts |= {"training_tasks": len(tasks), "evaluation_tasks": len(evaluation)}
    problems[:] = dict.fromkeys(problems)  # two parts may meet the same fault

    if report.ok:
        assert choice and architecture and chat and tasks and rewards and metric and context_length
        rules = Rules(chat, Env, rewards, 1, config.grpo.max_completion_length)
        report.job = Job(
            config, choice, architecture, rules, tasks, evaluation or [], metric, context_length
        )
    return report


def _check_side(
    side: str,
    tasks: list[Task],
    rewards: list[Reward],
    config: Config,
    given: Given,
    report: Report,
) -> None:
    """A column that only the other side has would fail, or score nothing, once the model is in."""
    try:
        workload.choose_rewards(config, tasks or None, given)
    except InputError as error:
        report.problems += [
            Problem(f"In the {side} tasks: {p.cause}", p.fix, p.key) for p in error.problems
        ]
        return
    unanswered = sum(task.answer is None for task in tasks)
    if unanswered and any(reward.name == "correctness" for reward in rewards):
        report.notes.append(f"{unanswered} of {len(tasks)} {side} tasks have no answer.")


def _check_target_modules(config: Config, architecture: Architecture) -> None:
    layers = architecture.linear_layers()
    if missing := [name for name in config.lora.target_modules if name not in layers]:
        raise InputError(
            f"{config.model.name} has no layer to adapt called {', '.join(map(repr, missing))}.",
            suggest(missing[0], layers),
            "lora.target_modules",
        )
