"""Rows from JSON Lines or JSON. One reader takes both, as people mix up the two suffixes."""

import json
import logging
import re
import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any

from art_unsloth.data.rows import MAX_NESTING, Row, check_length, check_nesting, too_deep
from art_unsloth.errors import InputError, excerpt
from art_unsloth.types import name_key

logger = logging.getLogger(__name__)

_NEXT_TOKEN = re.compile(r"[^\s,]")
_COMMENT = re.compile(r"(//|#).*")
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_CONVERSATION = re.compile(
    r'\[\s*\{\s*(?:"role"\s*:\s*"\w+"\s*,\s*"content"'
    r'|"content"\s*:\s*"(?:[^"\\]++|\\.)*+"\s*,\s*"role"\s*:\s*"(?:system|user|assistant)")'
)
_ROW_FIX = 'Write each row as one JSON object, such as {"prompt": "2 + 2?", "answer": "4"}.'


def json_rows(text: str, name: str, expected: set[str]) -> Iterator[Row]:
    last_line = 0
    for place, (value, start, end, line) in enumerate(_values(text, name), 1):
        where = f"{name}, line {line}, row {place}" if line == last_line else f"{name}, line {line}"
        last_line = line
        wrapped = _wrapped_rows(value, name, expected) if _is_all(text, start, end) else None
        if wrapped is None:
            yield _as_row(value, text[start:end], where)
            continue
        check_nesting(value, where)
        for number, item in enumerate(wrapped, 1):
            yield _as_row(item, json.dumps(item), f"{name}, row {number}")


def _values(text: str, name: str) -> Iterator[tuple[Any, int, int, int]]:
    """Each value at the top level or in a top-level array, with its span and its line."""
    start, end, line = 0, 0, 1
    array_line = None  # where the array that we are in began
    while token := _NEXT_TOKEN.search(text, end):
        line += text.count("\n", start, token.start())
        start, end = token.span()
        if comment := _COMMENT.match(text, start):
            end = comment.end()
        elif token[0] == "[" and not array_line and not _CONVERSATION.match(text, start):
            array_line = line
        elif token[0] == "]" and array_line:
            array_line = None
        else:
            value, end = _decode(text, start, name, line)
            yield value, start, end, line
    if array_line:
        raise InputError(
            f"{name}, line {array_line}: the array that opens here is never closed.",
            "The file may be cut short. Export it again, or add the closing ].",
        )


def _object_without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = {sys.intern(key): value for key, value in pairs}  # rows then share their keys
    if len(values) < len(pairs):
        [(repeated, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {excerpt(repeated)} appears twice")
    return values


# Not strict, so that a tab or a line break typed inside a string is kept.
_DECODER = json.JSONDecoder(object_pairs_hook=_object_without_repeats, strict=False)


def _decode(text: str, start: int, name: str, line: int) -> tuple[Any, int]:
    try:
        return _DECODER.raw_decode(text, start)
    except RecursionError:
        raise too_deep(f"{name}, line {line}") from None
    except ValueError as error:
        raise InputError(
            f"{name}, line {line}: the row is not valid JSON ({error}).", _ROW_FIX
        ) from None


def _is_all(text: str, start: int, end: int) -> bool:
    return not _NEXT_TOKEN.search(text, end) and not _NEXT_TOKEN.search(text, 0, start)


def _wrapped_rows(value: Any, name: str, expected: set[str]) -> list[Any] | None:
    """The rows of a file such as {"version": 1, "data": [...]}, or None if it is itself a row."""
    if isinstance(value, list) and _is_chat(value):  # unless `role` and `content` are only columns
        return value if expected.intersection(map(name_key, value[0])) else None
    if not isinstance(value, dict):
        return None
    tables = [
        items
        for items in value.values()
        if isinstance(items, list) and items and isinstance(items[0], dict) and not _is_chat(items)
    ]
    if len(tables) != 1:
        return None
    if not (own := expected.intersection(map(name_key, value))):
        return tables[0]
    if expected.intersection(map(name_key, tables[0][0])):
        logger.warning(
            "%s: read as one row, because of its key %r. Remove that to read the rows inside it.",
            name,
            min(own),
        )
    return None


def _is_chat(items: list[Any]) -> bool:
    return bool(items) and all(
        isinstance(item, dict) and "role" in item and ("content" in item or "tool_calls" in item)
        for item in items
    )


def _as_row(value: Any, source: str, where: str) -> Row:
    check_length(len(source), where)
    if source.count("[") + source.count("{") > MAX_NESTING:
        check_nesting(value, where)
    if _ESCAPED_SURROGATE.search(source):
        _check_characters(value, where)
    if isinstance(value, dict):
        return Row(value, where)
    if isinstance(value, str):
        return Row({"prompt": value}, where)
    if isinstance(value, list) and _is_chat(value):
        return Row({"messages": value}, where)
    raise InputError(f"{where}: {excerpt(value)} is not a row.", _ROW_FIX)


def _check_characters(value: Any, where: str) -> None:
    """Half a surrogate pair is valid JSON, but no tokenizer or terminal takes it."""
    try:
        json.dumps(value, ensure_ascii=False).encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"{where}: {error.object[error.start]!a} is only half of a character.",
            "The text was probably cut inside an emoji. Delete that escape.",
        ) from None
