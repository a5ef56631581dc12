"""Converts between chat messages and token ids, with the model's own chat template."""

import json
import re
import secrets
from collections.abc import Callable, Sequence
from datetime import datetime
from typing import Any, ClassVar

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

from art_unsloth.errors import InputError, describe
from art_unsloth.model_files import find_model_file, pretrained, read_model_json
from art_unsloth.rollout.tool_calls import BARE, CLOSE, OPEN, TAGGED, CallFormat, without_tool_roles
from art_unsloth.types import Message, Sample, ToolCall, ToolSchema, Transcript, opening_length

# Random text that no message contains. The first is a placeholder for a reply. The second is put
# inside any special token that a message spells out, so that it is encoded as ordinary text.
_REPLY = f"reply{secrets.token_hex(8)}"
_SPLIT = f"split{secrets.token_hex(8)}"
_QUESTION = {"role": "user", "content": "?"}
_SURROGATES = re.compile("[\ud800-\udfff]")


class ChatFormat:
    """Only the template can produce special tokens. One that is written in a message stays text."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        template: str,
        named_tokens: dict[str, str],
        eos_ids: Sequence[int | None] = (),
    ) -> None:
        self.template = template
        self._named_tokens = named_tokens  # bos_token, eos_token and so on
        self._render_template = _compile_template(template)
        self.tokenizer = tokenizer
        added = tokenizer.get_added_tokens_decoder()
        self.special_ids = {token.content: id_ for id_, token in added.items() if token.special}
        longest_first = sorted(self.special_ids, key=len, reverse=True)
        either = "|".join(map(re.escape, longest_first)) or "(?!)"
        self._special = re.compile(f"({either})")
        self._special_start = re.compile(f"(?={either}).")

        # Some tokenizers make the call tags special; a reply must still show them.
        self._hidden_ids = {i for t, i in self.special_ids.items() if t not in (OPEN, CLOSE)}
        self._has_system_role = self._accepts([{"role": "system", "content": "?"}, _QUESTION])
        self._native_calls = self._find_native_calls()
        self.calls = self._native_calls or TAGGED

        self._after_reply = self._text_after_reply([], add_generation_prompt=False)
        self.end_of_turn = self._find_end_of_turn()
        # A base model's EOS is often not the token that its template ends a turn with.
        eos = tokenizer.token_to_id(named_tokens.get("eos_token", ""))
        self.stop_ids = frozenset(i for i in (self.end_of_turn, eos, *eos_ids) if i is not None)

    @classmethod
    def load(cls, model: str) -> "ChatFormat":
        settings = read_model_json(model, "tokenizer_config.json")
        template_file = find_model_file(model, "chat_template.jinja")
        template = template_file.read_text("utf-8") if template_file else None
        template = template or settings.get("chat_template")
        if isinstance(template, list):
            template = {entry["name"]: entry["template"] for entry in template}.get("default")
        if not template:
            raise InputError(
                f"{model} has no chat template.",
                "Use its Instruct version, or put a chat_template.jinja into its folder.",
                "model.name",
            )
        named_tokens = {
            name: value["content"] if isinstance(value, dict) else value
            for name, value in settings.items()
            if name.endswith("_token") and isinstance(value, str | dict)
        }
        eos = read_model_json(model, "generation_config.json").get("eos_token_id")
        try:
            return cls(
                load_tokenizer(model), template, named_tokens, eos if type(eos) is list else [eos]
            )
        except jinja2.TemplateSyntaxError as error:
            cause = f"The chat template of {model} is broken at line {error.lineno}: {error}"
            raise InputError(cause, "Fix the template.", "model.name") from error

    @property
    def thinks(self) -> bool:
        """Whether the model reasons in <think> tags before it answers."""
        return "<think>" in self.template

    def prompt_ids(
        self, messages: Sequence[Message], tools: Sequence[ToolSchema] = ()
    ) -> list[int]:
        """The tokens of the conversation so far, up to where the model starts to write."""
        return self._encode(self._render(messages, True, tools))

    def prompt_text(self, messages: Sequence[Message], tools: Sequence[ToolSchema] = ()) -> str:
        return self._render(messages, True, tools).replace(_SPLIT, "")

    def observation_ids(self, observation: Sequence[Message], last_id: int | None) -> list[int]:
        """The tokens between a reply that ended with `last_id` and the start of the next reply."""
        ids = self._encode(self._text_after_reply(observation, add_generation_prompt=True))
        if last_id in self.stop_ids and self.end_of_turn in ids:
            return ids[ids.index(self.end_of_turn) + 1 :]  # the model has ended its turn itself
        return ids

    def call_opening_ids(self, name: str | None, argument: str | None) -> list[int]:
        """The start of a tool call, up to the first part that the model is free to choose."""
        arguments = self._escaped({argument: 0}) if argument else {}
        written = self.calls.write(ToolCall(name or _REPLY, arguments))
        # Cut where tokenizers split anyway: they join a space to what follows it.
        return self._encode(written[: written.rindex(" " if name else _REPLY)])

    def reply_text(self, token_ids: Sequence[int]) -> str:
        shown = [i for i in token_ids if i not in self._hidden_ids and i not in self.stop_ids]
        return self.text_of(shown)

    def text_of(self, token_ids: list[int]) -> str:
        return self.tokenizer.decode(token_ids, skip_special_tokens=False)

    def transcript(
        self, messages: Sequence[Message], tools: Sequence[ToolSchema] = ()
    ) -> Transcript:
        """Tokenize a written conversation just as if the model had sampled its replies."""
        first = opening_length(messages)
        last = max(i for i, message in enumerate(messages) if message["role"] == "assistant")
        transcript = Transcript(self.prompt_ids(messages[:first], tools))
        observation: list[Message] = []
        for position, message in enumerate(messages[first : last + 1]):
            if message["role"] != "assistant":
                observation.append(message)
                continue
            if position:
                transcript.add_observed(self.observation_ids(observation, self.end_of_turn))
            ids = [*self._reply_ids(message), self.end_of_turn]
            if message.get("weight") == 0:  # OpenAI's mark for a reply that is not to be learned
                transcript.add_observed(ids)
            else:
                transcript.add_sampled(Sample(ids, [0.0] * len(ids), "stop"))
            observation = []
        return transcript

    def _reply_ids(self, reply: Message) -> list[int]:
        calls = [call.as_dict() for call in ToolCall.all_in(reply)]
        return self._encode(self.calls.text_of(self._escaped({**reply, "tool_calls": calls})))

    def _find_native_calls(self) -> CallFormat | None:
        """Find the template's tool-call format by running it, which also works if it was edited."""
        call = ToolCall(_REPLY, {"text": "?"})
        parameters = {"type": "object", "properties": {"text": {"type": "string"}}}
        function = {"name": _REPLY, "description": "?", "parameters": parameters}
        tools = [{"type": "function", "function": function}]
        calling = {"role": "assistant", "content": "", "tool_calls": [call.as_dict()]}
        answered = [_QUESTION, {"role": "assistant", "content": "?"}, call.answered(_SPLIT)]
        try:
            listed = _REPLY in self._apply_template([_QUESTION], True, tools)
            shows_results = _SPLIT in self._apply_template(answered, True)
            written = self._apply_template([_QUESTION, calling], False)
        except InputError:
            return None
        formats = (TAGGED, BARE) if listed and shows_results else ()
        return next((each for each in formats if each.read(written)[1] == [call]), None)

    def _accepts(self, messages: list[Message]) -> bool:
        try:
            self._apply_template(messages, True)
        except InputError:
            return False
        return True

    def _text_after_reply(self, following: Sequence[Message], add_generation_prompt: bool) -> str:
        # Use a made-up exchange, because templates trim real replies and drop parts of them.
        exchange = [_QUESTION, {"role": "assistant", "content": _REPLY}]
        text = self._render([*exchange, *following], add_generation_prompt)
        if _REPLY not in text:
            cause = "The model's chat template leaves out the assistant's earlier replies."
            raise InputError(cause, "Fix the template.", "model.name")
        return text.partition(_REPLY)[2]

    def _find_end_of_turn(self) -> int:
        closing = self._special.search(self._after_reply)
        token = closing.group() if closing else self._named_tokens.get("eos_token", "")
        token_id = self.tokenizer.token_to_id(token)
        if token_id is None:
            raise InputError(
                "Neither the chat template nor the tokenizer has a token that ends a reply.",
                "Set eos_token in the model's tokenizer_config.json.",
                "model.name",
            )
        return token_id

    def _render(
        self,
        messages: Sequence[Message],
        add_generation_prompt: bool,
        tools: Sequence[ToolSchema] = (),
    ) -> str:
        if self._native_calls is None:
            plain = without_tool_roles(messages, tools, self._has_system_role)
            return self._apply_template(plain, add_generation_prompt)
        # Calls are written out here, because Llama's template refuses two in one reply.
        written = [
            {"role": m["role"], "content": self.calls.text_of(m)} if "tool_calls" in m else m
            for m in messages
        ]
        return self._apply_template(written, add_generation_prompt, tools)

    def _apply_template(
        self,
        messages: Sequence[Message],
        add_generation_prompt: bool,
        tools: Sequence[ToolSchema] = (),
    ) -> str:
        try:
            return self._render_template(
                messages=self._escaped(list(messages)),
                add_generation_prompt=add_generation_prompt,
                tools=self._escaped(list(tools)) or None,
                **self._named_tokens,
            )
        except (jinja2.TemplateError, TypeError) as error:
            roles = ", ".join(message["role"] for message in messages)
            raise InputError(
                f"The model's chat template refuses messages from [{roles}]: {describe(error)}",
                "Give the messages the roles and the order that the model expects.",
            ) from error

    def _escaped(self, value: Any) -> Any:
        """Split each special token, so that `_encode` can tell it from the template's own."""
        if isinstance(value, str):
            return self._special_start.sub(rf"\g<0>{_SPLIT}", _SURROGATES.sub("\ufffd", value))
        if isinstance(value, dict):
            return {self._escaped(key): self._escaped(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._escaped(item) for item in value]
        return value

    def _encode(self, text: str) -> list[int]:
        # The template writes the BOS token, so the tokenizer must not add a second one.
        self.tokenizer.encode_special_tokens = _SPLIT in text
        if _SPLIT not in text:
            return self.tokenizer.encode(text, add_special_tokens=False).ids
        ids: list[int] = []
        for part in self._special.split(text):
            if part in self.special_ids:
                ids.append(self.special_ids[part])
            else:
                plain = part.replace(_SPLIT, "")
                ids += self.tokenizer.encode(plain, add_special_tokens=False).ids
        return ids


def load_tokenizer(model: str) -> Tokenizer:
    """Load it without the truncation and padding that its file may have been saved with."""
    file = find_model_file(model, "tokenizer.json")
    try:
        if file:
            tokenizer = Tokenizer.from_file(str(file))
        else:
            from transformers import AutoTokenizer  # slow, but it converts older formats

            tokenizer = AutoTokenizer.from_pretrained(**pretrained(model)).backend_tokenizer
    except Exception as error:  # `tokenizers` raises the base class
        cause = f"The tokenizer of {model} cannot be read: {describe(error)}"
        raise InputError(cause, "Download or save the model again.", "model.name") from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


class _GenerationBlocks(Extension):
    """`{% generation %}` only marks the assistant's text, so its body is rendered as it is."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _compile_template(source: str) -> Callable[..., str]:
    """It renders as in Transformers, without the seconds that importing Transformers takes."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationBlocks]
    )
    environment.filters["tojson"] = _to_json
    # One date for the whole process: a prompt must not change at midnight.
    environment.globals.update(raise_exception=_refuse, strftime_now=datetime.now().strftime)
    return environment.from_string(source).render


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's own escapes HTML


def _refuse(message: str) -> None:
    raise jinja2.TemplateError(message)
