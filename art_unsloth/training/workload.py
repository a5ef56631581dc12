"""The tasks and rewards that the settings ask for. None of this needs the model."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from art_unsloth.config import Config
from art_unsloth.config.schema import FROM_PYTHON
from art_unsloth.data.sources import is_file_source, load_tasks, tasks_from_python
from art_unsloth.data.split import (
    TaskKey,
    drop_overlap,
    episode_key,
    hold_out,
    prompt_key,
    seeded_key,
)
from art_unsloth.envs.building import build_env
from art_unsloth.envs.live import EnvSpec
from art_unsloth.errors import InputError, suggest
from art_unsloth.rewards.building import ENV, RewardSource, build_rewards, closing_models, named_use
from art_unsloth.rewards.scoring import assign_advantages, score_groups
from art_unsloth.rollout.tool_calls import with_calls_read
from art_unsloth.tasks import BUILT_IN_TASKS, DEFAULT_COUNT, BuiltInTask
from art_unsloth.types import Reward, Rollout, Task

TOTAL = "total"


@dataclass(frozen=True)
class Given:
    """Python objects that take the place of settings."""

    tasks: Iterable[Any] | None = None
    eval_tasks: Iterable[Any] | None = None
    rewards: Sequence[RewardSource] | None = None
    env: Any = None
    tools: Sequence[Any] | None = None
    transcripts: Iterable[Any] | None = None


NOTHING_GIVEN = Given()


def built_in_task(config: Config, given: Given) -> BuiltInTask | None:
    return BUILT_IN_TASKS.get(config.data.train) if given.tasks is None else None


def read_training_tasks(config: Config, given: Given = NOTHING_GIVEN) -> list[Task]:
    """As they are read, before any is held out."""
    data = config.data
    if given.tasks is not None:
        tasks = tasks_from_python(given.tasks, data)[: data.max_samples]
    else:
        tasks = _read(data.train, config, limit=data.max_samples, held_out=False)
    if not tasks:
        raise InputError("There are no tasks.", "Give at least one.", "data.train")
    return tasks


def read_evaluation_tasks(config: Config, given: Given) -> list[Task] | None:
    """All of them, not only eval.size. None if they have to be held out of the training tasks."""
    size = config.eval.size
    if size == 0:
        return []
    if given.eval_tasks is not None:
        return tasks_from_python(given.eval_tasks, config.data)
    source = config.data.eval or (config.data.train if built_in_task(config, given) else None)
    if source is None:
        return None
    return _read(source, config, limit=size if source in BUILT_IN_TASKS else None, held_out=True)


def _read(source: str, config: Config, limit: int | None, held_out: bool) -> list[Task]:
    data = config.data
    if source == FROM_PYTHON:
        raise InputError(
            "These tasks were handed over as Python objects.",
            "Pass them to au.train again, or name a file.",
        )
    if source in BUILT_IN_TASKS:
        tasks = BUILT_IN_TASKS[source].generate(limit or DEFAULT_COUNT, data, held_out)
        return tasks_from_python(tasks, data)
    if "/" not in source and not is_file_source(source):
        raise InputError(
            f"{source!r} is not a file, a built-in task or a hub data set (owner/name).",
            suggest(source, BUILT_IN_TASKS),
        )
    split = data.eval_split if held_out else data.train_split
    return load_tasks(source, data, split=split, limit=limit)


def choose_env(config: Config, given: Given = NOTHING_GIVEN) -> EnvSpec:
    built_in = built_in_task(config, given)
    own = built_in.env if built_in else "sql" if config.data.database else "single_turn"
    tools = config.env.tools if given.tools is None else given.tools
    if not isinstance(tools, list | tuple):
        raise InputError("This is not a list.", "Pass tools=[function, ...].", "env.tools")
    use = given.env or config.env.use or own
    if built_in and use == built_in.env:
        config = config.model_copy(update={"env": built_in.env_with(config.env)})
    return build_env(config, use, tools)


def task_key(tasks: Sequence[Task], env: EnvSpec | None) -> TaskKey:
    """What makes two tasks the same. Behind one prompt, an environment may hide many problems."""
    if not (env and env.is_users) or len(set(map(prompt_key, tasks))) > len(tasks) / 2:
        return prompt_key
    if len(set(map(episode_key, tasks))) > 1:
        return episode_key
    return seeded_key


def separate(
    tasks: list[Task], evaluation: list[Task] | None, key: TaskKey, config: Config, notes: list[str]
) -> tuple[list[Task], list[Task]]:
    """The tasks to train on and to evaluate on, with none on both sides."""
    if evaluation is None:
        training, evaluation = hold_out(tasks, config.eval.size, config.data.seed, key)
        if not evaluation:
            notes.append(
                "There are too few distinct tasks to hold any out, so nothing is evaluated."
            )
        return training, evaluation
    training = drop_overlap(tasks, evaluation, key)
    if not training:
        fix = "Give other tasks to evaluate on, or leave it unset to hold some out."
        raise InputError("Every training task is also an evaluation task.", fix, "data.eval")
    if dropped := len(tasks) - len(training):
        notes.append(
            f"{dropped} of {len(tasks)} training tasks are also evaluation tasks, and are left out."
        )
    if len(evaluation) > (size := config.eval.size):
        notes.append(f"eval.size takes the first {size} of {len(evaluation)} evaluation tasks.")
    return training, evaluation[:size]


def choose_rewards(
    config: Config,
    tasks: Sequence[Task] | None,
    given: Given = NOTHING_GIVEN,
    env: EnvSpec | None = None,
) -> list[Reward]:
    built_in = built_in_task(config, given)
    own = built_in.rewards if built_in else ["correctness"]
    sources = config.rewards if given.rewards is None else given.rewards
    has_return = env is not None and env.has_return
    if sources is None:
        has_answers = any(task.answer is not None for task in tasks or ())
        sources = own if has_answers or not has_return else [ENV]
    if has_return and isinstance(sources, list | tuple) and ENV not in map(named_use, sources):
        sources = [*sources, ENV]
    if env and isinstance(sources, list | tuple):
        sources = [*sources, *env.rewards]
    return build_rewards(sources, tasks, config.grpo.max_steps, own, config.judge, config.sandbox)


def require_like_tasks(config: Config, given: Given, evaluation: Sequence[Task]) -> None:
    """A built-in task with columns of its own is scored by them, on both sides or on neither."""
    trained = built_in_task(config, given)
    evaluated = BUILT_IN_TASKS.get(config.data.eval or "") if given.eval_tasks is None else None
    if trained and not _has_columns(trained, evaluation):
        columns = ", ".join(sorted(trained.columns))
        cause = f"{config.data.train} is scored by the columns {columns}, which these tasks lack."
        raise InputError(cause, "Add them, or leave it unset.", "data.eval")
    if evaluated and evaluated.columns and evaluated is not trained and evaluation:
        cause = f"{config.data.eval} has its own reward, which cannot score the training tasks."
        raise InputError(cause, "Train on it too, or evaluate on other tasks.", "data.eval")


def _has_columns(built_in: BuiltInTask, tasks: Sequence[Task]) -> bool:
    return all(column in task.info for task in tasks for column in built_in.columns)


def choose_metric(config: Config, rewards: Sequence[Reward]) -> str:
    names = [*(reward.name for reward in rewards), TOTAL]
    if config.eval.metric is None:
        relative = [reward.name for reward in rewards if reward.relative and reward.weight]
        return next(name for name in ("correctness", ENV, *relative, TOTAL) if name in names)
    if config.eval.metric not in names:
        cause = f"No reward is called {config.eval.metric!r}."
        raise InputError(cause, suggest(config.eval.metric, names), "eval.metric")
    return config.eval.metric


def score_completions(config: Config, rollouts: Sequence[Rollout]) -> None:
    """Score rollouts that no run played. Those with one prompt and answer form a group."""
    tasks = [rollout.task for rollout in rollouts]
    for task in tasks:
        if isinstance(nested := task.info.get("info"), dict):  # as the `tasks` command prints it
            task.info.update({**nested, **task.info})
    built_in = built_in_task(config, NOTHING_GIVEN)
    # A built-in task's own rewards can only score rows that have its columns.
    is_its_own = built_in and _has_columns(built_in, tasks)
    rewards = choose_rewards(config, tasks, NOTHING_GIVEN if is_its_own else Given(tasks=tasks))
    groups: dict[str, list[Rollout]] = {}
    for rollout in rollouts:
        groups.setdefault(repr((rollout.task.prompt, rollout.task.answer)), []).append(rollout)
    if any(named_use(source) == "tool_usage" for source in config.rewards or ()):
        for rollout in rollouts:
            rollout.messages[rollout.opening_length :] = with_calls_read(rollout.completion)
    with closing_models(rewards):
        score_groups(list(groups.values()), rewards)
    assign_advantages(list(groups.values()), config.grpo.scale_rewards)
