"""Reads tool calls from a model's reply, and writes them in the format that the model knows."""

import json
import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from art_unsloth.types import Message, ToolCall, ToolSchema

OPEN, CLOSE = "<tool_call>", "</tool_call>"
_BARE_START = re.compile(
    r"""\{\s*(?:["']type["']\s*:\s*["']function["']\s*,\s*)?["']name["']\s*:\s*["'][^"'\n]*["']"""
    r"""\s*,\s*["'](?:parameters|arguments)["']"""
)
_NEXT_TOKEN = re.compile(r"\S|\Z")


@dataclass(frozen=True)
class CallFormat:
    # Takes a reply and, if known, the tools' names. Returns the surrounding text and the calls.
    read: Callable[..., tuple[str, list[ToolCall]]]
    write: Callable[[ToolCall], str]
    separator: str
    opening: str  # every call starts with it

    def text_of(self, reply: Message) -> str:
        calls = self.separator.join(map(self.write, ToolCall.all_in(reply)))
        return "\n".join(filter(None, [reply["content"], calls]))


def _read_tagged(text: str, _tools: Collection[str] = ()) -> tuple[str, list[ToolCall]]:
    around, calls, position = [], [], 0
    while (start := text.find(OPEN, position)) >= 0:
        call, end = _decode(text, start + len(OPEN), "arguments")
        end = _after_space(text, end)
        if not call.fault and (text.startswith(CLOSE, end) or end == len(text)):
            around.append(text[position:start])
            position = end + len(CLOSE)
        else:  # it stays in the text, so that the transcript shows what was written
            call = ToolCall(fault=call.fault or f"{CLOSE} must follow the JSON")
            closing = text.find(CLOSE, start)
            end = len(text) if closing < 0 else closing + len(CLOSE)
            around.append(text[position:end])
            position = end
        calls.append(call)
    return "".join([*around, text[position:]]).strip(), calls


def _read_bare(text: str, tools: Collection[str] = ()) -> tuple[str, list[ToolCall]]:
    """A call has a name and parameters, or names a tool. Other JSON may be the answer."""
    names = "|".join(map(re.escape, tools)) or "(?!)"
    named = rf"""["']name["']\s*:\s*["'](?:{names})["']"""
    last = r"""(?:["'](?:parameters|arguments)["'].{0,2000}?)?"""
    start = re.compile(rf"{_BARE_START.pattern}|\{{\s*{last}{named}", re.S)
    around, calls, position = [], [], 0
    while found := start.search(text, position):
        call, end = _decode(text, found.start(), "parameters")
        calls.append(call)
        if call.fault:
            break
        between = text[position : found.start()]
        around.append("" if between.strip() in (";", ",") else between)
        position = end
    return "".join([*around, text[position:]]).strip(), calls


def _decode(text: str, start: int, key: str) -> tuple[ToolCall, int]:
    with suppress(ValueError, RecursionError):
        # Not strict: models write real line breaks inside code and queries.
        value, end = json.JSONDecoder(strict=False).raw_decode(text, _after_space(text, start))
        fields = value if isinstance(value, dict) else {}
        name, arguments = fields.get("name"), fields.get("arguments", fields.get("parameters"))
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        has_arguments = isinstance(arguments, dict | None) and not _is_too_deep(arguments)
        if isinstance(name, str) and name.strip() and has_arguments:
            return ToolCall(name, arguments or {}), end
    return ToolCall(fault=f'a call is JSON of the form {{"name": "...", "{key}": {{...}}}}'), start


def _is_too_deep(value: Any, room: int = 32) -> bool:
    """Such a call would overflow the stack of the code that later copies or logs it."""
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return room == 0 or any(_is_too_deep(item, room - 1) for item in inner)


def _after_space(text: str, position: int) -> int:
    return next(_NEXT_TOKEN.finditer(text, position)).start()


def _as_json(call: ToolCall, key: str) -> str:
    return json.dumps({"name": call.name, key: call.arguments}, ensure_ascii=False)


# Qwen2.5 puts each call between tags. Llama 3.1 writes bare JSON.
TAGGED = CallFormat(
    _read_tagged, lambda call: f"{OPEN}\n{_as_json(call, 'arguments')}\n{CLOSE}", "\n", OPEN
)
BARE = CallFormat(_read_bare, lambda call: _as_json(call, "parameters"), "; ", "{")


def with_calls_read(messages: Sequence[Message]) -> list[Message]:
    """Move the tool calls in written replies from their text to `tool_calls`, as in an episode."""
    read: list[Message] = []
    for message in messages:
        text = message["content"] if message["role"] == "assistant" else ""
        around, calls = (TAGGED if OPEN in text else BARE).read(text)
        if not calls or message.get("tool_calls"):
            read.append(message)
            continue
        valid = [call.as_dict() for call in calls if not call.fault]
        read.append({**message, "content": around, "tool_calls": valid})
        read += [call.answered(call.fault, "malformed") for call in calls if call.fault]
    return read


def without_tool_roles(
    messages: Sequence[Message], tools: Sequence[ToolSchema], system_role: bool
) -> list[Message]:
    """For a template without tool support, write tools, calls and results as ordinary messages."""
    plain: list[Message] = []
    for previous, message in zip([{"role": None}, *messages], messages, strict=False):
        if message["role"] == "tool":
            result = f"Result: {message['content']}"
            if previous["role"] == "tool":  # some templates want the roles to alternate
                result = f"{plain.pop()['content']}\n\n{result}"
            message = {"role": "user", "content": result}
        elif message.get("tool_calls"):
            message = {"role": message["role"], "content": TAGGED.text_of(message)}
        plain.append(message)
    if not tools:
        return plain
    guide = "\n".join(
        [
            "You have these tools:",
            *(json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in tools),
            f'To use one, reply with {OPEN}{{"name": ..., "arguments": {{...}}}}{CLOSE}',
        ]
    )
    first, *rest = plain
    if first["role"] == "system":
        return [{**first, "content": f"{first['content']}\n\n{guide}"}, *rest]
    if system_role:
        return [{"role": "system", "content": guide}, *plain]
    return [{**first, "content": f"{guide}\n\n{first['content']}"}, *rest]
