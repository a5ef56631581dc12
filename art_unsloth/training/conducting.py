"""What every run does around its work: load, log, and leave a folder that says how it went."""

import logging
import os
import secrets
import shlex
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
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
from art_unsloth.runs.folder import SEEN_TASKS, RunFolder
from art_unsloth.runs.kept_tasks import keep_tasks
from art_unsloth.runs.step_log import last_step, read_rows
from art_unsloth.runs.wandb_log import WandbLog, settings_to_send
from art_unsloth.training.context import opening_of
from art_unsloth.training.digests import code_digests, file_digests, tasks_digest
from art_unsloth.training.failures import explaining_failures
from art_unsloth.training.job import Job
from art_unsloth.training.loading import load_model
from art_unsloth.training.resuming import allowed_changes
from art_unsloth.training.seen import record_seen
from art_unsloth.training.stopping import StopRequests
from art_unsloth.training.terminal import copying_to

if TYPE_CHECKING:
    from art_unsloth.training.stage import Workplace

logger = logging.getLogger(__name__)

Work = Callable[["Workplace"], dict[str, Any]]  # returns its part of the summary

_OPENINGS_READ = 4
_PACKAGES = (
    *("art-unsloth", "torch", "transformers", "trl", "peft", "bitsandbytes"),
    *("unsloth", "unsloth_zoo", "vllm", "wandb"),
)


@dataclass(frozen=True)
class RunResult:
    folder: Path
    adapter: Path  # `adapt` leaves none here, but one beside each problem's result
    summary: dict[str, Any]


def conduct(
    job: Job,
    folder: RunFolder,
    stored: Config,
    work: Work,
    require_same: Callable[[], None] | None,
    force: bool,
) -> RunResult:
    """`stored` are the settings as the folder keeps them. `require_same` is given on a resume."""
    stop, folder = StopRequests(), folder.claimed()
    with folder.locked(), stop.listening(), closing_models(job.rules.rewards):
        if require_same:
            require_same()
        else:
            folder.require_unused()  # another process may have got there since
        changes = allowed_changes(folder, stored) if require_same else []
        with explaining_failures(job.config):
            _record_start(folder, job, stored, force)
        with copying_to(folder.log):
            try:
                with explaining_failures(job.config):
                    _prepare(folder, job, changes, is_resumed=bool(require_same))
                    summary = _load_and_work(job, folder, stored, work, stop)
                    folder.record(status="finished", ended=_now())
            except BaseException as error:
                _record_end(folder, error)
                raise
            finally:
                with suppress(OSError):  # a full disk must not hide its own message
                    folder.copy_late_imports()
    return RunResult(folder.path, folder.adapter, summary)


def program_name() -> str:
    """How the user started this program, for the commands that it suggests."""
    started = Path(sys.argv[0])
    return (
        f"python {shlex.quote(str(started))}" if started.name == "train_agent.py" else "art-unsloth"
    )


def _record_start(folder: RunFolder, job: Job, stored: Config, force: bool) -> None:
    known = folder.info()
    folder.begin(
        stored,
        status="running",
        kind=job.kind,
        steps=job.steps,
        problems=len(job.tasks) if job.kind == "adapt" else None,
        supervised_steps=job.lessons.steps if job.lessons else None,
        error=None,
        pid=os.getpid(),
        processes=job.processes,
        id=known.get("id") or secrets.token_hex(4),
        started=known.get("started") or _now(),
        ended=None,
        backend=job.choice.backend,
        revision=job.config.model.revision,
        system_prompt=_own_system_prompt(job),
        memory_plan=job.plan and job.plan.as_dict(),
        hardware=describe_hardware(),
        packages=_versions(),
        tasks_sha256=tasks_digest(job),
        code_sha256=code_digests(stored),
        files_sha256=file_digests(stored),
        forced=force,
        # Kept across a rewind, as W&B cannot take rows back.
        furthest_step=max(known.get("furthest_step", -1), last_step(folder.metrics)),
    )


