"""Reads one sheet of an Excel workbook. Cells become text, as in a CSV saved from it."""

import logging
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from datetime import date, time, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Any

from art_unsloth.columns import name_key
from art_unsloth.data.rows import Row, shown
from art_unsloth.data.tables import Record, find_header, grid_rows, top_of
from art_unsloth.errors import InputError, suggest
from art_unsloth.text_files import check_file, check_size

logger = logging.getLogger(__name__)

# A currency or a unit would keep a cell from comparing as a number.
_DECORATION = re.compile(r'"[^"]*"|[\\_*].|\[[^]<>=]*\]|[$€£¥ ]')
_DIGITS = re.compile(r"[#,]*0+(\.[0#]+)?%?")
# These date formats depend on the computer that shows them, so ISO dates are used instead.
_SYSTEM_DATES = re.compile(r"General|mm-dd-yy$|m/d/yy h:mm$|\[\$-(F800|x-sysdate)\]")


@dataclass(frozen=True)
class SheetChoice:
    title: str = ""
    key: str | None = None  # the setting that gave the title, unless that is only its default
    replies: tuple[str, ...] = ()  # columns that tell a sheet of replies from one of tasks


def workbook_rows(path: Path, expected: set[str], choice: SheetChoice) -> Iterator[Row]:
    check_file(path)
    try:
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions
            records = _read_workbook(path, expected, choice)
    except InputError:
        raise
    except Exception as error:  # openpyxl passes on whatever its zip and XML parsers raise
        raise InputError(
            f"{path} cannot be read as an Excel workbook. It may be damaged or locked.",
            "Open it in a spreadsheet program and save it as .xlsx or CSV, with no password.",
        ) from error
    return grid_rows(iter(records), expected, ragged=True)


def _read_workbook(path: Path, expected: set[str], choice: SheetChoice) -> list[Record]:
    from openpyxl import load_workbook

    with zipfile.ZipFile(path) as archive:
        check_size(path, sum(member.file_size for member in archive.infolist()))
    # openpyxl gives either formulas or their results, and only both show a result to be missing.
    with (
        closing(load_workbook(path, read_only=True, data_only=True)) as results,
        closing(load_workbook(path, read_only=True)) as formulas,
    ):
        title = _named_sheet(results, path, choice) or _best_sheet(results, path, expected, choice)
        if title is None:
            return []
        records = list(_records(results[title], path))
        _check_formulas(formulas[title], results[title], path)
        return records


def _named_sheet(workbook: Any, path: Path, choice: SheetChoice) -> str | None:
    """One setting serves several files, so a workbook of one sheet needs no particular title."""
    titles = {name_key(sheet.title): sheet.title for sheet in workbook.worksheets}
    if not choice.key or len(titles) == 1:
        return None
    if name_key(choice.title) not in titles:
        fix = suggest(choice.title, titles.values())
        raise InputError(f"{path.name} has no sheet {choice.title!r}.", fix, choice.key)
    return titles[name_key(choice.title)]


def _best_sheet(workbook: Any, path: Path, expected: set[str], choice: SheetChoice) -> str | None:
    """The first of the visible sheets that fit best."""

    def fit(title: str) -> tuple[bool, bool, int]:
        named = headers[title].keys & expected
        is_titled = bool(named) and name_key(title) == choice.title
        return is_titled, not named.isdisjoint(choice.replies), len(named)

    headers = {
        sheet.title: top[find_header(top, expected)]
        for sheet in workbook.worksheets
        if sheet.sheet_state == "visible" and (top := top_of(_records(sheet, path)))
    }
    chosen = max(headers, key=fit, default=None)
    if others := [repr(title) for title in headers if title != chosen]:
        logger.warning("%s: read the sheet %r, and not %s.", path.name, chosen, ", ".join(others))
    return chosen


def _records(sheet: Any, path: Path) -> Iterator[Record]:
    for number, cells in enumerate(_cell_rows(sheet), 1):
        texts = [_cell_text(cell.value, cell.number_format or "") for cell in cells]
        yield Record(texts, f"{path.name}, sheet {sheet.title}, row {number}")


def _cell_text(value: Any, number_format: str) -> str:
    """A spreadsheet stores `007`, `1.10` and `50%` as a number and a format. Apply the format."""
    from openpyxl.utils.datetime import to_excel
    from rustypyxl import format_value

    if isinstance(value, str):  # openpyxl leaves Excel's escape for a carriage return
        return value.replace("_x000D_", "\r").replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        first_section = re.split(r";|_\)_\(", number_format)[0]  # openpyxl's Accounting has no ;
        digits = _DIGITS.fullmatch(_DECORATION.sub("", first_section))
        # Spreadsheets show 15 digits, which hides the noise in 0.1 + 0.2.
        exact = Decimal(value if isinstance(value, int) else f"{value:.15g}")
        return format_value(value, digits[0]) if digits else shown(exact)
    if isinstance(value, date | time | timedelta) and not _SYSTEM_DATES.match(number_format):
        return format_value(to_excel(value), number_format)
    return "" if value is None else shown(value)


def _cell_rows(sheet: Any) -> Iterator[Any]:
    sheet.reset_dimensions()  # some programs state too small a size, which would drop rows
    return sheet.iter_rows()


def _check_formulas(formulas: Any, results: Any, path: Path) -> None:
    places = {c.coordinate for row in _cell_rows(formulas) for c in row if c.data_type == "f"}
    for row in _cell_rows(results) if places else ():
        for cell in row:
            # A formula whose result is empty text has the type "str".
            is_missing = cell.value is None and cell.data_type != "str"
            if is_missing and getattr(cell, "coordinate", None) in places:
                raise InputError(
                    f"{path.name}, sheet {results.title}, cell {cell.coordinate}: "
                    "the formula has no saved result.",
                    "Open the workbook in a spreadsheet program and save it, or store text there.",
                )
