"""The tasks and rewards that the settings ask for. None of this needs the model."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from art_unsloth.children import reaping_after_kill
from art_unsloth.config import Config
from art_unsloth.config.schema import FROM_PYTHON, SourceSettings
from art_unsloth.data.sources import is_file_source, load_tasks, tasks_from_python
from art_unsloth.envs.building import GYM, build_agent, build_env
from art_unsloth.envs.live import EnvSpec
from art_unsloth.envs.tasks import BUILT_IN_TASKS, DEFAULT_COUNT, RANDOM_LAKE, BuiltInTask, MapOf
from art_unsloth.errors import InputError, suggest
from art_unsloth.rewards.building import ENV, RewardSource, build_rewards, closing_models, named_use
from art_unsloth.rewards.scoring import assign_advantages, score_groups
from art_unsloth.rollout.tool_calls import with_calls_read
from art_unsloth.runs.folder import FORMAT_VERSION
from art_unsloth.training.job.instructions import instructed
from art_unsloth.training.job.split import FirstSplit, Split
from art_unsloth.types import TOTAL, Reward, Rollout, Task


@dataclass(frozen=True)
class PythonObjects:
    """Python objects that take the place of settings."""

    tasks: Iterable[Any] | None = None
    eval_tasks: Iterable[Any] | None = None
    rewards: Sequence[RewardSource] | None = None
    env: Any = None
    tools: Sequence[Any] | None = None
    transcripts: Iterable[Any] | None = None
    agent: Any = None
    only_evaluated: list[Task] | None = None  # for `eval`, which reads no training tasks
    split_version: int = FORMAT_VERSION  # of the run that is continued

    def split(self, config: Config, seen: Collection[str] = ()) -> Split:
        if self.split_version == 1:
            return FirstSplit(config.data.seed)
        return Split(config.data.seed, seen=seen)


NO_OBJECTS = PythonObjects()


def built_in_task(config: Config, objects: PythonObjects) -> BuiltInTask | None:
    return BUILT_IN_TASKS.get(config.data.train_name) if objects.tasks is None else None


def read_training_tasks(config: Config, objects: PythonObjects = NO_OBJECTS) -> list[Task]:
    """As the model is asked them, before any is held out."""
    data, sources = config.data, config.data.sources
    if objects.tasks is not None:
        read = [tasks_from_python(objects.tasks, data)]
    elif built_in_task(config, objects):
        return _read(data.train_name, config, objects, data.max_samples, held_out=False)
    else:
        read = [_read_one_of(each, config, objects) for each in sources]
    tasks = [task for own in instructed(read, data, is_graded(config, objects)) for task in own]
    return objects.split(config).sample(tasks, data.max_samples)


def _read_one_of(entry: SourceSettings, config: Config, objects: PythonObjects) -> list[Task]:
    built_in, is_alone = BUILT_IN_TASKS.get(entry.source), len(config.data.sources) == 1
    if built_in and (built_in.columns or built_in.env != "single_turn" or entry.source == "seeds"):
        cause = f"{entry.source} has its own reward or environment, so it cannot be mixed."
        raise InputError(cause, "Train on it in a run of its own.")
    own = config.model_copy(deep=True)
    own.data.subset = entry.subset or own.data.subset
    tasks = _read(entry.source, own, objects, None, held_out=False)
    return tasks if is_alone else [replace(task, source=entry.name) for task in tasks]


def is_graded(config: Config, objects: PythonObjects) -> bool:
    """Whether `correctness` reads the replies, and nothing else says what form they take."""
    rewards = config.rewards if objects.rewards is None else objects.rewards
    uses = [*map(named_use, rewards)] if isinstance(rewards, list | tuple) else ["correctness"]
    has_own_env = (objects.env or config.env.use) not in (None, "single_turn", "sql")
    has_own_env |= bool(objects.agent or config.env.agent or config.env.command)
    return "correctness" in uses and "format" not in uses and not has_own_env


def read_evaluation_tasks(config: Config, objects: PythonObjects) -> list[Task] | None:
    """All of them, not only eval.size. None if they have to be held out of the training tasks."""
    size = config.eval.size
    if size == 0:
        return []
    if objects.eval_tasks is not None:
        return tasks_from_python(objects.eval_tasks, config.data)
    source = config.data.eval or (
        config.data.train_name if built_in_task(config, objects) else None
    )
    if source is None:
        return None
    limit = size if source in BUILT_IN_TASKS else None
    return _read(source, config, objects, limit, held_out=True)


def _read(
    source: str, config: Config, objects: PythonObjects, limit: int | None, held_out: bool
) -> list[Task]:
    data = config.data
    if source == FROM_PYTHON:
        raise InputError(
            "These tasks were handed over as Python objects.",
            "Pass them to au.train again, or name a file.",
        )
    if source in BUILT_IN_TASKS:
        built_in = BUILT_IN_TASKS[source]
        map_of = _lake_maps(built_in, config, objects)
        tasks = built_in.generate(limit or DEFAULT_COUNT, data, held_out, map_of)
        return tasks_from_python(tasks, data)
    if "/" not in source and not is_file_source(source):
        raise InputError(
            f"{source!r} is not a file, a built-in task or a hub data set (owner/name).",
            suggest(source, BUILT_IN_TASKS),
        )
    split = data.eval_split if held_out else data.train_split
    return load_tasks(source, data, split=split)


def _lake_maps(built_in: BuiltInTask, config: Config, objects: PythonObjects) -> MapOf | None:
    """A frozen lake has far fewer maps than seeds."""
    options: Any = built_in.env_with(config.env).options
    is_lake = (objects.env or config.env.use or built_in.env) == GYM and options.get(
        "id"
    ) == RANDOM_LAKE
    if not is_lake or objects.split_version == 1:
        return None
    from art_unsloth.envs.gym import make_game  # Gymnasium is slow to import

    lake: Any = make_game(options).unwrapped
    return lake.map_of


def choose_env(config: Config, objects: PythonObjects = NO_OBJECTS) -> EnvSpec:
    built_in = built_in_task(config, objects)
    own = built_in.env if built_in else "sql" if config.data.database else "single_turn"
    tools = config.env.tools if objects.tools is None else objects.tools
    if not isinstance(tools, list | tuple):
        raise InputError("This is not a list.", "Pass tools=[function, ...].", "env.tools")
    if (agent := objects.agent or config.env.agent) or config.env.command:
        rivals = {"use": objects.env or config.env.use, "tools": tools, "mcp": config.env.mcp}
        rivals["command"] = config.env.agent and config.env.command
        for name in filter(rivals.get, rivals):
            cause = "It would go unused, as your agent brings its own loop and tools."
            raise InputError(cause, "Remove it, or remove the agent.", f"env.{name}")
        return build_agent(config, agent)
    use = objects.env or config.env.use or own
    if built_in and use == built_in.env:
        config = config.model_copy(update={"env": built_in.env_with(config.env)})
    return build_env(config, use, tools)


def with_identity(split: Split, tasks: Sequence[Task], env: EnvSpec) -> Split:
    """Tasks are told apart by their prompts, unless an environment hides problems behind those."""
    if not env.is_users or len(set(map(split.key, tasks))) > len(tasks) / 2:
        return split
    by_columns = replace(split, identity="columns")
    are_distinct = len(set(map(by_columns.key, tasks))) > 1
    return by_columns if are_distinct else replace(split, identity="seed")


def separate(
    tasks: list[Task], evaluation: list[Task] | None, split: Split, size: int, notes: list[str]
) -> tuple[list[Task], list[Task]]:
    """The tasks to train on and to evaluate on, with none on both sides."""
    if trained := sum(split.were_seen(tasks if evaluation is None else evaluation)):
        notes.append(f"model.adapter was trained on {trained} tasks, so those are not evaluated.")
    if evaluation is None:
        training, evaluation = split.hold_out(tasks, size)
        if not evaluation:
            notes.append(
                "There are too few distinct tasks to hold any out, so nothing is evaluated."
            )
        return training, evaluation
    training = split.without(tasks, evaluation) if evaluation else tasks
    if not training:
        fix = "Give other tasks to evaluate on, or leave it unset to hold some out."
        raise InputError("Every training task is also an evaluation task.", fix, "data.eval")
    if dropped := len(tasks) - len(training):
        notes.append(
            f"{dropped} of {len(tasks)} training tasks are also evaluation tasks, and are left out."
        )
    picked = split.pick(evaluation, size)
    if len(picked) < len(evaluation) - trained:
        notes.append(
            f"{len(picked)} of {len(evaluation)} evaluation tasks are used. Copies count once, and "
            f"eval.size draws at most {size} from the whole file."
        )
    return training, picked


def choose_rewards(
    config: Config,
    tasks: Sequence[Task] | None,
    objects: PythonObjects = NO_OBJECTS,
    env: EnvSpec | None = None,
) -> list[Reward]:
    built_in = built_in_task(config, objects)
    # A built-in task's own reward is built in too.
    own = [
        replace(each, is_built_in=True) if isinstance(each, Reward) else each
        for each in (built_in.rewards(config.sandbox) if built_in else ["correctness"])
    ]
    sources = config.rewards if objects.rewards is None else objects.rewards
    has_return = env is not None and env.has_return
    if sources is None:
        has_answers = any(task.answer is not None for task in tasks or ())
        is_scored = has_answers or (built_in and built_in.columns)
        sources = own if is_scored or not has_return else [ENV]
    if has_return and isinstance(sources, list | tuple) and ENV not in map(named_use, sources):
        sources = [*sources, ENV]
    if env and isinstance(sources, list | tuple):
        sources = [*sources, *env.rewards]
    steps, most_failures = config.grpo.max_steps, config.health.max_judge_failures
    built = build_rewards(sources, tasks, steps, own, config.judge, config.sandbox, most_failures)
    return [replace(x, timeout=config.env.timeout, is_serial=config.env.is_serial) for x in built]


def require_like_tasks(config: Config, objects: PythonObjects, evaluation: Sequence[Task]) -> None:
    """A built-in task with columns of its own is scored by them, on both sides or on neither."""
    trained = built_in_task(config, objects)
    evaluated = BUILT_IN_TASKS.get(config.data.eval or "") if objects.eval_tasks is None else None
    if trained and not _has_columns(trained, evaluation):
        columns = ", ".join(sorted(trained.columns))
        cause = (
            f"{config.data.train_name} is scored by the columns {columns}, which these tasks lack."
        )
        raise InputError(cause, "Add them, or leave it unset.", "data.eval")
    if evaluated and evaluated.columns and evaluated is not trained and evaluation:
        cause = f"{config.data.eval} has its own reward, which cannot score the training tasks."
        raise InputError(cause, "Train on it too, or evaluate on other tasks.", "data.eval")


def _has_columns(built_in: BuiltInTask, tasks: Sequence[Task]) -> bool:
    return all(column in task.info for task in tasks for column in built_in.columns)


def choose_metric(config: Config, rewards: Sequence[Reward], env: EnvSpec | None = None) -> str:
    names = [*(reward.name for reward in rewards), TOTAL]
    if config.eval.metric is None:
        if (
            env
            and env.agent
            and ENV in names[1:-1]
            and ENV not in map(named_use, config.rewards or ())
        ):
            names.remove(ENV)  # it was only added in case the agent reports one
        relative = [reward.name for reward in rewards if reward.relative and reward.weight]
        return next(name for name in ("correctness", ENV, *relative, TOTAL) if name in names)
    if config.eval.metric not in names:
        cause = f"No reward is called {config.eval.metric!r}."
        raise InputError(cause, suggest(config.eval.metric, names), "eval.metric")
    return config.eval.metric


def score_completions(config: Config, rollouts: Sequence[Rollout]) -> None:
    """Score rollouts that no run played. Those with one prompt and answer form a group."""
    (labelled,) = instructed([[rollout.task for rollout in rollouts]], config.data, is_graded=False)
    for rollout, like in zip(rollouts, labelled, strict=True):
        task = rollout.task = replace(rollout.task, labels=like.labels)  # its prompt stays
        if isinstance(nested := task.info.get("info"), dict):  # as the `tasks` command prints it
            task.info.update({**nested, **task.info})
    tasks = [rollout.task for rollout in rollouts]
    built_in = built_in_task(config, NO_OBJECTS)
    # A built-in task's own rewards can only score rows that have its columns.
    is_its_own = built_in and _has_columns(built_in, tasks)
    rewards = choose_rewards(
        config, tasks, NO_OBJECTS if is_its_own else PythonObjects(tasks=tasks)
    )
    groups: dict[str, list[Rollout]] = {}
    for rollout in rollouts:
        groups.setdefault(repr((rollout.task.prompt, rollout.task.answer)), []).append(rollout)
    if any(named_use(source) == "tool_usage" for source in config.rewards or ()):
        for rollout in rollouts:
            rollout.messages[rollout.opening_length :] = with_calls_read(rollout.completion)
    with closing_models(rewards), reaping_after_kill():
        score_groups(list(groups.values()), rewards)
    assign_advantages(list(groups.values()), config.grpo.scale_rewards)
