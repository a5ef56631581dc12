"""Converts between chat messages and token ids, with the model's own chat template."""

import os
from collections.abc import Sequence

import jinja2
from tokenizers import Tokenizer

from art_unsloth.config.schema import ModelSettings
from art_unsloth.errors import InputError
from art_unsloth.model_files import read_model_json
from art_unsloth.rollout.chat_files import load_tokenizer, read_named_tokens, read_template
from art_unsloth.rollout.chat_template import SPLIT, ChatTemplate, Thinking
from art_unsloth.thinking import TAGS, is_still_thinking, thought_and_answer
from art_unsloth.types import Message, Sample, ToolCall, ToolSchema, Transcript, opening_length

_TAIL = 32  # tokens, which hold all that a template writes of a reply


class ChatFormat:
    def __init__(
        self,
        tokenizer: Tokenizer,
        template: str,
        named_tokens: dict[str, str],
        eos_ids: Sequence[int | None] = (),
        thinking: Thinking = "auto",
        tool_format: str = "auto",
    ) -> None:
        self.tokenizer = tokenizer
        added = tokenizer.get_added_tokens_decoder()
        self.special_ids = {token.content: id_ for id_, token in added.items() if token.special}
        own = ChatTemplate(template, named_tokens, self.special_ids, thinking, tool_format)
        self.template, self.calls, self.thinking = own, own.calls, own.thinking

        # The marks of calls and of thinking may be special tokens; a reply must still show them.
        marks = " ".join([self.calls.marks, *self.thinking.marks])
        self.hidden_ids = {id_ for token, id_ in self.special_ids.items() if token not in marks}
        eos = named_tokens.get("eos_token", "")
        self.end_of_turn = self._find_end_of_turn(eos)
        self._end_of_call = self.special_ids.get(self.calls.ending, self.end_of_turn)
        # A base model's EOS is often not the token that its template ends a turn with.
        stops = (self.end_of_turn, self._end_of_call, tokenizer.token_to_id(eos), *eos_ids)
        self.stop_ids = frozenset(id_ for id_ in stops if id_ is not None)

    @classmethod
    def of(cls, model: ModelSettings) -> "ChatFormat":
        return cls.load(model.source, model.thinking, model.tool_format)

    @classmethod
    def load(
        cls, model: str, thinking: Thinking = "auto", tool_format: str = "auto"
    ) -> "ChatFormat":
        template, named = read_template(model), read_named_tokens(model)
        eos = read_model_json(model, "generation_config.json").get("eos_token_id")
        eos_ids = eos if type(eos) is list else [eos]
        try:
            return cls(load_tokenizer(model), template, named, eos_ids, thinking, tool_format)
        except jinja2.TemplateSyntaxError as error:
            cause = f"The chat template of {model} is broken at line {error.lineno}: {error}"
            raise InputError(cause, "Fix the template.", "model.name") from error

    def prompt_ids(
        self, messages: Sequence[Message], tools: Sequence[ToolSchema] = ()
    ) -> list[int]:
        """The tokens of the conversation so far, up to where the model starts to write."""
        return self._encode(self.template.render(messages, True, tools))

    def prompt_text(self, messages: Sequence[Message], tools: Sequence[ToolSchema] = ()) -> str:
        return self.template.render(messages, True, tools).replace(SPLIT, "")

    def continuation_ids(
        self, messages: Sequence[Message], known: int, tools: Sequence[ToolSchema], last_id: int
    ) -> list[int] | None:
        """What leads from the reply that ends the first `known` messages to the next reply.

        It is None if the template rewrites the earlier turns, mostly to drop their thinking. The
        next prompt then has to be encoded anew, as it will be when the model is served.
        """
        reply = messages[known - 1]
        if not self.template.only_appends:
            before, after = (self.prompt_text(x, tools) for x in (messages[: known - 1], messages))
            thought, answer = thought_and_answer(reply)
            if answer and not self.template.parts(reply)[1]:  # its prose moves to its thinking
                return None
            kept = [] if thought is None else [thought.strip(), self.thinking.closing.strip()]
            if not after.startswith(before) or not all(x in after[len(before) :] for x in kept):
                return None
        ids = self._encode(
            self.template.text_after_reply(messages[known:], calls=ToolCall.all_in(reply))
        )
        if last_id not in self.stop_ids:
            return ids
        if self.calls.ending:  # such a format has several ways to end a reply
            return ids[1:] if ids[:1] == [last_id] else None
        return ids[ids.index(self.end_of_turn) + 1 :] if self.end_of_turn in ids else ids

    def opened(self, prompt_ids: Sequence[int]) -> str:
        """The mark with which the prompt has opened the reply's thinking, if it has."""
        _, mark, rest = self._tail(prompt_ids).rpartition(self.thinking.opening.strip())
        return "" if rest.strip() or not self.template.can_think else mark + rest * bool(mark)

    def content(self, prompt_ids: Sequence[int], reply_ids: Sequence[int]) -> str:
        """A reply as a message holds it, with any thinking between <think> tags."""
        return self.thinking.translated(self.opened(prompt_ids) + self.reply_text(reply_ids))

    def closing_ids(self, prompt_ids: Sequence[int], reply_ids: Sequence[int]) -> list[int]:
        """What ends the reply's thinking, if that is still going on."""
        is_open = is_still_thinking(self.content(prompt_ids, reply_ids))
        return self._encode(self.thinking.closing) if is_open else []

    def answer_opening_ids(self, prompt_ids: Sequence[int]) -> list[int]:
        """What a reply starts with if it answers without thinking."""
        return self._encode(self._written({"content": ""}, prompt_ids))

    def empty_thinking_ids(self) -> list[int]:
        return self._encode(self.thinking.opening + self.thinking.closing.lstrip("\n"))

    def call_opening_ids(
        self, prompt_ids: Sequence[int], name: str | None, argument: str | None
    ) -> list[int]:
        """The start of a tool call, up to the first part that the model is free to choose."""
        calls = [ToolCall("a"), ToolCall("b")]
        if name:
            given = [{argument: 0}, {argument: 1}] if argument else [{}, {"a": 0}]
            calls = [ToolCall(name, arguments) for arguments in given]
        replies = ({"content": "", "tool_calls": [call.as_dict()]} for call in calls)
        shared = os.path.commonprefix([self._written(x, prompt_ids) for x in replies])  # noqa: RUF071
        # Cut where tokenizers split anyway: they join a space or a bracket to what follows it.
        return self._encode(shared.rstrip(" {<") if name else shared)

    def reply_text(self, token_ids: Sequence[int]) -> str:
        shown = [i for i in token_ids if i not in self.hidden_ids and i not in self.stop_ids]
        return self.text_of(shown)

    def text_of(self, token_ids: list[int]) -> str:
        return self.tokenizer.decode(token_ids, skip_special_tokens=False)

    def reply_ids(self, reply: Message, prompt_ids: Sequence[int]) -> list[int]:
        """A written reply, as the model would sample it after that prompt."""
        ending = self._end_of_call if reply.get("tool_calls") else self.end_of_turn
        return [*self._encode(self._written(reply, prompt_ids)), ending]

    def transcripts(
        self, messages: Sequence[Message], tools: Sequence[ToolSchema] = ()
    ) -> list[Transcript]:
        """The segments of a written conversation, just as if the model had sampled its replies."""
        messages, first = [*messages], opening_length(messages)
        segments, known = [Transcript(self.prompt_ids(messages[:first], tools))], 0
        for place in range(first, len(messages)):
            if (reply := messages[place])["role"] != "assistant":
                continue
            if known:
                last_id = segments[-1].completion_ids[-1]
                if (ids := self.continuation_ids(messages[:place], known, tools, last_id)) is None:
                    segments.append(Transcript(self.prompt_ids(messages[:place], tools)))
                segments[-1].add_observed(ids or [])
            before = segments[-1].prompt_ids + segments[-1].completion_ids
            ids, known = self.reply_ids(reply, before), place + 1
            thought, answer = self._to_write(reply, before)
            learned = {"role": "assistant", "content": answer, "reasoning_content": thought}
            messages[place] = learned | {"tool_calls": reply.get("tool_calls", [])}
            if reply.get("weight") == 0:  # OpenAI's mark for a reply that is not to be learned
                segments[-1].add_observed(ids)
            else:
                segments[-1].add_sampled(Sample(ids, [0.0] * len(ids), "stop"))
        return [segment for segment in segments if any(segment.loss_mask)] or segments[:1]

    def _to_write(self, reply: Message, prompt_ids: Sequence[int]) -> tuple[str | None, str]:
        """The thought and the answer that the model is to learn after that prompt."""
        template, (thought, answer) = self.template, self.template.parts(reply)
        if not template.can_think:  # tags in its text are then as the user wants them
            is_apart = answer == reply["content"] and not template.is_told_not_to_think
            return (thought or None) if is_apart else None, reply["content"]
        is_closed = self._tail(prompt_ids).rstrip().endswith(self.thinking.closing.strip())
        if (is_closed and template.has_switch) or not template.thinks:
            return None, answer
        is_expected = self.opened(prompt_ids) or (template.has_switch and self.thinking is TAGS)
        return thought or ("" if is_expected else None), answer

    def _written(self, reply: Message, prompt_ids: Sequence[int]) -> str:
        (thought, answer), marks = self._to_write(reply, prompt_ids), self.thinking
        calls = [call.as_dict() for call in ToolCall.all_in(reply)]
        text = self.calls.text_of(self.template.escaped({"content": answer, "tool_calls": calls}))
        if not (calls or self._tail(prompt_ids).endswith(marks.answer)):
            text = marks.answer + text
        if thought is None:
            return text
        opening = "" if self.opened(prompt_ids) else marks.opening
        return opening + self.template.escaped(thought) + marks.closing + text

    def _tail(self, token_ids: Sequence[int]) -> str:
        return self.text_of([*token_ids[-_TAIL:]])

    def _find_end_of_turn(self, eos: str) -> int:
        closing = self.template.special.search(self.template.text_after_reply([], is_prompt=False))
        token_id = self.tokenizer.token_to_id(closing.group() if closing else eos)
        if token_id is None:
            raise InputError(
                "Neither the chat template nor the tokenizer has a token that ends a reply.",
                "Set eos_token in the model's tokenizer_config.json.",
                "model.name",
            )
        return token_id

    def _encode(self, text: str) -> list[int]:
        # The template writes the BOS token, so the tokenizer must not add a second one.
        self.tokenizer.encode_special_tokens = SPLIT in text
        if SPLIT not in text:
            return self.tokenizer.encode(text, add_special_tokens=False).ids
        ids: list[int] = []
        for part in self.template.special.split(text):
            if part in self.special_ids:
                ids.append(self.special_ids[part])
            else:
                plain = part.replace(SPLIT, "")
                ids += self.tokenizer.encode(plain, add_special_tokens=False).ids
        return ids
