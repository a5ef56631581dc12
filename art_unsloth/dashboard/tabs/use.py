"""The Use tab: chat with a run's model, evaluate it and export it."""

import re
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import gradio as gr

from art_unsloth.config.loading import absolute_path
from art_unsloth.dashboard import html, launch, runs, tabs
from art_unsloth.dashboard.launch import Command, CommandName, PickedAdapter
from art_unsloth.dashboard.tabs import PageState, RefusalPanel, Updates, card, on
from art_unsloth.deploy.exports import FORMATS, QUANTIZATIONS
from art_unsloth.errors import InputError
from art_unsloth.runs.folder import BEST, RunFolder

_STREAM_SECONDS = 0.2
_TONES = dict[str, html.Tone](loaded="good", finished="good", stopping="warn", failed="bad")

Monitor = tuple[gr.Button, gr.HTML]  # a command's Stop button, and the view of how it is doing


@dataclass
class ChatReply:
    thought: str = ""
    text: str = ""
    finish_reason: str | None = None
    error: str | None = None


@dataclass
class SideBySideChat:
    # Each turn is a question, the base model's reply and the trained model's reply.
    turns: list[tuple[str, ChatReply, ChatReply]] = field(default_factory=list)
    is_over: bool = False  # the page has begun another chat, perhaps in the middle of a reply


def build(page: PageState, tab: gr.Tab) -> None:
    with gr.Row(elem_classes="controls"):
        run = gr.Dropdown([], label="Run to use", allow_custom_value=True, scale=3)
        adapter = gr.Dropdown([], label="Checkpoint", allow_custom_value=True, scale=1)
    choice = [run, adapter]
    monitors: dict[CommandName, Monitor] = {}
    with card("Chat", "Both models get the run's system prompt, and no tools.", "chat"):
        monitors["serve"] = _chat(page, choice)
    with gr.Row():
        explanation = "The run's own rewards score the base and the trained model."
        with gr.Column(), card("Evaluation", explanation, "evaluation"):
            monitors["eval"] = _evaluation(page, choice)
        explanation = "The model is written to exports/ in the run's folder, and then checked."
        with gr.Column(), card("Export", explanation, "export"):
            monitors["export"] = _export(page, choice)

    def view(name: str | None, picked: str | None) -> Updates:
        adapters = []
        with suppress(InputError):
            folder = RunFolder(runs.run_path(page.runs, name))
            adapters = [launch.FINAL] * folder.adapter.is_dir() + [BEST] * folder.best.is_dir()
            adapters += map(str, reversed(folder.checkpoint_steps()))
        updates: Updates = {run: gr.update(choices=runs.run_names(page.runs))}
        updates[adapter] = gr.update(choices=adapters)
        if picked not in adapters:
            updates[adapter]["value"] = next(iter(adapters), None)
        for kind, (stop, report) in monitors.items():
            command = launch.latest.get(kind)
            updates[stop] = gr.update(interactive=bool(command and command.status == "running"))
            updates[report] = _server_view(command) if kind == "serve" else _command_view(command)
        return updates

    def on_stop(kind: CommandName) -> None:
        if command := launch.latest.get(kind):
            command.stop()

    for kind, (stop, _) in monitors.items():
        on(stop.click, partial(on_stop, kind))
    on(page.run.change, lambda name: name, page.run, run)
    outputs = [*choice, *(widget for each in monitors.values() for widget in each)]
    tabs.keep_fresh(page, tab, 1, view, choice, outputs)


