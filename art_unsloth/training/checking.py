"""Everything that can be settled before any weights load: a Job, or all that stands in its way."""

from collections.abc import Sequence

from art_unsloth.backends.architecture import Architecture
from art_unsloth.backends.choice import Choice, choose_backend
from art_unsloth.backends.start_adapter import StartAdapter
from art_unsloth.config import Config
from art_unsloth.envs.live import EnvSpec
from art_unsloth.errors import InputError, Problem, collecting, suggest
from art_unsloth.rollout.chat import ChatFormat
from art_unsloth.rollout.episodes import Rules
from art_unsloth.training import transcripts, workload
from art_unsloth.training.context import context_limit, fit_context, opening_of
from art_unsloth.training.job import Job, Kind, Report
from art_unsloth.training.workload import NOTHING_GIVEN, Given
from art_unsloth.types import Reward, Task


def check_job(
    config: Config,
    given: Given = NOTHING_GIVEN,
    found: Sequence[Problem] = (),
    kind: Kind = "grpo",
) -> Report:
    """`found` are the problems that the settings themselves had."""
    return _Check(config.model_copy(deep=True), given, found).run(kind)


class _Check:
    """Each part is checked if what it depends on could be, and is None or empty if it failed."""

    def __init__(self, config: Config, given: Given, found: Sequence[Problem]) -> None:
        self.config, self.given = config, given
        self.report = Report(list(found))
        self.problems, self.notes = self.report.problems, self.report.notes
        self.facts = self.report.facts
        self.at_fault = {p.key or "" for p in found}  # these hold defaults, not what was meant
        self.choice: Choice | None = None
        self.architecture: Architecture | None = None
        self.chat: ChatFormat | None = None
        self.start: StartAdapter | None = None
        self.env: EnvSpec | None = None
        self.lessons: transcripts.Lessons | None = None
        self.tasks: list[Task] = []
        self.evaluation: list[Task] | None = None
        self.rewards: list[Reward] = []
        self.metric, self.context_length = "logprob", 0

    def run(self, kind: Kind) -> Report:
        config, given = self.config, self.given
        self.check_model()
        with collecting(self.problems):
            self.env = workload.choose_env(config, given)
        has_tasks = kind == "grpo" or not transcripts.brings_no_tasks(config, given)
        if has_tasks:
            self.check_tasks()
            self.check_rewards()
            self.check_sides()
        if kind == "sft" or config.sft.data or given.transcripts is not None:
            with collecting(self.problems, "sft.data" if has_tasks else "data.train"):
                self.check_transcripts(has_tasks)
        self.problems[:] = dict.fromkeys(self.problems)  # two parts may meet the same fault
        if self.report.ok:
            self.report.job = self.job(kind)
        return self.report

    def job(self, kind: Kind) -> Job:
        assert self.choice and self.architecture and self.chat and self.env
        completion = self.config.grpo.max_completion_length
        longest = max(self.context_length, self.lessons.context_length if self.lessons else 0)
        return Job(
            kind,
            self.config,
            self.choice,
            self.architecture,
            Rules(self.chat, self.env, self.rewards, completion, self.context_length),
            self.tasks,
            self.evaluation or [],
            self.metric,
            longest,
            self.start,
            self.lessons,
        )

    def check_model(self) -> None:
        config = self.config
        with collecting(self.problems):
            self.choice = choose_backend(config.model)
            self.facts |= {"backend": self.choice.backend, "backend_reason": self.choice.reason}
        if config.model.adapter:
            with collecting(self.problems):
                self.adopt(StartAdapter.load(config.model.adapter, config.lora))
        if not self.at_fault & {"model", "model.name"}:
            self.facts["model"] = config.model.name
            with collecting(self.problems, "model.name"):
                self.architecture = Architecture.load(config.model.name)
                self.chat = ChatFormat.load(config.model.name)
        if self.architecture:
            if self.architecture.lacks_weights:
                self.notes.append(f"{config.model.name} holds no weights, which `train` needs.")
            with collecting(self.problems):
                _check_target_modules(config, self.architecture)
            with collecting(self.problems):
                context_limit(config, self.architecture)

    def adopt(self, start: StartAdapter) -> None:
        self.start, asked = start, self.config.lora.model_dump()
        for key, value in start.lora.model_dump().items():
            if value != asked[key]:
                self.notes.append(f"lora.{key} is {value}, as model.adapter has it.")
        if start.base_model not in (None, self.config.model.name):
            self.notes.append(f"model.adapter was trained on {start.base_model}.")
        self.config.lora = start.lora

    def check_tasks(self) -> None:
        config, given = self.config, self.given
        if not self.at_fault & {"data", "data.train"}:
            with collecting(self.problems, "data.train"):
                self.tasks = workload.read_training_tasks(config, given)
        with collecting(self.problems, "data.eval"):
            self.evaluation = workload.read_evaluation_tasks(config, given)
            if self.tasks and self.evaluation:
                workload.require_like_tasks(config, given, self.evaluation)
        if self.env and self.env.tools and self.env.max_turns == 1:
            self.notes.append("With env.max_turns at 1, the model never sees a tool's result.")

    def check_rewards(self) -> None:
        config = self.config
        everything = self.tasks + (self.evaluation or []) if self.tasks and self.env else None
        with collecting(self.problems):
            self.rewards = workload.choose_rewards(config, everything, self.given, self.env)
            self.facts["rewards"] = {reward.name: reward.weight for reward in self.rewards}
        if self.rewards and self.env and not any(k.startswith("rewards") for k in self.at_fault):
            if not any(reward.weight for reward in self.rewards):
                fix = "Give one reward a weight."
                self.problems.append(Problem("Every weight is 0.", fix, "rewards"))
            with collecting(self.problems):
                self.metric = workload.choose_metric(config, self.rewards)

    def check_sides(self) -> None:
        if not (self.tasks and self.env):
            return
        config, notes = self.config, self.notes
        with collecting(self.problems, "data.train"):
            key = workload.task_key(self.tasks, self.env)
            tasks, held = workload.separate(self.tasks, self.evaluation, key, config, notes)
            if self.rewards:
                self.check_side("training", tasks)
                self.check_side("evaluation", held)
            if self.architecture and self.chat:
                tasks, held, self.context_length = fit_context(
                    tasks, held, self.chat, self.env, config, self.architecture, notes
                )
            self.tasks, self.evaluation = tasks, held
            self.facts |= {"training_tasks": len(tasks), "evaluation_tasks": len(held)}

    def check_side(self, side: str, tasks: list[Task]) -> None:
        """A column that only the other side has would fail once the model is loaded."""
        try:
            workload.choose_rewards(self.config, tasks or None, self.given, self.env)
        except InputError as error:
            self.problems += [
                Problem(f"In the {side} tasks: {p.cause}", p.fix, p.key) for p in error.problems
            ]
            return
        unanswered = sum(task.answer is None for task in tasks)
        if unanswered and any(reward.name == "correctness" for reward in self.rewards):
            self.notes.append(f"{unanswered} of {len(tasks)} {side} tasks have no answer.")

    def check_transcripts(self, has_tasks: bool) -> None:
        config = self.config
        conversations = transcripts.read_conversations(config, self.given)
        if self.architecture and self.chat and self.env:
            self.lessons = transcripts.prepare_lessons(
                conversations,
                transcripts.evaluation_prompts(self.evaluation or [], self.tasks, self.env)
                if has_tasks
                else None,
                self.chat,
                opening_of(self.tasks[0] if self.tasks else conversations[0].task, self.env)[1],
                config,
                config.model.max_seq_length or self.architecture.context_length,
                self.notes,
            )
            self.facts |= {
                "transcripts": len(self.lessons.training),
                "sft_steps": self.lessons.steps,
            }


def _check_target_modules(config: Config, architecture: Architecture) -> None:
    layers = architecture.linear_layers()
    if missing := [name for name in config.lora.target_modules if name not in layers]:
        raise InputError(
            f"{config.model.name} has no layer to adapt called {', '.join(map(repr, missing))}.",
            suggest(missing[0], layers),
            "lora.target_modules",
        )
