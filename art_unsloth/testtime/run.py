"""The entry points of `adapt`: run it, check it, audit its rewards, and verify a problem file."""

import functools
import logging
import math
import random
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

from art_unsloth.coding.grading import Grader
from art_unsloth.coding.problems import CodingProblem, Statement
from art_unsloth.coding.sandbox import Sandbox
from art_unsloth.coding.sources import has_hidden_tests, load_problems, select_problems
from art_unsloth.config import Config
from art_unsloth.config.schema import DataSettings, EnvSettings, EvalSettings, SftSettings
from art_unsloth.envs.live import EnvSpec
from art_unsloth.errors import InputError, Problem, collecting
from art_unsloth.preflight.checking import Report, check_job
from art_unsloth.preflight.reward_audit import Audit, full_audit
from art_unsloth.runs.folder import RunFolder
from art_unsloth.testtime.tasks import TaskScorer, make_tasks
from art_unsloth.testtime.triples import Executor, Triple
from art_unsloth.training.job.workload import PythonObjects
from art_unsloth.training.lifecycle import RunSetup, open_run
from art_unsloth.training.resume import MAY_CHANGE, changed_settings, with_own_start
from art_unsloth.training.run import RunResult
from art_unsloth.types import Reward, Task

logger = logging.getLogger(__name__)

# The settings that a resume may change.
ADAPT_MAY_CHANGE = (
    *MAY_CHANGE,
    *("benchmark.name", "benchmark.data_path", "benchmark.max_problems", "adapt.max_workers"),
    *("adapt.log_level", "adapt.log_triples", "adapt.log_tasks", "adapt.log_training_metrics"),
    "adapt.save_intermediate_results",
)
_GPU_SHARE = 0.4  # few sequences are sampled at once, so vLLM needs little cache
_USUAL_PROMPT = "word " * 250
_EXAMPLE_TOKENS = 384  # a task's examples and instructions
_STATEMENT = Statement("sample", "Add up the squares of two numbers.", "squares", ())
_PROGRAM = "def squares(a, b):\n    return a * a + b * b\n"


def run_adaptation(
    config: Config, folder: RunFolder, is_resumed: bool, found: Sequence[Problem], force: bool
) -> RunResult:
    stored = config.model_copy(deep=True)
    if not stored.names_problems:
        stored.benchmark.name = "humaneval"
    with _logging_at(config.adapt.log_level):
        own = with_own_start(stored, folder if is_resumed else None)
        report, problems = check_adaptation(own, found, force=force)
        job = report.require_job()
        stored.model.load_in_4bit = job.config.model.load_in_4bit  # record what "auto" chose
        for note in report.notes:
            logger.warning(note)
        check = functools.partial(_require_same, folder, stored, problems) if is_resumed else None
        with open_run(job, RunSetup(folder, stored, check, force)) as run:
            from art_unsloth.testtime.benchmark import adapt_to_each  # it imports torch

            run.summary |= adapt_to_each(problems, run)
        return run.result


def _require_same(folder: RunFolder, config: Config, problems: list[CodingProblem]) -> None:
    if faults := changed_settings(folder, config, ADAPT_MAY_CHANGE):
        raise InputError.of(faults)
    done = [result["sha256"] for result in folder.problem_results()]
    if len(done) > len(problems):
        cause = f"The run has already finished {len(done)} problems."
        raise InputError(cause, f"Set it to {len(done)} or more.", "benchmark.max_problems")
    if done != [problem.digest for problem in problems[: len(done)]]:
        cause = "The finished problems have changed since the run started."
        raise InputError(cause, "Restore them, or start a new run.", "benchmark.data_path")


@contextmanager
def _logging_at(level: str) -> Iterator[None]:
    ours = logging.getLogger("art_unsloth")
    before = ours.level
    ours.setLevel(level)
    try:
        yield
    finally:
        ours.setLevel(before)


