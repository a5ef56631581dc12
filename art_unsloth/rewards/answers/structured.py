"""Answers that are a whole JSON object."""

import json
import re
from typing import Any

_FENCED = re.compile(r"```(?:json)?\n(.*)```", re.S | re.I)


def whole_object(text: str) -> dict[str, Any] | None:
    """The object that is all of `text`, fenced or not."""
    text = text.strip()
    text = fenced[1].strip() if (fenced := _FENCED.fullmatch(text)) else text
    try:
        return json.loads(text) if text.startswith("{") else None
    except (ValueError, RecursionError):
        return None


def closing_object(text: str) -> dict[str, Any] | None:
    """The one object that ends `text`, after any words."""
    return whole_object(text[max(0, text.find("{")) :].rstrip().removesuffix("```"))
