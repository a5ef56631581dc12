"""What every way of asking a model gives back."""

import json
import re
from dataclasses import dataclass
from typing import Any, Protocol

from art_unsloth.types import Message

_THINKING = re.compile(r"\A\s*<think>.*?</think>", re.S)
_FENCED = re.compile(r"```(?:json)?\n(.*?)```", re.S | re.I)


class NoReplyError(Exception):
    """The model could not be asked, or its reply cannot be used."""


class BusyError(NoReplyError):
    """The endpoint is overloaded or out of reach, which may pass."""


@dataclass(frozen=True)
class Reply:
    text: str
    prompt_tokens: int = 0
    completion_tokens: int = 0
    is_cut_off: bool = False


class Chat(Protocol):
    async def complete(self, messages: list[Message], schema: dict[str, Any]) -> Reply: ...

    def close(self) -> None: ...


def json_object(text: str) -> dict[str, Any]:
    """The whole reply, or its one fenced block. JSON amid prose may be the policy's own, quoted."""
    text = _THINKING.sub("", text, count=1).strip()
    blocks = [] if text.startswith("{") else _FENCED.findall(text)
    try:
        value = json.loads(blocks[0] if len(blocks) == 1 else text, strict=False)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise NoReplyError("its reply is not a JSON object")
    return value


def number_between(value: object, low: float, high: float) -> float:
    """Never clamped or rescaled: 85 on a scale of 0 to 1 says that the task was not understood."""
    try:
        if isinstance(value, bool) or not isinstance(value, int | float | str):
            raise ValueError
        if not low <= (number := float(value)) <= high:
            raise ValueError
    except (ValueError, OverflowError):
        raise NoReplyError(f"its score is not a number from {low:g} to {high:g}") from None
    return number
