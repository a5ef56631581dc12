"""Which columns of a row are its prompt, answer and seed, and the task that they make."""

import ast
import json
import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

from art_unsloth.config.schema import DataSettings
from art_unsloth.data.rows import Row, check_nesting, is_blank, located
from art_unsloth.errors import InputError, excerpt, suggest
from art_unsloth.types import Message, Task, as_messages, name_key, spelling_of

PROMPT_COLUMNS = ("prompt", "messages", "question", "problem")
ANSWER_COLUMNS = ("answer", "solution")

_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
_USUAL_ROLES = {"developer": "system", "function": "tool", "ipython": "tool"}
_WRITTEN_MESSAGES = re.compile(r"""\s*\[\s*\{(?=.*["']role["']\s*:).*["']content["']\s*:""", re.S)


def prompt_names(settings: DataSettings) -> tuple[str, ...]:
    return (settings.prompt_column,) if settings.prompt_column else PROMPT_COLUMNS


def answer_names(settings: DataSettings) -> tuple[str, ...]:
    return (settings.answer_column,) if settings.answer_column else ANSWER_COLUMNS


def task_from_row(row: Row, index: int, settings: DataSettings) -> Task:
    columns = find_columns(row, prompt_names(settings))
    answer_columns = find_columns(row, answer_names(settings))
    answer = row.values[answer_columns[0]] if answer_columns else None
    if not columns and not settings.prompt_column and find_columns(row, ("environment",)):
        # As in TRL, its reset() will ask.
        return Task([], None if is_blank(answer) else answer, row.values, _seed(row, index))
    prompt = _prompt(row, columns, settings)
    if prompt[-1]["role"] == "assistant":  # a worked example: the model must not see the reply
        reply = prompt.pop()
        if not answer_columns:
            answer = reply["content"]
    if all(is_blank(message["content"]) for message in prompt):
        raise _empty_prompt(row)
    return Task(
        with_system_prompt(prompt, settings.system_prompt),
        answer=None if is_blank(answer) else answer,
        info=row.values,
        seed=_seed(row, index),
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


def messages_in(row: Row, column: str, role: str) -> list[Message]:
    """The cell as chat messages. Plain text, or a reply that is a number, is one from `role`."""
    value = row.values[column]
    if role == "assistant" and isinstance(value, int | float):
        value = str(value)
    may_be_written_out = row.text_only or name_key(column) == "messages"
    if may_be_written_out and isinstance(value, str) and _WRITTEN_MESSAGES.match(value):
        value = _parse_messages(value, f"{row.where}, column {column!r}")
        check_nesting(value, row.where)
    try:
        return [with_known_role(message) for message in as_messages(value, role)]
    except InputError as error:
        raise located(error, f"{row.where}, column {column!r}") from None


def missing_column(where: str, wanted: str, columns: Sequence[object], key: str) -> InputError:
    fix = suggest(wanted, map(str, columns))
    return InputError(f"{where}: there is no column {wanted!r}.", fix, key)


def _prompt(row: Row, columns: tuple[str, ...], settings: DataSettings) -> list[Message]:
    if not columns and settings.prompt_column:
        raise missing_column(row.where, settings.prompt_column, [*row.values], "data.prompt_column")
    if not columns:
        raise InputError(
            f"{row.where}: there is no prompt among the columns {excerpt([*row.values], 200)}.",
            f"Call its column one of {', '.join(PROMPT_COLUMNS)}, or set data.prompt_column to it. "
            "A table needs a header row.",
            "data.prompt_column",
        )
    for column in columns:
        if not is_blank(row.values[column]) and (messages := messages_in(row, column, "user")):
            return messages
    raise _empty_prompt(row)


def with_known_role(message: Message) -> Message:
    """Some chat templates leave out a message whose role they do not know."""
    role = name_key(message["role"])
    if role not in _ROLES:
        raise InputError(f"{excerpt(message['role'])} is not a chat role.", suggest(role, _ROLES))
    message["role"] = _USUAL_ROLES.get(role, role)
    return message


def _parse_messages(text: str, where: str) -> Any:
    for parse in (json.loads, ast.literal_eval):  # pandas writes lists in Python's notation
        try:
            return parse(text.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    raise InputError(
        f"{where}: {excerpt(text)} begins like a list of messages, but is not valid JSON.",
        'Write it as [{"role": "user", "content": "2 + 2?"}].',
    )


def _seed(row: Row, index: int) -> int:
    for column in find_columns(row, ("seed",)):
        # pandas writes 7 as 7.0 once the column has a gap.
        if whole := re.fullmatch(r"\s*([-+]?[0-9]{1,40})(\.0+)?\s*", str(row.values[column])):
            return int(whole[1])
    return index


def _empty_prompt(row: Row) -> InputError:
    return InputError(f"{row.where}: the prompt is empty.", "Fill it in, or delete the row.")
