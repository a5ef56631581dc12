"""From settings to a run that is ready to open: checked, audited, and with its folder."""

import functools
import logging
import time
from collections.abc import Sequence
from dataclasses import replace

from art_unsloth.backends.launch import Launch
from art_unsloth.config import Config
from art_unsloth.config.schema import FROM_PYTHON, RewardSettings
from art_unsloth.errors import Problem
from art_unsloth.preflight.checking import check_job
from art_unsloth.preflight.reward_audit import quick_audit
from art_unsloth.runs.folder import RunFolder
from art_unsloth.training.distributed import across
from art_unsloth.training.job import Job
from art_unsloth.training.job.workload import NO_OBJECTS, PythonObjects
from art_unsloth.training.lifecycle import RunSetup
from art_unsloth.training.resume import require_same_run, with_own_start
from art_unsloth.types import Kind
from art_unsloth.user_code.calling import CallTimeoutError

logger = logging.getLogger(__name__)


def prepare_run(
    kind: Kind,
    config: Config,
    folder: RunFolder,
    is_resumed: bool = False,
    objects: PythonObjects = NO_OBJECTS,
    found: Sequence[Problem] = (),
    force: bool = False,
    is_quiet: bool = False,
) -> tuple[Job, RunSetup]:
    """Nothing is written yet. `is_quiet` leaves out the check's notes and the audit."""
    began, resume = time.monotonic(), folder if is_resumed else None
    objects = replace(objects, split_version=folder.split_version) if resume else objects
    own, was_4bit = with_own_start(config, resume), resume and resume.settings().model.load_in_4bit
    report = check_job(own, objects, found, kind, force=force, was_4bit=bool(was_4bit))
    job = across(report.require_job(), Launch.current())
    for note in () if is_quiet else report.notes:
        logger.warning(note)
    if config.health.audit and kind == "grpo" and not (resume or is_quiet):
        _warn_of_cheats(job)
    stored = _as_stored(report.require_job(), objects)
    stored.model.adapter, stored.model.revision = config.model.adapter, config.model.revision
    check_resume = functools.partial(require_same_run, folder, stored, job) if resume else None
    return job, RunSetup(folder, stored, check_resume, force, began)


def _warn_of_cheats(job: Job) -> None:
    try:
        for finding in quick_audit(job.tasks, job.rewards, job.env, job.config).findings:
            logger.warning("Audit: %s", finding)
    except CallTimeoutError as error:
        logger.warning("The audit was given up. %s", error)


def _as_stored(job: Job, objects: PythonObjects) -> Config:
    """The settings, marked where Python objects replaced them, so that no rerun differs unseen."""
    config = job.config.model_copy(deep=True)
    if objects.tasks is not None:
        config.data.train = FROM_PYTHON
    if objects.eval_tasks is not None:
        config.data.eval = FROM_PYTHON
    if objects.transcripts is not None:
        config.sft.data = FROM_PYTHON
    if objects.env is not None:
        config.env.use = objects.env if isinstance(objects.env, str) else FROM_PYTHON
    if objects.agent is not None:
        config.env.agent = objects.agent if isinstance(objects.agent, str) else FROM_PYTHON
        config.env.command = None
    if objects.tools is not None:
        config.env.tools = [
            tool if isinstance(tool, str) else FROM_PYTHON for tool in objects.tools
        ]
    if objects.rewards:
        config.rewards = [
            RewardSettings(use=FROM_PYTHON, name=reward.name, weight=reward.weight)
            if callable(source)
            else RewardSettings.model_validate(source)
            for source, reward in zip(objects.rewards, job.rewards, strict=False)
        ]
    return config
