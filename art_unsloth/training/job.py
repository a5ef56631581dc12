"""A run that has passed its check, and the report of that check."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from art_unsloth.backends.architecture import Architecture
from art_unsloth.backends.choice import Choice
from art_unsloth.backends.start_adapter import StartAdapter
from art_unsloth.config import Config
from art_unsloth.data.split import Split
from art_unsloth.errors import InputError, Problem
from art_unsloth.memory_plan.plan import Plan
from art_unsloth.rollout.episodes import Rules
from art_unsloth.runs.folder import RunFolder
from art_unsloth.runs.step_log import read_rows
from art_unsloth.training.context import opening_ids
from art_unsloth.training.regression_sets import RegressionSet
from art_unsloth.training.transcripts import Lessons
from art_unsloth.training.verdict import with_spans
from art_unsloth.types import Decoding, Kind, Sampling, Task


@dataclass(frozen=True)
class Job:
    kind: Kind
    config: Config
    choice: Choice
    architecture: Architecture
    rules: Rules
    tasks: list[Task]
    eval_tasks: list[Task]
    metric: str
    context_length: int  # for the model: the longest episode or transcript, evaluated ones too
    decoding: Decoding
    split: Split
    start: StartAdapter | None = None
    lessons: Lessons | None = None
    plan: Plan | None = None
    also: Sequence[RegressionSet] = ()
    processes: int = 1

    @property
    def steps(self) -> int:
        if self.kind == "sft" and self.lessons:
            return self.lessons.steps
        return self.config.grpo.max_steps

    @property
    def is_evaluated(self) -> bool:
        return bool(self.eval_tasks or (self.lessons and self.lessons.held_out))

    @property
    def has_win_rate(self) -> bool:
        """Whether the metric only says which of two rollouts is the better."""
        return any(reward.relative and reward.name == self.metric for reward in self.rules.rewards)

    @property
    def warms_up(self) -> bool:
        return self.kind == "grpo" and self.lessons is not None

    @property
    def trained_tasks(self) -> list[Task]:
        return self.tasks if self.kind == "grpo" else []

    def knowing_spans(self, folder: RunFolder) -> "Job":
        """With what the run's rollouts show of its rewards, which a verdict needs."""
        rewards = with_spans(self.rules.rewards, read_rows(folder.rollouts))
        return replace(self, rules=replace(self.rules, rewards=rewards))

    def sampling(self, temperature: float | None = None) -> Sampling:
        grpo = self.config.grpo
        return Sampling(
            grpo.temperature if temperature is None else temperature, grpo.top_p, grpo.top_k
        )

    def probe_prompt(self) -> list[int]:
        """A real prompt, for trying the sampler on."""
        if self.lessons and not self.tasks:
            return self.lessons.training[0].prompt_ids
        return opening_ids(self.tasks[0], self.rules.chat, self.rules.env)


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
