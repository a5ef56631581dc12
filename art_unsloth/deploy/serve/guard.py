"""Who may call the server."""

import os
import secrets

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from art_unsloth.backends.vllm_server.server_process import KEY_VARIABLE as VLLM_KEY_VARIABLE
from art_unsloth.deploy.serve.addresses import names_loopback
from art_unsloth.deploy.serve.wire import ApiError


class Guard:
    """Stands before every route. With no key, the server is on loopback."""

    def __init__(self, app: ASGIApp, key: str | None) -> None:
        self._app, self._key = app, key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope) if scope["type"] == "http" else None
        await (refusal.response() if refusal else self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> ApiError | None:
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
                "With no API key, the server answers only to localhost or 127.0.0.1, and not to "
                "web pages. Start it with --api-key."
            )
            return ApiError(message, 403, code="forbidden")
        return None


class VllmGuard(Guard):
    """vLLM loads this. Its own key leaves routes open, among them /invocations, which generates."""

    def __init__(self, app: ASGIApp) -> None:
        super().__init__(app, os.environ[VLLM_KEY_VARIABLE])

    def _refusal(self, scope: Scope) -> ApiError | None:
        return None if scope["path"] == "/health" else super()._refusal(scope)
