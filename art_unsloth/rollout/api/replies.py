"""How the tokens of a reply become its text and its tool calls."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing
from dataclasses import replace

from art_unsloth.rollout.api.protocol import ChatRequest, Generation, Reply, Responder, Token
from art_unsloth.rollout.chat import ChatFormat
from art_unsloth.types import ToolCall, derive_seed

# Takes the text that has become certain, which may be none, and the tokens since its last call.
Show = Callable[[str, list[Token]], Awaitable[None]]


async def write_reply(
    responder: Responder, request: ChatRequest, generation: Generation, show: Show
) -> Reply:
    if (grammar := generation.grammar) and request.callable_tools:
        # The model may call a tool or give its JSON, and the grammar would allow only the JSON.
        free = replace(generation, grammar=None)
        reply = await _write(responder, request, free, None)
        if reply.calls or free.prefill or grammar.accepts([token.id for token in reply.tokens]):
            await show(reply.content, reply.tokens)
            responder.record(free, reply)
            return reply
    reply = await _write(responder, request, generation, show)
    responder.record(generation, reply)
    return reply


async def _write(
    responder: Responder, request: ChatRequest, generation: Generation, show: Show | None
) -> Reply:
    chat, tools = responder.chat, [] if generation.grammar else request.callable_tools
    reader = ReplyReader(chat, request.stop, tools, generation.prefill)
    content, tokens = "", list[Token]()
    async with aclosing(responder.generate(generation)) as batches:
        async for batch in batches:
            content += (text := reader.add([token.id for token in batch]))
            tokens += (read := batch[: reader.tokens - len(tokens)])
            if show:
                await show(text, read)
            if reader.is_stopped:
                break
    text, found, reason = reader.finish(generation.max_tokens)
    if show:
        await show(text, [])
    # An id depends only on the request, so that a resumed run and a teacher's cache see the same.
    name = f"call_{derive_seed(generation.seed, generation.token_ids):08x}"
    calls = [replace(call, id=f"{name}_{place}") for place, call in enumerate(found)]
    kept = calls if request.parallel_tool_calls else calls[:1]
    was_cut = reader.is_stopped and not (tokens and tokens[-1].id in chat.stop_ids)
    return Reply(content + text, kept, reason, tokens, kept == calls and not was_cut)


class ReplyReader:
    """Turns a reply's ids, as they come, into its text and its tool calls.

    Text is held back for as long as it may turn out to be a stop string or a call.
    """

    def __init__(
        self, chat: ChatFormat, stops: list[str], tools: list[str], prefill: Sequence[int] = ()
    ) -> None:
        self.tokens = 0
        self.is_stopped = False
        self._has_shown = False
        self._chat, self._stops, self._tools = chat, [stop for stop in stops if stop], tools
        self._held = chat.reply_text(list(prefill))
        # A character can be split across tokens, so ids are decoded after the ones before them.
        self._decoded = list(prefill)
        self._pending: list[int] = []

    def add(self, token_ids: Sequence[int]) -> str:
        """Returns the new text that is now certain."""
        for token_id in token_ids:
            if self.is_stopped:
                break
            self.tokens += 1
            self.is_stopped = token_id in self._chat.stop_ids
            self._pending.append(token_id)
            if (text := self._pending_text()) and not text.endswith("\ufffd"):
                self._decoded, self._pending = self._pending, []
                self._hold(text)
        return self._show(_before_any(self._held, self._stops))

    def finish(self, max_tokens: int) -> tuple[str, list[ToolCall], str]:
        """Returns the remaining text, the calls and the finish reason."""
        self._hold(self._pending_text())
        if not self.is_stopped and self.tokens >= max_tokens:
            return self._held, [], "length"  # as in training, a reply that is cut off calls nothing
        prose = self._show(self._held)
        around, found = self._chat.calls.read(self._held, self._tools) if self._tools else ("", [])
        if not (calls := [call for call in found if not call.fault]):
            return prose + self._held, [], "stop"
        return prose + "\n" * bool(around and self._has_shown) + around, calls, "tool_calls"

    def _pending_text(self) -> str:
        known = self._chat.reply_text(self._decoded)
        return self._chat.reply_text(self._decoded + self._pending)[len(known) :]

    def _hold(self, text: str) -> None:
        self._held += text
        if found := [at for stop in self._stops if (at := self._held.find(stop)) >= 0]:
            self._held, self.is_stopped = self._held[: min(found)], True

    def _show(self, text: str) -> str:
        """Releases this start of the held text, up to where a call may begin."""
        if self._tools:
            text = _before_any(text, [self._chat.calls.opening]).rstrip()
        self._held = self._held[len(text) :]
        self._has_shown |= bool(text)
        return text


def _before_any(text: str, marks: Sequence[str]) -> str:
    """Returns the text before the first mark, or before an ending that may become a mark."""
    starts = [len(text)]
    for mark in marks:
        at_the_end = range(max(0, len(text) - len(mark)), len(text))
        starts += [at for at in at_the_end if mark.startswith(text[at:])]
        starts += [text.index(mark)] if mark in text else []
    return text[: min(starts)]
