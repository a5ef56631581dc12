"""Users' own functions as rewards, in this package's style or in TRL's."""

import copy
import functools
import inspect
import math
import numbers
from collections.abc import Callable, Collection
from types import SimpleNamespace
from typing import Any

from art_unsloth.columns import name_key
from art_unsloth.errors import InputError, excerpt, suggest
from art_unsloth.threads import gathered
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

    _check_decorator(function, weight)

    @functools.wraps(function)
    def score_each(group: list[Rollout], **options: Any) -> Any:
        return gathered([function(rollout, **options) for rollout in group])

    name, is_async = name or _name_of(function), _is_async(function)
    return Reward(name, score_each, weight, is_async=is_async, scores_singly=True)


def group_reward(
    function: Callable[..., Any] | None = None, *, name: str | None = None, weight: float = 1.0
) -> Any:
    """Decorate a function that takes a whole group and returns a score for each rollout."""
    if function is None:
        return functools.partial(group_reward, name=name, weight=weight)
    _check_decorator(function, weight)
    return Reward(name or _name_of(function), function, weight, is_async=_is_async(function))


def _check_decorator(function: object, weight: object) -> None:
    if not callable(function):
        fix = 'Name the decorator\'s arguments, as in @au.reward(name="brief", weight=0.5).'
        raise InputError(f"{excerpt(function)} is not a function.", fix)
    if not isinstance(weight, numbers.Real) or not math.isfinite(weight):
        cause = f"The reward {_name_of(function)!r} has the weight {excerpt(weight)}."
        raise InputError(cause, "Give a finite number.")


def from_trl_function(
    function: Callable[..., Any],
    options: dict[str, Any],
    columns: Collection[str] | None,
    max_steps: int,
) -> Reward:
    """Call `function` as TRL would, but with only the arguments that it takes.

    `columns` is None if the tasks could not be read. Its arguments are then not checked.
    """
    name = _name_of(function)
    parameters = inspect.signature(function).parameters.values()
    takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
    named = {p.name: p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
    sources = _column_arguments(named, columns or ())
    for parameter in named.values():
        if columns is None or parameter.default is not parameter.empty:
            continue
        if parameter.name not in (*_TRL_ARGUMENTS, *sources, *options):
            raise _missing_argument(name, parameter.name, columns)
    if unknown := [option for option in options if option not in named and not takes_all]:
        raise InputError(f"{name!r} has no option {unknown[0]!r}.", suggest(unknown[0], named))

    def score(group: list[Rollout]) -> Any:
        offered = {
            **{key: [_cell(r, column) for r in group] for key, column in sources.items()},
            **_trl_arguments(group, max_steps),
            **options,
        }
        return function(
            **{key: value for key, value in offered.items() if takes_all or key in named}
        )

    return Reward(name, score, is_async=_is_async(function))


def _column_arguments(named: Collection[str], columns: Collection[str]) -> dict[str, str]:
    """Map argument names to columns: as written, in lower case, and as a parameter spells it."""
    lowered = {name_key(column): column for column in columns}
    asked = {name: lowered[name_key(name)] for name in named if name_key(name) in lowered}
    return {**lowered, **asked, **{column: column for column in columns}}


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
        "completion_ids": [[i for x in r.segments for i in x.completion_ids] for r in group],
        "environments": [rollout.env for rollout in group],
        "trainer_state": SimpleNamespace(global_step=group[0].step, max_steps=max_steps),
        "log_metric": log_metric,
        "log_extra": log_extra,
    }


def _cell(rollout: Rollout, column: str) -> Any:
    task = rollout.task
    return _copied(task.info.get(column, task.answer if column == "answer" else None))


def _copied(cell: Any) -> Any:
    """TRL reads each row afresh, so a function written for it may change the lists it gets."""
    if type(cell) is list:
        return [_copied(item) for item in cell]
    return {key: _copied(item) for key, item in cell.items()} if type(cell) is dict else cell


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


def _is_async(function: Any) -> bool:
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))


def _name_of(function: Callable[..., Any]) -> str:
    if isinstance(function, functools.partial):
        return _name_of(function.func)
    return getattr(function, "__name__", type(function).__name__)
