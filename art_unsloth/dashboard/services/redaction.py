"""Keeping keys off the page, where a log, an error or a reward's reason might put them."""

import os
import re
from collections.abc import Callable

HIDDEN = "[hidden]"
_SECRET_NAME = re.compile(r"(^|_)(API)?(KEY|TOKEN|SECRET|PASSWORD)($|_)", re.IGNORECASE)
_KNOWN_SHAPES = r"\b(?:hf_[A-Za-z0-9]{30,}|sk-[\w-]{20,}|wandb_v1_\w{20,})"
_URL_PASSWORD = r"(?<=://)[^\s/:@]{1,200}:[^\s/@]{1,200}(?=@)"
_SHAPES = re.compile(f"{_KNOWN_SHAPES}|{_URL_PASSWORD}")
_SHORTEST = 8  # stand-ins such as "none" and "EMPTY" are ordinary words too

_variables = {name for name in os.environ if _SECRET_NAME.search(name)}


def hide_variable(name: str) -> None:
    """For a variable whose name does not give it away, such as judge.api_key_env may name."""
    global _variables
    _variables = _variables | {name}  # a new set, as other threads may be reading the old one


def without_keys(text: str) -> str:
    return _replace_keys(text, lambda _: HIDDEN)


class Mask:
    """For text that is edited on the page: its keys go out as stand-ins, and come back."""

    def __init__(self) -> None:
        self._stand_ins: dict[str, str] = {}

    def hide(self, text: str) -> str:
        return _replace_keys(text, self._stand_in)

    def reveal(self, text: str) -> str:
        for key, stand_in in self._stand_ins.items():
            text = text.replace(stand_in, key)
        return text

    def _stand_in(self, key: str) -> str:
        return self._stand_ins.setdefault(key, f"<hidden key {len(self._stand_ins) + 1}>")


def _replace_keys(text: str, stand_in: Callable[[str], str]) -> str:
    for name in _variables:
        if len(key := os.environ.get(name, "").strip()) >= _SHORTEST and key in text:
            text = text.replace(key, stand_in(key))
    return _SHAPES.sub(lambda match: stand_in(match[0]), text)
