"""What `child.call` runs: the command line's own work, from JSON to JSON."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from art_unsloth import api
from art_unsloth.config import Config
from art_unsloth.config.files import Settings, expand
from art_unsloth.envs.live import EnvSpec
from art_unsloth.errors import InputError, Problem, collecting
from art_unsloth.preflight.checking import check_job
from art_unsloth.preflight.sampling import sample_groups
from art_unsloth.rewards.building import ENV, closing_models
from art_unsloth.runs.folder import rollout_row
from art_unsloth.runs.kept_tasks import task_row
from art_unsloth.runs.step_log import Row
from art_unsloth.training.job import workload
from art_unsloth.types import Reward, Rollout, Task


def expand_settings(settings: Settings, folder: str) -> Settings:
    return expand(settings, Path(folder))


def check(settings: Settings) -> dict[str, Any]:
    return api.check_settings(Config(**settings)).as_dict()


def first_tasks(settings: Settings, count: int) -> dict[str, Any]:
    config, problems = api.with_tasks(Config(**settings)), list[Problem]()
    with collecting(problems, "data.train"):
        tasks = workload.read_training_tasks(config)
    if problems:
        raise InputError.of(problems)
    return {"total": len(tasks), "rows": [task_row(task) for task in tasks[:count]]}


def score(settings: Settings, task: Row, completions: list[Row]) -> dict[str, Any]:
    """Nothing is played, so the environment's scores are those that a run recorded, or none."""
    config, asked = api.with_tasks(Config(**settings)), Task(**task)
    rollouts, env = [_replayed(asked, row) for row in completions], workload.choose_env(config)
    rewards = workload.choose_rewards(config, [asked], env=env)
    of_env = {ENV, *(reward.name for reward in env.rewards)}
    recorded = [reward.name for reward in rewards if reward.name in of_env]
    with closing_models(rewards):
        if len(recorded) < len(rewards):
            workload.score_completions(config, rollouts)
    for rollout, row in zip(rollouts, completions, strict=True):
        rollout.scores |= {name: row.get("scores", {}).get(name) for name in recorded}
    return _for_the_lab(rollouts, rewards, env)


def _replayed(task: Task, row: Row) -> Rollout:
    rollout = Rollout.of(task, row["completion"])
    rollout.stop_reason, rollout.error = row.get("stop_reason", "done"), row.get("error")
    rollout.tools = row.get("tools", [])
    rollout.completion_ids = [0] * row.get("tokens", 0)  # a run keeps only their number
    return rollout


def sample(settings: Settings, task: Row) -> dict[str, Any]:
    job = check_job(api.with_tasks(Config(**settings)), force=True).require_job()
    with closing_models(job.rewards):
        [group] = sample_groups(job, [Task(**task)])
    return _for_the_lab(group, job.rewards, job.env)


def audit(settings: Settings) -> dict[str, Any]:
    return api.audit_settings(Config(**settings)).as_dict()


def _for_the_lab(group: list[Rollout], rewards: Sequence[Reward], env: EnvSpec) -> dict[str, Any]:
    return {
        "weights": {reward.name: reward.weight for reward in rewards},
        "fixed": [reward.name for reward in env.rewards],
        "rows": [rollout_row(rollout) for rollout in group],
    }
