"""Typed values of Parquet files, data sets and spreadsheets, as a person would see them."""

import math
import re
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any

# A currency or a unit would keep a cell from comparing as a number.
_DECORATION = re.compile(r'"[^"]*"|[\\_*].|\[[^]<>=]*\]|[$€£¥ ]')
_DIGITS = re.compile(r"[#,]*0+(\.[0#]+)?%?")
# These stand for whatever the computer that shows them is set to.
_SYSTEM_DATES = re.compile(r"General|mm-dd-yy$|m/d/yy h:mm$|\[\$-(F800|x-sysdate)\]")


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


def spreadsheet_text(value: Any, number_format: str) -> str:
    """A spreadsheet keeps `007`, `1.10` and `50%` as a number and a format; join them."""
    from openpyxl.utils.datetime import to_excel
    from rustypyxl import format_value

    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        first_section = re.split(r";|_\)_\(", number_format)[0]  # openpyxl's Accounting has no ;
        digits = _DIGITS.fullmatch(_DECORATION.sub("", first_section))
        # Spreadsheets show 15 digits, which hides the noise in 0.1 + 0.2.
        exact = Decimal(value if isinstance(value, int) else f"{value:.15g}")
        return format_value(value, digits[0]) if digits else _as_text(exact)
    if isinstance(value, date | time | timedelta) and not _SYSTEM_DATES.match(number_format):
        return format_value(to_excel(value), number_format)
    return "" if value is None else _as_text(value)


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
