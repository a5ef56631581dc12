"""How the tokens of a reply become its text and its tool calls."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing
from dataclasses import replace

from art_unsloth.rollout.api.protocol import ChatRequest, Generation, Reply, Responder, Token
from art_unsloth.rollout.chat import ChatFormat
from art_unsloth.rollout.thinking_budget import stream_reply
from art_unsloth.rollout.tool_calls import NO_TOOLS, Tools
from art_unsloth.thinking import split_thinking, without_tags
from art_unsloth.types import ToolCall, derive_seed

# Takes the thought and the text that have become certain, which may be none, and the new tokens.
Show = Callable[[str, str, list[Token]], Awaitable[None]]


async def write_reply(
    responder: Responder, request: ChatRequest, generation: Generation, show: Show
) -> Reply:
    if (grammar := generation.grammar) and request.callable_tools:
        # The model may call a tool or give its JSON, and the grammar would allow only the JSON.
        free = replace(generation, grammar=None)
        reply = await _write(responder, request, free, None)
        if reply.calls or free.prefill or grammar.accepts([token.id for token in reply.tokens]):
            await show(without_tags(reply.thinking), reply.content, reply.tokens)
            responder.record(free, reply)
            return reply
    reply = await _write(responder, request, generation, show)
    responder.record(generation, reply)
    return reply


async def _write(
    responder: Responder, request: ChatRequest, generation: Generation, show: Show | None
) -> Reply:
    chat, tools = responder.chat, NO_TOOLS if generation.grammar else request.callable_tools
    prompt = generation.token_ids[: len(generation.token_ids) - len(generation.prefill)]
    reader = ReplyReader(chat, request.stop, tools, prompt, generation.prefill)
    tokens = list[Token]()
    async with aclosing(stream_reply(responder, generation)) as batches:
        async for batch in batches:
            thought, text = reader.add([token.id for token in batch])
            tokens += (read := batch[: reader.tokens - len(tokens)])
            if show:
                await show(thought, text, read)
            if reader.is_stopped:
                break
    thought, text, found, reason = reader.finish(generation.max_tokens)
    if show:
        await show(thought, text, [])
    # An id depends only on the request, so that a resumed run and a teacher's cache see the same.
    name = f"call_{derive_seed(generation.seed, generation.token_ids):08x}"
    calls = [replace(call, id=f"{name}_{place}") for place, call in enumerate(found)]
    kept = calls if request.parallel_tool_calls else calls[:1]
    was_cut = reader.is_stopped and not (tokens and tokens[-1].id in chat.stop_ids)
    is_whole, is_broken = kept == calls and not was_cut, reader.has_broken_call
    return Reply(reader.thinking, reader.content, kept, reason, tokens, is_whole, is_broken)


class ReplyReader:
    """Turns a reply's ids, as they come, into its thinking, its text and its tool calls.

    Text is held back for as long as it may turn out to be a stop string, a mark or a call.
    """

    def __init__(
        self,
        chat: ChatFormat,
        stops: list[str],
        tools: Tools,
        prompt_ids: Sequence[int],
        prefill: Sequence[int],
    ) -> None:
        self.tokens, self.is_stopped, self.has_broken_call = 0, False, False
        self.thinking = self.content = ""  # as far as they have been released
        self._chat, self._stops, self._tools = chat, [stop for stop in stops if stop], tools
        self._text = chat.opened(prompt_ids) + chat.reply_text(prefill)
        self._given = len(self._text)
        # A character can be split across tokens, so ids are decoded after the ones before them.
        self._decoded = list(prefill)
        self._pending: list[int] = []

    def add(self, token_ids: Sequence[int]) -> tuple[str, str]:
        """Returns the new thought and the new text that are now certain."""
        for token_id in token_ids:
            if self.is_stopped:
                break
            self.tokens += 1
            self.is_stopped = token_id in self._chat.stop_ids
            self._pending.append(token_id)
            if (text := self._pending_text()) and not text.endswith("\ufffd"):
                self._decoded, self._pending = self._pending, []
                self._hold(text)
        text = _before_any(self._text, self._stops, self._answer_start())
        if self._chat.template.can_think:
            text = _before_a_begun(text, [*self._chat.thinking.marks])
            text *= bool(text.strip())  # thinking may still follow the white space
        return self._release(text)[:2]

    def finish(self, max_tokens: int) -> tuple[str, str, list[ToolCall], str]:
        """Returns the remaining thought and text, the calls and the finish reason."""
        self._hold(self._pending_text())
        thought, text, held = self._release(self._text)
        # As in training, a reply that is cut off calls nothing.
        is_cut = not self.is_stopped and self.tokens >= max_tokens
        may_call = self._tools and not is_cut
        around, found = self._chat.calls.read(held, self._tools) if may_call else ("", [])
        self.has_broken_call = any(call.fault for call in found)
        if calls := [call for call in found if not call.fault]:
            held = "\n" * bool(around and self.content) + around
        self.content += held
        return (
            thought,
            text + held,
            calls,
            "length" if is_cut else "tool_calls" if calls else "stop",
        )

    def _pending_text(self) -> str:
        known = self._chat.reply_text(self._decoded)
        return self._chat.reply_text(self._decoded + self._pending)[len(known) :]

    def _hold(self, text: str) -> None:
        self._text += text
        start = self._answer_start()
        if found := [at for x in self._stops if (at := self._text.find(x, start)) >= 0]:
            self._text, self.is_stopped = self._text[: min(found)], True

    def _answer_start(self) -> int:
        """Stop strings count only from here, so not in the thinking."""
        marks, text = self._chat.thinking, self._text
        if not (self._chat.template.can_think and text.lstrip().startswith(marks.opening.strip())):
            return self._given
        answer = text.partition(marks.closing.strip())[2].lstrip("\n")
        return max(self._given, len(text) - len(answer))

    def _release(self, text: str) -> tuple[str, str, str]:
        """The new thought, the new text up to where a call may begin, and the rest."""
        chat, thought, shown = self._chat, without_tags(self.thinking), self.content
        if chat.template.can_think:
            self.thinking, text = split_thinking(chat.thinking.translated(text))
        prose = text
        if self._tools:
            prose = _before_any(
                text, chat.calls.openings, chat.calls.end_of_thinking(text)
            ).rstrip()
        self.content = max(shown, prose, key=len)
        new_thought = without_tags(self.thinking)[len(thought) :]
        return new_thought, self.content[len(shown) :], text[len(self.content) :]


def _before_any(text: str, marks: Sequence[str], start: int) -> str:
    """The text before the first mark from `start` on, or before an ending that may become one."""
    found = [at for mark in marks if (at := text.find(mark, start)) >= 0]
    return text[: min(found)] if found else text[:start] + _before_a_begun(text[start:], marks)


def _before_a_begun(text: str, marks: Sequence[str]) -> str:
    ends = (
        at
        for x in marks
        for at in range(max(0, len(text) - len(x) + 1), len(text))
        if x.startswith(text[at:])
    )
    return text[: min(ends, default=len(text))]
