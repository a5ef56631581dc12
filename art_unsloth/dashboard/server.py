"""Serving the page, and deciding who may reach it. Whoever does can run code through a preset.

Gradio's own `launch` is not used, so there are no share links and no analytics.
"""

import base64
import logging
import os
import re
import secrets
from pathlib import Path

import gradio as gr
import uvicorn
from fastapi import FastAPI
from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from art_unsloth.dashboard.tabs import PageState, lab, metrics, presets, rollouts, runs, use
from art_unsloth.rollout.api import is_loopback, listen, names_loopback, url_of
from art_unsloth.training.terminal import say

USER = "art"
PASSWORD_VARIABLE = "ART_UNSLOTH_PASSWORD"

_TABS = (
    ("presets", "Presets", presets.PresetsTab),
    ("lab", "Reward lab", lab.LabTab),
    ("runs", "Runs", runs.build),
    ("metrics", "Metrics", metrics.build),
    ("rollouts", "Rollouts", rollouts.build),
    ("use", "Use", use.build),
)
_MASTHEAD = (
    '<header class="masthead"><h1>art-unsloth</h1>'
    "<span>Set up a run, test its rewards, see whether it learns, and use it.</span></header>"
)
_STATIC = Path(__file__).with_name("static")
# The routes that the page needs. Gradio's other routes upload, serve and proxy files.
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


def serve(host: str, port: int, presets_folder: Path, runs_folder: Path) -> None:
    listener, password = listen(host, port), password_for(host)
    guarded = PageGuard(_application(presets_folder, runs_folder), host, password)
    say(f"The dashboard is at {url_of(host, listener)} until you press Ctrl-C.")
    if password:
        shown = f"in {PASSWORD_VARIABLE}" if os.environ.get(PASSWORD_VARIABLE) else password
        say(f"Log in as {USER} with the password {shown}")
    if not is_loopback(host):
        say("The connection is not encrypted, and whoever logs in can run code here.", "yellow")
    # An open page never closes its stream, which would keep Ctrl-C waiting.
    config = uvicorn.Config(guarded, log_level="warning", ws="none", timeout_graceful_shutdown=1)
    server = uvicorn.Server(config)
    # Cutting those streams is not an error, but each would be logged with a traceback.
    logging.getLogger("uvicorn.error").addFilter(lambda _: not server.should_exit)
    server.run([listener])


def _application(presets_folder: Path, runs_folder: Path) -> ASGIApp:
    os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"
    os.environ["GRADIO_TEMP_DIR"] = str(runs_folder / ".dashboard")
    with gr.Blocks(title="art-unsloth", analytics_enabled=False, fill_width=True) as blocks:
        gr.HTML(_MASTHEAD)
        page = PageState(presets_folder, runs_folder, blocks)
        with page.tabs:
            for name, label, build in _TABS:
                with gr.Tab(label, id=name, elem_id=f"{name}-tab") as tab:
                    build(page, tab)
    theme = gr.themes.Base(
        primary_hue="indigo",
        neutral_hue="slate",
        font=["system-ui", "sans-serif"],  # Gradio's own themes fetch their fonts from Google
        font_mono=["ui-monospace", "monospace"],
    )
    return gr.mount_gradio_app(
        FastAPI(openapi_url=None),
        blocks,
        "/",
        theme=theme,
        css_paths=sorted(_STATIC.glob("*.css")),
        head_paths=_STATIC / "head.html",
        footer_links=[],
        run_history=False,
        show_error=False,  # an exception's text may hold a key
        ssr_mode=False,
        enable_monitoring=False,
        pwa=False,
        mcp_server=False,
    )


def password_for(host: str) -> str | None:
    """None if no login is needed. A password in the environment also guards loopback."""
    chosen = os.environ.get(PASSWORD_VARIABLE)
    return chosen or (None if is_loopback(host) else secrets.token_urlsafe(16))


class PageGuard:
    """Middleware that checks every request before `app` sees it."""

    def __init__(self, app: ASGIApp, host: str, password: str | None) -> None:
        self._app, self._is_local = app, is_loopback(host)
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
        # Another port of this machine counts as another site.
        if headers.get("origin", f"http://{host}") not in (f"http://{host}", f"https://{host}"):
            return PlainTextResponse("Other sites may not call the dashboard.", 403)
        scheme, _, login = headers.get("authorization", "").partition(" ")
        given = login.encode() if scheme.lower() == "basic" else b""
        if self._login and not secrets.compare_digest(given, self._login):
            text = f"Log in as {USER}, with the password that the dashboard was started with."
            return PlainTextResponse(text, 401, {"www-authenticate": 'Basic realm="art-unsloth"'})
        if not _ROUTES.fullmatch(scope["path"]) or ".." in scope["path"].split("/"):
            return PlainTextResponse("The dashboard has no such page, and serves no files.", 404)
        return None
