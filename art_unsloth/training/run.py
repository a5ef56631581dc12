"""A run from end to end: check, load, train, and leave the folder in a state that says so."""

import logging
import os
import secrets
import shlex
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

from art_unsloth.audit import quick_audit
from art_unsloth.backends.hardware import describe_hardware
from art_unsloth.backends.loading import load_backend
from art_unsloth.config import Config
from art_unsloth.config.files import to_yaml
from art_unsloth.config.schema import FROM_PYTHON, RewardSettings
from art_unsloth.errors import ExplainedError, Problem, describe
from art_unsloth.rewards.building import closing_models
from art_unsloth.runs import files
from art_unsloth.runs.folder import RunFolder
from art_unsloth.runs.step_log import last_step, read_rows
from art_unsloth.runs.wandb_log import WandbLog
from art_unsloth.training.checking import check_job
from art_unsloth.training.failures import explaining_failures
from art_unsloth.training.job import Job, Kind
from art_unsloth.training.resuming import fingerprint, require_same_run
from art_unsloth.training.stopping import StopRequests
from art_unsloth.training.terminal import copying_to, show_log_messages
from art_unsloth.training.workload import NOTHING_GIVEN, Given

logger = logging.getLogger(__name__)

_PACKAGES = (
    *("art-unsloth", "torch", "transformers", "trl", "peft", "bitsandbytes"),
    *("unsloth", "unsloth_zoo", "vllm", "wandb"),
)


@dataclass(frozen=True)
class RunResult:
    folder: Path
    adapter: Path
    summary: dict[str, Any]


def run_training(
    config: Config,
    given: Given = NOTHING_GIVEN,
    *,
    output_dir: Path | None = None,
    resume: RunFolder | None = None,
    found: Sequence[Problem] = (),
    kind: Kind = "grpo",
    force: bool = False,
) -> RunResult:
    """`found` are the problems that the settings themselves had."""
    show_log_messages()
    folder = resume or RunFolder.fresh(output_dir, config.name)
    force = force or folder.info().get("forced", False)
    report = check_job(config, given, found, resume.kind if resume else kind, force=force)
    job = report.require_job()
    for note in report.notes:
        logger.warning(note)
    if config.health.audit and job.kind == "grpo" and not resume:
        _warn_of_cheats(job)
    stored = _as_stored(job, given)
    stop = StopRequests()
    with folder.locked(), stop.listening(), closing_models(job.rules.rewards):
        if resume:
            require_same_run(folder, stored, job)
        else:
            folder.require_unused()  # another process may have got there since
        with copying_to(folder.log):
            _begin(folder, job, stored)
            folder.record(forced=force)
            try:
                with explaining_failures(config):
                    summary = _train(job, folder, stored, stop)
            except BaseException as error:
                _record_end(folder, error)
                raise
        folder.record(status="finished", ended=_now())
    return RunResult(folder.path, folder.adapter, summary)


def program_name() -> str:
    """How the user started this program, for the commands that it suggests."""
    started = Path(sys.argv[0])
    return (
        f"python {shlex.quote(str(started))}" if started.name == "train_agent.py" else "art-unsloth"
    )


def _warn_of_cheats(job: Job) -> None:
    for finding in quick_audit(job.tasks, job.rules.rewards, job.rules.env, job.config).findings:
        logger.warning("Audit: %s", finding)


def _as_stored(job: Job, given: Given) -> Config:
    """The settings, marked where Python objects replaced them, so that no rerun differs unseen."""
    config = job.config.model_copy(deep=True)
    if given.tasks is not None:
        config.data.train = FROM_PYTHON
    if given.eval_tasks is not None:
        config.data.eval = FROM_PYTHON
    if given.transcripts is not None:
        config.sft.data = FROM_PYTHON
    if given.env is not None:
        config.env.use = given.env if isinstance(given.env, str) else FROM_PYTHON
    if given.tools is not None:
        config.env.tools = [tool if isinstance(tool, str) else FROM_PYTHON for tool in given.tools]
    if given.rewards:
        config.rewards = [
            RewardSettings(use=FROM_PYTHON, name=reward.name, weight=reward.weight)
            if callable(source)
            else RewardSettings.model_validate(source)
            for source, reward in zip(given.rewards, job.rules.rewards, strict=False)
        ]
    return config


def _begin(folder: RunFolder, job: Job, stored: Config) -> None:
    known = folder.info()
    files.write_text(folder.config, to_yaml(stored))
    folder.record(
        status="running",
        kind=job.kind,
        steps=job.steps,
        supervised_steps=job.lessons.steps if job.lessons else None,
        error=None,
        pid=os.getpid(),
        id=known.get("id") or secrets.token_hex(4),
        started=known.get("started") or _now(),
        ended=None,
        backend=job.choice.backend,
        memory_plan=job.plan and job.plan.as_dict(),
        hardware=describe_hardware(),
        packages=_versions(),
        tasks_sha256=fingerprint(job),
        # Kept across the rewind below, as W&B cannot take rows back.
        furthest_step=max(known.get("furthest_step", -1), last_step(folder.metrics)),
    )
    step = folder.last_checkpoint_step()
    folder.rewind(step)
    logger.info("Run folder: %s", folder.path)
    if known:
        logger.info("Resuming after step %d.", step)
    logger.info("Backend: %s, because %s.", job.choice.backend, job.choice.reason)


def _train(job: Job, folder: RunFolder, stored: Config, stop: StopRequests) -> dict[str, Any]:
    config, info, began = job.config, folder.info(), time.perf_counter()
    wandb = WandbLog(
        config.wandb,
        folder=folder.path,
        config=stored.model_dump(mode="json"),
        run_id=info["id"],
        logged_through=info["furthest_step"] if "wandb" in info else None,
    )
    summary: dict[str, Any] = {}
    try:
        folder.record(wandb=wandb.info)
        with tempfile.TemporaryDirectory(prefix="art-unsloth-") as scratch:
            logger.info("Loading %s.", config.model.name)
            with stop.safe_to_interrupt(), explaining_failures(config, is_loading=True):
                backend = load_backend(
                    job.choice, config, job.rules.chat, job.context_length, Path(scratch)
                )
            logger.info("Loaded on %s, in %s.", backend.model.device, backend.model.dtype)
            folder.record(device=str(backend.model.device), dtype=str(backend.model.dtype))
            from art_unsloth.backends.memory import PeakMemory
            from art_unsloth.training.stages import Workplace, run_stages

            memory = PeakMemory(backend.model.device)
            with memory.watching():
                comparisons = run_stages(Workplace(job, backend, folder, wandb, stop, memory))
        summary = {
            **comparisons,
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
    step, warming = folder.last_checkpoint_step(), folder.warm_start.last_checkpoint_step()
    if step or warming or isinstance(error, KeyboardInterrupt):
        saved = f"step {warming} of its warm start" if warming and not step else f"step {step}"
        command = f"{program_name()} --resume {shlex.quote(str(folder.path))}"
        logger.warning("The run is saved up to %s. Continue it with:\n  %s", saved, command)


def _versions() -> dict[str, str]:
    versions = {"python": sys.version.split()[0]}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
