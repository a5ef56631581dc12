"""Everything that can be settled before any weights load: a Job, or all that stands in its way."""

import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from art_unsloth.backends.architecture import Architecture
from art_unsloth.backends.choice import Choice, choose_backend
from art_unsloth.backends.hardware import nvidia_cards
from art_unsloth.backends.start_adapter import StartAdapter
from art_unsloth.config import Config
from art_unsloth.data.sources import is_file_source
from art_unsloth.errors import InputError, Problem, UnreachableError, collecting, suggest
from art_unsloth.memory_plan.estimates import plan_memory
from art_unsloth.memory_plan.plan import Load, Plan
from art_unsloth.memory_plan.shapes import KNOWN_SHAPES, Shape
from art_unsloth.model_files import find_model_file, hub_commit, is_at_hand
from art_unsloth.rollout.chat import ChatFormat
from art_unsloth.rollout.episodes import Rules
from art_unsloth.tasks import BUILT_IN_TASKS
from art_unsloth.training.context import context_limit
from art_unsloth.training.decoding import choose_decoding, evaluation_length
from art_unsloth.training.job import Job, Report
from art_unsloth.training.planning import (
    estimated_prompt_tokens,
    plan_target,
    report_plan,
    report_server_plan,
)
from art_unsloth.training.retention import RETENTION_CONTEXT
from art_unsloth.training.workload import NOTHING_GIVEN, Given
from art_unsloth.training.workload_check import WorkloadCheck
from art_unsloth.types import Kind


def check_job(
    config: Config,
    given: Given = NOTHING_GIVEN,
    found: Sequence[Problem] = (),
    kind: Kind = "grpo",
    *,
    vram: float | None = None,
    fit: bool = False,
    force: bool = False,
    prompt_room: int = 0,
) -> Report:
    """`found` are the problems that the settings themselves had.

    With `vram` the job is meant for another machine, so there is a plan and no Job.
    `prompt_room` is how many tokens longer than the tasks' own a prompt may come to be.
    """
    if vram is not None and not 0 < vram < math.inf:
        raise InputError(f"--vram cannot be {vram}.", "Give the card's memory in GiB, such as 8.")
    check = _Check(config.model_copy(deep=True), given, found, vram, force)
    check.run(kind)
    check.leave_room(prompt_room)
    check.check_room_to_finish()
    check.check_memory(kind, fit)
    check.settle_precision()
    is_unsloth = check.plan and check.plan.target.backend == "unsloth"
    if config.grpo.uses_server or (is_unsloth and config.colocates_vllm):
        check.problems += _too_hot_for_vllm(config)
    if config.grpo.uses_server:
        check.check_server()
    if check.report.ok and not vram:
        check.report.job = check.job(kind)
    return check.report


