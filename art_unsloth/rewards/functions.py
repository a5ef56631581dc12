"""Users' own functions as rewards, in this package's style or in TRL's."""

import asyncio
import copy
import functools
import inspect
from collections.abc import Callable, Collection
from types import SimpleNamespace
from typing import Any

from art_unsloth.errors import InputError, suggest
from art_unsloth.types import Reward, Rollout

# What TRL hands to a reward function beside the data set's columns.
_TRL_ARGUMENTS = (
    "prompts",
    "completions",
    "completion_ids",
    "environments",
    "trainer_state",
    "log_metric",
    "log_extra",
)


def reward(
    function: Callable[..., Any] | None = None, *, name: str | None = None, weight: float = 1.0
) -> Any:
    """Decorate a function that scores one rollout with a float, or None if it cannot."""
    if function is None:
        return functools.partial(reward, name=name, weight=weight)

    def score_each(group: list[Rollout], **options: Any) -> list[Any]:
        return [function(rollout, **options) for rollout in group]

    async def await_each(group: list[Rollout], **options: Any) -> list[Any]:
        return await asyncio.gather(*score_each(group, **options))

    over_group = await_each if inspect.iscoroutinefunction(function) else score_each
    return Reward(name or _name_of(function), functools.wraps(function)(over_group), weight)


def group_reward(
    function: Callable[..., Any] | None = None, *, name: str | None = None, weight: float = 1.0
) -> Any:
    """Decorate a function that takes a whole group and returns a score for each rollout."""
    if function is None:
        return functools.partial(group_reward, name=name, weight=weight)
    return Reward(name or _name_of(function), function, weight)


def from_trl_function(
    function: Callable[..., Any],
    options: dict[str, Any],
    columns: Collection[str],
    max_steps: int,
) -> Reward:
    """Call `function` as TRL would, but with only the arguments that it takes."""
    name = _name_of(function)
    parameters = inspect.signature(function).parameters.values()
    takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
    named = {p.name: p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
    for parameter in named.values():
        is_offered = parameter.name in (*_TRL_ARGUMENTS, *columns, *options)
        if not is_offered and parameter.default is parameter.empty:
            raise _missing_argument(name, parameter.name, columns)
    if unknown := [option for option in options if option not in named and not takes_all]:
        raise InputError(f"{name!r} has no option {unknown[0]!r}.", suggest(unknown[0], named))

    def score(group: list[Rollout]) -> Any:
        offered = {
            **{column: [_cell(rollout, column) for rollout in group] for column in columns},
            **_trl_arguments(group, max_steps),
            **options,
        }
        return function(
            **{key: value for key, value in offered.items() if takes_all or key in named}
        )

    return Reward(name, score)


def _trl_arguments(group: list[Rollout], max_steps: int) -> dict[str, Any]:
    def log_metric(name: str, value: float) -> None:
        for rollout in group:
            rollout.metrics[name] = float(value)

    def log_extra(column: str, values: list[Any]) -> None:
        for rollout, value in zip(group, values, strict=True):
            rollout.reasons[column] = str(value)

    return {
        "prompts": [copy.deepcopy(r.messages[: r.opening_length]) for r in group],
        "completions": [copy.deepcopy(rollout.completion) for rollout in group],
        "completion_ids": [list(rollout.completion_ids) for rollout in group],
        "environments": [rollout.env for rollout in group],
        "trainer_state": SimpleNamespace(global_step=group[0].step, max_steps=max_steps),
        "log_metric": log_metric,
        "log_extra": log_extra,
    }


def _cell(rollout: Rollout, column: str) -> Any:
    task = rollout.task
    return task.info.get(column, task.answer if column == "answer" else None)


def _missing_argument(name: str, argument: str, columns: Collection[str]) -> InputError:
    if argument in ("rollout", "rollouts", "group"):
        decorator = "@au.reward" if argument == "rollout" else "@au.group_reward"
        return InputError(
            f"The reward {name!r} takes {argument!r}, but is called in TRL's style.",
            f"Put {decorator} above it.",
        )
    return InputError(
        f"The reward {name!r} wants {argument!r}, and the tasks have no such column. "
        f"Their columns are: {', '.join(columns) or 'none'}.",
        suggest(argument, [*columns, "prompts", "completions"]),
    )


def _name_of(function: Callable[..., Any]) -> str:
    if isinstance(function, functools.partial):
        return _name_of(function.func)
    return getattr(function, "__name__", type(function).__name__)
