"""The tasks of a comparison: none that either model was trained on, or was chosen by."""

import json
import sys
from collections.abc import Collection, Sequence
from dataclasses import replace

from art_unsloth.backends.model_info import seen_tasks
from art_unsloth.config import Config
from art_unsloth.config.schema import FROM_PYTHON
from art_unsloth.data.layout import shared_system_prompt
from art_unsloth.envs.tasks import BUILT_IN_TASKS, DEFAULT_COUNT
from art_unsloth.errors import InputError, Problem, collecting, excerpt
from art_unsloth.preflight.checking import check_job
from art_unsloth.runs.folder import RunFolder
from art_unsloth.runs.kept_tasks import kept_tasks
from art_unsloth.runs.trained import Trained
from art_unsloth.training.evaluation.held_out import unseen_places
from art_unsloth.training.job import Job, workload
from art_unsloth.training.job.instructions import asked_like
from art_unsloth.training.job.split import Split
from art_unsloth.training.job.transcripts import brings_no_tasks
from art_unsloth.training.job.workload import PythonObjects
from art_unsloth.types import Task

_GIVE_TASKS = "Give other tasks with --eval-file."


def unseen_job(
    config: Config,
    objects: PythonObjects,
    sides: Sequence[Trained],
    changed: Collection[str],
    notes: list[str],
) -> tuple[Job, list[int]]:
    """With the places of the tasks that count. `changed` are the settings that the user gave."""
    run, are_new = sides[-1].folder, "data.eval" in changed or objects.eval_tasks is not None
    own = _kept(run, config, objects)
    if not (are_new or own) and run.kind == "sft" and brings_no_tasks(config, objects):
        raise InputError(f"{run.path} was trained on transcripts, and has no tasks.", _GIVE_TASKS)
    config.sft.data, config.eval.also, config.eval.retention = None, [], False
    if are_new:
        if "data.system_prompt" not in changed:
            config.data.system_prompt = _system_prompt(run, own, config, objects)
        objects = replace(objects, only_evaluated=_new_tasks(config, objects, own, notes))
    elif own and not any(key.startswith(("data.", "eval.size")) for key in changed):
        objects = replace(objects, only_evaluated=own)
        config.data.eval = run.settings().data.eval  # the record names the file that they are from
    else:
        objects = replace(objects, split_version=run.split_version)
    report = check_job(config, objects, force=True)  # the memory plan is that of training
    notes += report.notes
    job = report.require_job()
    if not (tasks := job.eval_tasks):
        raise InputError(f"{run.path} held no tasks out.", _GIVE_TASKS)
    seen = set[str]().union(*(seen_tasks(s.folder.best if s.is_best else s.adapter) for s in sides))
    if not (unseen := unseen_places(job, tasks, seen)):
        raise InputError("Every task is a training task, or chose the checkpoint.", _GIVE_TASKS)
    if dropped := len(tasks) - len(unseen):
        notes.append(
            f"{dropped} of {len(tasks)} tasks are left out, as they are training tasks or chose "
            "the best checkpoint."
        )
    job = replace(job, split=Split(identity=job.split.identity))
    if are_new:
        return replace(job, eval_tasks=[tasks[i] for i in unseen]), list(range(len(unseen)))
    return job, unseen  # all are played, as a task's random numbers go by its place


def _kept(run: RunFolder, config: Config, objects: PythonObjects) -> list[Task]:
    """Format 1 kept no tasks. Its evaluations hold them, unless an environment made the prompts."""
    if run.eval_tasks.exists() or run.split_version > 1 or not run.evaluation(0).exists():
        return kept_tasks(run.eval_tasks)
    is_from_python = FROM_PYTHON in (config.data.train_name, config.data.eval)
    if is_from_python or workload.choose_env(config, objects).is_users:
        return []
    rows = json.loads(run.evaluation(0).read_bytes())
    return [Task(row["prompt"], row["answer"], row["info"]) for row in rows if "prompt" in row]


def _system_prompt(
    run: RunFolder, own: list[Task], config: Config, objects: PythonObjects
) -> str | None:
    """The run's, but not one that its environment will add anyway."""
    shared = shared_system_prompt(task.prompt for task in own)
    if not (shared or workload.choose_env(config, objects).is_users):
        shared = run.info().get("system_prompt")
    return shared or config.data.system_prompt


def _new_tasks(
    config: Config, objects: PythonObjects, own: list[Task], notes: list[str]
) -> list[Task]:
    """All of a file's. The training tasks are not read, so their file may be gone."""
    problems: list[Problem] = []
    is_endless = config.data.eval in BUILT_IN_TASKS
    config.eval.size = (config.eval.size or DEFAULT_COUNT) if is_endless else sys.maxsize
    with collecting(problems, "data.eval"):
        tasks = workload.read_evaluation_tasks(config, objects) or []
    if problems:
        raise InputError.of(problems)
    if not tasks:
        raise InputError("There are no tasks to evaluate on.", _GIVE_TASKS, "data.eval")
    system = {"role": "system", "content": config.data.system_prompt}
    if any(system in task.prompt for task in tasks):
        notes.append(
            f"Both models get the run's system prompt, {excerpt(system['content'])}. "
            "To leave it out, add --set data.system_prompt=null."
        )
    like = [replace(task, prompt=[]) for task in own]  # the system prompt is settled already
    tasks = asked_like(like, tasks, config.data, workload.is_graded(config, objects))
    split = workload.with_identity(Split(), tasks, workload.choose_env(config, objects))
    if copies := len(tasks) - len(distinct := split.pick(tasks, len(tasks))):
        notes.append(f"{copies} of {len(tasks)} tasks are copies of others, and count once.")
    return distinct