def _chat(page: PageState, choice: list[gr.Dropdown]) -> Monitor:
    history = gr.State(SideBySideChat())
    shown = gr.HTML(_conversation(SideBySideChat()), elem_id="conversation")
    with gr.Row(elem_classes="toolbar"):
        typed = gr.Textbox(label="Message", max_lines=8, scale=8)
        temperature = gr.Number(0, label="Temperature", step=0.1, scale=1, min_width=110)
        tokens = gr.Number(256, label="Token limit", precision=0, scale=1, min_width=110)
        send = gr.Button("Send", variant="primary", scale=0, min_width=90)
        clear = gr.Button("New chat", scale=0, min_width=110)
        unload = gr.Button("Unload", variant="stop", interactive=False, scale=0, min_width=90)
    refusal = RefusalPanel("Send")

    def on_send(share_gpu: bool, *values: Any) -> Iterator[Updates]:
        run, adapter, chat, question, heat, most = values
        if not (question or "").strip():
            raise InputError("The message is empty.", "Type one, then press Send.")
        server = launch.chat_server(PickedAdapter(page.runs, run, adapter, share_gpu))
        chat.turns.append((question, ChatReply(), ChatReply()))
        # With one seed, the two replies differ only where the adapter makes them differ.
        options = {"temperature": heat, "max_tokens": most, "seed": secrets.randbits(31)}
        return stream(chat, [_start_reply(server, chat, side, options) for side in (0, 1)])

    def stream(chat: SideBySideChat, threads: list[threading.Thread]) -> Iterator[Updates]:
        yield {typed: ""}
        while not chat.is_over and any(thread.is_alive() for thread in threads):
            yield {shown: _conversation(chat)}
            time.sleep(_STREAM_SECONDS)
        yield {shown: _conversation(chat)}

    def on_clear(chat: SideBySideChat) -> Updates:
        chat.is_over = True  # Gradio's own `cancels` would leave the replies running
        return {history: SideBySideChat(), shown: _conversation(chat), **refusal.shown()}

    inputs = [*choice, history, typed, temperature, tokens]
    sending = [send.click, typed.submit]
    refusal.connect(sending, on_send, inputs, [shown, typed], concurrency_limit=None)
    clearing = [clear.click, *(each.change for each in choice)]
    on(clearing, on_clear, history, [history, shown, *refusal.outputs])
    return unload, gr.HTML(_server_view(None))


def _base_url(server: Command) -> str | None:
    """None until the model is loaded."""
    printed = re.search(r"^http://127\.0\.0\.1:.*", runs.last_text(server.stdout), re.MULTILINE)
    return printed[0] if printed else None


def _start_reply(
    server: Command, chat: SideBySideChat, side: int, options: dict[str, Any]
) -> threading.Thread:
    """Fills in one reply of the last turn. Each model sees only its own earlier replies."""
    *earlier, (question, *replies) = chat.turns
    reply, messages = replies[side], list[Any]()
    for asked, *answers in earlier:
        if answers[side].finish_reason:
            messages.append({"role": "user", "content": asked})
            messages.append({"role": "assistant", "content": answers[side].text})
    messages.append({"role": "user", "content": question})

    def ask() -> None:
        import openai

        while not (url := _base_url(server)):
            if chat.is_over or not server.is_alive:
                reply.error = "The model was not loaded."
                return
            time.sleep(_STREAM_SECONDS)
        direct = openai.DefaultHttpxClient(trust_env=False)  # no proxy for loopback
        client = openai.OpenAI(
            base_url=url, api_key=server.api_key, max_retries=0, http_client=direct
        )
        try:
            trained, base = client.models.list()
            for chunk in client.chat.completions.create(
                model=(base, trained)[side].id, messages=messages, stream=True, **options
            ):
                reply.thought += getattr(chunk.choices[0].delta, "reasoning_content", None) or ""
                reply.text += chunk.choices[0].delta.content or ""
                reply.finish_reason = chunk.choices[0].finish_reason
                if chat.is_over:
                    break
        except openai.APIStatusError as error:
            reply.error = error.body["message"] if isinstance(error.body, dict) else error.message
        except Exception as error:  # a stream that breaks raises the HTTP library's own errors
            reply.error = f"The reply broke off: {error}"
        finally:
            client.close()

    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    return thread


