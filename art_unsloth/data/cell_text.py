"""Typed values of Parquet files, data sets and spreadsheets, as a person would see them."""

import math
import re
from datetime import date, datetime, time
from decimal import ROUND_HALF_UP, Context, Decimal
from typing import Any

_NUMBER_FORMAT = re.compile(r"(?P<whole>[#,]*0+)(?:\.(?P<fraction>0+))?(?P<percent>%)?")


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
        return _number_text(value, number_format or "")
    if isinstance(value, time) and not value.second and "s" not in (number_format or "s"):
        return value.isoformat("minutes")
    return _as_text(value)


def _number_text(value: float, number_format: str) -> str:
    # Spreadsheets show 15 digits, which hides the noise in 0.1 + 0.2.
    number = Decimal(value if isinstance(value, int) else f"{value:.15g}")
    pattern = _NUMBER_FORMAT.fullmatch(number_format.split(";")[0])
    if not pattern or not number.is_finite():
        return f"{number:f}"
    if pattern["percent"]:
        number = number.scaleb(2)
    places = len(pattern["fraction"] or "")
    number = number.quantize(Decimal(1).scaleb(-places), context=Context(1000, ROUND_HALF_UP))
    width = pattern["whole"].count("0") + (places + 1 if places else 0) + number.is_signed()
    grouping = "," if "," in pattern["whole"] else ""
    return f"{number:0{width}{grouping}f}{pattern['percent'] or ''}"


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
