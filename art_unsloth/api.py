"""The functions that programs call."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from art_unsloth.children import reaping_after_kill
from art_unsloth.config import Config as Config
from art_unsloth.config.loading import Source, load_config
from art_unsloth.config.schema import DataSettings
from art_unsloth.deploy.comparison import compare_models
from art_unsloth.deploy.exports import export as export
from art_unsloth.errors import InputError, Problem, collecting
from art_unsloth.preflight.checking import Report, check_job
from art_unsloth.preflight.preview import preview
from art_unsloth.preflight.probe import probe_job
from art_unsloth.preflight.reward_audit import Audit, grading_reward, unpaid_references
from art_unsloth.preflight.reward_audit.job import audit_job
from art_unsloth.preflight.starting import prepare_run
from art_unsloth.rewards.building import RewardSource
from art_unsloth.rewards.functions import group_reward as group_reward
from art_unsloth.rewards.functions import reward as reward
from art_unsloth.runs.folder import RunFolder
from art_unsloth.runs.trained import Trained
from art_unsloth.testtime.run import audit_adaptation, check_adaptation, run_adaptation
from art_unsloth.training import distributed, grpo
from art_unsloth.training.job.workload import NO_OBJECTS, PythonObjects
from art_unsloth.training.run import RunResult
from art_unsloth.training.sft import train as train_supervised
from art_unsloth.training.terminal import show_log_messages
from art_unsloth.types import Kind

ToolSources = Sequence[Callable[..., Any] | tuple[Callable[..., Any], Mapping[str, Any]] | str]
logger = logging.getLogger(__name__)


def train(
    config: Source | None = None,
    *,
    tasks: Iterable[Any] | None = None,
    eval_tasks: Iterable[Any] | None = None,
    rewards: Sequence[RewardSource] | None = None,
    env: Any = None,
    agent: Any = None,
    tools: ToolSources | None = None,
    transcripts: Iterable[Any] | None = None,
    output_dir: str | Path | None = None,
    resume: str | Path | None = None,
    force: bool = False,
) -> RunResult:
    """Train with GRPO, after a warm start on `transcripts`. Objects replace their settings.

    Raises InputError if the input is at fault, and RunError if the run fails for a known reason.
    """
    objects = PythonObjects(tasks, eval_tasks, rewards, env, tools, transcripts, agent)
    return _run("grpo", config, objects, output_dir, resume, force)


def sft(
    config: Source | None = None,
    *,
    transcripts: Iterable[Any] | None = None,
    tools: ToolSources | None = None,
    output_dir: str | Path | None = None,
    resume: str | Path | None = None,
    force: bool = False,
) -> RunResult:
    """Train on written conversations, with loss on the assistant's tokens only."""
    return _run(
        "sft",
        config,
        PythonObjects(tools=tools, transcripts=transcripts),
        output_dir,
        resume,
        force,
    )


def adapt(
    config: Source | None = None,
    *,
    output_dir: str | Path | None = None,
    resume: str | Path | None = None,
    force: bool = False,
) -> RunResult:
    """Adapt to each coding problem that `benchmark` names, from a fresh adapter."""
    config = "testtime-qwen" if config is None and resume is None else config
    return _run("adapt", config, PythonObjects(), output_dir, resume, force)


def check(
    config: Source | None = None,
    *,
    tasks: Iterable[Any] | None = None,
    eval_tasks: Iterable[Any] | None = None,
    rewards: Sequence[RewardSource] | None = None,
    env: Any = None,
    agent: Any = None,
    tools: ToolSources | None = None,
    transcripts: Iterable[Any] | None = None,
    vram: float | None = None,
) -> Report:
    """Find what would stop `train`, without loading any weights."""
    objects = PythonObjects(tasks, eval_tasks, rewards, env, tools, transcripts, agent)
    return check_settings(load_config(config), objects, vram=vram, fit=True)


def probe(
    config: Source | None = None,
    *,
    tasks: Iterable[Any] | None = None,
    eval_tasks: Iterable[Any] | None = None,
    rewards: Sequence[RewardSource] | None = None,
    env: Any = None,
    agent: Any = None,
    tools: ToolSources | None = None,
    transcripts: Iterable[Any] | None = None,
    force: bool = False,
) -> dict[str, Any]:
    """Try the model on a few tasks. Returns what `probe --json` prints."""
    show_log_messages()
    objects = PythonObjects(tasks, eval_tasks, rewards, env, tools, transcripts, agent)
    settings = with_tasks(load_config(config)) if tasks is None else load_config(config)
    report = check_job(settings, objects, force=force)
    for note in report.notes:
        logger.warning(note)
    with reaping_after_kill():
        return probe_job(report.require_job())


def audit(
    config: Source | None = None,
    *,
    tasks: Iterable[Any] | None = None,
    rewards: Sequence[RewardSource] | None = None,
    env: Any = None,
    agent: Any = None,
    tools: ToolSources | None = None,
    sample: int = 0,
) -> Audit:
    """Try the rewards on made-up replies, and on `sample` groups that the model plays."""
    objects = PythonObjects(tasks, None, rewards, env, tools, agent=agent)
    return audit_settings(load_config(config), sample, objects)


