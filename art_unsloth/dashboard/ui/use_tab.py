"""The Use tab: chat with a run's model, evaluate it and export it."""

from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from typing import Any

import gradio as gr

from art_unsloth.config.files import absolute_path
from art_unsloth.dashboard.services import using
from art_unsloth.dashboard.services.chatting import Chat, Turn, fill_last_turn
from art_unsloth.dashboard.services.commands import Name, latest
from art_unsloth.dashboard.services.run_list import run_names, run_path
from art_unsloth.dashboard.services.using import Pick
from art_unsloth.dashboard.ui import text
from art_unsloth.dashboard.ui.context import Context
from art_unsloth.dashboard.ui.live import Updates, keep_fresh, refusal, ticks
from art_unsloth.dashboard.ui.use_views import command_view, conversation, server_view
from art_unsloth.deploy.exports import FORMATS, QUANTIZATIONS
from art_unsloth.errors import InputError

_REFRESH_SECONDS = 1
_QUIET: dict[str, Any] = {"show_progress": "hidden"}

# A command's Stop button, and the widget that shows how it is doing.
Watched = tuple[gr.Button, gr.HTML]


def build(context: Context) -> None:
    with gr.Row(elem_classes="controls"):
        run = gr.Dropdown([], label="Run to use", allow_custom_value=True, scale=3)
        adapter = gr.Dropdown([], label="Checkpoint", allow_custom_value=True, scale=1)
    choice = [run, adapter]
    watched: dict[Name, Watched] = {}
    with gr.Column(elem_classes="card", elem_id="chat"):
        watched["serve"] = _chat(context, choice)
    with gr.Row():
        with gr.Column(), gr.Column(elem_classes="card", elem_id="evaluation"):
            watched["eval"] = _evaluation(context, choice)
        with gr.Column(), gr.Column(elem_classes="card", elem_id="export"):
            watched["export"] = _export(context, choice)

    def view(name: str | None, picked: str | None) -> Updates:
        try:
            adapters = using.adapters_of(run_path(context.runs, name or ""))
        except InputError:
            adapters = []
        listed: dict[str, Any] = {"choices": adapters}
        if picked not in adapters:
            listed["value"] = next(iter(adapters), None)
        updates: Updates = {run: {"choices": run_names(context.runs)}, adapter: listed}
        for kind, (stop, report) in watched.items():
            command = latest.get(kind)
            updates[stop] = {"interactive": bool(command and command.status == "running")}
            updates[report] = {"value": (server_view if kind == "serve" else command_view)(command)}
        return updates

    for kind, (stop, _) in watched.items():
        stop.click(partial(using.stop, kind), **_QUIET)
    context.run.change(lambda name: name, context.run, run, **_QUIET)
    shown = [*choice, *(widget for each in watched.values() for widget in each)]
    keep_fresh(view, choice, shown, [*ticks(context, "use", _REFRESH_SECONDS), run.change])


