"""Keeping keys off the page, where a log, an error or a reward's reason might put them."""

import os
import re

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
    for name in _variables:
        if len(key := os.environ.get(name, "").strip()) >= _SHORTEST:
            text = text.replace(key, HIDDEN)
    return _SHAPES.sub(HIDDEN, text)
