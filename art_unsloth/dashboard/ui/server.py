"""Serving the page. Gradio's own `launch` is left out, and with it share links and analytics."""

import logging
import os
from pathlib import Path

import gradio as gr
import uvicorn
from fastapi import FastAPI
from starlette.types import ASGIApp

from art_unsloth.dashboard.ui import app, safety
from art_unsloth.deploy.serve import is_loopback, listen, url_of
from art_unsloth.training.terminal import say


def serve(host: str, port: int, presets: Path, runs: Path) -> None:
    listener = listen(host, port)
    password = safety.password_for(host)
    guarded = safety.Guard(build_application(presets, runs), host, password)
    say(f"The dashboard is at {url_of(host, listener)} until Ctrl-C.")
    if password:
        is_chosen = os.environ.get(safety.PASSWORD_VARIABLE)
        shown = f"in {safety.PASSWORD_VARIABLE}" if is_chosen else password
        say(f"Log in as {safety.USER} with the password {shown}")
    if not is_loopback(host):
        say("The connection is not encrypted, and whoever logs in can run code here.", "yellow")
    # An open page holds a stream for good, which would keep Ctrl-C waiting.
    config = uvicorn.Config(guarded, log_level="warning", ws="none", timeout_graceful_shutdown=1)
    server = uvicorn.Server(config)
    # Cutting those streams is no error, though each would be logged with a traceback.
    logging.getLogger("uvicorn.error").addFilter(lambda _: not server.should_exit)
    server.run([listener])


def build_application(presets: Path, runs: Path) -> ASGIApp:
    os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"
    os.environ["GRADIO_TEMP_DIR"] = str(runs / ".dashboard")
    return gr.mount_gradio_app(
        FastAPI(openapi_url=None),
        app.build_page(presets, runs),
        "/",
        theme=app.THEME,
        css_paths=sorted(Path(__file__).parent.glob("*.css")),
        head_paths=Path(__file__).with_name("head.html"),
        footer_links=[],
        run_history=False,
        show_error=False,  # an exception's text may hold a key
        ssr_mode=False,
        enable_monitoring=False,
        pwa=False,
        mcp_server=False,
    )