def as_training(config: Config) -> Config:
    """Derives the GRPO settings that train on one problem from the `adapt` settings."""
    adapt, derived = config.adapt, config.model_copy(deep=True)
    grpo, batch = derived.grpo, adapt.adaptation_batch_size * config.grpo.num_generations
    grpo.per_device_train_batch_size = at_once = math.gcd(batch, grpo.per_device_train_batch_size)
    grpo.gradient_accumulation_steps = adapt.gradient_accumulation_steps * batch // at_once
    grpo.learning_rate = adapt.learning_rate
    grpo.max_steps = adapt.max_cycles * adapt.max_adaptation_steps
    derived.model.gpu_memory_utilization = config.model.gpu_memory_utilization or _GPU_SHARE
    derived.data, derived.env, derived.sft = DataSettings(), EnvSettings(), SftSettings()
    derived.eval = EvalSettings(size=0, retention=False)
    return derived


def prompt_room(config: Config) -> int:
    """The tokens to reserve in a task's prompt for a model-written program and its examples."""
    return config.grpo.max_completion_length + _EXAMPLE_TOKENS


def check_adaptation(
    config: Config,
    found: Sequence[Problem] = (),
    *,
    vram: float | None = None,
    fit: bool = False,
    force: bool = False,
) -> tuple[Report, list[CodingProblem]]:
    """Checks it as a GRPO job. Also returns the coding problems that the run will take."""
    faults, notes, chosen = [*found, *_conflicts(config)], list[str](), list[CodingProblem]()
    if vram and not config.benchmark.data_path:
        notes.append(
            "A memory plan does not download the benchmark, so prompt lengths are guessed."
        )
    else:
        with collecting(faults, "benchmark.data_path"):
            chosen = select_problems(load_problems(config.benchmark), config.benchmark)
    if untested := [each.statement.id for each in chosen if not has_hidden_tests(each)]:
        notes.append(
            f"No hidden test can score {len(untested)} of the problems, such as {untested[0]}. "
            "Add a column named tests, with inputs that the prompt does not show."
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
        cause = "A cycle would end partway through the steps that reuse one batch of rollouts."
        fix = f"Make it a multiple of grpo.num_iterations, {config.grpo.num_iterations}."
        faults.append(Problem(cause, fix, "adapt.max_adaptation_steps"))
    for name in ("refill_rounds", "curriculum", "max_time", "patience", "validate_every"):
        if getattr(config.grpo, name):
            cause = "This setting does not apply to `adapt`, which picks its own tasks and steps."
            faults.append(Problem(cause, "Leave it out.", f"grpo.{name}"))
    return faults


def verify_references(config: Config) -> Iterator[tuple[str, str | None]]:
    """Yields each problem's id, and why its reference solution fails, if it does."""
    benchmark = config.benchmark
    problems, sandbox = load_problems(benchmark), Sandbox(config.sandbox)

    def verify(problem: CodingProblem) -> tuple[str, str | None]:
        grader = Grader(sandbox, benchmark.test_timeout, benchmark.use_plus_version)
        return problem.statement.id, grader.verify_reference(problem)

    with ThreadPoolExecutor(config.adapt.max_workers) as pool:
        yield from pool.map(verify, problems)


def audit_adaptation(config: Config) -> Audit:
    """Real tasks need a model, so this audits the rewards on the tasks of a fixed program."""
    pairs = ((3, 14), (8, 27), (12, 5), (6, 31))
    triples = [Triple(f"squares({a}, {b})", _PROGRAM, str(a * a + b * b)) for a, b in pairs]
    by_kind = make_tasks(
        _STATEMENT, triples, lambda _: True, lambda _: True, config.adapt, random.Random(0)
    )
    tasks = [task for each in by_kind.values() for task in each]
    rewards = TaskScorer(_STATEMENT, Executor(config), config).rewards()
    audit = full_audit(tasks, rewards, EnvSpec(), config)
    audit.untested.append("Your problems: these tasks come from a fixed sample program.")
    return audit
