"""Finding a row's cells by name, and reading them as chat messages."""

import ast
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

from art_unsloth.data.rows import Row, check_nesting, located
from art_unsloth.errors import InputError, excerpt, suggest
from art_unsloth.types import Message, as_messages, name_key, spelling_of

_ROLES = ("system", "user", "assistant", "tool")
_USUAL_ROLES = {"developer": "system", "human": "user", "gpt": "assistant"}
_USUAL_ROLES |= dict.fromkeys(("function", "ipython", "observation", "function_response"), "tool")
_WRITTEN_MESSAGES = re.compile(
    r"""\s*\[\s*\{(?=.*["'](?:role|from)["']\s*:).*["'](?:content|value)["']\s*:""", re.S
)


def with_system_prompt(prompt: list[Message], system_prompt: str | None) -> list[Message]:
    if not system_prompt or any(message["role"] == "system" for message in prompt):
        return prompt
    return [{"role": "system", "content": system_prompt}, *prompt]


def shared_system_prompt(prompts: Iterable[Sequence[Message]]) -> str | None:
    """The system message that all of them begin with, if there is one."""
    firsts = {p[0]["content"] if p and p[0]["role"] == "system" else None for p in prompts}
    return firsts.pop() if len(firsts) == 1 else None


def find_columns(row: Row, names: tuple[str, ...]) -> tuple[str, ...]:
    """The row's own spellings of those of `names` that it has, in the order of `names`."""
    try:
        return _match(tuple(row.values), names)
    except InputError as error:
        raise located(error, row.where) from None


@lru_cache(maxsize=256)  # most files have the same columns in every row
def _match(columns: tuple[str, ...], names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(own for name in names if (own := spelling_of(name, columns)) is not None)


def cell(values: Any, name: str) -> Any:
    """`a.b` is also the key b inside the column a. It raises KeyError if there is no such cell."""
    values = {str(i): x for i, x in enumerate(values)} if isinstance(values, list) else values
    if isinstance(values, Mapping) and (own := spelling_of(name, values)) is not None:
        return values[own]
    if not isinstance(values, Mapping) or "." not in name:
        raise KeyError(name)
    outer, _, inner = name.partition(".")
    return cell(cell(values, outer), inner)


def missing_column(row: Row, wanted: str, key: str) -> InputError:
    inner = [f"{k}.{name}" for k, x in row.values.items() if isinstance(x, dict) for name in x]
    fix = suggest(wanted, [*map(str, row.values), *inner])
    return InputError(f"{row.where}: there is no column {wanted!r}.", fix, key)


def messages_in(row: Row, column: str, role: str) -> list[Message]:
    """The cell as chat messages. Plain text, or a reply that is a number, is one from `role`."""
    value, where = cell(row.values, column), f"{row.where}, column {column!r}"
    if role == "assistant" and isinstance(value, int | float):
        value = str(value)
    may_be_written_out = row.text_only or name_key(column) in ("messages", "conversations")
    if may_be_written_out and isinstance(value, str) and _WRITTEN_MESSAGES.match(value):
        if (value := written_list(value)) is None:
            fix = 'Write it as [{"role": "user", "content": "2 + 2?"}].'
            raise InputError(f"{where}: these messages are not valid JSON.", fix)
        check_nesting(value, row.where)
    try:
        listed = (
            value if isinstance(value, list | tuple) else as_messages(_from_sharegpt(value), role)
        )
        return [with_known_role(each) for each in as_messages([*map(_from_sharegpt, listed)])]
    except InputError as error:
        raise located(error, where) from None


def _from_sharegpt(turn: Any) -> Any:
    if not (isinstance(turn, Mapping) and {"from", "value"} <= turn.keys()):
        return turn
    rest = {key: item for key, item in turn.items() if key not in ("from", "value")}
    if turn["from"] != "function_call":
        return {"role": turn["from"], "content": turn["value"], **rest}
    calls = written_list(turn["value"]) if isinstance(turn["value"], str) else turn["value"]
    functions = [{"function": call} for call in (calls if isinstance(calls, list) else [calls])]
    return {"role": "assistant", "tool_calls": functions, **rest}


def with_known_role(message: Message) -> Message:
    """Some chat templates leave out a message whose role they do not know."""
    role = _USUAL_ROLES.get(name_key(message["role"]), name_key(message["role"]))
    if role not in _ROLES:
        raise InputError(f"{excerpt(message['role'])} is not a chat role.", suggest(role, _ROLES))
    message["role"] = role
    return message


def written_list(text: str) -> Any:
    """A list or a mapping that a cell holds as text, or None. pandas uses Python's notation."""
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return value if isinstance(value := parse(text.strip()), list | dict) else None
    return None
