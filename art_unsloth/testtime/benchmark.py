"""Adapts to each problem in turn, grades it on the hidden tests, and saves its result.

Import this only after the backend has loaded, because Unsloth must be imported before TRL.
"""

import logging
import re
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from art_unsloth.backends import adapter
from art_unsloth.backends.guard import guard_sampler
from art_unsloth.coding.grading import Grader
from art_unsloth.coding.problems import CodingProblem
from art_unsloth.config import Config
from art_unsloth.rewards.scoring import mean_of_scored
from art_unsloth.runs import files
from art_unsloth.runs.files import Row
from art_unsloth.runs.folder import PROBLEM_RESULT
from art_unsloth.testtime.cycles import Adaptation, Attempt, Cycle, Program
from art_unsloth.testtime.report import SUITES, running_means, summarise
from art_unsloth.testtime.triples import Executor
from art_unsloth.training.run import Run
from art_unsloth.training.sft import warm_start

logger = logging.getLogger(__name__)


def adapt_to_each(problems: Sequence[CodingProblem], run: Run) -> dict[str, Any]:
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
    problem: CodingProblem, run: Run, executor: Executor, fresh: adapter.Weights, done: list[Row]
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
    result = {
        "id": problem.statement.id,
        "sha256": problem.digest,
        "skipped": control is None,
        "ending": adaptation.ending,
        "steps": adaptation.steps,
        "updates": adaptation.updates,
        **_grade(problem, adaptation.attempt, control, config, executor),
    }
    if config.adapt.save_intermediate_results:
        result["cycles"] = _cycle_rows(adaptation.attempt.cycles)
        result["control_cycles"] = _cycle_rows(control.cycles if control else [])
    return result


def _save(results: list[Row], run: Run) -> None:
    """The problem's folder is written last. Once it exists, a resume keeps the problem's rows."""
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


def _grade(
    problem: CodingProblem,
    attempt: Attempt,
    control: Attempt | None,
    config: Config,
    executor: Executor,
) -> Row:
    """Runs the hidden tests, after training is over. A skipped problem has no control."""
    benchmark = config.benchmark
    grader = Grader(executor.sandbox, benchmark.test_timeout, benchmark.use_plus_version)
    final = attempt.candidates.best()
    sides = {"before": attempt.cycles[0].tries, "final": [final]}
    if control:
        sides |= {"after": attempt.last_tries, "control": control.last_tries}
        sides["control_final"] = [control.candidates.best()]
    programs: list[Program] = [*dict.fromkeys(each for side in sides.values() for each in side)]
    each_grade = executor.map(lambda program: grader.grade(problem, program), programs)
    grades = dict(zip(programs, each_grade, strict=True))
    scores = {
        name: {s: mean_of_scored([getattr(grades[p], s) for p in side]) for s in SUITES}
        for name, side in sides.items()
    }
    return {"pass@1": scores, "final_program": final, "final_verdict": grades[final].reason}


def _cycle_rows(cycles: Sequence[Cycle]) -> list[Row]:
    return [
        {
            "cycle": number,
            "programs": cycle.programs,
            "triples": [asdict(triple) for triple in cycle.triples],
            "tasks": [{"prompt": t.question, "answer": t.answer, **t.info} for t in cycle.tasks],
            "task_accuracy": cycle.task_accuracy,
            "tries": cycle.tries,
            "visible_score": cycle.visible_score,
        }
        for number, cycle in enumerate(cycles)
    ]
