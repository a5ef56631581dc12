"""Finding whatever would stop or waste a run, before any weights load."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from art_unsloth.backends.hardware import nvidia_gpus
from art_unsloth.backends.model_info import GGUF_FAMILIES, Architecture
from art_unsloth.config import Config
from art_unsloth.data.sources import is_file_source
from art_unsloth.envs.tasks import BUILT_IN_TASKS
from art_unsloth.errors import InputError, Problem, excerpt, suggest
from art_unsloth.preflight.memory.fit import is_planned_unseen, plan_run
from art_unsloth.preflight.reward_audit import grading_reward, unpaid_references
from art_unsloth.rewards.answers.words import label_key
from art_unsloth.rewards.forms import reference_answer
from art_unsloth.rewards.judge import Endpoint
from art_unsloth.training.job import Job
from art_unsloth.training.job.context import context_limit, evaluation_length
from art_unsloth.training.job.inputs import Inputs
from art_unsloth.training.job.workload import NO_OBJECTS, PythonObjects, choose_rewards
from art_unsloth.training.rescue.hints import HINT_TOKENS
from art_unsloth.training.rescue.references import reference_kind
from art_unsloth.types import Kind, Rollout

_LONG_ANSWER = 20  # words
_ROOM_TO_THINK = 2048  # tokens
_LOWEST_RATE, _HIGHEST_RATE = 1e-7, 0.02


@dataclass
class Report:
    problems: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    facts: dict[str, Any] = field(default_factory=dict)
    inputs: Inputs | None = field(default=None, repr=False)
    job: Job | None = field(default=None, repr=False)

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
    config: Config,
    objects: PythonObjects = NO_OBJECTS,
    found: Sequence[Problem] = (),
    kind: Kind = "grpo",
    *,
    vram: float | None = None,
    fit: bool = False,
    force: bool = False,
    prompt_room: int = 0,
    was_4bit: bool = False,
) -> Report:
    """The report holds the job, if nothing stands in its way.

    `found` are the problems that the settings themselves had. With `vram` the job is meant for
    another machine, so there is only a plan. `prompt_room` is how many tokens longer than the
    tasks' own a prompt may come to be. `was_4bit` is for a run that is resumed.
    """
    if vram is not None and not 0 < vram < math.inf:
        raise InputError(f"--vram cannot be {vram}.", "Give the GPU's memory in GiB, such as 8.")
    config = config.model_copy(deep=True)
    inputs = Inputs(kind, config, objects, list(found), [], bool(vram), was_4bit)
    _read(inputs, vram, force)
    may_hint = kind == "grpo" and config.grpo.rescue != "off" and not objects.only_evaluated
    may_hint = may_hint and reference_kind(inputs.tasks) == "worked solutions"
    inputs.leave_room(prompt_room + HINT_TOKENS * may_hint)
    report = Report(inputs.problems, inputs.notes, _facts(inputs), inputs)

    for check in (
        _check_model,
        _check_family,
        _check_thinking,
        _check_rewards,
        _check_answers,
        _check_room_to_finish,
        _check_agent,
        _check_rates,
        _check_teacher,
    ):
        with inputs.reading():
            check(inputs)
    plan = plan_run(inputs, report.facts, vram, fit, force)
    if config.model.load_in_4bit == "auto":  # stored, as the adapter only suits those weights
        config.model.load_in_4bit = report.facts["load_in_4bit"] = plan.is_4bit if plan else True
    is_unsloth = plan and plan.target.backend == "unsloth"
    if config.grpo.uses_server or (is_unsloth and config.colocates_vllm):
        with inputs.reading():
            _check_vllm(inputs)
    report.problems[:] = dict.fromkeys(report.problems)  # two parts may meet the same fault

    if report.ok and not vram:
        report.job = inputs.job()
        if plan:
            planned = {"memory_plan": plan.as_dict(), "planned_gib": plan.peak_gib}
            report.job = replace(report.job, budget=plan.budget, **planned)  # type: ignore[arg-type]
    return report


def _read(inputs: Inputs, vram: float | None, force: bool) -> None:
    """Nothing is downloaded only to make a plan."""
    config, notes = inputs.config, inputs.notes
    if vram and not nvidia_gpus():
        notes.append(f"There is no GPU here. The plan is for one of {vram:g} GiB.")
    inputs.read_backend_and_adapter()
    is_unseen = is_planned_unseen(inputs, vram, force)
    if not inputs.invalid & {"model", "model.name"}:
        if is_unseen:
            notes.append("The model is not downloaded, so prompt lengths are estimated.")
            inputs.architecture = Architecture(config.model.name, {"model_type": "llama"})
        else:
            inputs.read_model()
    inputs.read_env()
    sources = (each.source for each in config.data.sources)
    if is_unseen and not (vram or all(x in BUILT_IN_TASKS or is_file_source(x) for x in sources)):
        notes.append("The data set is not fetched either, so its prompts are taken as short.")
    else:
        inputs.read_data()


def _facts(inputs: Inputs) -> dict[str, Any]:
    facts: dict[str, Any] = {}
    if inputs.choice:
        facts |= {"backend": inputs.choice.backend, "backend_reason": inputs.choice.reason}
    if not inputs.invalid & {"model", "model.name"}:
        facts["model"] = inputs.config.model.name
    if chat := inputs.chat:
        facts["tool_format"] = chat.template.tool_format
        facts |= {"thinking": chat.template.thinks} if chat.template.can_think else {}
    if inputs.rewards:
        facts["rewards"] = {reward.name: reward.weight for reward in inputs.rewards}
    if inputs.tasks and inputs.env:
        facts |= {"training_tasks": len(inputs.tasks), "evaluation_tasks": len(inputs.eval_tasks)}
    if data := inputs.sft_data:
        facts |= {"transcripts": len(data.training), "sft_steps": data.steps}
    return facts


def _check_model(inputs: Inputs) -> None:
    config, architecture = inputs.config, inputs.architecture
    if inputs.start and not inputs.start.seen():
        inputs.notes.append(
            "model.adapter has no seen_tasks.txt, so it may have been trained on tasks that "
            "are held out here. If so, give new tasks in data.eval."
        )
    if architecture is None:
        return
    if architecture.lacks_weights:
        inputs.notes.append(f"{config.model.name} holds no weights, which `train` needs.")
    layers = architecture.linear_layers()
    if missing := [name for name in config.lora.target_modules if name not in layers]:
        cause = f"{config.model.name} has no layer to adapt called {', '.join(map(repr, missing))}."
        fix = suggest(missing[0], layers)
        if architecture.has_experts:
            cause += f" {architecture.family} is a mixture of experts, which get no adapter."
            fix = f"Choose a dense model, or adapt only some of: {', '.join(layers)}."
        inputs.problems.append(Problem(cause, fix, "lora.target_modules"))
    context_limit(config, architecture)


def _check_family(inputs: Inputs) -> None:
    if not (architecture := inputs.architecture):
        return
    model, family = inputs.config.model, architecture.family
    was_4bit = inputs.was_4bit or (inputs.start and inputs.start.is_4bit)
    if family.startswith("qwen3_5") and model.load_in_4bit is not False and not was_4bit:
        model.load_in_4bit = False
        inputs.notes.append("Qwen3.5 is loaded in 16 bits, as Unsloth advises against 4 for it.")
    if family not in GGUF_FAMILIES:
        inputs.notes.append(
            f"GGUF and Ollama exports do not cover {family}. Export it with --format merged, and "
            "convert that with llama.cpp's own script."
        )


def _check_thinking(inputs: Inputs) -> None:
    budget, cap = inputs.config.model.thinking_budget, inputs.config.grpo.max_completion_length
    template = inputs.chat and inputs.chat.template
    thinks = template and template.thinks
    if thinks and budget and budget >= cap:
        cause = f"It leaves no room for an answer in the {cap} tokens of a completion."
        raise InputError(
            cause, "Lower it, or raise grpo.max_completion_length.", "model.thinking_budget"
        )
    if template and thinks and not template.was_made_to_think:
        inputs.notes.append(
            "This model was not made to think. It writes <think> tags only if your prompt asks "
            "for them, or a warm start teaches them."
        )
    for reward in inputs.rewards if template and template.can_think and not thinks else ():
        if reward.is_built_in and reward.name == "format" and inputs.tasks:
            texts = ("<answer>1</answer>", "<think>a</think><answer>1</answer>")
            plain, thought = reward([Rollout.of(inputs.tasks[0], text) for text in texts])
            if thought > plain:
                cause = "format pays for <think> tags, and the model's thinking is off."
                fix = "Give it the option tags: [answer], or set model.thinking to true."
                inputs.problems.append(Problem(cause, fix, "rewards"))
    if thinks and not budget and cap < _ROOM_TO_THINK and inputs.kind != "sft":
        inputs.notes.append(
            f"The model thinks first, which may use up all {cap} tokens of a completion. "
            "model.thinking_budget closes its thinking in time, and `probe` shows what it needs."
        )


def _check_rewards(inputs: Inputs) -> None:
    env, rewards = inputs.env, inputs.rewards
    if env and env.tools and env.max_turns == 1:
        inputs.notes.append("With env.max_turns at 1, the model never sees a tool's result.")
    if not (env and rewards):
        return
    is_as_meant = not any(key.startswith("rewards") for key in inputs.invalid)
    if is_as_meant and not any(reward.weight for reward in rewards):
        inputs.problems.append(
            Problem("Every weight is 0.", "Give one reward a weight.", "rewards")
        )
    for side, tasks in (("training", inputs.tasks), ("evaluation", inputs.eval_tasks)):
        try:  # a column that only the other side has would fail once the model is loaded
            choose_rewards(inputs.config, tasks or None, inputs.objects, env)
        except InputError as error:
            for each in error.problems:
                inputs.problems.append(replace(each, cause=f"In the {side} tasks: {each.cause}"))
            continue
        unanswered = sum(task.answer is None for task in tasks)
        if unanswered and any(reward.name == "correctness" for reward in rewards):
            inputs.notes.append(f"{unanswered} of {len(tasks)} {side} tasks have no answer.")


def _check_answers(inputs: Inputs) -> None:
    """Whether `correctness` can ever be earned."""
    grader, labels, tasks = grading_reward(inputs.rewards), inputs.config.data.labels, inputs.tasks
    if inputs.objects.only_evaluated or not (tasks and inputs.env and grader and grader.span):
        return
    known = set(map(label_key, labels or ()))
    answers = [task.answer for task in tasks if isinstance(task.answer, str | int)]
    if labels and (odd := [answer for answer in answers if label_key(str(answer)) not in known]):
        cause = f"{len(odd)} tasks have an answer that is no label, such as {excerpt(odd[0])}."
        inputs.problems.append(Problem(cause, "Add it, or correct those tasks.", "data.labels"))
    for finding in unpaid_references(tasks, grader) if inputs.config.health.audit else ():
        inputs.problems.append(Problem(finding.cause, finding.fix, "rewards"))
    lengths = sorted(len((reference_answer(task) or "").split()) for task in tasks[:100])
    if (words := lengths[len(lengths) // 2]) > _LONG_ANSWER and answers:
        inputs.notes.append(
            f"A typical answer has {words} words, and correctness pays only for an exact match. "
            "Name a column of short answers in data.answer_column, use a judge, or use `sft`."
        )


def _check_room_to_finish(inputs: Inputs) -> None:
    limit, length = inputs.context_limit, evaluation_length(inputs.config)
    if not (limit and inputs.eval_tasks) or inputs.prompt_tokens + length <= limit:
        return
    cause = (
        f"The context of {limit} tokens leaves the longest prompt {limit - inputs.prompt_tokens} "
        f"for its evaluation, and not {length}."
    )
    if (inputs.config.eval.max_completion_length or 0) >= limit:
        fix = "Lower it, or raise model.max_seq_length."
        raise InputError(cause, fix, "eval.max_completion_length")
    inputs.notes.append(f"{cause} The result will say how many replies were cut off.")


def _check_agent(inputs: Inputs) -> None:
    grpo, env = inputs.config.grpo, inputs.env
    if env and env.agent:
        inputs.notes.append(
            "Whatever the agent asks for, training samples with the run's own temperature "
            f"({grpo.temperature:g}), top-p ({grpo.top_p:g}) and top-k ({grpo.top_k})."
        )
    if inputs.withheld:
        columns = ", ".join(inputs.withheld)
        inputs.notes.append(f"The agent is not shown these columns, which hold answers: {columns}.")
    if env and env.mcp and env.mcp.withheld:
        inputs.notes.append(
            "These MCP tools do not declare themselves read-only, and are not offered unless "
            f"env.tools names them: {', '.join(env.mcp.withheld)}."
        )


def _check_rates(inputs: Inputs) -> None:
    sections = {"grpo": ["grpo", "sft"], "sft": ["sft"], "adapt": ["adapt"]}[inputs.kind]
    for section in sections:
        rate = getattr(inputs.config, section).learning_rate
        if not _LOWEST_RATE <= rate <= _HIGHEST_RATE:
            effect = "wreck the model" if rate > _HIGHEST_RATE else "change nothing"
            inputs.notes.append(
                f"{section}.learning_rate is {rate:g}, which will probably {effect}. "
                "The usual values for LoRA are from 5e-06 to 0.0002."
            )


def _check_teacher(inputs: Inputs) -> None:
    if teacher := inputs.config.sft.teacher:
        try:
            Endpoint(teacher)
        except InputError as error:
            inputs.problems.append(replace(error.problems[0], key="sft.teacher"))


def _check_vllm(inputs: Inputs) -> None:
    config = inputs.config
    for section in ("grpo", "eval"):
        if (getattr(config, section).temperature or 0) > 2:
            key = f"{section}.temperature"
            inputs.problems.append(Problem("vLLM accepts at most 2.", "Lower it.", key))
    grpo = config.grpo
    if grpo.vllm_importance_sampling_correction and not grpo.has_comparable_logprobs:
        needs = "grpo.temperature 1" if grpo.uses_server else "no top-p, top-k or min-p"
        inputs.notes.append(f"The loss is not corrected for vLLM's log-probs, which needs {needs}.")
    if config.grpo.uses_server and inputs.is_for_another_machine:
        inputs.notes.append("The plan is for the trainer's GPU. The vLLM server is not tried.")
    elif config.grpo.uses_server and not any(k.startswith("grpo.vllm_") for k in inputs.invalid):
        from art_unsloth.backends.vllm_server.connection import require_usable_server

        require_usable_server(config, inputs.context_length)