def _own_system_prompt(job: Job) -> str | None:
    """One that the tasks, the transcripts or the environment bring, in place of the setting."""
    env, tasks = job.rules.env, job.trained_tasks
    prompts = [task.prompt for task in tasks or (job.lessons.tasks if job.lessons else ())]
    if env.is_users and tasks:  # it may be slow to reset
        prompts = [opening_of(task, env)[0] for task in tasks[:_OPENINGS_READ]]
    shared = shared_system_prompt(prompts)
    return None if shared == job.config.data.system_prompt else shared


def _prepare(folder: RunFolder, job: Job, changes: list[str], is_resumed: bool) -> None:
    if job.kind != "adapt" and not (folder.path / SEEN_TASKS).exists():
        record_seen(folder.path, job, job.trained_tasks)
    keep_tasks(folder.eval_tasks, job.eval_tasks)
    step = folder.saved_step()
    folder.rewind(step)
    logger.info("Run folder: %s", folder.path)
    if is_resumed:
        logger.info("Resuming after step %d.", step)
    for file in folder.info()["code_copies"]:
        if Path(file).is_relative_to(folder.path):
            logger.warning("The original code is gone, so the run uses its own copy, %s.", file)
    for change in changes:
        logger.warning("Since the run last started: %s", change)
    logger.info("Backend: %s, because %s.", job.choice.backend, job.choice.reason)


def _load_and_work(
    job: Job, folder: RunFolder, stored: Config, work: Work, stop: StopRequests
) -> dict[str, Any]:
    config, info, began = job.config, folder.info(), time.perf_counter()
    wandb = WandbLog(
        config.wandb,
        folder=folder.path,
        config=settings_to_send(stored),
        run_id=info["id"],
        logged_through=info["furthest_step"] if "wandb" in info else None,
    )
    summary: dict[str, Any] = {}
    try:
        folder.record(wandb=wandb.info)
        with ExitStack() as cleanup:
            with stop.safe_to_interrupt():
                backend = load_model(job, cleanup)
            logger.info("Loaded on %s, in %s.", backend.model.device, backend.model.dtype)
            folder.record(device=str(backend.model.device), dtype=str(backend.model.dtype))
            from art_unsloth.backends.memory import PeakMemory
            from art_unsloth.training.stage import Workplace

            memory = PeakMemory(backend.model.device)
            with memory.watching():
                results = work(Workplace(job, backend, folder, wandb, stop, memory))
        summary = {
            "kind": job.kind,
            "memory": {
                "kind": memory.kind,
                "planned_gib": job.plan and round(job.plan.peak_gib, 2),
                "measured_gib": round(memory.gib, 2),
            },
            "alarms": [row["name"] for row in read_rows(folder.alarms)],
            "model": config.model.name,
            "steps": job.steps,
            "seconds": round(time.perf_counter() - began, 1),
            **results,
        }
        files.write_json(folder.summary, summary)
        return summary
    finally:
        wandb.finish(summary, failed=not summary and not stop.requested)


def _record_end(folder: RunFolder, error: BaseException) -> None:
    with suppress(OSError):  # a full disk must not hide its own message
        if isinstance(error, KeyboardInterrupt):
            folder.record(status="stopped", ended=_now())
        else:
            cause = str(error) if isinstance(error, ExplainedError) else describe(error)
            folder.record(status="failed", ended=_now(), error=cause)
    step, warming = folder.saved_step(), folder.warm_start.last_checkpoint_step()
    if step or warming or isinstance(error, KeyboardInterrupt):
        saved = f"step {warming} of its warm start" if warming and not step else f"step {step}"
        if folder.kind == "adapt":
            saved = f"problem {len(folder.problem_results())}"
        command = f"{program_name()} --resume {shlex.quote(str(folder.path))}"
        if (count := folder.info().get("processes", 1)) > 1:
            command = f"{command}\nunder the same launcher, with its {count} processes."
        logger.warning("The run is saved up to %s. Continue it with:\n  %s", saved, command)


def _versions() -> dict[str, str]:
    versions = {"python": sys.version.split()[0]}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
