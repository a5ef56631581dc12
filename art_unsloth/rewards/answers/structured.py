"""Answers that are a JSON object."""

import json
import re
from typing import Any


def whole_object(text: str) -> dict[str, Any] | None:
    """The object that is all of `text`, fenced or not."""
    text = re.sub(r"\A```(?i:json)?\n(.*)```\Z", r"\1", text.strip(), flags=re.S).strip()
    try:
        return json.loads(text) if text.startswith("{") else None
    except (ValueError, RecursionError):
        return None


def only_object(text: str) -> dict[str, Any] | None:
    """Among any words. Two objects are two guesses, and give None."""
    return whole_object(text[max(0, text.find("{")) : text.rfind("}") + 1])
