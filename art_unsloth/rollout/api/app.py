"""The routes, who may call them, and sending a reply whole or as a stream."""

import asyncio
import functools
import logging
import secrets
import time
from collections.abc import Callable

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from art_unsloth.errors import ExplainedError, InputError, describe
from art_unsloth.rollout.api import names_loopback
from art_unsloth.rollout.api.chat_completions import ChatCompletion, Json
from art_unsloth.rollout.api.protocol import ApiError, Reply, Responder, Token, json_response
from art_unsloth.rollout.api.replies import write_reply
from art_unsloth.rollout.api.responses import Response

logger = logging.getLogger(__name__)

CHOICES_AT_ONCE = 16  # of one request, so that a large `n` leaves room for other clients
_LEAST_BODY_LIMIT = 2**20
_BODY_BYTES_PER_TOKEN = 32  # far more than text needs, even when it is escaped
_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


def build_app(responder_for: Callable[[str], Responder]) -> ASGIApp:
    """`responder_for` takes a request's key, and may raise ApiError."""
    common = {"object": "model", "created": int(time.time()), "owned_by": "art-unsloth"}

    async def models(request: Request) -> ASGIApp:
        responder = responder_for(bearer_key(request.headers))

        def card(name: str) -> Json:
            return {"id": name, **common, "max_model_len": responder.context_length}

        if name := request.path_params.get("name"):
            return json_response(card(responder.resolve(name)))
        return json_response({"object": "list", "data": [*map(card, responder.names)]})

    async def answer(api: type[ChatCompletion | Response], request: Request) -> ASGIApp:
        responder, body = responder_for(bearer_key(request.headers)), bytearray()
        limit = max(_LEAST_BODY_LIMIT, _BODY_BYTES_PER_TOKEN * responder.context_length)
        async for part in request.stream():
            body += part
            if len(body) > limit:
                message = f"The request is over {limit:,} bytes. Shorten its messages."
                raise ApiError(message, 413, code="request_too_large")
        try:
            return _Answer(api(bytes(body), responder), responder)
        except InputError as error:  # the chat template refuses the messages
            problem = error.problems[0]
            raise ApiError(f"{problem.cause} {problem.fix}", param="messages") from error

    routes = [
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", models),
        Route("/v1/chat/completions", functools.partial(answer, ChatCompletion), methods=["POST"]),
        Route("/v1/responses", functools.partial(answer, Response), methods=["POST"]),
        Route("/health", lambda _request: json_response({"status": "ok"})),
    ]
    handlers = dict.fromkeys((ApiError, HTTPException, ClientDisconnect, Exception), _refuse)
    return Starlette(routes=routes, exception_handlers=handlers)  # type: ignore[arg-type]


async def _refuse(_request: Request, error: Exception) -> ASGIApp:
    if isinstance(error, HTTPException):
        routes = "The server has GET /v1/models, POST /v1/chat/completions and POST /v1/responses."
        error = ApiError(f"{error.detail}. {routes}", error.status_code)
    if isinstance(error, InputError):  # the chat template refuses the request
        error = ApiError(str(error))
    return (error if isinstance(error, ApiError) else ApiError(describe(error), 500)).response()


def bearer_key(headers: Headers) -> str:
    scheme, _, key = headers.get("authorization", "").partition(" ")
    return key.strip() if scheme.lower() == "bearer" else ""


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
            if not secrets.compare_digest(bearer_key(headers).encode(), self._key.encode()):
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


class _Answer:
    """The ASGI response to a request. It stops generating when the client hangs up."""

    def __init__(self, api: ChatCompletion | Response, responder: Responder) -> None:
        self._api, self._responder, self._request = api, responder, api.request
        self._generations = responder.generations(api.request)
        self._slots = asyncio.Semaphore(CHOICES_AT_ONCE)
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
                return await self._stream(self._api.on_error(error), is_last=True)
            return await error.response()(scope, receive, self._send)
        replies, prompt = [each.result() for each in choices], len(self._generations[0].token_ids)
        if self._request.stream:
            return await self._stream(self._api.on_end(replies, prompt), is_last=True)
        return await json_response(self._api.whole(replies, prompt))(scope, receive, self._send)

    async def _choice(self, index: int) -> Reply:
        async def show(thought: str, text: str, tokens: list[Token]) -> None:
            if self._request.stream:
                await self._stream(self._api.on_text(index, thought, text, tokens))

        async with self._slots:
            reply = await write_reply(
                self._responder, self._request, self._generations[index], show
            )
        if self._request.stream:
            await self._stream(self._api.on_reply(index, reply))
        return reply

    async def _stream(self, events: list[str], is_last: bool = False) -> None:
        if not self._has_begun:  # headers wait for the first token, so an error keeps its status
            self._has_begun = True
            start = {"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS}
            await self._send(start)
        if body := "".join(events).encode():
            await self._send({"type": "http.response.body", "body": body, "more_body": not is_last})


def _as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    cause = error.problems[0].cause if isinstance(error, ExplainedError) else describe(error)
    logger.warning("A request failed: %s", cause)
    return ApiError(f"The model could not answer: {cause}", 500)
