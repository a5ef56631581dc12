"""Typed values of Parquet files, data sets and spreadsheets, as a person would see them."""

import math
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any

from art_unsloth.data.cell_formats import number_text, time_text


def json_value(value: Any) -> Any:
    """The value with whatever JSON cannot hold turned into text. NaN means missing."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return None if math.isnan(value) else str(value) if math.isinf(value) else value
    if isinstance(value, dict):
        return {str(key): json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [json_value(item) for item in value]
    return _as_text(value)


def spreadsheet_text(value: Any, number_format: str | None) -> str:
    """A spreadsheet keeps `007`, `1.10` and `50%` as a number and a format; join them."""
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return number_text(value, number_format or "")
    if isinstance(value, date | time | timedelta):
        return time_text(value, number_format or "") or _as_text(value)
    return _as_text(value)


def _as_text(value: object) -> str:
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
