"""Builds the Rewards of a run from the `rewards` setting."""

import dataclasses
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from pydantic import TypeAdapter, ValidationError

from art_unsloth.config.schema import (
    FROM_PYTHON,
    UNUSABLE,
    JudgeSettings,
    RewardSettings,
    SandboxSettings,
)
from art_unsloth.errors import InputError, Problem, collecting, excerpt, suggest
from art_unsloth.rewards.formatting import formatting
from art_unsloth.rewards.functions import from_trl_function, reward
from art_unsloth.rewards.judge import Judge
from art_unsloth.rewards.model_based import group_judge, helpfulness, reward_model, rubric, safety
from art_unsloth.rewards.rule_based import code, correctness, length, tool_usage
from art_unsloth.types import Reward, Rollout, Task
from art_unsloth.user_code import load_object, split_reference

RewardSource = RewardSettings | Reward | Callable[..., Any] | str | dict[str, Any]

ENV = "env"


def env_return() -> Callable[[Rollout], float]:
    """What the environment's steps and its `get_reward` added up to."""
    return lambda rollout: rollout.env_return


# Each takes the user's options and returns a Reward, or a function that scores one rollout.
BUILT_IN: dict[str, Callable[..., Any]] = {
    "correctness": correctness,
    "code": code,
    "format": formatting,
    "length": length,
    "tool_usage": tool_usage,
    "rubric": rubric,
    "group_judge": group_judge,
    "helpfulness": helpfulness,
    "safety": safety,
    "reward_model": reward_model,
    ENV: env_return,
}
# A built-in reward gets one of these by naming it as a parameter. Users cannot set them.
_SUPPLIED = ("get_judge", "sandbox", "tasks")
_RESERVED_NAMES = ("total", "mean_length")  # evaluation logs these beside the rewards


def build_rewards(
    sources: Sequence[RewardSource],
    tasks: Sequence[Task] | None,
    max_steps: int,
    own: Sequence[RewardSource] = (),
    judge: JudgeSettings | None = None,
    sandbox: SandboxSettings | None = None,
    max_judge_failures: int = 0,
) -> list[Reward]:
    """`tasks` is None if they could not be read, and the checks that need them are then skipped.

    `own` are a built-in task's rewards. They override the general ones of the same name.
    """
    if not isinstance(sources, list | tuple) or not sources:
        cause = f"{excerpt(sources)} is not a list of rewards."
        raise InputError(cause, "List at least one, or leave it unset.", "rewards")
    by_name = {each.name: each for each in own if isinstance(each, Reward)}
    get_judge = functools.cache(lambda: Judge.of(judge or JudgeSettings(), max_judge_failures))
    supplied = dict(zip(_SUPPLIED, (get_judge, sandbox or SandboxSettings(), tasks), strict=True))
    rewards: list[Reward] = []
    problems: list[Problem] = []
    for index, source in enumerate(sources):
        with collecting(problems, f"rewards.{index}"):
            if built := _build(source, by_name, tasks, max_steps, supplied):
                rewards.append(built)
    if problems:
        raise InputError.of(problems)
    return _with_distinct_names(rewards)


@contextmanager
def closing_models(rewards: Sequence[Reward]) -> Iterator[None]:
    """End the processes of local judges and classifiers when the block ends."""
    try:
        yield
    finally:
        for each in rewards:
            if each.model:
                each.model.close()


def judge_of(rewards: Sequence[Reward]) -> Judge | None:
    return next((each.model for each in rewards if isinstance(each.model, Judge)), None)


def named_use(source: RewardSource) -> object:
    return source.get("use") if isinstance(source, dict) else getattr(source, "use", source)


def _columns(tasks: Sequence[Task]) -> list[str]:
    names = dict.fromkeys(name for task in tasks for name in task.info if isinstance(name, str))
    if any(task.answer is not None for task in tasks):
        names["answer"] = None
    return list(names)


