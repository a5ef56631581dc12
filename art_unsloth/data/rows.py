"""The rows of plain values that every file format is read into, and the limits on them."""

import ast
import json
import math
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime, time
from decimal import Decimal
from typing import Any

from art_unsloth.errors import InputError

MAX_ROW_CHARACTERS = 32_000_000
MAX_NESTING = 100
_TRUE = re.compile(r"\+?1(\.0)?|true|y(es)?|good|chosen|accepted|correct|wahr|vrai|verdadero")
_FALSE = re.compile(r"(0|-1)(\.0)?|false|no?|bad|rejected|incorrect|wrong|falsch|faux|falso")


@dataclass(frozen=True, slots=True)
class Row:
    values: dict[str, Any]
    where: str  # such as "tasks.csv, line 7"
    text_only: bool = False  # its format, such as CSV, can hold a list only as text
    has_semicolons: bool = False  # its CSV uses semicolons, which hints at decimal commas
    is_total: bool = False  # it is a spreadsheet's total below the table


def is_blank(value: object) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and value != value)  # pandas's NaN


def flag(value: object) -> bool | None:
    text = str(value).strip().casefold()
    return True if _TRUE.fullmatch(text) else False if _FALSE.fullmatch(text) else None


def without_empty(rows: Iterable[Row]) -> Iterator[Row]:
    return (row for row in rows if not all(map(is_blank, row.values.values())))


def located(error: InputError, where: str) -> InputError:
    problem = error.problems[0]
    return InputError(f"{where}: {problem.cause}", problem.fix, problem.key)


def check_length(characters: int, where: str) -> None:
    if characters > MAX_ROW_CHARACTERS:
        raise too_long(where)


def too_long(where: str) -> InputError:
    return InputError(
        f"{where}: the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters.",
        "Look for a quote that is never closed, or move the bulk to a file of its own.",
    )


def check_nesting(value: object, where: str, room: int = MAX_NESTING) -> None:
    if isinstance(value, dict | list):
        if not room:
            raise too_deep(where)
        for item in value.values() if isinstance(value, dict) else value:
            check_nesting(item, where, room - 1)


def too_deep(where: str) -> InputError:
    return InputError(
        f"{where}: lists and objects are nested deeper than the limit of {MAX_NESTING} levels.",
        "Flatten the value, or store it as text.",
    )


def json_value(value: Any) -> Any:
    """Turn whatever JSON cannot hold into text, and NaN into a missing value."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return None if math.isnan(value) else str(value) if math.isinf(value) else value
    if isinstance(value, dict):
        return {str(key): json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [json_value(item) for item in value]
    return shown(value)


def shown(value: object) -> str:
    if isinstance(value, datetime):
        is_whole_day = value.time() == time() and value.tzinfo is None
        return value.date().isoformat() if is_whole_day else value.isoformat(" ")
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, Decimal):
        return f"{value:f}"
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return str(value)


def written_list(text: str) -> Any:
    """Parse a list or mapping that is written as JSON or, as pandas does, as Python. Else None."""
    if text.startswith(("['", '["')) and not re.search(r"""['"],\s*['"]""", text):
        text = re.sub(r"""(['"])\s+(?=['"])""", r"\1,", text)  # NumPy writes no commas
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return value if isinstance(value := parse(text.strip()), list | dict) else None
    return None
