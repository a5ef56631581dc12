"""A model's own chat template: how it thinks and calls tools, and the text of a conversation."""

import re
import secrets
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal

import jinja2

from art_unsloth.errors import InputError, describe
from art_unsloth.rollout.chat_files import compile_template
from art_unsloth.rollout.tool_calls import (
    BARE,
    TAGGED,
    TEMPLATE_FORMATS,
    CallFormat,
    without_tool_roles,
)
from art_unsloth.thinking import TAGS, THINKING_FORMATS, thought_and_answer
from art_unsloth.types import Message, ToolCall, ToolSchema

# Random text that no message contains. The first is a placeholder. The second is put inside any
# special token that a message spells out, so that it is encoded as ordinary text.
MARK = f"reply{secrets.token_hex(8)}"
SPLIT = f"split{secrets.token_hex(8)}"
QUESTION = {"role": "user", "content": "?"}
_ANSWER = {"role": "assistant", "content": "?"}
_SYSTEM = {"role": "system", "content": "?"}
_PARAMETERS = {"type": "object", "properties": {"text": {"type": "string"}}}
_TOOLS = [
    {"type": "function", "function": {"name": MARK, "description": "?", "parameters": _PARAMETERS}}
]
_SURROGATES = re.compile("[\ud800-\udfff]")
_PINNED = re.compile(r"\{% set enable_thinking = (true|false) %\}")

Thinking = bool | Literal["auto"]


