"""What a run's folder records of its start, and of the tasks that have shaped an adapter."""

import logging
import os
import secrets
import sys
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path

from art_unsloth.backends.hardware import describe_hardware
from art_unsloth.config import Config
from art_unsloth.data.layout import shared_system_prompt
from art_unsloth.runs import files
from art_unsloth.runs.folder import SEEN_TASKS, RunFolder
from art_unsloth.runs.kept_tasks import keep_tasks
from art_unsloth.runs.step_log import last_step
from art_unsloth.training.job import Job
from art_unsloth.training.job.context import opening_of
from art_unsloth.training.job.split import Split
from art_unsloth.training.resume import code_digests, file_digests, tasks_digest
from art_unsloth.types import Task

logger = logging.getLogger(__name__)

_OPENINGS_READ = 4
_PACKAGES = (
    *("art-unsloth", "torch", "transformers", "trl", "peft", "bitsandbytes"),
    *("unsloth", "unsloth_zoo", "vllm", "wandb"),
)


def record_start(folder: RunFolder, job: Job, settings: Config, is_forced: bool) -> None:
    known, versions = folder.info(), {"python": sys.version.split()[0]}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    folder.begin(
        settings,
        status="running",
        kind=job.kind,
        steps=job.steps,
        problems=len(job.tasks) if job.kind == "adapt" else None,
        supervised_steps=job.sft_data.steps if job.sft_data else None,
        error=None,
        pid=os.getpid(),
        processes=job.processes,
        id=known.get("id") or secrets.token_hex(4),
        started=known.get("started") or now(),
        ended=None,
        backend=job.choice.backend,
        revision=job.config.model.revision,
        system_prompt=_own_system_prompt(job),
        memory_plan=job.memory_plan,
        hardware=describe_hardware(),
        packages=versions,
        tasks_sha256=tasks_digest(job),
        code_sha256=code_digests(settings),
        files_sha256=file_digests(settings),
        forced=is_forced,
        # Kept across a rewind, as W&B cannot take rows back.
        furthest_step=max(known.get("furthest_step", -1), last_step(folder.metrics)),
    )


def _own_system_prompt(job: Job) -> str | None:
    """One that the tasks, the transcripts or the environment bring, in place of the setting."""
    tasks = job.trained_tasks
    prompts = [task.prompt for task in tasks or (job.sft_data.tasks if job.sft_data else ())]
    if job.env.is_users and tasks:  # it may be slow to reset
        prompts = [opening_of(task, job.env)[0] for task in tasks[:_OPENINGS_READ]]
    shared = shared_system_prompt(prompts)
    return None if shared == job.config.data.system_prompt else shared


def rewind(folder: RunFolder, job: Job, changes: list[str] | None) -> None:
    """Take the folder back to its last saved step. `changes` is None unless this is a resume."""
    if job.kind != "adapt" and not (folder.path / SEEN_TASKS).exists():
        record_seen(folder.path, job, job.trained_tasks)
    keep_tasks(folder.eval_tasks, job.eval_tasks)
    folder.rewind(step := folder.saved_step())
    logger.info("Run folder: %s", folder.path)
    if changes is not None:
        logger.info("Resuming after step %d.", step)
    for file in folder.info()["code_copies"]:
        if Path(file).is_relative_to(folder.path):
            logger.warning("The original code is gone, so the run uses its own copy, %s.", file)
    for change in changes or ():
        logger.warning("Since the run last started: %s", change)
    logger.info("Backend: %s, because %s.", job.choice.backend, job.choice.reason)


def record_seen(folder: Path, job: Job, tasks: Iterable[Task], transcripts: bool = True) -> None:
    """List what has shaped an adapter, so that no later evaluation calls it held out.

    The list holds digests, as task files may move or change, or may have been Python objects.
    """
    seen = set(map(Split(identity=job.split.identity).digest, tasks))
    seen.update(map(Split().digest, job.sft_data.tasks if job.sft_data and transcripts else ()))
    seen.update(job.start.seen() if job.start else ())
    write_seen(folder, seen)


def write_seen(folder: Path, seen: set[str]) -> None:
    files.write_text(folder / SEEN_TASKS, "".join(f"{digest}\n" for digest in sorted(seen)))


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
