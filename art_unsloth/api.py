"""The functions that programs call."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from art_unsloth.config.loading import Source, load_config
from art_unsloth.errors import InputError
from art_unsloth.rewards.building import RewardSource
from art_unsloth.runs.folder import RunFolder
from art_unsloth.training.checking import Report, check_job
from art_unsloth.training.run import RunResult, run_training
from art_unsloth.training.workload import Given


def train(
    config: Source | None = None,
    *,
    tasks: Iterable[Any] | None = None,
    eval_tasks: Iterable[Any] | None = None,
    rewards: Sequence[RewardSource] | None = None,
    output_dir: str | Path | None = None,
    resume: str | Path | None = None,
) -> RunResult:
    """Train with GRPO. `tasks`, `eval_tasks` and `rewards` replace those of the settings.

    Raises InputError if the input is at fault, and RunError if the run fails for a known reason.
    """
    if resume is not None and output_dir is not None:
        raise InputError("A resumed run stays in its own folder.", "Leave output_dir out.")
    folder = None if resume is None else RunFolder.existing(Path(resume))
    return run_training(
        load_config(folder.config if folder and config is None else config),
        Given(tasks, eval_tasks, rewards),
        output_dir=None if output_dir is None else Path(output_dir),
        resume=folder,
    )


def check(
    config: Source | None = None,
    *,
    tasks: Iterable[Any] | None = None,
    eval_tasks: Iterable[Any] | None = None,
    rewards: Sequence[RewardSource] | None = None,
) -> Report:
    """Find what would stop `train`, without loading any weights."""
    return check_job(load_config(config), Given(tasks, eval_tasks, rewards))
