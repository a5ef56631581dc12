"""An adaptation run: its check, and what a resume has to leave as it was."""

import functools
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from art_unsloth.coding import problems as coding
from art_unsloth.config import Config
from art_unsloth.errors import InputError, Problem
from art_unsloth.runs.folder import RunFolder
from art_unsloth.testtime.checking import check_adaptation
from art_unsloth.training.lifecycle import RunSetup, open_run
from art_unsloth.training.resume import MAY_CHANGE, changed_settings, with_own_start
from art_unsloth.training.run import RunResult

logger = logging.getLogger(__name__)

_MAY_CHANGE = (
    *MAY_CHANGE,
    *("benchmark.name", "benchmark.data_path", "benchmark.max_problems", "adapt.max_workers"),
    *("adapt.log_level", "adapt.log_triples", "adapt.log_tasks", "adapt.log_training_metrics"),
    "adapt.save_intermediate_results",
)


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
        stored.model.load_in_4bit = job.config.model.load_in_4bit  # what auto came to
        for note in report.notes:
            logger.warning(note)
        check = functools.partial(_require_same, folder, stored, problems) if is_resumed else None
        with open_run(job, RunSetup(folder, stored, check, force)) as run:
            from art_unsloth.testtime.working import work_through  # it imports torch

            run.summary |= work_through(problems, run)
        return run.result


def _require_same(folder: RunFolder, config: Config, problems: list[coding.Problem]) -> None:
    if faults := changed_settings(folder, config, _MAY_CHANGE):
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