def _evaluation(page: PageState, choice: list[gr.Dropdown]) -> Monitor:
    with gr.Row(elem_classes="toolbar"):
        file = gr.Textbox(label="Task file", placeholder="the held-out tasks", max_lines=1, scale=3)
        samples = gr.Textbox(
            label="Samples per task", placeholder="for pass@k", max_lines=1, min_width=120
        )

    def start(pick: PickedAdapter, typed: str | None, count: str | None) -> None:
        options = []
        if typed := (typed or "").strip():
            options.append(f"--eval-file={absolute_path(typed, page.presets)}")
        if number := tabs.whole_number(count, "a number of samples"):
            options.append(f"--samples={number}")
        Command("eval", pick, options)

    return _command_controls(page, "Evaluate", start, [*choice, file, samples])


def _export(page: PageState, choice: list[gr.Dropdown]) -> Monitor:
    def on_format(name: str) -> Any:
        return gr.update(interactive=name in launch.QUANTIZED_FORMATS)

    with gr.Row(elem_classes="toolbar"):
        format_ = gr.Dropdown(list(FORMATS), value="merged", label="Format")
        quantization = gr.Dropdown(list(QUANTIZATIONS), label="Quantization", interactive=False)
    on(format_.change, on_format, format_, quantization)
    return _command_controls(page, "Export", launch.start_export, [*choice, format_, quantization])


def _command_controls(
    page: PageState, label: str, start: Callable[..., None], inputs: list[Any]
) -> Monitor:
    """`inputs` begin with the run and its checkpoint, which reach `start` as a PickedAdapter."""

    def on_start(share_gpu: bool, run: str, adapter: str, *values: Any) -> None:
        start(PickedAdapter(page.runs, run, adapter, share_gpu), *values)

    with gr.Row(elem_classes="toolbar"):
        button = gr.Button(label, variant="primary", scale=0, min_width=110)
        stop = gr.Button("Stop", variant="stop", interactive=False, scale=0, min_width=90)
    RefusalPanel(label).connect(button.click, on_start, inputs)
    return stop, gr.HTML()


def _conversation(chat: SideBySideChat) -> html.Html:
    if chat.is_over or not chat.turns:
        return html.empty("Send a message, and both models answer it. The first one loads them.")
    rows = (html.join(html.div("question", q), *map(_reply, both)) for q, *both in chat.turns)
    head = html.div("sides", html.tag("b", "Base"), html.tag("b", "Trained"))
    return html.join(head, html.div("chat-tail", html.div("sides", *rows)))


def _reply(reply: ChatReply) -> html.Html:
    is_waiting = not (reply.text or reply.finish_reason or reply.error)
    return html.div(
        "answer",
        html.div("words muted", reply.thought) if reply.thought else "",
        html.div("words", reply.text),
        html.tag("span", "…", classes="muted") if is_waiting else "",
        html.badge("cut off: tokens", "warn") if reply.finish_reason == "length" else "",
        html.notice(reply.error, "bad") if reply.error else "",
    )


def _server_view(server: Command | None) -> html.Html:
    if server is None or server.status in ("stopped", "finished"):
        return html.tag("span", "No model is loaded.", classes="muted")
    if server.status == "running" and _base_url(server):
        return _title(server, "loaded")
    return _command_view(server)


def _command_view(command: Command | None) -> html.Html:
    if command is None:
        return html.Html()
    status, is_server = command.status, command.name == "serve"
    log = runs.last_text(command.stderr, 40)
    result = "" if is_server else runs.last_text(command.stdout)
    cause = runs.cause_of_exit(log, command.process.returncode) if status == "failed" else ""
    tail = html.log_tail(log.removesuffix(cause).strip())
    if tail and status == "finished":
        tail = html.tag("details", html.tag("summary", "Log"), tail)
    return html.div(
        "command",
        _title(command, "loading" if is_server and status == "running" else status),
        html.notice(cause, "bad") if cause else "",
        html.block(result) if result else "",
        tail,
    )


def _title(command: Command, status: str) -> html.Html:
    badge = html.badge(status, _TONES.get(status, "plain"))
    return html.div("run-title", html.tag("b", command.trained.name), badge)
