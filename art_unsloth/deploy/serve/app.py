"""The routes."""

import time
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from art_unsloth.deploy.serve.answering import Answer
from art_unsloth.deploy.serve.engine import Engine
from art_unsloth.deploy.serve.guard import Guard
from art_unsloth.deploy.serve.ordering import model_named
from art_unsloth.deploy.serve.schema import ChatRequest
from art_unsloth.deploy.serve.served import Served
from art_unsloth.deploy.serve.wire import ApiError, json_response
from art_unsloth.errors import describe

_LEAST_BODY_LIMIT = 2**20
_BODY_BYTES_A_TOKEN = 32  # far more than text needs, even escaped


def build_app(served: Served, engine: Engine, key: str | None) -> ASGIApp:
    started = int(time.time())
    body_limit = max(_LEAST_BODY_LIMIT, _BODY_BYTES_A_TOKEN * served.context_length)

    def card(name: str) -> dict[str, Any]:
        return {
            "id": name,
            "object": "model",
            "created": started,
            "owned_by": "art-unsloth",
            "max_model_len": served.context_length,
        }

    async def models(_request: Request) -> Response:
        cards = [card(served.trained_name), card(served.base_name)]
        return json_response({"object": "list", "data": cards})

    async def model(request: Request) -> Response:
        return json_response(card(model_named(request.path_params["name"], served)))

    async def chat(request: Request) -> Answer:
        return Answer(ChatRequest.parse(await _body(request, body_limit)), served, engine)

    async def health(_request: Request) -> Response:
        return json_response({"status": "ok"})

    routes = [
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", model),
        Route("/v1/chat/completions", chat, methods=["POST"]),
        Route("/health", health),
    ]
    handlers = dict.fromkeys((ApiError, HTTPException, ClientDisconnect, Exception), _refuse)
    return Guard(Starlette(routes=routes, exception_handlers=handlers), key)


async def _body(request: Request, limit: int) -> bytes:
    body = bytearray()
    async for part in request.stream():
        body += part
        if len(body) > limit:
            message = f"The request is over {limit:,} bytes. Shorten its messages."
            raise ApiError(message, 413, code="request_too_large")
    return bytes(body)


async def _refuse(_request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        routes = "The server has GET /v1/models and POST /v1/chat/completions."
        error = ApiError(f"{error.detail}. {routes}", error.status_code)
    return (error if isinstance(error, ApiError) else ApiError(describe(error), 500)).response()
