"""The functions that programs call."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from art_unsloth import dispatch
from art_unsloth.config import Config as Config
from art_unsloth.config.loading import Source, load_config
from art_unsloth.deploy.comparison import compare_models
from art_unsloth.deploy.export import export as export
from art_unsloth.errors import InputError
from art_unsloth.rewards.building import RewardSource
from art_unsloth.rewards.functions import group_reward as group_reward
from art_unsloth.rewards.functions import reward as reward
from art_unsloth.runs.folder import RunFolder
from art_unsloth.runs.trained import Trained
from art_unsloth.training.conducting import RunResult
from art_unsloth.training.job import Report
from art_unsloth.training.workload import Given
from art_unsloth.types import Kind

Tools = Sequence[Callable[..., Any] | str]


def train(
    config: Source | None = None,
    *,
    tasks: Iterable[Any] | None = None,
    eval_tasks: Iterable[Any] | None = None,
    rewards: Sequence[RewardSource] | None = None,
    env: Any = None,
    tools: Tools | None = None,
    transcripts: Iterable[Any] | None = None,
    output_dir: str | Path | None = None,
    resume: str | Path | None = None,
    force: bool = False,
) -> RunResult:
    """Train with GRPO, after a warm start on `transcripts`. Objects replace their settings.

    Raises InputError if the input is at fault, and RunError if the run fails for a known reason.
    """
    given = Given(tasks, eval_tasks, rewards, env, tools, transcripts)
    return _run("grpo", config, given, output_dir, resume, force)


def sft(
    config: Source | None = None,
    *,
    transcripts: Iterable[Any] | None = None,
    tools: Tools | None = None,
    output_dir: str | Path | None = None,
    resume: str | Path | None = None,
    force: bool = False,
) -> RunResult:
    """Train on written conversations, with loss on the assistant's tokens only."""
    return _run(
        "sft", config, Given(tools=tools, transcripts=transcripts), output_dir, resume, force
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
    return _run("adapt", config, Given(), output_dir, resume, force)


def check(
    config: Source | None = None,
    *,
    tasks: Iterable[Any] | None = None,
    eval_tasks: Iterable[Any] | None = None,
    rewards: Sequence[RewardSource] | None = None,
    env: Any = None,
    tools: Tools | None = None,
    transcripts: Iterable[Any] | None = None,
    vram: float | None = None,
) -> Report:
    """Find what would stop `train`, without loading any weights."""
    given = Given(tasks, eval_tasks, rewards, env, tools, transcripts)
    return dispatch.check(load_config(config), given, vram=vram, fit=True)


def evaluate(
    run: str | Path,
    *,
    checkpoint: int | str | None = None,
    against: str | Path | None = None,
    tasks: Iterable[Any] | None = None,
    rewards: Sequence[RewardSource] | None = None,
    env: Any = None,
    tools: Tools | None = None,
    samples: int | None = None,
    pass_score: float = 1.0,
    overrides: Mapping[str, Any] | None = None,
    by: str | None = None,
) -> dict[str, Any]:
    """What `eval --json` prints. `tasks` take the place of the held-out ones."""
    other = None if against is None else Trained.find(against)
    given = Given(None, tasks, rewards, env, tools)
    return compare_models(
        Trained.find(run, checkpoint), other, given, overrides, samples, pass_score, by
    )


def _run(
    kind: Kind,
    config: Source | None,
    given: Given,
    output_dir: str | Path | None,
    resume: str | Path | None,
    force: bool,
) -> RunResult:
    if resume is not None and output_dir is not None:
        raise InputError("A resumed run stays in its own folder.", "Leave output_dir out.")
    folder = None if resume is None else RunFolder.existing(Path(resume))
    return dispatch.run(
        kind,
        load_config(folder.config_source() if folder and config is None else config),
        given,
        output_dir=None if output_dir is None else Path(output_dir),
        resume=folder,
        force=force,
    )
