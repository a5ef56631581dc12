"""The task files of eval.also, which show whether training broke something that used to work."""

import dataclasses
from contextlib import suppress
from dataclasses import dataclass

from art_unsloth.config import Config
from art_unsloth.config.schema import DataSettings, EvalSettings
from art_unsloth.envs.live import EnvSpec
from art_unsloth.errors import InputError
from art_unsloth.training.job import workload
from art_unsloth.training.job.instructions import asked_like, instructed
from art_unsloth.training.job.split import Split
from art_unsloth.training.job.workload import NO_OBJECTS, PythonObjects
from art_unsloth.types import Reward, Task


@dataclass(frozen=True)
class RegressionSet:
    source: str
    tasks: list[Task]
    split: Split
    env: EnvSpec
    rewards: list[Reward]
    metric: str
    prompt_tokens: int = 0  # of the longest


def read_regression_set(
    source: str,
    config: Config,
    objects: PythonObjects,
    env: EnvSpec,
    training: list[Task],
    trained: list[Task],
    notes: list[str],
) -> RegressionSet:
    """`trained` are the `training` tasks and the questions of the run's transcripts."""
    config, size = config.model_copy(deep=True), config.eval.size or EvalSettings().size
    config.data.eval, config.eval.size = source, size
    found = None
    if any(task.prompt for task in training):  # a game's rules suit no other tasks
        with suppress(InputError):
            found = _like_training(
                config, dataclasses.replace(objects, eval_tasks=None), env, training
            )
    if found is None:
        found = _as_questions(config)
        notes.append(f"{source} is not like the training tasks, so it is scored by correctness.")
    unseen = found.split.without(found.tasks, trained)
    if not unseen:
        raise InputError(f"Every task of {source} is a training task.", "Name other tasks.")
    if dropped := len(found.tasks) - len(unseen):
        notes.append(f"{dropped} tasks of {source} are training tasks, and are not evaluated.")
    return dataclasses.replace(found, tasks=found.split.pick(unseen, size))


def _like_training(
    config: Config, objects: PythonObjects, env: EnvSpec, training: list[Task]
) -> RegressionSet:
    read = workload.read_evaluation_tasks(config, objects) or []
    tasks = asked_like(training, read, config.data, workload.is_graded(config, objects))
    workload.require_like_tasks(config, objects, tasks)
    rewards = workload.choose_rewards(config, tasks, objects, env)
    split = workload.with_identity(Split(config.data.seed), tasks, env)
    metric = workload.choose_metric(config, rewards, env)
    return RegressionSet(str(config.data.eval), tasks, split, env, rewards, metric)


def _as_questions(config: Config) -> RegressionSet:
    """With none of the run's columns, system prompt, tools or rewards."""
    source, seed = str(config.data.eval), config.data.seed
    plain = Config(data=DataSettings(train=source, eval=source, seed=seed), eval=config.eval)
    read = workload.read_evaluation_tasks(plain, NO_OBJECTS) or []
    (tasks,) = instructed([read], plain.data, is_graded=True)
    rewards = workload.choose_rewards(plain, tasks)
    return RegressionSet(source, tasks, Split(seed), EnvSpec(), rewards, "correctness")
