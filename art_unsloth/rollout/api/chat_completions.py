"""A reply as the Chat Completions API words it."""

import json
import secrets
import time
from collections.abc import Sequence
from typing import Any

from art_unsloth.rollout.api.protocol import ApiError, ChatRequest, Reply, Responder, Token
from art_unsloth.rollout.chat import ChatFormat
from art_unsloth.rollout.grammar import bytes_of
from art_unsloth.thinking import without_tags

Json = dict[str, Any]
_LEAST_LOGPROB = -9999.0  # JSON has no infinity


class ChatCompletion:
    """The `on_` methods return the events of a stream."""

    def __init__(self, body: bytes, responder: Responder) -> None:
        self.request, self._responder = ChatRequest.parse(body), responder
        self._begun: set[int] = set()
        self._head = {
            "id": f"chatcmpl-{secrets.token_hex(12)}",
            "object": "chat.completion.chunk" if self.request.stream else "chat.completion",
            "created": int(time.time()),
            "model": responder.resolve(self.request.model),
        }

    def whole(self, replies: Sequence[Reply], prompt_tokens: int) -> Json:
        choices = []
        for index, reply in enumerate(replies):
            message: Json = {"role": "assistant", "content": reply.content}
            if reply.thinking:
                message["reasoning_content"] = without_tags(reply.thinking)
            if reply.calls:
                message |= {"content": reply.content or None, "tool_calls": _calls(reply)}
            choice = {"index": index, "message": message, "finish_reason": reply.finish_reason}
            choices.append(choice | {"logprobs": self._logprobs(reply.tokens)})
        return self._head | {"choices": choices, "usage": _usage(replies, prompt_tokens)}

    def on_text(self, index: int, thought: str, text: str, tokens: list[Token]) -> list[str]:
        events = [] if index in self._begun else [self._chunk(index, role="assistant", content="")]
        self._begun.add(index)
        if thought:
            events.append(self._chunk(index, reasoning_content=thought))
        if text or (tokens and self.request.logprobs):
            events.append(self._chunk(index, logprobs=self._logprobs(tokens), content=text))
        return events

    def on_reply(self, index: int, reply: Reply) -> list[str]:
        calls = [{"index": place, **call} for place, call in enumerate(_calls(reply))]
        events = [self._chunk(index, tool_calls=[call]) for call in calls]
        return [*events, self._chunk(index, reply.finish_reason)]

    def on_end(self, replies: Sequence[Reply], prompt_tokens: int) -> list[str]:
        usage = _event(self._head | {"choices": [], "usage": _usage(replies, prompt_tokens)})
        return [*[usage] * self.request.stream_options.include_usage, "data: [DONE]\n\n"]

    def on_error(self, error: ApiError) -> list[str]:
        return [_event(error.body)]

    def _chunk(
        self, index: int, reason: str | None = None, logprobs: Json | None = None, **delta: Any
    ) -> str:
        choice = {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": reason}
        return _event(self._head | {"choices": [choice]})

    def _logprobs(self, tokens: list[Token]) -> Json | None:
        if not self.request.logprobs:
            return None
        return {"content": listed_logprobs(tokens, self._responder.chat)}


def listed_logprobs(tokens: Sequence[Token], chat: ChatFormat) -> list[Json]:
    def entry(token_id: int, logprob: float) -> Json:
        written = bytes_of(token_id, chat)
        text = written.decode(errors="replace")
        return {"token": text, "bytes": [*written], "logprob": max(logprob, _LEAST_LOGPROB)}

    return [
        entry(each.id, each.logprob) | {"top_logprobs": [entry(*x) for x in each.alternatives]}
        for each in tokens
        if each.id not in chat.stop_ids
    ]


def _calls(reply: Reply) -> list[Json]:
    return [call.as_sent() for call in reply.calls]


def _usage(replies: Sequence[Reply], prompt: int) -> Json:
    written = sum(len(reply.tokens) for reply in replies)
    return {"prompt_tokens": prompt, "completion_tokens": written, "total_tokens": prompt + written}


def _event(data: Json) -> str:
    return f"data: {json.dumps(data)}\n\n"
