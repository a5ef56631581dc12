"""What every file format is read into, and the limits on one row."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from art_unsloth.errors import InputError

MAX_ROW_CHARACTERS = 32_000_000
MAX_NESTING = 100


@dataclass(frozen=True, slots=True)
class Row:
    values: dict[str, Any]
    where: str  # such as "tasks.csv, line 7"
    text_only: bool = False  # from a format whose cells can hold a list only as text
    has_semicolons: bool = False  # as a CSV from a country that writes a decimal comma
    is_total: bool = False  # a spreadsheet's sum, below the table


def is_blank(value: object) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and value != value)  # pandas's NaN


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


def check_nesting(value: object, where: str) -> None:
    level = [value]
    for _ in range(MAX_NESTING):
        level = [
            child
            for parent in level
            if isinstance(parent, dict | list)
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, dict | list)
        ]
        if not level:
            return
    raise too_deep(where)


def too_deep(where: str) -> InputError:
    return InputError(
        f"{where}: lists and objects are nested deeper than the limit of {MAX_NESTING} levels.",
        "Flatten the value, or store it as text.",
    )
