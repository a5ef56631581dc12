"""The Responses API. Its request becomes a chat request, and the reply becomes its items."""

import itertools
import json
import secrets
import time
from collections.abc import Sequence
from typing import Any

from art_unsloth.errors import excerpt
from art_unsloth.rollout.api.chat_completions import Json, listed_logprobs
from art_unsloth.rollout.api.protocol import ApiError, ChatRequest, Part, Reply, Responder, Token
from art_unsloth.thinking import without_tags
from art_unsloth.types import Message

_MOST_STORED = 1000
_PASSED_ON = {"model", "stream", "temperature", "top_p", "top_k", "seed", "stop", "top_logprobs"}


class _Request(Part, extra="allow"):
    input: str | list[Json] = []
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: list[Json] = []
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    text: dict[str, Any] = {}
    include: list[str] = []
    previous_response_id: str | None = None
    store: bool = True


class Response:
    """It has the methods of ChatCompletion."""

    def __init__(self, body: bytes, responder: Responder) -> None:
        self._asked, self._responder = _Request.parse(body), responder
        self._conversation = _conversation(self._asked, responder.stored)
        self.request = _as_chat(self._asked, self._conversation)
        self._id, self._created = secrets.token_hex(16), int(time.time())
        self._numbers = itertools.count()
        self._has_begun = self._has_text = False
        self._unsent: list[Token] = []
        self._thought, self._has_sent_thought = "", False

    def whole(self, replies: Sequence[Reply], prompt_tokens: int) -> Json:
        (reply,), stored = replies, self._responder.stored
        items = self._items(reply)
        if self._asked.store:
            stored[f"resp_{self._id}"] = _with_items(self._conversation, items)
            if len(stored) > _MOST_STORED:
                del stored[next(iter(stored))]
        usage = {
            "input_tokens": prompt_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": len(reply.tokens),
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": prompt_tokens + len(reply.tokens),
        }
        details = {"reason": "max_output_tokens"} if reply.finish_reason == "length" else None
        ending = {"output": items, "usage": usage, "incomplete_details": details}
        return self._response(_status(reply)) | ending

    def on_text(self, _index: int, thought: str, text: str, tokens: list[Token]) -> list[str]:
        events, response = [], self._response("in_progress")
        if not self._has_begun:
            events += [self._event(kind, response=response) for kind in ("created", "in_progress")]
        self._has_begun, self._unsent = True, self._unsent + tokens
        self._thought += thought
        if text:
            logprobs, self._unsent = self._logprobs(self._unsent), []
            events += self._send_thought() + self._open_message()
            events.append(self._text_event("output_text.delta", delta=text, logprobs=logprobs))
        return events

    def on_reply(self, _index: int, reply: Reply) -> list[str]:
        events = self._send_thought()
        for index, item in [*enumerate(self._items(reply))][bool(self._thought) :]:
            if item["type"] == "message":
                (part,) = item["content"]
                said = {"text": part["text"], "logprobs": part["logprobs"]}
                events += self._open_message()
                events.append(self._text_event("output_text.done", **said))
                events.append(self._text_event("content_part.done", part=part))
            else:
                begun, text = item | {"arguments": "", "status": "in_progress"}, item["arguments"]
                where, kind = (
                    {"item_id": item["id"], "output_index": index},
                    "function_call_arguments",
                )
                events += [
                    self._event("output_item.added", output_index=index, item=begun),
                    self._event(f"{kind}.delta", **where, delta=text),
                    self._event(f"{kind}.done", **where, name=item["name"], arguments=text),
                ]
            events.append(self._event("output_item.done", output_index=index, item=item))
        return events

    def on_end(self, replies: Sequence[Reply], prompt_tokens: int) -> list[str]:
        response = self.whole(replies, prompt_tokens)
        return [self._event(response["status"], response=response)]

    def on_error(self, error: ApiError) -> list[str]:
        cause = {"code": "server_error", "message": str(error)}
        return [self._event("failed", response=self._response("failed") | {"error": cause})]

    def _response(self, status: str) -> Json:
        echoed = {"instructions", "tools", "tool_choice", "parallel_tool_calls"}
        return self._asked.model_dump(include={*echoed, "previous_response_id"}) | {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": self._created,
            "model": self._responder.resolve(self.request.model),
            "status": status,
            "output": [],
        }

    def _items(self, reply: Reply) -> list[Json]:
        items = [self._reasoning(thought)] if (thought := without_tags(reply.thinking)) else []
        if reply.content or not reply.calls:
            part = _text_part(reply.content, self._logprobs(reply.tokens))
            items.append(self._message(_status(reply), [part]))
        for place, call in enumerate(reply.calls):
            named = {"type": "function_call", "id": f"fc_{self._id}{place}", "call_id": call.id}
            items.append(named | call.as_sent()["function"] | {"status": "completed"})
        return items

    def _reasoning(self, thought: str) -> Json:
        content = [{"type": "reasoning_text", "text": thought}]
        return {"type": "reasoning", "id": f"rs_{self._id}", "summary": [], "content": content}

    def _send_thought(self) -> list[str]:
        """It goes out in one piece, once it is over."""
        if self._has_sent_thought or not self._thought:
            return []
        self._has_sent_thought, item = True, self._reasoning(self._thought)
        return [
            self._event(f"output_item.{x}", output_index=0, item=item) for x in ("added", "done")
        ]

    def _message(self, status: str, parts: list[Json]) -> Json:
        named = {"type": "message", "id": f"msg_{self._id}", "role": "assistant"}
        return named | {"status": status, "content": parts}

    def _open_message(self) -> list[str]:
        if self._has_text:
            return []
        self._has_text = True
        return [
            self._event(
                "output_item.added",
                output_index=int(bool(self._thought)),
                item=self._message("in_progress", []),
            ),
            self._text_event("content_part.added", part=_text_part("", [])),
        ]

    def _logprobs(self, tokens: list[Token]) -> list[Json]:
        return listed_logprobs(tokens, self._responder.chat) if self.request.logprobs else []

    def _text_event(self, kind: str, **fields: Any) -> str:
        index = int(bool(self._thought))
        where = {"item_id": f"msg_{self._id}", "output_index": index, "content_index": 0}
        return self._event(kind, **where, **fields)

    def _event(self, kind: str, **fields: Any) -> str:
        data = {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}
        return f"event: {data['type']}\ndata: {json.dumps(data)}\n\n"


