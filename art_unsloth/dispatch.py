"""Settings that name coding problems and no tasks are `adapt`'s, whichever command gets them."""

from collections.abc import Sequence
from pathlib import Path

from art_unsloth.audit import Audit
from art_unsloth.audit.references import grading_reward, unpaid_references
from art_unsloth.config import Config
from art_unsloth.config.schema import DataSettings
from art_unsloth.errors import InputError, Problem
from art_unsloth.runs.folder import RunFolder
from art_unsloth.testtime.auditing import audit_adaptation
from art_unsloth.testtime.checking import check_adaptation
from art_unsloth.testtime.run import run_adaptation
from art_unsloth.training.auditing import audit_job
from art_unsloth.training.checking import check_job
from art_unsloth.training.conducting import RunResult
from art_unsloth.training.job import Report
from art_unsloth.training.launched import join_launch
from art_unsloth.training.run import run_training
from art_unsloth.training.workload import NOTHING_GIVEN, Given
from art_unsloth.types import Kind


def kind_of(config: Config, asked: Kind = "grpo", given: Given = NOTHING_GIVEN) -> Kind:
    has_own_tasks = given.tasks is not None or config.data.train != DataSettings().train
    return "adapt" if asked == "grpo" and config.names_problems and not has_own_tasks else asked


def with_tasks(config: Config) -> Config:
    """For what reads tasks or rewards, and would take the default ones for those of `adapt`."""
    if kind_of(config) == "adapt":
        cause = "These settings are for `adapt`, which has no tasks until it runs."
        raise InputError(cause, "Run it, and read them among its rollouts.")
    return config


def run(
    asked: Kind,
    config: Config,
    given: Given = NOTHING_GIVEN,
    *,
    output_dir: Path | None = None,
    resume: RunFolder | None = None,
    found: Sequence[Problem] = (),
    force: bool = False,
) -> RunResult:
    kind = resume.kind if resume else kind_of(config, asked, given)
    join_launch(config, kind)
    if kind == "adapt":
        return run_adaptation(
            config, output_dir=output_dir, resume=resume, found=found, force=force
        )
    if resume and asked == "adapt":
        raise InputError(f"{resume.path} is not a run of `adapt`.", "Resume it with `train`.")
    return run_training(
        config, given, output_dir=output_dir, resume=resume, found=found, kind=kind, force=force
    )


def check(
    config: Config,
    given: Given = NOTHING_GIVEN,
    found: Sequence[Problem] = (),
    *,
    vram: float | None = None,
    fit: bool = False,
) -> Report:
    if kind_of(config, given=given) == "adapt":
        return check_adaptation(config, found, vram=vram, fit=fit)[0]
    report = check_job(config, given, found, vram=vram, fit=fit)
    # A run only warns of this for a reward of the user's, which may want another kind of reply.
    job = report.job
    is_tried = job and config.health.audit and not (job.rules.env.is_users or job.rules.env.tools)
    grader = grading_reward(job.rules.rewards) if job and is_tried else None
    if job and grader and grader.span is None:  # check_job has tried the built-in one
        unpaid = unpaid_references(job.tasks, grader)
        report.problems += [Problem(each.cause, each.fix, "rewards") for each in unpaid]
    return report


def audit(config: Config, sample: int = 0) -> Audit:
    if kind_of(config) != "adapt":
        return audit_job(config, sample=sample)
    if sample:
        fix = "Leave --sample out. `adapt --test-mode` plays real groups."
        raise InputError("`adapt` has no tasks until it runs.", fix)
    return audit_adaptation(config)
