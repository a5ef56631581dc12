"""Asking a run's base and trained model the same thing, through the `serve` command."""

import re
import secrets
import threading
import time
from dataclasses import asdict, dataclass
from typing import Any

from art_unsloth.dashboard import html, runs
from art_unsloth.dashboard.launch import Command
from art_unsloth.runs.files import Row

_POLL_SECONDS, _KEPT = 0.2, 100


@dataclass
class ChatReply:
    thought: str = ""
    text: str = ""
    finish_reason: str | None = None
    error: str | None = None


# The base and the trained model's replies, by the id of their turn. The browser keeps the chat.
_replies: dict[str, tuple[ChatReply, ChatReply]] = {}


def ask(server: Command, earlier: list[Row], question: str, **options: Any) -> Row:
    """Returns the new turn, for `caught_up` to fill in. Each model sees only its own replies."""
    name = secrets.token_hex(8)
    options["seed"] = secrets.randbits(31)  # so they differ only where the adapter makes them
    _replies[name] = ChatReply(), ChatReply()
    for old in [*_replies][:-_KEPT]:
        forget(old)
    for side in (0, 1):
        messages = []
        for turn in earlier:
            if (reply := turn["replies"][side])["finish_reason"]:
                messages.append({"role": "user", "content": turn["question"]})
                messages.append({"role": "assistant", "content": reply["text"]})
        messages.append({"role": "user", "content": question})
        arguments = (server, name, side, _replies[name][side], {"messages": messages, **options})
        threading.Thread(target=_stream, args=arguments, daemon=True).start()
    return {"id": name, "question": question, "replies": [asdict(ChatReply())] * 2}


def is_answered(turn: Row) -> bool:
    return all(reply["finish_reason"] or reply["error"] for reply in turn["replies"])


def caught_up(turn: Row) -> Row:
    if is_answered(turn):
        return turn
    if turn["id"] not in _replies:
        lost = "The dashboard was restarted before this reply had ended."
        replies = [x if x["finish_reason"] else x | {"error": lost} for x in turn["replies"]]
        return turn | {"replies": replies}
    latest = (asdict(reply).items() for reply in _replies[turn["id"]])
    return turn | {"replies": [{k: v and html.without_keys(v) for k, v in x} for x in latest]}


def forget(name: str) -> None:
    """This also ends the replies."""
    _replies.pop(name, None)


def base_url(server: Command) -> str | None:
    """None until the model is loaded."""
    printed = re.search(r"^http://127\.0\.0\.1:.*", runs.last_text(server.stdout), re.MULTILINE)
    return printed[0] if printed else None


def _stream(server: Command, name: str, side: int, reply: ChatReply, request: Row) -> None:
    import openai

    while not (url := base_url(server)):
        if name not in _replies or not server.is_alive:
            reply.error = "The model was not loaded."
            return
        time.sleep(_POLL_SECONDS)
    direct = openai.DefaultHttpxClient(trust_env=False)  # no proxy for loopback
    client = openai.OpenAI(base_url=url, api_key=server.api_key, max_retries=0, http_client=direct)
    try:
        trained, base = client.models.list()
        model = (base, trained)[side].id
        for chunk in client.chat.completions.create(model=model, stream=True, **request):
            reply.thought += getattr(chunk.choices[0].delta, "reasoning_content", None) or ""
            reply.text += chunk.choices[0].delta.content or ""
            reply.finish_reason = chunk.choices[0].finish_reason
            if name not in _replies:
                break
    except openai.APIStatusError as error:
        reply.error = error.body["message"] if isinstance(error.body, dict) else error.message
    except Exception:  # a stream that breaks raises the HTTP library's own errors
        pass
    finally:
        client.close()
        if not (reply.finish_reason or reply.error):
            reply.error = "The reply broke off, as the model was unloaded or has failed."
