"""The tasks of a comparison: none that either model was trained on, or was chosen by."""

import itertools
import json
import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace

from art_unsloth.config import Config
from art_unsloth.errors import InputError
from art_unsloth.runs.step_log import Row, read_rows
from art_unsloth.runs.trained import Trained
from art_unsloth.training import workload
from art_unsloth.training.checking import check_job
from art_unsloth.training.evaluation import choosing_half, measuring_half
from art_unsloth.training.job import Job
from art_unsloth.training.transcripts import brings_no_tasks
from art_unsloth.training.workload import Given
from art_unsloth.types import Task

_GIVE_TASKS = "Give tasks of your own with --eval-file."


def unseen_job(
    config: Config, given: Given, sides: Sequence[Trained], has_file: bool, notes: list[str]
) -> Job:
    """`has_file` says that data.eval is not the run's own."""
    are_new = has_file or given.eval_tasks is not None
    run = sides[-1].folder
    if not are_new and run.kind == "sft" and brings_no_tasks(config, given):
        raise InputError(f"{run.path} was trained on transcripts, and has no tasks.", _GIVE_TASKS)
    config.sft.data = None
    job = _on_new_tasks(config, given, notes) if are_new else _checked(config, given, notes)
    tasks: Sequence[Task] = job.eval_tasks
    if not tasks:
        raise InputError(f"{run.path} held no tasks out.", _GIVE_TASKS)
    if not are_new and any(side.is_best and side.folder.path == run.path for side in sides):
        tasks = measuring_half(tasks)
    key = workload.task_key(tasks, job.rules.env)
    rows = itertools.chain.from_iterable(map(_seen_rows, sides))
    seen = {key(Task(row["prompt"], row["answer"], row["info"])) for row in rows}
    tasks = [task for task in tasks if key(task) not in seen]
    if not tasks:
        raise InputError("Every task was trained on, or chose the best checkpoint.", _GIVE_TASKS)
    if dropped := len(job.eval_tasks) - len(tasks):
        notes.append(
            f"{dropped} of {len(job.eval_tasks)} tasks are left out, as they were trained on or "
            "chose the best checkpoint."
        )
    return replace(job, eval_tasks=tasks)


def _on_new_tasks(config: Config, given: Given, notes: list[str]) -> Job:
    """All of them. The training tasks are not read, so their file may be gone."""
    if workload.built_in_task(config, given):  # which brings the rewards and the environment
        config.eval.size, config.data.max_samples = sys.maxsize, None
        return _checked(config, given, notes)
    config.data.train = config.data.eval or config.data.train
    config.data.train_split = config.data.eval_split
    config.eval.size, config.data.max_samples = 0, None
    job = _checked(config, replace(given, tasks=given.eval_tasks), notes)
    return replace(job, eval_tasks=job.tasks)


def _checked(config: Config, given: Given, notes: list[str]) -> Job:
    report = check_job(config, given, force=True)  # the memory plan is that of training
    notes += report.notes
    return report.require_job()


def _seen_rows(side: Trained) -> Iterable[Row]:
    yield from (row for row in read_rows(side.folder.rollouts) if row["step"] <= side.step)
    if side.is_best:
        yield from choosing_half(json.loads(side.folder.evaluation(0).read_bytes()))
