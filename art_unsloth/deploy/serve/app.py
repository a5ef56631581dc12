"""The routes, who may call them, and how an engine's token ids become a chat completion."""

import asyncio
import json
import logging
import secrets
import time
from collections.abc import Sequence
from contextlib import aclosing
from typing import Any

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from art_unsloth.deploy.serve import names_loopback, protocol
from art_unsloth.deploy.serve.protocol import ApiError, ChatRequest, Engine, json_response
from art_unsloth.errors import ExplainedError, describe
from art_unsloth.rollout.chat import ChatFormat
from art_unsloth.types import ToolCall

logger = logging.getLogger(__name__)

_LEAST_BODY_LIMIT = 2**20
_BODY_BYTES_PER_TOKEN = 32  # far more than text needs, even when it is escaped
_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


def build_app(model: protocol.ModelInfo, engine: Engine, key: str | None) -> ASGIApp:
    body_limit = max(_LEAST_BODY_LIMIT, _BODY_BYTES_PER_TOKEN * model.context_length)
    common = {"object": "model", "created": int(time.time()), "owned_by": "art-unsloth"}
    common["max_model_len"] = model.context_length

    async def list_models(_request: Request) -> Response:
        models = [{"id": name, **common} for name in (model.trained_name, model.base_name)]
        return json_response({"object": "list", "data": models})

    async def get_model(request: Request) -> Response:
        return json_response({"id": model.resolve(request.path_params["name"]), **common})

    async def chat(request: Request) -> ASGIApp:
        body = bytearray()
        async for part in request.stream():
            body += part
            if len(body) > body_limit:
                message = f"The request is over {body_limit:,} bytes. Shorten its messages."
                raise ApiError(message, 413, code="request_too_large")
        return _Completion(ChatRequest.parse(bytes(body)), model, engine)

    routes = [
        Route("/v1/models", list_models),
        Route("/v1/models/{name:path}", get_model),
        Route("/v1/chat/completions", chat, methods=["POST"]),
        Route("/health", lambda _request: json_response({"status": "ok"})),
    ]
    handlers = dict.fromkeys((ApiError, HTTPException, ClientDisconnect, Exception), _refuse)
    return AccessGuard(Starlette(routes=routes, exception_handlers=handlers), key)


async def _refuse(_request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        routes = "The server has GET /v1/models and POST /v1/chat/completions."
        error = ApiError(f"{error.detail}. {routes}", error.status_code)
    return (error if isinstance(error, ApiError) else ApiError(describe(error), 500)).response()


class AccessGuard:
    """Checks every request before it is routed. A server with no key must be on loopback."""

    def __init__(self, app: ASGIApp, key: str | None) -> None:
        self._app, self._key = app, key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self.refusal(scope) if scope["type"] == "http" else None
        await (refusal.response() if refusal else self._app)(scope, receive, send)

    def refusal(self, scope: Scope) -> ApiError | None:
        headers = Headers(scope=scope)
        if self._key:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            is_right = secrets.compare_digest(key.strip().encode(), self._key.encode())
            if scheme.lower() != "bearer" or not is_right:
                message = "Send the key that the server was started with, as a Bearer token."
                return ApiError(message, 401, code="invalid_api_key")
        # Any web page can post to loopback, or point its own name there to read the answer.
        elif "origin" in headers or not names_loopback(headers.get("host", "")):
            message = (
                "Without an API key, the server answers only requests to localhost or 127.0.0.1, "
                "and none from web pages. Start it with --api-key."
            )
            return ApiError(message, 403, code="forbidden")
        return None


class _Completion:
    """The ASGI response to a chat request. It stops generating when the client hangs up."""

    def __init__(self, request: ChatRequest, model: protocol.ModelInfo, engine: Engine) -> None:
        self._request, self._chat, self._engine = request, model.chat, engine
        self._generations = protocol.generations_for(request, model)
        self._head = {
            "id": f"chatcmpl-{secrets.token_hex(12)}",
            "object": "chat.completion.chunk" if request.stream else "chat.completion",
            "created": int(time.time()),
            "model": model.resolve(request.model),
        }
        self._tokens = 0
        self._has_begun = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send = send
        async with asyncio.TaskGroup() as group:
            responding = group.create_task(self._respond(scope, receive))
            while (await receive())["type"] != "http.disconnect":  # also sent after the response
                pass
            responding.cancel()

    async def _respond(self, scope: Scope, receive: Receive) -> None:
        try:
            async with asyncio.TaskGroup() as group:
                choices = [group.create_task(self._choice(i)) for i in range(self._request.n)]
        except ExceptionGroup as errors:
            error = _as_api_error(errors.exceptions[0])
            if self._has_begun:
                return await self._event(json.dumps(error.body), is_last=True)
            return await error.response()(scope, receive, self._send)
        prompt = len(self._generations[0].token_ids)
        usage = {"prompt_tokens": prompt, "completion_tokens": self._tokens}
        body = {**self._head, "usage": usage | {"total_tokens": prompt + self._tokens}}
        if not self._request.stream:
            whole = body | {"choices": [choice.result() for choice in choices]}
            return await json_response(whole)(scope, receive, self._send)
        if self._request.stream_options.include_usage:
            await self._event(json.dumps(body | {"choices": []}))
        return await self._event("[DONE]", is_last=True)

    async def _choice(self, index: int) -> dict[str, Any]:
        """Returns the whole choice. For a streaming request, it also sends each part of it."""
        request, generation = self._request, self._generations[index]
        choice = {"index": index, "logprobs": None}

        async def stream(reason: str | None = None, **delta: Any) -> None:
            if request.stream:
                part = choice | {"delta": delta, "finish_reason": reason}
                await self._event(json.dumps(self._head | {"choices": [part]}))

        reader = ReplyReader(self._chat, request.stop, request.callable_tools, generation.prefill)
        content = ""
        async with aclosing(self._engine.generate(generation)) as batches:
            async for token_ids in batches:
                if not reader.tokens:
                    await stream(role="assistant", content="")
                if text := reader.add(token_ids):
                    content += text
                    await stream(content=text)
                if reader.is_stopped:
                    break
        self._tokens += reader.tokens
        text, found, reason = reader.finish(generation.max_tokens)
        if text:
            await stream(content=text)
        calls = [*map(_as_json, found if request.parallel_tool_calls else found[:1])]
        for position, call in enumerate(calls):
            await stream(tool_calls=[{"index": position, **call}])
        await stream(reason)
        message: dict[str, Any] = {"role": "assistant", "content": content + text}
        if calls:
            message |= {"content": message["content"] or None, "tool_calls": calls}
        return choice | {"message": message, "finish_reason": reason}

    async def _event(self, data: str, is_last: bool = False) -> None:
        if not self._has_begun:  # headers wait for the first token, so an error keeps its status
            self._has_begun = True
            start = {"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS}
            await self._send(start)
        body = f"data: {data}\n\n".encode()
        await self._send({"type": "http.response.body", "body": body, "more_body": not is_last})


def _as_json(call: ToolCall) -> dict[str, Any]:
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}


def _as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    cause = error.problems[0].cause if isinstance(error, ExplainedError) else describe(error)
    logger.warning("A request failed: %s", cause)
    return ApiError(f"The model could not answer: {cause}", 500)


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
