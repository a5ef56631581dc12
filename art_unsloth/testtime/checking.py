"""The check of an adaptation, which is that of a GRPO job with settings derived from `adapt`."""

import math
from collections.abc import Sequence
from dataclasses import replace

from art_unsloth.coding import problems as coding
from art_unsloth.coding.sandbox import Sandbox
from art_unsloth.coding.sources import has_hidden_tests, load_problems, select_problems
from art_unsloth.config import Config
from art_unsloth.config.schema import DataSettings, EnvSettings, EvalSettings, SftSettings
from art_unsloth.errors import Problem, collecting
from art_unsloth.preflight.checking import Report, check_job
from art_unsloth.training.job.workload import PythonObjects
from art_unsloth.types import Reward, Task

GPU_SHARE = 0.4  # few sequences are sampled at once, so vLLM needs little cache
_USUAL_PROMPT = "word " * 250
_EXAMPLE_TOKENS = 384  # a task's examples and instructions


def as_training(config: Config) -> Config:
    """The settings as the trainer takes them, for one problem."""
    adapt, derived = config.adapt, config.model_copy(deep=True)
    grpo, batch = derived.grpo, adapt.adaptation_batch_size * config.grpo.num_generations
    grpo.per_device_train_batch_size = at_once = math.gcd(batch, grpo.per_device_train_batch_size)
    grpo.gradient_accumulation_steps = adapt.gradient_accumulation_steps * batch // at_once
    grpo.learning_rate = adapt.learning_rate
    grpo.max_steps = adapt.max_cycles * adapt.max_adaptation_steps
    derived.model.gpu_memory_utilization = config.model.gpu_memory_utilization or GPU_SHARE
    derived.data, derived.env, derived.sft = DataSettings(), EnvSettings(), SftSettings()
    derived.eval = EvalSettings(size=0, retention=False)
    return derived


def prompt_room(config: Config) -> int:
    """A task shows a program that the model wrote, which may repeat the statement."""
    return config.grpo.max_completion_length + _EXAMPLE_TOKENS


def check_adaptation(
    config: Config,
    found: Sequence[Problem] = (),
    *,
    vram: float | None = None,
    fit: bool = False,
    force: bool = False,
) -> tuple[Report, list[coding.Problem]]:
    """Also returns the problems that the job will take."""
    faults, notes, chosen = [*found, *_conflicts(config)], list[str](), list[coding.Problem]()
    if vram and not config.benchmark.data_path:
        notes.append("The benchmark is not fetched for a plan, so its prompts are estimated.")
    else:
        with collecting(faults, "benchmark.data_path"):
            chosen = select_problems(load_problems(config.benchmark), config.benchmark)
    if untested := [each.statement.id for each in chosen if not has_hidden_tests(each)]:
        notes.append(
            f"No hidden test can score {len(untested)} of the problems, such as {untested[0]}. "
            "Give inputs that the prompt does not show, in a column named tests."
        )
    if not vram:
        with collecting(faults):
            Sandbox(config.sandbox)
    tasks = [Task(each.statement.request, info={"place": n}) for n, each in enumerate(chosen)]
    # Each problem gets rewards of its own. A stand-in task lets the model be checked all the same.
    objects = PythonObjects(tasks or [Task(_USUAL_PROMPT)], rewards=[Reward("accuracy", list)])
    report = check_job(
        as_training(config),
        objects,
        faults,
        "adapt",
        vram=vram,
        fit=fit,
        force=force,
        prompt_room=prompt_room(config),
    )
    for unused in ("rewards", "training_tasks", "evaluation_tasks"):
        report.facts.pop(unused, None)
    if job := report.job:
        chosen = [chosen[task.info["place"]] for task in job.tasks]
        report.job = replace(job, episode=replace(job.episode, rewards=[]))
    report.notes += notes
    report.facts["coding_problems"] = len(chosen)
    return report, chosen


def _conflicts(config: Config) -> list[Problem]:
    adapt, faults = config.adapt, []
    weights = (
        adapt.use_accuracy_reward * adapt.accuracy_weight,
        adapt.use_improvement_reward * adapt.improvement_weight,
        adapt.use_complexity_reward * adapt.complexity_weight,
    )
    if not any(weights):
        cause = "Every reward is off or has weight 0."
        faults.append(Problem(cause, "Switch one on.", "adapt.use_accuracy_reward"))
    if adapt.max_adaptation_steps % config.grpo.num_iterations:
        cause = "A cycle would end between two steps that share their rollouts."
        fix = f"Make it a multiple of grpo.num_iterations, {config.grpo.num_iterations}."
        faults.append(Problem(cause, fix, "adapt.max_adaptation_steps"))
    for name in ("refill_rounds", "curriculum"):
        if getattr(config.grpo, name):
            faults.append(
                Problem("`adapt` draws its tasks itself.", "Leave it out.", f"grpo.{name}")
            )
    return faults
