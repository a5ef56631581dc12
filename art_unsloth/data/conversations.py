"""Written conversations to learn from: OpenAI-style `messages`, or a prompt and its completion."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from art_unsloth.config.schema import DataSettings
from art_unsloth.data.columns import (
    answer_names,
    find_columns,
    messages_in,
    prompt_names,
    with_system_prompt,
)
from art_unsloth.data.rows import Row, is_blank, located
from art_unsloth.data.sources import source_rows
from art_unsloth.data.tables import is_parquet
from art_unsloth.errors import InputError, excerpt
from art_unsloth.types import Message, Task, ToolCall, ToolSchema, opening_length

_REPLY_COLUMNS = ("completion", "response")


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[ToolSchema] | None = None  # None leaves them to the environment
    is_scripted: bool = False

    @property
    def task(self) -> Task:
        return Task(self.messages[: opening_length(self.messages)])

    @property
    def called(self) -> set[str]:
        return {call.name for message in self.messages for call in ToolCall.all_in(message)}


def load_conversations(source: str, settings: DataSettings, split: str) -> Iterable[Conversation]:
    is_arrow = is_parquet(Path(source)) or not Path(source).is_file()
    for row in source_rows(source, settings, split, ("messages", *_REPLY_COLUMNS)):
        if is_arrow:  # it pads each call's arguments with the keys of all the others
            row.values.update({name: _without_nulls(cell) for name, cell in row.values.items()})
        yield _conversation(row, settings)


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def conversations_from_python(items: Iterable[Any], settings: DataSettings) -> list[Conversation]:
    """Each is a row as in a file, or a list of messages."""
    rows = ({**item} if isinstance(item, Mapping) else {"messages": item} for item in items)
    return [_conversation(Row(row, f"transcripts[{i}]"), settings) for i, row in enumerate(rows)]


def _conversation(row: Row, settings: DataSettings) -> Conversation:
    def first_filled(names: tuple[str, ...], role: str) -> list[Message]:
        filled = [c for c in find_columns(row, names) if not is_blank(row.values[c])]
        return messages_in(row, filled[0], role) if filled else []

    messages = first_filled(("messages", *prompt_names(settings)), "user")
    if messages and messages[-1]["role"] != "assistant":
        reply = first_filled((*_REPLY_COLUMNS, *answer_names(settings)), "assistant")
        if reply:  # replies inside a prompt are context, and not what is to be learned
            messages = [{**m, "weight": 0} if m["role"] == "assistant" else m for m in messages]
        messages += reply
    later = messages[opening_length(messages) :]
    replies = [m for m in later if m["role"] == "assistant" and m.get("weight") != 0]
    if not any(reply["content"].strip() or reply.get("tool_calls") for reply in replies):
        raise InputError(
            f"{row.where}: there is no prompt with a reply to learn, in {excerpt([*row.values])}.",
            "Give `messages` with a user's and an assistant's turn, or `prompt` and `completion`.",
        )
    try:
        for message in messages:
            ToolCall.all_in(message)
        tools = _tools(row)
    except InputError as error:
        raise located(error, row.where) from error
    return Conversation(with_system_prompt(messages, settings.system_prompt), tools)


def _tools(row: Row) -> list[ToolSchema] | None:
    value: Any = next((row.values[column] for column in find_columns(row, ("tools",))), None)
    if is_blank(value):
        return None
    try:
        listed = json.loads(value) if isinstance(value, str) else value
        functions = [{**entry.get("function", entry)} for entry in listed]
        if not all(isinstance(function["name"], str) for function in functions):
            raise TypeError
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError) as error:
        fix = 'Write each as {"type": "function", "function": {"name": ..., "parameters": ...}}.'
        raise InputError(f"{excerpt(value)} is not a list of tools.", fix) from error
    return [{"type": "function", "function": function} for function in functions]