class ChatTemplate:
    """Its formats are found by running it, which also works if it was edited.

    Only the template can produce special tokens. One that is written in a message stays text.
    """

    def __init__(
        self,
        source: str,
        named_tokens: dict[str, str],
        special_tokens: Collection[str],
        thinking: Thinking = "auto",
        tool_format: str = "auto",
    ) -> None:
        either = "|".join(map(re.escape, sorted(special_tokens, key=len, reverse=True))) or "(?!)"
        self.special = re.compile(f"({either})")
        self._special_start = re.compile(f"(?={either}).")
        if pinned := _PINNED.search(source):  # it is an export's
            thinking = pinned[1] == "true" if thinking == "auto" else thinking
            source = source.replace(pinned[0], "")
        self._render, self._variables = compile_template(source), dict[str, Any](named_tokens)

        found = next((x for x in THINKING_FORMATS if (x.sign or x.opening.strip()) in source), None)
        # One that knows no thinking can learn to, between the usual tags.
        self.can_think, self.thinking = bool(found) or thinking is True, found or TAGS
        self.is_told_not_to_think = thinking is False
        self.has_switch, self.thinks = self._choose_thinking(thinking)
        self.was_made_to_think = self.thinks and bool(found)  # by its publisher
        # Other programs have their own default for the switch, so exports get it built in.
        pin = f"{{% set enable_thinking = {str(self.thinks).lower()} %}}"
        self.source = pin * self.has_switch + source

        self._has_system_role = bool(self._tried([_SYSTEM, QUESTION]))
        # DeepSeek's writes calls in a format of its own, but lists no tools.
        has_tools = MARK in self._tried([QUESTION], _TOOLS) or "tool_calls" in source
        self._has_tools = tool_format == "auto" and has_tools
        self._native_calls = self._find_native_calls(tool_format)
        self.calls = self._native_calls or TAGGED
        self.only_appends = not self.can_think and self._keeps_its_start()

    @property
    def tool_format(self) -> str:
        """In words, for `check`."""
        if self._native_calls:
            return f"its own format, {self.calls.name}"
        if self._has_tools:
            return "a format of its own that is not known here"
        return f"a generic format, {self.calls.name}"

    def render(
        self, messages: Sequence[Message], is_prompt: bool = True, tools: Sequence[ToolSchema] = ()
    ) -> str:
        """A prompt ends where the model starts to write."""
        messages = [self._as_taken(m) if m["role"] == "assistant" else m for m in messages]
        if self._native_calls is None:
            if tools and self._has_tools:
                raise InputError(
                    "The model's chat template has a format for tool calls that is not known here.",
                    "Choose another model, or set model.tool_format to generic, a format that this "
                    "one has to learn first.",
                    "model.tool_format",
                )
            return self._apply(
                without_tool_roles(messages, tools, self._has_system_role), is_prompt
            )
        return self._apply(self._without_stray_results(messages), is_prompt, tools)

    def text_after_reply(
        self, following: Sequence[Message], is_prompt: bool = True, calls: Sequence[ToolCall] = ()
    ) -> str:
        """The reply is made up, because templates trim real ones and drop parts of them."""
        reply: Message = {"role": "assistant", "content": MARK}
        if names_its_calls := calls and self.calls.ending:
            reply = _calling(*(replace(call, arguments={"text": MARK}) for call in calls))
        text = self.render([QUESTION, reply, *following], is_prompt)
        if MARK not in text:
            cause = "The model's chat template leaves out the assistant's earlier replies."
            raise InputError(cause, "Fix the template.", "model.name")
        after = text.rpartition(MARK)[2]
        return after.partition(self.calls.closing)[2] if names_its_calls else after

    def parts(self, reply: Message) -> tuple[str | None, str]:
        """Its thought and its answer. Some formats have no place for prose beside a call."""
        thought, answer = thought_and_answer(reply)
        if answer and reply.get("tool_calls") and self.calls.ending:
            return "\n".join(filter(None, [thought, answer])), ""
        return thought, answer

    def escaped(self, value: Any) -> Any:
        """Split each special token, so that it can be told from the template's own."""
        if isinstance(value, str):
            return self._special_start.sub(rf"\g<0>{SPLIT}", _SURROGATES.sub("\ufffd", value))
        if isinstance(value, dict):
            return {self.escaped(key): self.escaped(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.escaped(item) for item in value]
        return value

    def _as_taken(self, reply: Message) -> Message:
        """As a client of `serve` sends it back, with its thinking apart."""
        if self.can_think:
            thought, answer = self.parts(reply)
            fields = {} if thought is None else {"reasoning_content": thought, "thinking": thought}
            reply = {**reply, "content": answer, **fields}
        calls, plain = ToolCall.all_in(reply), {k: reply[k] for k in reply if k != "tool_calls"}
        if calls and self.calls.closing:
            self.calls.require_room_for(calls)
            return plain | {"tool_calls": _calling(*calls)["tool_calls"]}
        # JSON calls are written out here, because Llama's template refuses two in one reply.
        return plain | {"content": self.calls.text_of(reply)}

    def _without_stray_results(self, messages: list[Message]) -> list[Message]:
        """Some templates drop or refuse what answers a call that could not be read."""
        kept, has_called = [], False
        for message in messages:
            if message["role"] != "tool":
                has_called = "tool_calls" in message
            elif self.calls.ending and not has_called:
                message = {"role": "user", "content": message["content"]}
            kept.append(message)
        return kept

    def _choose_thinking(self, asked: Thinking) -> tuple[bool, bool]:
        """Whether it has a switch for thinking, and whether the model is to think."""
        usual, prompts = self._tried([QUESTION]), {}
        for value in (False, True):
            self._variables["enable_thinking"] = value
            prompts[value] = self._tried([QUESTION])
        if prompts[True] != prompts[False]:
            thinks = usual == prompts[True] if asked == "auto" else asked
            self._variables["enable_thinking"] = thinks
            return True, thinks
        del self._variables["enable_thinking"]
        if self.can_think and not asked:
            fix = "Set it to auto. model.thinking_budget can limit the thinking."
            raise InputError(
                "The model's template cannot turn thinking off.", fix, "model.thinking"
            )
        return False, self.can_think

    def _find_native_calls(self, tool_format: str) -> CallFormat | None:
        call = ToolCall(MARK, {"text": "?"})
        listed, result = self._tried([QUESTION], _TOOLS), call.answered(SPLIT)
        if MARK not in listed:
            return None
        written = self._tried([QUESTION, _calling(call)], is_prompt=False)
        if SPLIT in self._tried([QUESTION, _ANSWER, result]):
            if own := next((x for x in (TAGGED, BARE) if x.read(written)[1] == [call]), None):
                return own
            # SmolLM3's only describes its calls, and takes them as a part of the reply's text.
            is_described = TAGGED.openings[0] in listed and '"arguments"' in listed
            if tool_format == "auto" and is_described and MARK not in written:
                return TAGGED
        if tool_format == "auto" and SPLIT in self._tried([QUESTION, _calling(call), result]):
            for before_name, each in TEMPLATE_FORMATS.items():
                if before_name + MARK in written:
                    return replace(each, write=self._write_call)
        return None

    def _write_call(self, call: ToolCall) -> str:
        text, closing = self._apply([QUESTION, _calling(call)], False), self.calls.closing
        start = len(text[: text.index(self.calls.openings[0])].rstrip(" "))
        return text[start : text.rindex(closing) + len(closing)]

    def _keeps_its_start(self) -> bool:
        opening, tools = [*[_SYSTEM] * self._has_system_role, QUESTION], _TOOLS * self._has_tools
        later = self._tried([*opening, _ANSWER, QUESTION], tools)
        return later.startswith(self._tried(opening, tools))

    def _tried(
        self, messages: list[Message], tools: Sequence[ToolSchema] = (), is_prompt: bool = True
    ) -> str:
        """Empty if the template refuses them."""
        with suppress(InputError):
            return self._apply(messages, is_prompt, tools)
        return ""

    def _apply(
        self, messages: Sequence[Message], is_prompt: bool, tools: Sequence[ToolSchema] = ()
    ) -> str:
        try:
            return self._render(
                messages=self.escaped(list(messages)),
                add_generation_prompt=is_prompt,
                tools=self.escaped(list(tools)) or None,
                **self._variables,
            )
        except (jinja2.TemplateError, TypeError) as error:
            roles = ", ".join(message["role"] for message in messages)
            raise InputError(
                f"The model's chat template refuses messages from [{roles}]: {describe(error)}",
                "Give the messages the roles and the order that the model expects.",
            ) from error


def _calling(*calls: ToolCall) -> Message:
    """An empty id is left out, as Gemma 4 could not match it to a result that has none."""
    entries = [{key: x for key, x in call.as_dict().items() if x} for call in calls]
    return {"role": "assistant", "content": "", "tool_calls": entries}