def evaluate(
    run: str | Path,
    *,
    checkpoint: int | str | None = None,
    against: str | Path | None = None,
    tasks: Iterable[Any] | None = None,
    rewards: Sequence[RewardSource] | None = None,
    env: Any = None,
    agent: Any = None,
    tools: ToolSources | None = None,
    samples: int | None = None,
    pass_score: float = 1.0,
    overrides: Mapping[str, Any] | None = None,
    by: str | None = None,
) -> dict[str, Any]:
    """What `eval --json` prints. `tasks` take the place of the held-out ones."""
    other = None if against is None else Trained.find(against)
    objects = PythonObjects(None, tasks, rewards, env, tools, agent=agent)
    return compare_models(
        Trained.find(run, checkpoint), other, objects, overrides, samples, pass_score, by
    )


def _run(
    kind: Kind,
    config: Source | None,
    objects: PythonObjects,
    output_dir: str | Path | None,
    resume: str | Path | None,
    force: bool,
) -> RunResult:
    if resume is not None and output_dir is not None:
        raise InputError("A resumed run stays in its own folder.", "Leave output_dir out.")
    folder = None if resume is None else RunFolder.existing(Path(resume))
    return run_job(
        kind,
        load_config(folder.config_source() if folder and config is None else config),
        objects,
        output_dir=None if output_dir is None else Path(output_dir),
        resume=folder,
        force=force,
    )


def kind_of(config: Config, asked: Kind = "grpo", objects: PythonObjects = NO_OBJECTS) -> Kind:
    """Settings that name coding problems and no tasks are for `adapt`, whatever the command."""
    has_own_tasks = objects.tasks is not None or config.data.train != DataSettings().train
    return "adapt" if asked == "grpo" and config.names_problems and not has_own_tasks else asked


def with_tasks(config: Config) -> Config:
    """For what reads tasks or rewards, and would take the default ones for those of `adapt`."""
    if kind_of(config) == "adapt":
        cause = "These settings are for `adapt`, which has no tasks until it runs."
        raise InputError(cause, "Run it, and read them among its rollouts.")
    return config


def run_job(
    asked: Kind,
    config: Config,
    objects: PythonObjects = NO_OBJECTS,
    *,
    output_dir: Path | None = None,
    resume: RunFolder | None = None,
    found: Sequence[Problem] = (),
    force: bool = False,
) -> RunResult:
    """Check the job, and run it. `found` are the problems that the settings themselves had."""
    show_log_messages()
    kind = resume.kind if resume else kind_of(config, asked, objects)
    if resume and asked == "adapt" != kind:
        raise InputError(f"{resume.path} is not a run of `adapt`.", "Resume it with `train`.")
    launch = distributed.join_launch(config, kind)
    force = force or bool(resume and resume.info().get("forced"))
    # Only the first of several processes writes a folder.
    folder = resume or (
        RunFolder(Path()) if launch.rank else RunFolder.fresh(output_dir, config.name)
    )
    with reaping_after_kill():
        if kind == "adapt":
            return run_adaptation(config, folder, bool(resume), found, force)
        job, setup = prepare_run(
            kind, config, folder, bool(resume), objects, found, force, is_quiet=bool(launch.rank)
        )
        if launch.rank:
            return distributed.follow(job, launch)
        if launch.processes > 1:
            return distributed.lead(job, setup, launch)
        return train_supervised(job, setup) if kind == "sft" else grpo.train(job, setup)


def check_settings(
    config: Config,
    objects: PythonObjects = NO_OBJECTS,
    found: Sequence[Problem] = (),
    *,
    vram: float | None = None,
    fit: bool = False,
) -> Report:
    if kind_of(config, objects=objects) == "adapt":
        return check_adaptation(config, found, vram=vram, fit=fit)[0]
    report = check_job(config, objects, found, vram=vram, fit=fit)
    if (inputs := report.inputs) and inputs.all_tasks and inputs.env:
        report.facts |= preview(inputs.config, inputs.all_tasks, inputs.env, inputs.chat)
    # A run only warns of this for a reward of the user's, which may want another kind of reply.
    job = report.job
    is_tried = job and config.health.audit and not (job.env.is_users or job.env.tools)
    grader = grading_reward(job.rewards) if job and is_tried else None
    if job and grader and grader.span is None:  # check_job has tried the built-in one
        with collecting(report.problems, "rewards"):
            unpaid = unpaid_references(job.tasks, grader)
            report.problems += [Problem(each.cause, each.fix, "rewards") for each in unpaid]
    return report


def audit_settings(config: Config, sample: int = 0, objects: PythonObjects = NO_OBJECTS) -> Audit:
    if kind_of(config, objects=objects) != "adapt":
        with reaping_after_kill():
            return audit_job(config, objects, sample)
    if sample:
        fix = "Leave --sample out. `adapt --test-mode` plays real groups."
        raise InputError("`adapt` has no tasks until it runs.", fix)
    return audit_adaptation(config)