def _status(reply: Reply) -> str:
    return "incomplete" if reply.finish_reason == "length" else "completed"


def _text_part(text: str, logprobs: list[Json]) -> Json:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}


def _conversation(asked: _Request, stored: dict[str, list[Message]]) -> list[Message]:
    """Without the instructions, which a later response does not inherit."""
    for name in ("conversation", "prompt", "background"):
        if getattr(asked, name, None):
            message = f"{name} is not supported. Send the input itself, or previous_response_id."
            raise ApiError(message, 400, name, "unsupported_parameter")
    if (previous := asked.previous_response_id) and previous not in stored:
        message = f"The response {excerpt(previous)} is not stored. Send the whole input instead."
        raise ApiError(message, 400, "previous_response_id", "previous_response_not_found")
    given = asked.input
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    return _with_items(stored.get(previous or "", []), items)


def _with_items(earlier: list[Message], items: list[Json]) -> list[Message]:
    messages = [*earlier]
    for place, item in enumerate(items):
        match item.get("type") or "message":
            case "message":
                has_thought = messages and messages[-1].keys() == {"role", "reasoning_content"}
                begun = messages.pop() if has_thought and item.get("role") == "assistant" else {}
                messages.append(begun | {key: item.get(key) for key in ("role", "content")})
            case "function_call":  # it joins the assistant's message before it, if there is one
                is_joined = messages and messages[-1]["role"] == "assistant"
                reply = messages.pop() if is_joined else {"role": "assistant"}
                function = {key: item.get(key) for key in ("name", "arguments")}
                call = {"id": item.get("call_id"), "function": function}
                messages.append(reply | {"tool_calls": [*reply.get("tool_calls", ()), call]})
            case "function_call_output":
                result = {"tool_call_id": item.get("call_id"), "content": item.get("output")}
                messages.append({"role": "tool", **result})
            case "reasoning":
                match item.get("content"):
                    case [{"text": str(thought)}, *_]:
                        messages.append({"role": "assistant", "reasoning_content": thought})
            case other:
                message = f"input[{place}]: items of the type {excerpt(other)} are not supported."
                raise ApiError(message, param=f"input[{place}].type")
    return messages


def _as_chat(asked: _Request, conversation: list[Message]) -> ChatRequest:
    def nested(entry: Any, *keys: str) -> Any:
        """Chat Completions has these keys one level deeper, under the name of their type."""
        if not isinstance(entry, dict) or entry.get("type") not in ("function", "json_schema"):
            return entry
        inner = {key: entry[key] for key in keys if entry.get(key) is not None}
        return {"type": entry["type"], entry["type"]: inner}

    system = [{"role": "system", "content": asked.instructions}] if asked.instructions else []
    fields = {
        "messages": system + conversation,
        "max_tokens": asked.max_output_tokens,
        "tools": [nested(tool, "name", "description", "parameters") for tool in asked.tools],
        "tool_choice": nested(asked.tool_choice, "name"),
        "parallel_tool_calls": asked.parallel_tool_calls,
        "response_format": nested(asked.text.get("format"), "name", "schema"),
        "logprobs": "message.output_text.logprobs" in asked.include,
    }
    return ChatRequest.parse(asked.model_dump(include=_PASSED_ON) | fields)
