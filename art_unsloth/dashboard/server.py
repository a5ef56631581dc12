"""Serving the page, and deciding who may reach it. Whoever does can run code through a preset.

Gradio's own `launch` is not used, so there are no share links and no analytics.
"""

import base64
import json
import logging
import os
import re
import secrets
from pathlib import Path
from typing import Any

import gradio as gr
import uvicorn
from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from art_unsloth.dashboard import html, results, transfers
from art_unsloth.dashboard.launch import GpuInUseError
from art_unsloth.dashboard.page import ACTIONS, Page
from art_unsloth.dashboard.tabs import lab, metrics, presets, rollouts, runs, start, use
from art_unsloth.errors import ExplainedError
from art_unsloth.rollout.api import is_loopback, listen, names_loopback, url_of
from art_unsloth.training.terminal import say

USER = "art"
PASSWORD_VARIABLE = "ART_UNSLOTH_PASSWORD"

_TABS = {
    "start": ("Start", start.view),
    "presets": ("Presets", presets.view),
    "lab": ("Reward lab", lab.view),
    "runs": ("Runs", runs.view),
    "metrics": ("Metrics", metrics.view),
    "rollouts": ("Rollouts", rollouts.view),
    "use": ("Use", use.view),
}
_STATIC, _SCRIPTS = Path(__file__).with_name("static"), ("plots.js", "page.js")
# The routes that the page needs. Gradio's other routes upload, serve and proxy files.
_ROUTES = re.compile(
    r"/(|config|theme\.css|favicon\.ico|manifest\.json|(assets|static|svelte)/.+"
    r"|gradio_api/(info|app_id|component_server/?)|upload|download|metrics\.csv|plotly\.js)"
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
    config = uvicorn.Config(guarded, log_level="warning", ws="none", timeout_graceful_shutdown=1)
    server = uvicorn.Server(config)
    # Ctrl-C cuts off a download, which is no error, but would be logged with a traceback.
    logging.getLogger("uvicorn.error").addFilter(lambda _: not server.should_exit)
    server.run([listener])


def _application(presets_folder: Path, runs_folder: Path) -> ASGIApp:
    os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"
    os.environ["GRADIO_TEMP_DIR"] = str(runs_folder / ".dashboard")
    results.folder = runs_folder / ".dashboard" / "results"

    def respond(request: dict[str, Any]) -> Response:
        reply = answer(presets_folder, runs_folder, request)
        return Response(json.dumps(reply), media_type="application/json")

    store = results.digest([presets_folder, runs_folder])  # other folders have other drafts
    with gr.Blocks(title="art-unsloth", analytics_enabled=False, fill_width=True) as blocks:
        masthead = gr.HTML(
            (_STATIC / "masthead.html").read_text("utf-8").replace("STORE", store),
            js_on_load="".join((_STATIC / name).read_text("utf-8") for name in _SCRIPTS),
            server_functions=[respond],
            apply_default_css=False,
        )
        with gr.Tabs() as tabs:
            for name, (label, _) in _TABS.items():
                with gr.Tab(label, id=name, elem_id=f"{name}-tab") as tab:
                    panel = f"(window.panels ??= {{}}).{name} = props; window.page?.draw();"
                    gr.HTML(js_on_load=panel, apply_default_css=False, elem_classes="panel")
                    if name == "metrics":  # Plotly draws here, out of reach of the tab's redrawing
                        plots = '<div id="metric-plots" class="plots"></div>'
                        gr.HTML(plots, js_on_load="window.page?.draw();", apply_default_css=False)
                tab.select(None, js=f"() => {{ window.page.change({{tab: '{name}'}}); }}")
        masthead.select(None, None, tabs, js="() => ({__type__: 'update', selected: page.tab()})")
    theme = gr.themes.Base(
        primary_hue="indigo",
        neutral_hue="slate",
        font=["system-ui", "sans-serif"],  # Gradio's own themes fetch their fonts from Google
        font_mono=["ui-monospace", "monospace"],
    )
    return gr.mount_gradio_app(
        transfers.application(presets_folder, runs_folder),
        blocks,
        "/",
        theme=theme,
        css_paths=sorted(_STATIC.glob("*.css")),
        footer_links=[],
        run_history=False,
        show_error=False,  # an exception's text may hold a key
        ssr_mode=False,
        enable_monitoring=False,
        pwa=False,
        mcp_server=False,
    )


def answer(presets_folder: Path, runs_folder: Path, request: dict[str, Any]) -> dict[str, Any]:
    """Does the request's action, or else draws its tab. A tab that is as `shown` is not sent."""
    page = Page(presets_folder, runs_folder, request["state"], request["id"], request.get("focus"))
    try:
        if request.get("action"):
            _act(page, request["action"], bool(request.get("anyway")))
            return {"changes": page.changes}
        try:
            drawn = _TABS.get(page.get("tab"), _TABS["start"])[1](page)
        except ExplainedError as error:
            drawn = html.problems(error.problems)
    except Exception:  # its text may hold a key, and would mean nothing to the user
        logging.getLogger(__name__).exception("The page met an unexpected error.")
        return {"is_broken": True, "changes": []}
    shown = results.digest([drawn, page.plots])
    news = {} if shown == request.get("shown") else {"html": drawn, "plots": page.plots}
    return {"changes": page.changes, "shown": shown, "seconds": page.refresh_seconds, **news}


def _act(page: Page, call: list[Any], share_gpu: bool) -> None:
    function, page.share_gpu = ACTIONS[call[0]], share_gpu
    try:
        function(page, *call[1:])
    except GpuInUseError as error:
        page.say(function, error.problems, "warn", anyway=call)
    except ExplainedError as error:
        page.say(function, error.problems)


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
            return PlainTextResponse("The dashboard has no such page.", 404)
        return None
