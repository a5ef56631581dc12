"""The work that runs the user's code. `results` calls each function in a fresh child process."""

import re
import secrets
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import asdict
from itertools import islice
from types import SimpleNamespace
from typing import Any

from art_unsloth import api
from art_unsloth.config import Config
from art_unsloth.config.loading import Settings
from art_unsloth.data.layout import Layout
from art_unsloth.data.sources import is_file_source, source_rows
from art_unsloth.envs.live import EnvSpec
from art_unsloth.errors import InputError, Problem, collecting
from art_unsloth.preflight.checking import check_job
from art_unsloth.preflight.preview import preview
from art_unsloth.preflight.sampling import sample_groups
from art_unsloth.rewards.building import ENV, closing_models
from art_unsloth.rollout import episodes
from art_unsloth.rollout.replay import ReplaySampler
from art_unsloth.runs.files import Row
from art_unsloth.runs.folder import rollout_row, task_row
from art_unsloth.training.job import workload
from art_unsloth.types import Message, Reward, Rollout, Task
from art_unsloth.user_code import load_object

TASKS_OFFERED = 50
_ROWS_FOR_COLUMNS = 100


def check(settings: Settings, vram: float | None) -> Row:
    return api.check_settings(Config(**settings), vram=vram, fit=True).as_dict()


def audit(settings: Settings) -> Row:
    return api.audit_settings(Config(**settings)).as_dict()


def probe(settings: Settings) -> Row:
    return api.probe(Config(**settings))


def find_functions(references: Settings) -> None:
    """Raises unless each file has its function."""
    problems = list[Problem]()
    for key, (file, name) in references.items():
        with collecting(problems, key):
            load_object(file, name)
    if problems:
        raise InputError.of(problems)


def read_tasks(settings: Settings, _attempt: str = "") -> Row:
    """The columns are listed even if no task can be made of them, so that one can be picked.

    `_attempt` only makes "Read them again" another job.
    """
    config, problems = api.with_tasks(Config(**settings)), list[Problem]()
    data, found = config.data, dict[str, Any](tasks=[], columns=[])
    with collecting(problems, "data.train"):
        tasks = workload.read_training_tasks(config)
        found |= preview(config, tasks, EnvSpec(), None) | {"count": len(tasks)}
        found["tasks"] = [task_row(task) for task in tasks[:TASKS_OFFERED]]
    with suppress(InputError):
        if is_file_source(source := data.sources[0].source):
            rows = [*islice(source_rows(source, data, data.train_split), _ROWS_FOR_COLUMNS)]
            found["columns"] = [*dict.fromkeys(str(name) for row in rows for name in row.values)]
            for layout in (Layout.of(row, data) for row in rows[:1]):
                found |= {"prompt_column": layout.prompts[:1], "answer_column": layout.answers[:1]}
    return found | {"problems": [asdict(each) for each in problems]}


def score(settings: Settings, task: Row, completions: list[Row]) -> Row:
    """No environment is played, so its scores are those that a run recorded, if any."""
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
    return _scored_group(rollouts, rewards, env)


def play(settings: Settings, task: Row, completions: list[Row]) -> Row:
    """Each completion's replies take the model's place in an episode."""
    job = check_job(api.with_tasks(Config(**settings)), force=True).require_job()
    opening = job.chat.prompt_ids([{"role": "user", "content": ""}])
    players = [
        ReplaySampler([job.chat.reply_ids(reply, opening) for reply in _replies(row["completion"])])
        for row in completions
    ]
    sampler: Any = SimpleNamespace(
        session=nullcontext,
        sample=lambda asked, how: [players[x.episode].sample([x], how)[0] for x in asked],
    )
    with closing_models(job.rewards):
        [group] = episodes.play(
            [Task(**task)], len(players), job.episode, sampler, job.sampling(), seed=0
        )
    return _scored_group(group, job.rewards, job.env)


def sample(settings: Settings, task: Row) -> Row:
    config = api.with_tasks(Config(**settings))
    config.grpo.seed = secrets.randbits(31)  # so that each group is a new one
    job = check_job(config, force=True).require_job()
    with closing_models(job.rewards):
        [group] = sample_groups(job, [Task(**task)])
    return _scored_group(group, job.rewards, job.env)


def _replies(completion: str | list[Message]) -> list[Message]:
    if isinstance(completion, str):
        texts = re.split(r"\n---\n", completion)
        return [{"role": "assistant", "content": text} for text in texts]
    return [each for each in completion if each["role"] == "assistant"] or _replies("")


def _replayed(task: Task, row: Row) -> Rollout:
    rollout = Rollout.of(task, row["completion"])
    rollout.stop_reason, rollout.error = row.get("stop_reason", "done"), row.get("error")
    rollout.tools = row.get("tools", [])
    rollout.completion_ids = [0] * row.get("tokens", 0)  # a run keeps only their number
    return rollout


def _scored_group(group: list[Rollout], rewards: Sequence[Reward], env: EnvSpec) -> Row:
    return {
        "weights": {reward.name: reward.weight for reward in rewards},
        "fixed": [reward.name for reward in env.rewards],
        "rows": [rollout_row(rollout) for rollout in group],
    }
