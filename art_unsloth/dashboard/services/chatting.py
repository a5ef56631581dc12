"""One conversation with the base and the trained model, each of which sees its own replies."""

import secrets
import threading
import time
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from typing import Any

from art_unsloth.dashboard.services.commands import Command
from art_unsloth.deploy.serve import KEY_VARIABLE
from art_unsloth.types import Message

_REFRESH_SECONDS = 0.2


@dataclass
class Answer:
    text: str = ""
    finish_reason: str | None = None
    error: str | None = None


@dataclass
class Turn:
    question: str
    answers: tuple[Answer, Answer] = field(default_factory=lambda: (Answer(), Answer()))


@dataclass
class Chat:
    turns: list[Turn] = field(default_factory=list)
    is_over: bool = False  # the page has begun another, perhaps in the middle of an answer


BASE, TRAINED = 0, 1  # places in `Turn.answers`


def base_url(server: Command) -> str | None:
    """None until the model is loaded."""
    lines = server.result().splitlines()
    return next((line for line in lines if line.startswith("http://127.0.0.1:")), None)


def fill_last_turn(
    server: Command, turns: Sequence[Turn], temperature: float | None, max_tokens: int | None
) -> Generator[None, None, None]:
    """Yields as the answers grow. Closing it stops them."""
    # With one seed, the two differ only where the adapter makes them.
    options = {"temperature": temperature, "max_tokens": max_tokens, "seed": secrets.randbits(31)}
    is_dropped = threading.Event()
    sides = [
        threading.Thread(target=_ask, args=(server, turns, side, options, is_dropped), daemon=True)
        for side in (BASE, TRAINED)
    ]
    try:
        for side in sides:
            side.start()
        while any(side.is_alive() for side in sides):
            yield
            time.sleep(_REFRESH_SECONDS)
        yield
    finally:
        is_dropped.set()


def _ask(
    server: Command,
    turns: Sequence[Turn],
    side: int,
    options: dict[str, Any],
    is_dropped: threading.Event,
) -> None:
    import openai

    answer = turns[-1].answers[side]
    while not (url := base_url(server)):
        if is_dropped.wait(_REFRESH_SECONDS) or not server.is_alive:
            answer.error = "The model was not loaded."
            return
    direct = openai.DefaultHttpxClient(trust_env=False)  # no proxy for loopback
    key = server.variables[KEY_VARIABLE]
    try:
        with openai.OpenAI(base_url=url, api_key=key, max_retries=0, http_client=direct) as client:
            trained, base = client.models.list()
            messages: Any = _messages(turns, side)
            model = trained.id if side == TRAINED else base.id
            for chunk in client.chat.completions.create(
                model=model, messages=messages, stream=True, **options
            ):
                answer.text += chunk.choices[0].delta.content or ""
                answer.finish_reason = chunk.choices[0].finish_reason
                if is_dropped.is_set():
                    break
    except openai.APIStatusError as error:
        answer.error = error.body["message"] if isinstance(error.body, dict) else error.message
    except Exception as error:  # a stream that breaks raises the HTTP library's own errors
        answer.error = f"The reply broke off: {error}"


def _messages(turns: Sequence[Turn], side: int) -> list[Message]:
    messages: list[Message] = []
    for turn in turns[:-1]:
        if (answer := turn.answers[side]).finish_reason:
            messages.append({"role": "user", "content": turn.question})
            messages.append({"role": "assistant", "content": answer.text})
    return [*messages, {"role": "user", "content": turns[-1].question}]
