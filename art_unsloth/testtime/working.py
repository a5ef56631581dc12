"""Through the problems, saving each as it is finished. This imports TRL, so after Unsloth."""

import logging
import re
from collections.abc import Sequence
from typing import Any

from art_unsloth.backends import adapter
from art_unsloth.backends.guard import guard_sampler
from art_unsloth.coding.grading import Grader
from art_unsloth.coding.problems import Problem
from art_unsloth.runs import files
from art_unsloth.runs.folder import PROBLEM_RESULT
from art_unsloth.runs.step_log import Row
from art_unsloth.testtime.adapting import Adaptation
from art_unsloth.testtime.executing import Executor
from art_unsloth.testtime.results import cycle_rows, graded, running_means, summarise
from art_unsloth.training.run import Run
from art_unsloth.training.sft import warm_start

logger = logging.getLogger(__name__)


def work_through(problems: Sequence[Problem], run: Run) -> dict[str, Any]:
    job, backend, executor = run.job, run.backend, Executor(run.job.config)
    warm_start(run)
    with run.stop.safe_to_interrupt():
        guard_sampler(backend.sampler, backend.make_trainer(job.config), job.check_prompt())
    fresh, results = adapter.snapshot(backend.model), run.folder.problem_results()
    for problem in problems[len(results) :]:
        logger.info("Problem %d of %d: %s", len(results) + 1, len(problems), problem.statement.id)
        with run.stop.safe_to_interrupt():
            result = _adapt_to(problem, run, executor, fresh, results)
        results.append(result)
        _save(results, run)
        adapter.assign(backend.model, fresh)
    return summarise(results)


def _adapt_to(
    problem: Problem, run: Run, executor: Executor, fresh: adapter.Weights, done: list[Row]
) -> Row:
    config, steps_before = run.job.config, sum(result["steps"] for result in done)
    adaptation = Adaptation(problem.statement, run, executor, steps_before)
    adaptation.run()
    control = None
    if adaptation.steps:
        with adapter.swapped(run.backend.model, fresh):
            control = adaptation.run_control()
    else:
        logger.warning("%s is skipped: %s.", problem.statement.id, adaptation.ending)
    benchmark = config.benchmark
    grader = Grader(executor.sandbox, benchmark.test_timeout, benchmark.use_plus_version)
    result = {
        "id": problem.statement.id,
        "sha256": problem.digest,
        "skipped": control is None,
        "ending": adaptation.ending,
        "steps": adaptation.steps,
        "updates": adaptation.updates,
        **graded(problem, adaptation.attempt, control, grader, executor),
    }
    if config.adapt.save_intermediate_results:
        result["cycles"] = cycle_rows(adaptation.attempt.cycles)
        result["control_cycles"] = cycle_rows(control.cycles if control else [])
    return result


def _save(results: list[Row], run: Run) -> None:
    """The folder comes last: once it is there, a resume keeps the problem's rows."""
    result, folder, step = results[-1], run.folder, sum(each["steps"] for each in results)
    means = {} if result["skipped"] else running_means(results)
    if means:
        folder.log_metrics(step, means)
    for log in (folder.metrics, folder.rollouts):
        files.sync(log)
    name = re.sub(r"[^\w.-]+", "-", result["id"])[:40]
    with files.whole_folder(folder.problems / f"{len(results):03}-{name}") as partial:
        files.write_json(partial / PROBLEM_RESULT, result)
        if program := result["final_program"]:
            (partial / "program.py").write_text(program, "utf-8", "replace")
        if result["steps"] and run.job.config.adapt.save_intermediate_results:
            adapter.save(run.backend.model, partial)
    if means:
        run.wandb.log_evaluation(step, means)
