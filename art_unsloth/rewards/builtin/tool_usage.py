"""The `tool_usage` reward."""

import json
from collections.abc import Callable
from typing import Any

from art_unsloth.data.rows import is_blank
from art_unsloth.errors import InputError, excerpt
from art_unsloth.types import Rollout, Score, ToolCall


def tool_usage(
    *, expected: list[str | dict[str, Any]] | None = None, column: str = "expected_tools"
) -> Callable[[Rollout], Score]:
    """0 to 1: the share of calls that worked and were no repeat, times the share of those expected.

    An expected call is a tool's name, or its `name` with `arguments` that the call must include.
    A task's own `column` comes before `expected`. With neither, any one good call will do.
    """
    general = None if expected is None else _expected_calls(expected)

    def score(rollout: Rollout) -> Score:
        own = rollout.task.info.get(column)
        wanted = general if is_blank(own) else _expected_calls(own)
        good, faults = _sorted_out(rollout)
        if wanted == []:
            return (
                Score(0, "calls a tool needlessly") if good or faults else Score(1, "needs no tool")
            )
        if not good:
            return Score(0, "; ".join(faults) or "calls no tool")
        quality = len(good) / (len(good) + len(faults))
        missing, unused = [], list(good)
        # The most exact first, so that a bare name does not use up the call that they need.
        for each in sorted(wanted or (), key=lambda call: -len(call.arguments)):
            if found := next((call for call in unused if _matches(call, each)), None):
                unused.remove(found)
            else:
                missing.append(f"no call of {each.name} {each.arguments or ''}".strip())
        coverage = 1 - len(missing) / len(wanted) if wanted else 1
        return Score(quality * coverage, "; ".join(faults + missing) or "every call worked")

    return score


def _sorted_out(rollout: Rollout) -> tuple[list[ToolCall], list[str]]:
    """A call that gets a new result is no repeat: the world has moved on."""
    good: list[ToolCall] = []
    seen: list[tuple[str, dict[str, Any], str | None]] = []
    results = [message for message in rollout.completion if message["role"] == "tool"]
    faults = ["a call is malformed" for each in results if each.get("error") == "malformed"]
    answers = iter(each for each in results if each.get("error") != "malformed")
    for call in rollout.tool_calls:
        answer = next(answers, {})
        if error := answer.get("error"):
            faults.append(f"{call.name} failed ({error})")
        elif (exchange := (call.name, call.arguments, answer.get("content"))) in seen:
            faults.append(f"{call.name} is repeated")
        else:
            seen.append(exchange)
            good.append(call)
    return good, faults


def _matches(call: ToolCall, wanted: ToolCall) -> bool:
    given = call.arguments
    return call.name == wanted.name and all(
        key in given and (given[key] == value or str(given[key]) == str(value))
        for key, value in wanted.arguments.items()
    )


def _expected_calls(value: Any) -> list[ToolCall]:
    """From a list, or from a table's cell: JSON, or names between commas."""
    try:
        if isinstance(value, str):
            is_json = value.lstrip().startswith(("[", "{"))
            value = json.loads(value) if is_json else [name.strip() for name in value.split(",")]
        listed = [value] if isinstance(value, dict) else value
        entries = [{"name": each} if isinstance(each, str) else each for each in listed]
        return ToolCall.all_in({"tool_calls": entries})
    except (InputError, TypeError, ValueError, RecursionError) as error:
        fix = 'List names, or calls such as {"name": "add", "arguments": {"a": 1}}.'
        raise InputError(f"{excerpt(value)} is not a list of expected calls.", fix) from error
