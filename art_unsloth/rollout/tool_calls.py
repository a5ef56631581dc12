"""Reads tool calls from a model's reply, and writes them in the format that the model knows."""

import copy
import functools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from art_unsloth import thinking
from art_unsloth.errors import InputError
from art_unsloth.types import Message, ToolCall, ToolSchema

OPEN, CLOSE = "<tool_call>", "</tool_call>"
_BARE_START = re.compile(
    r"""\{\s*(?:["']type["']\s*:\s*["']function["']\s*,\s*)?["']name["']\s*:\s*["'][^"'\n]*["']"""
    r"""\s*,\s*["'](?:parameters|arguments)["']"""
)
# gpt-oss itself names the channel first. Its template, and so TRL's parser, has the tool first.
_CHANNEL_FIRST = re.compile(r"<\|channel\|>commentary (to=functions\.[^\s<]+).{0,40}?<\|message\|>")
_NEXT_TOKEN = re.compile(r"\S|\Z")


Tools = Mapping[str, ToolSchema]  # by name
NO_TOOLS: Tools = {}


@dataclass(frozen=True)
class CallFormat:
    name: str
    parse: Callable[[str, Tools], tuple[str, list[ToolCall]]]
    write: Callable[[ToolCall], str]
    openings: tuple[str, ...]  # every call starts with one of them
    separator: str | None  # between two calls; None if a reply holds only one
    after_prose: str = "\n"
    marks: str = OPEN + CLOSE  # those of its tokens that a tokenizer may make special
    closing: str = ""  # how a call ends, if it is the template that writes it
    ending: str = ""  # the token that ends a reply with calls, if it is not the usual one

    def read(self, text: str, tools: Tools = NO_TOOLS) -> tuple[str, list[ToolCall]]:
        """The text around the calls, and the calls. What the model only thinks of is no call."""
        start = self.end_of_thinking(text)
        around, calls = self.parse(text[start:], tools)
        if not (start and calls):
            return around if calls else text.strip(), calls
        return "\n\n".join(filter(None, [text[:start], around])), calls

    def end_of_thinking(self, text: str) -> int:
        """Where the thinking ends that begins before any call."""
        end = 0
        while (start := text.find(thinking.OPEN, end)) >= 0:
            if any(opening in text[end:start] for opening in self.openings):
                break
            closing = text.find(thinking.CLOSE, start)
            end = len(text) if closing < 0 else closing + len(thinking.CLOSE)
        return end

    def text_of(self, reply: Message) -> str:
        self.require_room_for(calls := ToolCall.all_in(reply))
        written = (self.separator or "").join(map(self.write, calls))
        return self.after_prose.join(filter(None, [reply["content"], written]))

    def require_room_for(self, calls: Sequence[ToolCall]) -> None:
        if len(calls) > 1 and self.separator is None:
            cause = f"A reply has {len(calls)} tool calls, and {self.name} holds only one."
            raise InputError(cause, "Give each call a reply of its own.")


def _read_tagged(text: str, _tools: Tools) -> tuple[str, list[ToolCall]]:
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


def _read_bare(text: str, tools: Tools) -> tuple[str, list[ToolCall]]:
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


def _read_with_trl(
    family: str, openings: Sequence[str], text: str, tools: Tools
) -> tuple[str, list[ToolCall]]:
    if not (starts := [text.index(opening) for opening in openings if opening in text]):
        return text.strip(), []
    # Only now, as these take seconds to import, and have to come after Unsloth.
    from transformers.utils.chat_parsing import parse_response

    written = _CHANNEL_FIRST.sub(r"\1<|channel|>commentary json<|message|>", text[min(starts) :])
    with suppress(ValueError, TypeError, RecursionError):
        parsed = parse_response(written, _grammar(family), prefix="", tools=[*tools.values()])
        calls = [ToolCall(**each["function"]) for each in parsed.get("tool_calls", ())]
        are_flat = all(type(x.arguments) is dict and not _is_too_deep(x.arguments) for x in calls)
        if calls and are_flat and (family != "qwen3_5" or _is_all_read(written, calls)):
            for call in calls if family == "qwen3_5" else ():
                _decode_untyped(call.arguments, tools.get(call.name, {}))
            return text[: min(starts)].strip(), calls
    return text.strip(), [ToolCall(fault="the call is not in the format that the tools are in")]


