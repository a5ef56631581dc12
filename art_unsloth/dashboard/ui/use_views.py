"""A chat, and the commands that use a run, as HTML."""

from collections.abc import Sequence

from art_unsloth.dashboard.services.chatting import Answer, Turn, base_url
from art_unsloth.dashboard.services.commands import Command
from art_unsloth.dashboard.ui import text
from art_unsloth.dashboard.ui.text import Html, Tone, join, tag

_TONES: dict[str, Tone] = {"finished": "good", "stopping": "warn", "failed": "bad"}


def conversation(turns: Sequence[Turn]) -> Html:
    if not turns:
        return text.empty("Send a message, and both models answer it. The first one loads them.")
    rows = (
        join(tag("div", turn.question, classes="question"), *map(_answer, turn.answers))
        for turn in turns
    )
    head = tag("div", tag("b", "Base"), tag("b", "Trained"), classes="sides")
    return join(head, tag("div", tag("div", *rows, classes="sides"), classes="chat-tail"))


def _answer(answer: Answer) -> Html:
    is_waiting = not (answer.text or answer.finish_reason or answer.error)
    return tag(
        "div",
        tag("div", answer.text, classes="words"),
        tag("span", "…", classes="muted") if is_waiting else "",
        text.badge("cut off: tokens", "warn") if answer.finish_reason == "length" else "",
        text.notice(answer.error, "bad") if answer.error else "",
        classes="answer",
    )


def server_view(server: Command | None) -> Html:
    if server is None or server.status in ("stopped", "finished"):
        return tag("span", "No model is loaded.", classes="muted")
    if server.status == "running" and base_url(server):
        return _title(server, "loaded", "good")
    return command_view(server)


def command_view(command: Command | None) -> Html:
    if command is None:
        return Html()
    status = command.status
    word = "loading" if (command.name, status) == ("serve", "running") else status
    result = "" if command.name == "serve" else command.result()
    cause = command.cause() if status == "failed" else ""
    log = command.log().removesuffix(cause).strip()
    tail = tag("div", tag("pre", log), classes="log-tail") if log else ""
    if tail and status == "finished":
        tail = tag("details", tag("summary", "Log"), tail)
    return tag(
        "div",
        _title(command, word, _TONES.get(status, "plain")),
        text.notice(cause, "bad") if cause else "",
        text.block(result) if result else "",
        tail,
        classes="command",
    )


def _title(command: Command, status: str, tone: Tone) -> Html:
    return tag("div", tag("b", command.trained.name), text.badge(status, tone), classes="run-title")
