"""One chat completion, whole or streamed. Both are put together from the same deltas."""

import asyncio
import json
import logging
import secrets
import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from typing import Any

from starlette.types import Receive, Scope, Send

from art_unsloth.deploy.serve.engine import Engine
from art_unsloth.deploy.serve.ordering import plan
from art_unsloth.deploy.serve.reading import Reply
from art_unsloth.deploy.serve.schema import ChatRequest
from art_unsloth.deploy.serve.served import Served
from art_unsloth.deploy.serve.wire import ApiError, event, json_response
from art_unsloth.errors import ExplainedError, describe
from art_unsloth.types import ToolCall

logger = logging.getLogger(__name__)

# Takes a choice's index, its delta and, with the last one, its finish reason.
Emit = Callable[[int, dict[str, Any], str | None], Awaitable[None]]
_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


class Answer:
    """An ASGI response. It stops generating when the client hangs up."""

    def __init__(self, request: ChatRequest, served: Served, engine: Engine) -> None:
        self._request, self._chat, self._engine = request, served.chat, engine
        self._plan = plan(request, served)
        self._head = {
            "id": f"chatcmpl-{secrets.token_hex(12)}",
            "object": "chat.completion.chunk" if request.stream else "chat.completion",
            "created": int(time.time()),
            "model": self._plan.model,
        }
        self._has_begun = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def hang_up() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(c) for c in (self._respond(scope, receive, send), hang_up())]
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in tasks:
                task.cancel()

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if self._request.stream:
                await self._stream(send)
            else:
                await json_response(await self._whole())(scope, receive, send)
        except ExceptionGroup as errors:  # of the choices
            error = _as_api_error(errors.exceptions[0])
            if self._has_begun:
                await send({"type": "http.response.body", "body": event(error.body)})
            else:
                await error.response()(scope, receive, send)

    async def _whole(self) -> dict[str, Any]:
        choices: list[dict[str, Any]] = [
            {"index": index, "message": {"role": "assistant", "content": ""}, "logprobs": None}
            for index in range(self._request.n)
        ]

        async def collect(index: int, delta: dict[str, Any], reason: str | None) -> None:
            choices[index]["finish_reason"] = reason
            message = choices[index]["message"]
            message["content"] += delta.get("content") or ""
            if reason == "tool_calls":
                message["content"] = message["content"] or None
            for call in delta.get("tool_calls", ()):
                whole = {key: value for key, value in call.items() if key != "index"}
                message.setdefault("tool_calls", []).append(whole)

        return {**self._head, "usage": await self._generate(collect), "choices": choices}

    async def _stream(self, send: Send) -> None:
        async def write(body: bytes, is_last: bool = False) -> None:
            if not self._has_begun:  # not before the first token, so that a refusal has its status
                self._has_begun = True
                await send(
                    {"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS}
                )
            await send({"type": "http.response.body", "body": body, "more_body": not is_last})

        async def forward(index: int, delta: dict[str, Any], reason: str | None) -> None:
            choice = {"index": index, "delta": delta, "logprobs": None, "finish_reason": reason}
            await write(event({**self._head, "choices": [choice]}))

        usage = await self._generate(forward)
        if self._request.stream_options.include_usage:
            await write(event({**self._head, "choices": [], "usage": usage}))
        await write(b"data: [DONE]\n\n", is_last=True)

    async def _generate(self, emit: Emit) -> dict[str, int]:
        """Returns the usage."""
        async with asyncio.TaskGroup() as group:
            counts = [group.create_task(self._choice(i, emit)) for i in range(self._request.n)]
        prompt, written = len(self._plan.orders[0].token_ids), sum(c.result() for c in counts)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": written,
            "total_tokens": prompt + written,
        }

    async def _choice(self, index: int, emit: Emit) -> int:
        request, order = self._request, self._plan.orders[index]
        reply = Reply(self._chat, order.max_tokens, request.stop, request.callable_tools)
        reply.begin_with(self._plan.opening_ids)
        async with aclosing(self._engine.generate(order)) as batches:
            async for token_ids in batches:
                if not reply.tokens:
                    await emit(index, {"role": "assistant", "content": ""}, None)
                if text := reply.add(token_ids):
                    await emit(index, {"content": text}, None)
                if reply.is_stopped:
                    break
        text, calls, reason = reply.finish()
        if text:
            await emit(index, {"content": text}, None)
        for position, call in enumerate(calls if request.parallel_tool_calls else calls[:1]):
            await emit(index, {"tool_calls": [_call_delta(position, call)]}, None)
        await emit(index, {}, reason)
        return reply.tokens


def _call_delta(position: int, call: ToolCall) -> dict[str, Any]:
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    call_id = f"call_{secrets.token_hex(12)}"
    return {"index": position, "id": call_id, "type": "function", "function": function}


def _as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    cause = error.problems[0].cause if isinstance(error, ExplainedError) else describe(error)
    logger.warning("A request failed: %s", cause)
    return ApiError(f"The model could not answer: {cause}", 500)