class _Check:
    """Each part is checked if what it depends on could be, and is None or empty if it failed."""

    def __init__(
        self,
        config: Config,
        given: Given,
        found: Sequence[Problem],
        vram: float | None,
        force: bool,
    ) -> None:
        self.config, self.vram, self.force = config, vram, force
        self.plan: Plan | None = None
        self.report = Report(list(found))
        self.problems, self.notes = self.report.problems, self.report.notes
        self.facts = self.report.facts
        self.at_fault = {p.key or "" for p in found}  # these hold defaults, not what was meant
        self.choice: Choice | None = None
        self.architecture: Architecture | None = None
        self.chat: ChatFormat | None = None
        self.start: StartAdapter | None = None
        self.work = WorkloadCheck(config, given, self.report, self.part, self.at_fault)
        self.prompt_tokens = self.mean_prompt_tokens = 0

    def run(self, kind: Kind) -> None:
        self.check_model()
        self.work.check_env()
        sources = (each.source for each in self.config.data.sources)
        is_local = all(source in BUILT_IN_TASKS or is_file_source(source) for source in sources)
        if self.is_planned_unseen() and not (self.vram or is_local):
            self.notes.append(
                "The data set is not fetched either, so its prompts are taken as short."
            )
            return
        seen = self.start.seen() if self.start else set()
        self.work.check_data(kind, self.architecture, self.chat, seen)
        self.problems[:] = dict.fromkeys(self.problems)  # two parts may meet the same fault

    @contextmanager
    def part(self, key: str | None = None) -> Iterator[None]:
        with collecting(self.problems, key):
            try:
                yield
            except UnreachableError as error:
                if not self.vram:
                    raise
                self.notes.append(error.problems[0].cause)

    def context_lengths(self) -> tuple[int, int]:
        """For a training episode, and for the longest of all episodes and transcripts."""
        completion = self.config.grpo.max_completion_length
        context = self.config.model.max_seq_length or self.prompt_tokens + completion
        transcript = self.work.lessons.context_length if self.work.lessons else 0
        return context, max(context, transcript, self.evaluation_tokens())

    def evaluation_tokens(self) -> int:
        """Of the longest episode that is evaluated, with its prompt, within the model's context."""
        config, work = self.config, self.work
        prompts = [each.prompt_tokens for each in work.also]
        prompts += [self.prompt_tokens] if work.evaluation else []
        wanted = max(prompts) + evaluation_length(config) if prompts else 0
        wanted = max(wanted, RETENTION_CONTEXT * config.eval.retention)
        return min(wanted, self.context_limit() or wanted)

    def context_limit(self) -> int | None:
        native = self.architecture.context_length if self.architecture else None
        return self.config.model.max_seq_length or native

    def check_room_to_finish(self) -> None:
        config, limit = self.config, self.context_limit()
        length, asked = evaluation_length(config), config.eval.max_completion_length
        if not (limit and self.work.evaluation) or self.prompt_tokens + length <= limit:
            return
        cause = (
            f"The context of {limit} tokens leaves the longest prompt {limit - self.prompt_tokens} "
            f"for its evaluation, and not {length}."
        )
        if asked and asked >= limit:
            fix = "Lower it, or raise model.max_seq_length."
            self.problems.append(Problem(cause, fix, "eval.max_completion_length"))
        else:
            self.notes.append(f"{cause} The result will say how many replies were cut off.")

    def job(self, kind: Kind) -> Job:
        assert self.choice and self.architecture and self.chat and self.work.env
        completion = self.config.grpo.max_completion_length
        context, longest = self.context_lengths()
        length = min(evaluation_length(self.config), self.context_limit() or sys.maxsize)
        return Job(
            kind,
            self.config,
            self.choice,
            self.architecture,
            Rules(self.chat, self.work.env, self.work.rewards, completion, context),
            self.work.tasks,
            self.work.evaluation or [],
            self.work.metric,
            longest,
            choose_decoding(self.config, self.chat, length),
            self.work.split,
            self.start,
            self.work.lessons,
            self.plan,
            self.work.also,
        )

    def check_model(self) -> None:
        config = self.config
        if self.vram:
            if not nvidia_cards():
                self.notes.append(
                    f"There is no card here. The plan is for one of {self.vram:g} GiB."
                )
        else:
            with self.part():
                self.choice = choose_backend(config)
                self.facts |= {"backend": self.choice.backend, "backend_reason": self.choice.reason}
        if config.model.adapter:
            with self.part():
                self.adopt(StartAdapter.load(config.model.adapter, config.lora))
        if not self.at_fault & {"model", "model.name"}:
            self.facts["model"] = config.model.name
            if self.is_planned_unseen():
                self.notes.append("The model is not downloaded, so prompt lengths are estimated.")
                self.architecture = Architecture(config.model.name, {"model_type": "llama"})
            else:
                self.load_model_files()
        if self.architecture:
            if self.architecture.lacks_weights:
                self.notes.append(f"{config.model.name} holds no weights, which `train` needs.")
            with self.part():
                _check_target_modules(config, self.architecture)
            with self.part():
                context_limit(config, self.architecture)

    def is_planned_unseen(self) -> bool:
        """A known model is not fetched for another machine, nor if it could never fit this one."""
        config = self.config
        if not (shape := KNOWN_SHAPES.get(config.model.name)) or is_at_hand(config.model.name):
            return False
        if self.vram or self.force:
            return bool(self.vram)
        target = plan_target(config, self.choice, None)
        load = target and Load(shape, target, prompt_tokens=1, has_grpo=False)
        return bool(load and plan_memory(config, load).verdict == "does not fit")

    def load_model_files(self) -> None:
        model = self.config.model
        with self.part("model.name"):
            model.revision = hub_commit(model.source)  # so that every file comes from one upload
            self.architecture = Architecture.load(model.source)
            if not self.vram or find_model_file(model.source, "tokenizer_config.json"):
                self.chat = ChatFormat.load(model.source)

    def leave_room(self, tokens: int) -> None:
        config, work = self.config, self.work
        self.prompt_tokens = work.prompt_tokens or estimated_prompt_tokens(work.tasks, work.env)
        self.prompt_tokens += tokens
        self.mean_prompt_tokens = work.mean_prompt_tokens and work.mean_prompt_tokens + tokens
        if limit := self.context_limit():
            room = max(1, limit - config.grpo.max_completion_length)
            self.prompt_tokens = min(self.prompt_tokens, room)

    def check_memory(self, kind: Kind, fit: bool) -> None:
        if self.at_fault & {"model", "model.name"}:  # the default that stands in is not the user's
            return
        config = self.config
        shape = self.architecture and Shape.of(self.architecture.config)
        shape = shape or KNOWN_SHAPES.get(config.model.name)
        target = plan_target(config, self.choice, self.vram)
        if not (shape and target):
            if self.architecture and (self.choice or self.vram):
                self.notes.append("There is no memory plan for this kind of model or device.")
            return
        transcript = (
            self.work.lessons.context_length if self.work.lessons else self.work.transcript_tokens
        )
        evaluated = max([len(self.work.evaluation or ()), *(len(x.tasks) for x in self.work.also)])
        mean = min(self.mean_prompt_tokens, self.prompt_tokens)
        load = Load(
            shape,
            target,
            self.prompt_tokens,
            transcript,
            kind != "sft",
            evaluated,
            mean,
            self.evaluation_tokens(),
        )
        self.plan = plan = plan_memory(config, load)
        report_plan(plan, config, load, self.report, fit, self.force)
        if config.grpo.uses_server and not (config.grpo.vllm_server_base_url or self.vram):
            report_server_plan(config, load, self.report, self.force)

    def settle_precision(self) -> None:
        """The run stores the answer, because its adapter only suits those weights."""
        model = self.config.model
        if model.load_in_4bit == "auto":
            model.load_in_4bit = self.plan.is_4bit if self.plan else True
            self.facts["load_in_4bit"] = model.load_in_4bit

    def check_server(self) -> None:
        from art_unsloth.backends.vllm_server.inspecting import require_usable_server

        if self.vram:
            self.notes.append("The plan is for the trainer's card. The vLLM server is not tried.")
        elif not any(key.startswith("grpo.vllm_") for key in self.at_fault):
            with self.part():
                require_usable_server(self.config, self.context_lengths()[1])

    def adopt(self, start: StartAdapter) -> None:
        self.start, asked = start, self.config.lora.model_dump()
        for key, value in start.lora.model_dump().items():
            if value != asked[key]:
                self.notes.append(f"lora.{key} is {value}, as model.adapter has it.")
        if start.base_model not in (None, self.config.model.name):
            self.notes.append(f"model.adapter was trained on {start.base_model}.")
        else:
            self.config.model.revision = self.config.model.revision or start.base_revision
        if not start.seen():
            self.notes.append(
                "model.adapter has no seen_tasks.txt, so it may have been trained on tasks that "
                "are held out here. If so, give new tasks in data.eval."
            )
        self.config.lora = start.lora
        if self.config.model.load_in_4bit == "auto" and start.is_4bit is not None:
            self.config.model.load_in_4bit = start.is_4bit


def _too_hot_for_vllm(config: Config) -> list[Problem]:
    temperatures = {"grpo": config.grpo.temperature, "eval": config.eval.temperature or 0}
    return [
        Problem("vLLM takes at most 2.", "Lower it.", f"{section}.temperature")
        for section, temperature in temperatures.items()
        if temperature > 2
    ]


def _check_target_modules(config: Config, architecture: Architecture) -> None:
    layers = architecture.linear_layers()
    if missing := [name for name in config.lora.target_modules if name not in layers]:
        raise InputError(
            f"{config.model.name} has no layer to adapt called {', '.join(map(repr, missing))}.",
            suggest(missing[0], layers),
            "lora.target_modules",
        )