def _build(
    source: RewardSource,
    own: dict[str, Reward],
    tasks: Sequence[Task] | None,
    max_steps: int,
    supplied: dict[str, Any],
) -> Reward | None:
    columns = None if tasks is None else _columns(tasks)
    if callable(source):
        return _from_object(source, {}, columns, max_steps)
    try:
        settings = RewardSettings.model_validate(source)
    except ValidationError as error:
        detail = error.errors()[0]
        why = ": ".join([*map(str, detail["loc"][:1]), detail["msg"]])
        fix = "Give a function, a built-in reward's name, or a dict with `use`."
        raise InputError(f"{excerpt(source)} is not a reward ({why}).", fix) from error
    if settings.use == UNUSABLE:
        return None
    if reference := split_reference(settings.use):
        built = _from_object(load_object(*reference), settings.options, columns, max_steps)
    elif settings.use in own:
        built = _from_object(own[settings.use], settings.options, columns, max_steps)
    else:
        built = _built_in(settings, tasks, supplied)
    weight = built.weight if settings.weight is None else settings.weight
    return dataclasses.replace(built, name=settings.name or built.name, weight=weight)


def _built_in(
    settings: RewardSettings, tasks: Sequence[Task] | None, supplied: dict[str, Any]
) -> Reward:
    options = checked_options(settings)
    needs_answers = settings.use == "correctness" and settings.weight != 0
    if needs_answers and tasks and all(task.answer is None for task in tasks):
        raise InputError(
            "correctness needs answers, and no task has one. "
            f"Their columns are: {', '.join(_columns(tasks) or ['none'])}.",
            "Name the column in data.answer_column, or set rewards that need no answer.",
        )
    factory = BUILT_IN[settings.use]
    wanted = supplied.keys() & inspect.signature(factory).parameters
    made = factory(**options, **{name: supplied[name] for name in wanted})
    built = made if isinstance(made, Reward) else reward(made)
    span = None if settings.use in (ENV, "reward_model") else 1.0
    return dataclasses.replace(built, name=settings.use, span=span, is_built_in=True)


def options_of(use: str) -> dict[str, inspect.Parameter]:
    """The options that users can give a built-in reward."""
    parameters = inspect.signature(BUILT_IN[use], eval_str=True).parameters
    return {name: each for name, each in parameters.items() if name not in _SUPPLIED}


def checked_options(settings: RewardSettings) -> dict[str, Any]:
    """Raises unless it is a built-in reward with options of its own."""
    if settings.use.startswith(FROM_PYTHON):
        raise InputError(
            f"The reward {settings.name!r} was handed over as a Python object.",
            "Pass it again with au.train(..., rewards=[...]), or name it as file.py:function.",
        )
    if settings.use not in BUILT_IN:
        fix = f"{suggest(settings.use, BUILT_IN)} Name your own as file.py:function."
        raise InputError(f"There is no built-in reward called {settings.use!r}.", fix)
    parameters, options = options_of(settings.use), {}
    for name, value in settings.options.items():
        if name not in parameters:
            raise InputError(f"{settings.use} has no option {name!r}.", suggest(name, parameters))
        try:
            options[name] = TypeAdapter(parameters[name].annotation).validate_python(value)
        except ValidationError as error:
            cause = f"The option {name} of {settings.use} cannot be {excerpt(value)}."
            raise InputError(cause, f"{error.errors()[0]['msg']}.") from error
    for name, parameter in parameters.items():
        if parameter.default is parameter.empty and name not in options:
            fix = f"Add it, as in {{use: {settings.use}, options: {{{name}: ...}}}}."
            raise InputError(f"{settings.use} needs the option {name}.", fix)
    return options


def _from_object(
    found: Any, options: dict[str, Any], columns: list[str] | None, max_steps: int
) -> Reward:
    if isinstance(found, Reward):
        try:
            inspect.signature(found.function).bind([], **options)
        except TypeError as error:
            raise InputError(
                f"The reward {found.name!r} cannot be called: {error}.",
                "Let it take the rollout or the group first, and then only its `options`.",
            ) from error
        if not options:
            return found
        return dataclasses.replace(found, function=functools.partial(found.function, **options))
    if not callable(found) or inspect.isclass(found):
        raise InputError(f"{excerpt(found)} is not a function.", "Name a reward function.")
    return from_trl_function(found, options, columns, max_steps)


def _with_distinct_names(rewards: list[Reward]) -> list[Reward]:
    """Scores are kept by name, so a second `format` becomes `format_2`."""
    taken = {*_RESERVED_NAMES, *(each.name for each in rewards)}
    seen = set(_RESERVED_NAMES)
    renamed = []
    for each in rewards:
        name = each.name
        if name in seen:
            numbered = (f"{each.name}_{number}" for number in itertools.count(2))
            name = next(free for free in numbered if free not in taken)
        taken.add(name)
        seen.add(name)
        renamed.append(dataclasses.replace(each, name=name))
    return renamed
