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
from art_unsloth.training.context import fit_context
from art_unsloth.training.workload import NOTHING_GIVEN, Given
from art_unsloth.types import Env, Task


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

    with collecting(problems):
        choice = choose_backend(config.model)
        facts |= {"backend": choice.backend, "backend_reason": choice.reason}
    with collecting(problems, "model.name"):
        architecture = Architecture.load(config.model.name)
        chat = ChatFormat.load(config.model.name)
    if architecture:
        with collecting(problems):
            _check_target_modules(config, architecture)

    with collecting(problems, "data.train"):
        tasks = workload.read_training_tasks(config, given)
    with collecting(problems, "data.eval"):
        evaluation = workload.read_evaluation_tasks(config, given)
    with collecting(problems):
        rewards = workload.choose_rewards(config, tasks and tasks + (evaluation or []), given)
        facts["rewards"] = {reward.name: reward.weight for reward in rewards}
        if tasks and not any(reward.weight for reward in rewards):
            raise InputError("Every weight is 0.", "Give at least one reward a weight.", "rewards")
        if tasks and not any((problem.key or "").startswith("rewards") for problem in found):
            metric = workload.choose_metric(config, rewards)
    if tasks:
        with collecting(problems, "data.train"):
            tasks, evaluation = workload.separate(tasks, evaluation, config, notes)
            if architecture and chat:
                tasks, evaluation, context_length = fit_context(
                    tasks, evaluation, chat, config, architecture, notes
                )
            facts |= {"training_tasks": len(tasks), "evaluation_tasks": len(evaluation)}

    if report.ok:
        assert choice and architecture and chat and tasks and rewards and metric and context_length
        rules = Rules(chat, Env, rewards, 1, config.grpo.max_completion_length)
        report.job = Job(
            config, choice, architecture, rules, tasks, evaluation or [], metric, context_length
        )
    return report


def _check_target_modules(config: Config, architecture: Architecture) -> None:
    layers = architecture.linear_layers()
    if missing := [name for name in config.lora.target_modules if name not in layers]:
        raise InputError(
            f"{config.model.name} has no layer to adapt called {', '.join(map(repr, missing))}.",
            suggest(missing[0], layers),
            "lora.target_modules",
        )
