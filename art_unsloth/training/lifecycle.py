"""Opening and closing a run, so that its folder always says how it stands."""

import logging
import os
import secrets
import shlex
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

from art_unsloth.backends.hardware import describe_hardware
from art_unsloth.config import Config
from art_unsloth.data.layout import shared_system_prompt
from art_unsloth.errors import ExplainedError, describe
from art_unsloth.rewards.building import closing_models
from art_unsloth.runs import files
from art_unsloth.runs.files import last_step, read_rows
from art_unsloth.runs.folder import SEEN_TASKS, RunFolder, keep_tasks
from art_unsloth.runs.wandb_log import WandbLog, settings_to_send
from art_unsloth.training.clock import Clock
from art_unsloth.training.failures import explaining_failures
from art_unsloth.training.job import Job
from art_unsloth.training.job.context import opening_of
from art_unsloth.training.resume import allowed_changes, code_digests, file_digests, tasks_digest
from art_unsloth.training.run import Run, load_model
from art_unsloth.training.seen import record_seen
from art_unsloth.training.terminal import StopRequests, copying_to, program_name

if TYPE_CHECKING:
    from art_unsloth.backends.backend import Backend

logger = logging.getLogger(__name__)

_OPENINGS_READ = 4
_PACKAGES = (
    *("art-unsloth", "torch", "transformers", "trl", "peft", "bitsandbytes"),
    *("unsloth", "unsloth_zoo", "vllm", "wandb"),
)


@dataclass(frozen=True)
class RunSetup:
    folder: RunFolder
    settings: Config  # as the folder stores them
    check_resume: Callable[[], None] | None = None  # given if the folder's run is continued
    is_forced: bool = False
    began: float = field(default_factory=time.monotonic)  # grpo.max_time counts from here
    backend: "Backend | None" = None  # if the model is already loaded


@contextmanager
def open_run(job: Job, setup: RunSetup) -> Iterator[Run]:
    """Lock the folder and load the model. However the block ends, the folder then says how."""
    stop, folder = StopRequests(), setup.folder.claimed()
    with folder.locked(), stop.listening(), closing_models(job.rewards):
        (setup.check_resume or folder.require_unused)()  # under the lock, as others may race us
        changes = allowed_changes(folder, setup.settings) if setup.check_resume else None
        with explaining_failures(job.config):
            _record_start(folder, job, setup.settings, setup.is_forced)
        with copying_to(folder.log), _recording_failure(folder), explaining_failures(job.config):
            clock = Clock(folder)
            _rewind(folder, job, changes)
            with _logging_to_wandb(folder, setup.settings, stop) as (wandb, summary):
                with ExitStack() as cleanup:
                    cleanup.callback(clock.record)
                    with stop.safe_to_interrupt():
                        backend = setup.backend or load_model(job, cleanup)
                    from art_unsloth.backends.memory import PeakMemory

                    device, dtype = backend.model.device, backend.model.dtype
                    logger.info("Loaded on %s, in %s.", device, dtype)
                    folder.record(device=str(device), dtype=str(dtype))
                    cleanup.enter_context((memory := PeakMemory(device)).watching())
                    deadline = setup.began + job.config.grpo.max_seconds
                    run = Run(job, backend, folder, wandb, stop, memory, clock, deadline=deadline)
                    yield run
                if run.summary:  # or else it has only paused
                    run.summary = _about(run) | run.summary
                    files.write_json(folder.summary, run.summary)
                summary |= run.summary or {"steps": run.step}
            folder.record(status="finished" if run.summary else "stopped", ended=_now())


def _record_start(folder: RunFolder, job: Job, settings: Config, is_forced: bool) -> None:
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
        is_new=known.get("is_new", not known),  # until it has decided whether it needs a rescue
        pid=os.getpid(),
        processes=job.processes,
        id=known.get("id") or secrets.token_hex(4),
        started=known.get("started") or _now(),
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
    if job.env.agent:  # it will send its own to `serve` too
        return None
    tasks = job.trained_tasks
    prompts = [task.prompt for task in tasks or (job.sft_data.tasks if job.sft_data else ())]
    if job.env.is_users and tasks:  # it may be slow to reset
        prompts = [opening_of(task, job.env)[0] for task in tasks[:_OPENINGS_READ]]
    shared = shared_system_prompt(prompts)
    return None if shared == job.config.data.system_prompt else shared


def _rewind(folder: RunFolder, job: Job, changes: list[str] | None) -> None:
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


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def _about(run: Run) -> dict[str, Any]:
    job, rows = run.job, list(read_rows(run.folder.metrics))
    peak = max([run.memory.gib, *(row.get("memory/peak_gib", 0) for row in rows)])
    planned = job.planned_gib and round(job.planned_gib, 2)
    return {
        "kind": job.kind,
        "memory": {"kind": run.memory.kind, "planned_gib": planned, "measured_gib": round(peak, 2)},
        "alarms": [row["name"] for row in read_rows(run.folder.alarms)],
        "failed_episodes": sum(row.get("episodes/failed", 0) for row in rows),
        "model": job.config.model.name,
        "steps": job.steps if job.kind == "adapt" else run.step,
        "seconds": run.clock.seconds,
    }


@contextmanager
def _logging_to_wandb(
    folder: RunFolder, settings: Config, stop: StopRequests
) -> Iterator[tuple[WandbLog, dict[str, Any]]]:
    """The dict takes the summary to send at the end."""
    info, summary = folder.info(), dict[str, Any]()
    wandb = WandbLog(
        settings.wandb,
        folder=folder.path,
        config=settings_to_send(settings),
        run_id=info["id"],
        logged_through=info["furthest_step"] if "wandb" in info else None,
    )
    try:
        folder.record(wandb=wandb.info)
        yield wandb, summary
    finally:
        wandb.finish(summary, failed=not summary and not stop.requested)


@contextmanager
def _recording_failure(folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        is_stopped = isinstance(error, KeyboardInterrupt)
        cause = str(error) if isinstance(error, ExplainedError) else describe(error)
        ending = {"status": "stopped"} if is_stopped else {"status": "failed", "error": cause}
        with suppress(OSError):  # a full disk must not hide its own message
            folder.record(**ending, ended=_now())
        step, warming = folder.saved_step(), folder.warm_start.last_checkpoint_step()
        if step or warming or is_stopped:
            saved = f"step {warming} of its warm start" if warming and not step else f"step {step}"
            if folder.kind == "adapt":
                saved = f"problem {len(folder.problem_results())}"
            command = f"{program_name()} --resume {shlex.quote(str(folder.path))}"
            if (count := folder.info().get("processes", 1)) > 1:
                command = f"{command}\nunder the same launcher, with its {count} processes."
            logger.warning("The run is saved up to %s. Continue it with:\n  %s", saved, command)
        raise
    finally:
        with suppress(OSError):
            folder.copy_late_imports()
