"""Reads the conversations that `sft` learns from: chat messages, or prompts with completions."""

import json
import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from art_unsloth.columns import name_key
from art_unsloth.config.schema import DataSettings
from art_unsloth.data.files import PARQUET
from art_unsloth.data.layout import (
    Layout,
    as_text,
    find_columns,
    messages_in,
    shared_system_prompt,
    with_system_prompt,
)
from art_unsloth.data.rows import Row, flag, is_blank, located
from art_unsloth.data.sources import source_rows, with_layouts
from art_unsloth.errors import InputError, excerpt
from art_unsloth.types import Message, Task, ToolCall, ToolSchema, as_messages, opening_length

logger = logging.getLogger(__name__)

_REPLY_COLUMNS = ("completion", "response")
_MESSAGE_MARKS = ("loss", "train", "training", "weight")
_FIXES = {"label": "write true or false in it", "input": "name it in data.prompt_template"}


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[ToolSchema] | None = None  # None means that the environment's tools are used
    is_scripted: bool = False

    @property
    def task(self) -> Task:
        return Task(self.messages[: opening_length(self.messages)])

    @property
    def called(self) -> set[str]:
        return {call.name for message in self.messages for call in ToolCall.all_in(message)}


def load_conversations(source: str, settings: DataSettings, split: str) -> list[Conversation]:
    rows = list(source_rows(source, settings, split, ("messages", *_REPLY_COLUMNS)))
    for row in rows if Path(source).suffix.lower() in PARQUET or not Path(source).is_file() else ():
        # Arrow pads each call's arguments with the keys of all the others.
        row.values.update({name: _without_nulls(cell) for name, cell in row.values.items()})
    return _conversations(rows, settings)


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def conversations_from_python(items: Iterable[Any], settings: DataSettings) -> list[Conversation]:
    """Each item is a row as a file would have it, or a list of messages."""
    rows = ({**item} if isinstance(item, Mapping) else {"messages": item} for item in items)
    return _conversations([Row(row, f"transcripts[{i}]") for i, row in enumerate(rows)], settings)


def _conversations(rows: list[Row], settings: DataSettings) -> list[Conversation]:
    as_typed = {} if settings.answer_columns[1:] else {"decimal_comma": False}  # unless it is JSON
    read = list(with_layouts(rows, settings.model_copy(update=as_typed)))
    kept = list(filter(None, (_conversation(*each) for each in read)))
    unused = {name_key(x) for row, layout, _ in read[:1] for x in layout.unused(row)}
    for name in sorted(unused & {*_FIXES}):
        logger.warning("The column %s is not read. If it should be, %s.", name, _FIXES[name])
    if dropped := len(rows) - len(kept):
        logger.warning("%d transcripts are marked as not to be learned, and are left out.", dropped)
    return kept


def _reply(row: Row, layout: Layout, answer: Any) -> list[Message]:
    """The reply to learn. A worked solution is preferred, as it teaches more than its answer."""
    named = layout.settings.answer_columns
    worked = () if layout.options or named[1:] else named or ("answer", "solution")
    for column in find_columns(row, (*_REPLY_COLUMNS, *worked)):
        if isinstance(value := row.values[column], list) and {*map(type, value)} == {str}:
            is_paragraphs = name_key(column) == "solution"  # any other list holds alternatives
            return as_messages(as_text(value if is_paragraphs else value[0]), "assistant")
        if not is_blank(value):
            return messages_in(row, column, "assistant")
    answer = next(iter(answer), None) if isinstance(answer, list) else answer
    return [] if answer is None else as_messages(as_text(answer), "assistant")


def _with_chosen(messages: list[Message], chosen: list[Message]) -> list[Message]:
    """Preference data gives the better reply alone, or the whole conversation that it ends."""
    if all(message["role"] != "user" for message in chosen):
        return _as_context(messages) + chosen
    return with_system_prompt(chosen, shared_system_prompt([messages]))


def _conversation(row: Row, layout: Layout, answer: Any) -> Conversation | None:
    """The row as a conversation, or None if the row is marked as not to be learned."""
    prompts = [*find_columns(row, ("messages",)), *layout.prompts]
    as_written = layout.settings.as_written
    messages = replace(layout, prompts=prompts).messages(row)
    for column in () if as_written else find_columns(row, ("chosen", "chosen_response"))[:1]:
        messages = _with_chosen(messages, messages_in(row, column, "assistant"))
    is_answered = bool(messages) and messages[-1]["role"] == "assistant"
    if layout.rejects(row, is_answered):
        return None
    if messages and not is_answered and (reply := _reply(row, layout, answer)):
        messages = _as_context(messages) + reply
    counted = [m for m in messages if m.get("weight") != 0 and not as_written]
    marked = [m for m in counted if any(flag(m.get(key)) is False for key in _MESSAGE_MARKS)]
    for message in marked:
        message["weight"] = 0
    later = messages[opening_length(messages) :]
    replies = [m for m in later if m["role"] == "assistant" and m.get("weight") != 0]
    if not any(reply["content"].strip() or reply.get("tool_calls") for reply in replies):
        if marked:
            return None
        raise InputError(
            f"{row.where}: there is no prompt with a reply to learn, in {excerpt([*row.values])}.",
            "Give `messages` with both roles' turns, or `prompt` with `completion` or `chosen`.",
        )
    try:
        for message in messages:
            ToolCall.all_in(message)
        tools = _tools(row)
    except InputError as error:
        raise located(error, row.where) from error
    return Conversation(with_system_prompt(messages, layout.settings.system_prompt), tools)


def _as_context(messages: list[Message]) -> list[Message]:
    """Mark the replies inside a prompt, so that they are not learned."""
    return [{**m, "weight": 0} if m["role"] == "assistant" else m for m in messages]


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