def _is_all_read(xml: str, calls: list[ToolCall]) -> bool:
    """The parser skips a call or a parameter that is broken, without a word."""
    values = "".join(str(value) for call in calls for value in call.arguments.values())
    counts = {OPEN: len(calls), "<parameter=": sum(len(call.arguments) for call in calls)}
    is_closed = xml.count("<parameter=") == xml.count("</parameter>")
    return is_closed and all(xml.count(x) - values.count(x) == n for x, n in counts.items())


@functools.cache
def _grammar(family: str) -> dict[str, Any]:
    """The part of TRL's response template that reads calls."""
    from trl import chat_template_utils

    whole = getattr(chat_template_utils, f"{family}_template")
    calls = copy.deepcopy(whole["fields"]["tool_calls"])
    calls["open_pattern"] = calls["open_pattern"].replace(r"\w+", r"[\w.:/-]+")  # MCP's names
    if (xml := calls.get("content_args", {})).pop("value_parser", None):  # it makes "42" a number
        # Only the template's own line breaks go, as code needs its indentation.
        xml["tag_pattern"] = xml["tag_pattern"].replace(r"\s*", r"\n?")
    return whole | {"fields": {"tool_calls": calls}}


def _decode_untyped(arguments: dict[str, Any], tool: ToolSchema) -> None:
    """XML holds only text. The parser has converted the values whose schema names a plain type."""
    schemas = tool.get("function", {}).get("parameters", {}).get("properties", {})
    for key, value in arguments.items():
        is_text = any(x in json.dumps(schemas.get(key)) for x in ('"string"', '"enum": ["'))
        if isinstance(value, str) and not is_text:
            with suppress(ValueError):
                arguments[key] = json.loads(value)


def _from_trl(name: str, family: str, openings: tuple[str, ...], **rest: Any) -> CallFormat:
    """`ChatTemplate` replaces its `write` with the template's own way."""
    parse = functools.partial(_read_with_trl, family, openings)
    return CallFormat(name, parse, repr, openings, **rest)


TAGGED = CallFormat(  # Qwen2.5, Qwen3 and SmolLM3
    f"JSON between {OPEN} tags",
    _read_tagged,
    lambda call: f"{OPEN}\n{_as_json(call, 'arguments')}\n{CLOSE}",
    (OPEN,),
    "\n",
)
BARE = CallFormat(  # Llama 3.1 and 3.2
    "bare JSON", _read_bare, lambda call: _as_json(call, "parameters"), ("{",), "; "
)
# By what stands before the tool's name.
TEMPLATE_FORMATS = {
    "<function=": _from_trl(
        "Qwen3.5's XML", "qwen3_5", (OPEN,), separator="\n", after_prose="\n\n", closing=CLOSE
    ),
    "<|tool_call>call:": _from_trl(
        "Gemma 4's call tokens",
        "gemma4",
        ("<|tool_call>",),
        separator="",
        marks='<|tool_call><|"|><tool_call|>',
        closing="<tool_call|>",
        ending="<|tool_response>",
    ),
    "to=functions.": _from_trl(
        "gpt-oss's Harmony",
        "gptoss",
        ("to=functions.", "<|channel|>commentary"),
        separator=None,
        marks="<|channel|><|constrain|><|message|>",
        closing="}",
        ending="<|call|>",
    ),
}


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
    """For a template without tools, write them and their results as ordinary messages."""
    plain: list[Message] = []
    for previous, message in zip([{"role": None}, *messages], messages, strict=False):
        if message["role"] == "tool":
            result = f"Result: {message['content']}"
            if previous["role"] == "tool":  # some templates want the roles to alternate
                result = f"{plain.pop()['content']}\n\n{result}"
            message = {"role": "user", "content": result}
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
