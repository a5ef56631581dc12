"""The tasks of a comparison: none that either model was trained on, or was chosen by."""

import sys
from collections.abc import Sequence
from dataclasses import replace

from art_unsloth.config import Config
from art_unsloth.errors import InputError
from art_unsloth.runs.trained import Trained
from art_unsloth.tasks import BUILT_IN_TASKS, DEFAULT_COUNT
from art_unsloth.training import workload
from art_unsloth.training.checking import check_job
from art_unsloth.training.job import Job
from art_unsloth.training.seen import is_among, read_seen
from art_unsloth.training.transcripts import brings_no_tasks
from art_unsloth.training.workload import Given

_GIVE_TASKS = "Give other tasks with --eval-file."


def unseen_job(
    config: Config, given: Given, sides: Sequence[Trained], has_file: bool, notes: list[str]
) -> tuple[Job, list[int]]:
    """With the places of the tasks that count. `has_file` says that data.eval is not the run's."""
    are_new = has_file or given.eval_tasks is not None
    run = sides[-1].folder
    if not are_new and run.kind == "sft" and brings_no_tasks(config, given):
        raise InputError(f"{run.path} was trained on transcripts, and has no tasks.", _GIVE_TASKS)
    config.sft.data = None
    job = _on_new_tasks(config, given, notes) if are_new else _checked(config, given, notes)
    if not (tasks := job.eval_tasks):
        raise InputError(f"{run.path} held no tasks out.", _GIVE_TASKS)
    seen = set[str]().union(*(read_seen(s.folder.best if s.is_best else s.adapter) for s in sides))
    unseen = [place for place, task in enumerate(tasks) if not is_among(task, seen)]
    if not unseen:
        raise InputError("Every task is a training task, or chose the checkpoint.", _GIVE_TASKS)
    if dropped := len(tasks) - len(unseen):
        notes.append(
            f"{dropped} of {len(tasks)} tasks are left out, as they are training tasks or chose "
            "the best checkpoint."
        )
    if are_new:
        return replace(job, eval_tasks=[tasks[i] for i in unseen]), list(range(len(unseen)))
    return job, unseen  # all are played, as a task's random numbers go by its place


def _on_new_tasks(config: Config, given: Given, notes: list[str]) -> Job:
    """All of a file's. The training tasks are not read, so their file may be gone."""
    data, is_endless = config.data, config.data.eval in BUILT_IN_TASKS
    size = config.eval.size or None
    if workload.built_in_task(config, given):  # which brings the rewards and the environment
        config.eval.size = (size or DEFAULT_COUNT) if is_endless else sys.maxsize
        return _checked(config, given, notes)
    data.train, data.train_split = data.eval or data.train, data.eval_split
    config.eval.size, data.max_samples = 0, size if is_endless else None
    job = _checked(config, replace(given, tasks=given.eval_tasks), notes)
    return replace(job, eval_tasks=job.tasks)


def _checked(config: Config, given: Given, notes: list[str]) -> Job:
    report = check_job(config, given, force=True)  # the memory plan is that of training
    notes += report.notes
    return report.require_job()
