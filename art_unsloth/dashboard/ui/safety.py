"""Who may reach the page, and what it may load. Whoever reaches it can run code, by a preset."""

import base64
import os
import re
import secrets

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from art_unsloth.deploy.serve import is_loopback, names_loopback

USER = "art"
PASSWORD_VARIABLE = "ART_UNSLOTH_PASSWORD"

# What the page needs. Gradio's other routes upload, serve and proxy files.
_ROUTES = re.compile(
    r"/(|config|theme\.css|favicon\.ico|manifest\.json|(assets|static|svelte)/.+"
    r"|gradio_api/(info|app_id|queue/join|queue/data|cancel|reset|run/predict|heartbeat/\w+))"
)
_HEADERS = {
    # Gradio's components are compiled in the browser, from inline and blob scripts.
    "content-security-policy": "default-src 'self' data: blob: 'unsafe-inline' 'unsafe-eval'; "
    "object-src 'none'; base-uri 'self'; form-action 'self'; frame-ancestors 'none'",
    "referrer-policy": "same-origin",
    "x-content-type-options": "nosniff",
}


def password_for(host: str) -> str | None:
    """None if no login is needed. One in the environment also guards loopback, from other users."""
    chosen = os.environ.get(PASSWORD_VARIABLE)
    return chosen or (None if is_loopback(host) else secrets.token_urlsafe(16))


class Guard:
    """Stands before every route of `app`."""

    def __init__(self, app: ASGIApp, host: str, password: str | None) -> None:
        self._app = app
        self._is_local = is_loopback(host)
        self._login = password and base64.b64encode(f"{USER}:{password}".encode())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_policy(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
        elif scope["type"] == "http":
            await (self._refusal(scope) or self._app)(scope, receive, send_with_policy)
        else:
            await send({"type": "websocket.close"})

    def _refusal(self, scope: Scope) -> Response | None:
        headers = Headers(scope=scope)
        host = headers.get("host", "")
        if self._is_local and not names_loopback(host):
            return PlainTextResponse("Open the dashboard as localhost or 127.0.0.1.", 403)
        # Another port of this machine is another site.
        if headers.get("origin", f"http://{host}") not in (f"http://{host}", f"https://{host}"):
            return PlainTextResponse("Other sites may not call the dashboard.", 403)
        if self._login:
            scheme, _, login = headers.get("authorization", "").partition(" ")
            if not (
                scheme.lower() == "basic" and secrets.compare_digest(login.encode(), self._login)
            ):
                text = f"Log in as {USER}, with the password that the dashboard was started with."
                return PlainTextResponse(
                    text, 401, {"www-authenticate": 'Basic realm="art-unsloth"'}
                )
        if not _ROUTES.fullmatch(scope["path"]) or ".." in scope["path"].split("/"):
            return PlainTextResponse("The dashboard has no such page, and serves no files.", 404)
        return None
