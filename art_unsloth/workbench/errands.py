"""What `child.call` runs: the command line's own work, from JSON to JSON."""

from pathlib import Path
from typing import Any

from art_unsloth import dispatch
from art_unsloth.config import Config
from art_unsloth.config.files import Settings, expand
from art_unsloth.errors import InputError, Problem, collecting
from art_unsloth.rewards.building import ENV, closing_models
from art_unsloth.runs.folder import rollout_row
from art_unsloth.runs.step_log import Row
from art_unsloth.training import workload
from art_unsloth.training.checking import check_job
from art_unsloth.training.sampling import sample_groups
from art_unsloth.types import Rollout, Task


def expand_settings(settings: Settings, folder: str) -> Settings:
    return expand(settings, Path(folder))


def check(settings: Settings) -> dict[str, Any]:
    return dispatch.check(Config(**settings)).as_dict()


def first_tasks(settings: Settings, count: int) -> dict[str, Any]:
    problems: list[Problem] = []
    with collecting(problems, "data.train"):
        tasks = workload.read_training_tasks(Config(**settings))
    if problems:
        raise InputError.of(problems)
    rows = [
        {"prompt": task.prompt, "answer": task.answer, "info": task.info, "seed": task.seed}
        for task in tasks[:count]
    ]
    return {"total": len(tasks), "rows": rows}


def score(settings: Settings, task: Row, completions: list[Row]) -> dict[str, Any]:
    config, asked = Config(**settings), Task(**task)
    rollouts = [_replayed(asked, row) for row in completions]
    workload.score_completions(config, rollouts)
    rewards = workload.choose_rewards(config, [asked], env=workload.choose_env(config))
    with closing_models(rewards):
        weights = {reward.name: reward.weight for reward in rewards}
    if ENV in weights:  # only a played episode has a return
        for rollout, row in zip(rollouts, completions, strict=True):
            rollout.scores[ENV] = row.get("scores", {}).get(ENV)
    return {"weights": weights, "rows": [rollout_row(rollout) for rollout in rollouts]}


def _replayed(task: Task, row: Row) -> Rollout:
    rollout = Rollout.of(task, row["completion"])
    rollout.stop_reason, rollout.error = row.get("stop_reason", "done"), row.get("error")
    rollout.tools = row.get("tools", [])
    rollout.completion_ids = [0] * row.get("tokens", 0)  # a run keeps only their number
    return rollout


def sample(settings: Settings, task: Row) -> dict[str, Any]:
    job = check_job(Config(**settings), force=True).require_job()
    with closing_models(job.rules.rewards):
        [group] = sample_groups(job, [Task(**task)])
    weights = {reward.name: reward.weight for reward in job.rules.rewards}
    return {"weights": weights, "rows": [rollout_row(rollout) for rollout in group]}


def audit(settings: Settings) -> dict[str, Any]:
    return dispatch.audit(Config(**settings)).as_dict()
