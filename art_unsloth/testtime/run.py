"""An adaptation run: its check, and what a resume has to leave as it was."""

import functools
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from art_unsloth.coding import problems as coding
from art_unsloth.config import Config
from art_unsloth.errors import InputError, Problem
from art_unsloth.runs.folder import RunFolder
from art_unsloth.testtime.checking import check_adaptation
from art_unsloth.training.conducting import RunResult, conduct
from art_unsloth.training.resuming import MAY_CHANGE, changed_settings, with_own_start
from art_unsloth.training.terminal import show_log_messages

if TYPE_CHECKING:
    from art_unsloth.training.stage import Workplace

logger = logging.getLogger(__name__)

_MAY_CHANGE = (
    *MAY_CHANGE,
    *("benchmark.name", "benchmark.data_path", "benchmark.max_problems", "adapt.max_workers"),
    *("adapt.log_level", "adapt.log_triples", "adapt.log_tasks", "adapt.log_training_metrics"),
    "adapt.save_intermediate_results",
)


def run_adaptation(
    config: Config,
    *,
    output_dir: Path | None = None,
    resume: RunFolder | None = None,
    found: Sequence[Problem] = (),
    force: bool = False,
) -> RunResult:
    """`found` are the problems that the settings themselves had."""
    show_log_messages()
    stored = config.model_copy(deep=True)
    if not stored.names_problems:
        stored.benchmark.name = "humaneval"
    folder = resume or RunFolder.fresh(output_dir, config.name)
    force = force or folder.info().get("forced", False)
    with _logging_at(config.adapt.log_level):
        report, problems = check_adaptation(with_own_start(stored, resume), found, force=force)
        job = report.require_job()
        stored.model.load_in_4bit = job.config.model.load_in_4bit  # what auto came to
        for note in report.notes:
            logger.warning(note)
        require_same = (
            functools.partial(_require_same, folder, stored, problems) if resume else None
        )
        return conduct(job, folder, stored, functools.partial(_work, problems), require_same, force)


def _work(problems: list[coding.Problem], place: "Workplace") -> dict[str, Any]:
    from art_unsloth.testtime.working import work_through  # it imports TRL, so after Unsloth

    return work_through(problems, place)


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
