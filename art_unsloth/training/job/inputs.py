"""Reading all that the settings name, short of the model's weights, and making a Job of it."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from art_unsloth.backends.choice import Choice, choose_backend
from art_unsloth.backends.launch import Launch
from art_unsloth.backends.model_info import Architecture, StartAdapter
from art_unsloth.config import Config
from art_unsloth.config.training_schema import BY_EPOCHS
from art_unsloth.data.layout import shared_system_prompt, with_system_prompt
from art_unsloth.envs.agents import CommandAgent
from art_unsloth.envs.live import EnvSpec
from art_unsloth.errors import InputError, Problem, UnreachableError, collecting
from art_unsloth.model_files import find_model_file, hub_commit
from art_unsloth.rollout.chat import ChatFormat
from art_unsloth.rollout.episodes import EpisodeConfig
from art_unsloth.training.job import Job, transcripts, workload
from art_unsloth.training.job.context import (
    RETENTION_CONTEXT,
    choose_decoding,
    estimated_prompt_tokens,
    evaluation_length,
    fit_context,
    opening_of,
)
from art_unsloth.training.job.instructions import asked_like, with_instruction
from art_unsloth.training.job.regression_sets import RegressionSet, read_regression_set
from art_unsloth.training.job.workload import PythonObjects
from art_unsloth.types import Kind, Reward, Task


@dataclass
class Inputs:
    """Each part is read if those that it depends on could be, so that all faults show at once.

    A part that could not be read stays None or empty, and adds to `problems`.
    """

    kind: Kind
    config: Config
    objects: PythonObjects
    problems: list[Problem]
    notes: list[str]
    is_for_another_machine: bool = False  # which may reach what this one cannot
    was_4bit: bool = False  # the run that is resumed

    choice: Choice | None = None
    start: StartAdapter | None = None
    architecture: Architecture | None = None
    chat: ChatFormat | None = None
    env: EnvSpec | None = None
    all_tasks: list[Task] = field(default_factory=list)  # before any was held out or left out
    tasks: list[Task] = field(default_factory=list)
    eval_tasks: list[Task] = field(default_factory=list)
    rewards: list[Reward] = field(default_factory=list)
    metric: str = "logprob"
    sft_data: transcripts.SftData | None = None
    also: list[RegressionSet] = field(default_factory=list)
    withheld: list[str] = field(default_factory=list)  # the columns that env.command is not shown
    prompt_tokens: int = 0  # of the longest opening
    mean_prompt_tokens: int = 0
    transcript_tokens: int = 0

    def __post_init__(self) -> None:
        # These settings hold their defaults, and not what the user meant.
        self.invalid = {problem.key or "" for problem in self.problems}
        self.split = self.objects.split(self.config)

    @contextmanager
    def reading(self, key: str | None = None) -> Iterator[None]:
        with collecting(self.problems, key):
            try:
                yield
            except UnreachableError as error:
                if not self.is_for_another_machine:
                    raise
                self.notes.append(error.problems[0].cause)

    def read_backend_and_adapter(self) -> None:
        config = self.config
        if not self.is_for_another_machine:
            with self.reading():
                self.choice = choose_backend(config)
        if config.model.adapter:
            with self.reading():
                self._adopt(StartAdapter.load(config.model.adapter, config.lora))

    def _adopt(self, start: StartAdapter) -> None:
        self.start, model, asked = start, self.config.model, self.config.lora.model_dump()
        for key, value in start.lora.model_dump().items():
            if value != asked[key]:
                self.notes.append(f"lora.{key} is {value}, as model.adapter has it.")
        if start.base_model not in (None, model.name):
            self.notes.append(f"model.adapter was trained on {start.base_model}.")
        else:
            model.revision = model.revision or start.base_revision
        self.config.lora = start.lora
        if model.load_in_4bit == "auto" and start.is_4bit is not None:
            model.load_in_4bit = start.is_4bit

    def read_model(self) -> None:
        model = self.config.model
        with self.reading("model.name"):
            model.revision = hub_commit(model.source)  # so that every file comes from one upload
            self.architecture = Architecture.load(model.source)
            is_wanted = not self.is_for_another_machine
            if is_wanted or find_model_file(model.source, "tokenizer_config.json"):
                self.chat = ChatFormat.of(model)
        is_unsloths = self.choice.backend == "unsloth" if self.choice else model.backend != "torch"
        if is_unsloths and self.architecture and self.architecture.needs_portable_backend:
            with self.reading("model.backend"):
                self._avoid_unsloth(self.architecture.family)

    def _avoid_unsloth(self, family: str) -> None:
        model = self.config.model
        if model.backend == "unsloth":
            raise InputError(f"The unsloth backend does not train {family}.", "Set it to auto.")
        model.backend = "torch"
        self.notes.append(f"{family} trains on the slower torch backend, without Unsloth and vLLM.")
        if self.choice:
            self.choice = replace(choose_backend(self.config), reason=f"the model is {family}")

    def read_env(self) -> None:
        with self.reading():
            self.env = workload.choose_env(self.config, self.objects)

    def read_data(self) -> None:
        """Without the model's files, no lengths are measured."""
        config, objects = self.config, self.objects
        self.split = objects.split(config, self.start.seen() if self.start else ())
        has_tasks = self.kind != "sft" or not transcripts.brings_no_tasks(config, objects)
        if has_tasks:
            evaluation = self._read_tasks()
            self._read_rewards(evaluation)
            with self.reading("data.train"):
                self._hold_out(evaluation)
        is_by_epochs = config.grpo.max_steps == BY_EPOCHS
        config.grpo.count_steps(len(self.tasks) / Launch.current().processes)
        if is_by_epochs and self.tasks and not self.problems:
            self._read_rewards(evaluation)  # TRL's reward functions are told the number of steps
        if self.kind == "sft" or config.sft.data or objects.transcripts is not None:
            with self.reading("sft.data" if has_tasks else "data.train"):
                self._read_transcripts(has_tasks)
        for index, source in enumerate(config.eval.also if self.env and not self.problems else ()):
            with self.reading(f"eval.also.{index}"):
                self._read_also(source)

    def _read_tasks(self) -> list[Task] | None:
        """Returns the evaluation tasks, or None if they have to be held out."""
        config, objects = self.config, self.objects
        if objects.only_evaluated:
            self.tasks = objects.only_evaluated
        elif not self.invalid & {"data", "data.train"}:
            with self.reading("data.train"):
                self.tasks = self.all_tasks = workload.read_training_tasks(config, objects)
        evaluation = objects.only_evaluated
        with self.reading("data.eval"):
            evaluation = evaluation or workload.read_evaluation_tasks(config, objects)
            if evaluation and objects.split_version > 1 and not objects.only_evaluated:
                is_graded = workload.is_graded(config, objects)
                evaluation = asked_like(self.tasks, evaluation, config.data, is_graded)
            if self.tasks and evaluation:
                workload.require_like_tasks(config, objects, evaluation)
        return evaluation

    def _read_rewards(self, evaluation: list[Task] | None) -> None:
        everything = self.tasks + (evaluation or []) if self.tasks and self.env else None
        with self.reading():
            self.rewards = workload.choose_rewards(self.config, everything, self.objects, self.env)
            if self.rewards and self.env and not any(k.startswith("rewards") for k in self.invalid):
                self.metric = workload.choose_metric(self.config, self.rewards, self.env)

    def _hold_out(self, evaluation: list[Task] | None) -> None:
        if not (self.tasks and self.env):
            return
        config, notes = self.config, self.notes
        if isinstance(agent := self.env.agent, CommandAgent):
            self.withheld = agent.withhold_answers(self.tasks + (evaluation or []))
        self.split = workload.with_identity(self.split, self.tasks, self.env)
        self.tasks, self.eval_tasks = (
            (self.tasks, self.objects.only_evaluated)
            if self.objects.only_evaluated
            else workload.separate(self.tasks, evaluation, self.split, config.eval.size, notes)
        )
        if self.architecture and self.chat:
            self.tasks, self.eval_tasks, self.prompt_tokens, self.mean_prompt_tokens = fit_context(
                self.tasks, self.eval_tasks, self.chat, self.env, config, self.architecture, notes
            )

    def _read_transcripts(self, has_tasks: bool) -> None:
        written = transcripts.read_conversations(self.config, self.objects)
        if len(added := {task.instruction for task in self.tasks}) == 1:  # as GRPO will ask
            text = added.pop()
            written = [replace(x, messages=with_instruction(x.messages, text)) for x in written]
        if not (self.architecture and self.chat and self.env):
            whole = [Task(each.messages) for each in written]
            self.transcript_tokens = estimated_prompt_tokens(whole, self.env)
            return
        split, barred = replace(self.split, identity="prompt"), None
        if has_tasks:
            barred = transcripts.evaluation_prompts(self.eval_tasks, self.tasks, self.env, split)
        opening, tools = opening_of(self.tasks[0] if self.tasks else written[0].task, self.env)
        if self.env.agent:  # as it will ask
            system = shared_system_prompt([opening])
            written = [replace(x, messages=with_system_prompt(x.messages, system)) for x in written]
            if barred is not None:
                barred |= transcripts.quoting(written, self.eval_tasks, split)
        self.sft_data = transcripts.prepare_sft_data(
            written, barred, split, self.chat, tools, self.config, self.context_limit, self.notes
        )
        self.transcript_tokens = self.sft_data.context_length

    def _read_also(self, source: str) -> None:
        assert self.env
        config, trained = self.config, self.tasks + (self.sft_data.tasks if self.sft_data else [])
        also = read_regression_set(
            source, config, self.objects, self.env, self.tasks, trained, self.notes
        )
        if self.architecture and self.chat:
            tasks, _, longest, _ = fit_context(
                also.tasks, [], self.chat, also.env, config, self.architecture, self.notes
            )
            also = replace(also, tasks=tasks, prompt_tokens=longest)
        self.also.append(also)

    def leave_room(self, tokens: int) -> None:
        """For prompts that may come to be so many tokens longer than the tasks' own."""
        longest = self.prompt_tokens or estimated_prompt_tokens(self.tasks, self.env)
        self.prompt_tokens = longest + tokens
        self.mean_prompt_tokens = self.mean_prompt_tokens and self.mean_prompt_tokens + tokens
        if limit := self.context_limit:
            room = max(1, limit - self.config.grpo.max_completion_length)
            self.prompt_tokens = min(self.prompt_tokens, room)

    @property
    def context_limit(self) -> int | None:
        native = self.architecture.context_length if self.architecture else None
        return self.config.model.max_seq_length or native

    @property
    def episode_tokens(self) -> int:
        """Of the longest training episode, with its prompt."""
        completion = self.config.grpo.max_completion_length
        return self.config.model.max_seq_length or self.prompt_tokens + completion

    @property
    def evaluation_tokens(self) -> int:
        """Of the longest episode that is evaluated, with its prompt, within the model's context."""
        prompts = [each.prompt_tokens for each in self.also]
        prompts += [self.prompt_tokens] if self.eval_tasks else []
        wanted = max(prompts) + evaluation_length(self.config) if prompts else 0
        wanted = max(wanted, RETENTION_CONTEXT * self.config.eval.retention)
        return min(wanted, self.context_limit or wanted)

    @property
    def context_length(self) -> int:
        """What the model has to hold: the longest of all episodes and transcripts."""
        transcript = self.sft_data.context_length if self.sft_data else 0
        return max(self.episode_tokens, transcript, self.evaluation_tokens)

    def job(self) -> Job:
        """Call it only if there are no problems."""
        assert self.choice and self.architecture and self.chat and self.env
        config, completion = self.config, self.config.grpo.max_completion_length
        length = min(evaluation_length(config), self.context_limit or sys.maxsize)
        return Job(
            self.kind,
            config,
            self.choice,
            self.architecture,
            EpisodeConfig(
                self.chat,
                self.env,
                self.rewards,
                completion,
                self.episode_tokens,
                thinking_budget=config.model.thinking_budget,
            ),
            self.tasks,
            self.eval_tasks,
            self.metric,
            self.context_length,
            choose_decoding(config, self.chat, length),
            self.split,
            self.start,
            self.sft_data,
            self.also,
        )