def _chat(context: Context, choice: list[gr.Dropdown]) -> Watched:
    gr.HTML(text.heading("Chat", "Both get the run's system prompt, and no tools."))
    history = gr.State(Chat())
    shown = gr.HTML(conversation([]), elem_id="conversation")
    with gr.Row(elem_classes="toolbar"):
        typed = gr.Textbox(label="Message", max_lines=8, scale=8)
        temperature = gr.Number(0, label="Temperature", step=0.1, scale=1, min_width=110)
        tokens = gr.Number(256, label="Most tokens", precision=0, scale=1, min_width=110)
        send = gr.Button("Send", variant="primary", scale=0, min_width=90)
        clear = gr.Button("New chat", scale=0, min_width=110)
        unload = gr.Button("Unload", variant="stop", interactive=False, scale=0, min_width=90)
    message, anyway = _warning("Send anyway")
    report = gr.HTML(server_view(None))

    def on_send(
        run: str | None,
        adapter: str | None,
        chat: Chat,
        question: str,
        heat: float | None,
        most: int | None,
        share_gpu: bool = False,
    ) -> Iterator[dict[Any, Any]]:
        try:
            if not (question or "").strip():
                raise InputError("The message is empty.", "Type one, then press Send.")
            server = using.chat_server(Pick(context.runs, run, adapter, share_gpu))
        except InputError as error:
            yield dict(zip((message, anyway), refusal(error), strict=True))
            return
        turns = chat.turns = [*chat.turns, Turn(question)]
        yield {typed: "", message: "", anyway: gr.update(visible=False)}
        with closing(fill_last_turn(server, turns, heat, most)) as growing:
            for _ in growing:
                yield {shown: conversation([] if chat.is_over else turns)}
                if chat.is_over:
                    break

    def on_clear(chat: Chat) -> tuple[Any, ...]:
        chat.is_over = True  # Gradio's own `cancels` leaves `on_send` running
        return Chat(), conversation([]), "", gr.update(visible=False)

    inputs: list[Any] = [*choice, history, typed, temperature, tokens]
    outputs: list[Any] = [shown, typed, message, anyway]
    at_once: dict[str, Any] = {**_QUIET, "concurrency_limit": None}
    gr.on([send.click, typed.submit], on_send, inputs, outputs, **at_once)
    anyway.click(partial(on_send, share_gpu=True), inputs, outputs, **at_once)
    clearing = [clear.click, *(each.change for each in choice)]
    gr.on(clearing, on_clear, history, [history, shown, message, anyway], **_QUIET)
    return unload, report


def _evaluation(context: Context, choice: list[gr.Dropdown]) -> Watched:
    gr.HTML(text.heading("Evaluation", "Base against trained, by the run's own rewards."))
    with gr.Row(elem_classes="toolbar"):
        file = gr.Textbox(label="Task file", placeholder="the held-out tasks", max_lines=1, scale=3)
        samples = gr.Textbox(
            label="Samples a task", placeholder="for pass@k", max_lines=1, min_width=120
        )

    def start(pick: Pick, typed: str | None, count: str | None) -> None:
        typed = (typed or "").strip()
        path = absolute_path(typed, context.presets) if typed else None
        using.start_eval(pick, path, (count or "").strip())

    return _command(context, "Evaluate", start, [*choice, file, samples])


def _export(context: Context, choice: list[gr.Dropdown]) -> Watched:
    gr.HTML(text.heading("Export", "Written to exports/ in the run's folder, and then checked."))
    with gr.Row(elem_classes="toolbar"):
        format_ = gr.Dropdown(list(FORMATS), value="merged", label="Format")
        quantization = gr.Dropdown(list(QUANTIZATIONS), label="Quantization", interactive=False)
    format_.change(
        lambda name: gr.update(interactive=name in using.QUANTIZED_FORMATS),
        format_,
        quantization,
        **_QUIET,
    )
    return _command(context, "Export", using.start_export, [*choice, format_, quantization])


def _command(
    context: Context, label: str, start: Callable[..., None], inputs: list[Any]
) -> Watched:
    """`inputs` begin with the run and its checkpoint, which reach `start` as a Pick."""
    with gr.Row(elem_classes="toolbar"):
        button = gr.Button(label, variant="primary", scale=0, min_width=110)
        stop = gr.Button("Stop", variant="stop", interactive=False, scale=0, min_width=90)
    message, anyway = _warning(f"{label} anyway")

    def on_start(run: str, adapter: str, *values: Any, share_gpu: bool = False) -> tuple[Any, Any]:
        try:
            start(Pick(context.runs, run, adapter, share_gpu), *values)
        except InputError as error:
            return refusal(error)
        return "", gr.update(visible=False)

    button.click(on_start, inputs, [message, anyway], **_QUIET)
    anyway.click(partial(on_start, share_gpu=True), inputs, [message, anyway], **_QUIET)
    return stop, gr.HTML()


def _warning(label: str) -> tuple[gr.HTML, gr.Button]:
    return gr.HTML(), gr.Button(label, variant="stop", visible=False)
