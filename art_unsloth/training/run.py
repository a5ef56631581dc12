"""A training run: its check, its audit and its stages."""

import functools
import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from art_unsloth.audit import quick_audit
from art_unsloth.backends.launch import Launch
from art_unsloth.config import Config
from art_unsloth.config.schema import FROM_PYTHON, RewardSettings
from art_unsloth.errors import Problem
from art_unsloth.runs.folder import RunFolder
from art_unsloth.training.checking import check_job
from art_unsloth.training.conducting import RunResult, conduct
from art_unsloth.training.job import Job
from art_unsloth.training.launched import across, assist, lead
from art_unsloth.training.resuming import require_same_run, with_own_start
from art_unsloth.training.terminal import show_log_messages
from art_unsloth.training.workload import NOTHING_GIVEN, Given
from art_unsloth.types import Kind

logger = logging.getLogger(__name__)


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
    launch = Launch.current()
    force = force or bool(resume and resume.info().get("forced"))
    asked, config = config.model, with_own_start(config, resume)
    given = replace(given, split_version=resume.split_version) if resume else given
    if launch.rank:
        job = check_job(config, given, found, kind, force=force).require_job()
        return assist(launch, across(job, launch))
    folder = resume or RunFolder.fresh(output_dir, config.name)
    report = check_job(config, given, found, kind, force=force)
    job = report.require_job()
    for note in report.notes:
        logger.warning(note)
    if config.health.audit and job.kind == "grpo" and not resume:
        _warn_of_cheats(job)
    stored, job = _as_stored(job, given), across(job, launch)
    stored.model.adapter, stored.model.revision = asked.adapter, asked.revision
    require_same = functools.partial(require_same_run, folder, stored, job) if resume else None
    return lead(launch, lambda work: conduct(job, folder, stored, work, require_same, force))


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
