"""Rows from a file in any of the formats."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path

from art_unsloth.data.delimited import delimited_rows
from art_unsloth.data.json_rows import json_rows
from art_unsloth.data.parquet import parquet_rows
from art_unsloth.data.rows import Row, without_empty
from art_unsloth.data.workbook import SheetChoice, workbook_rows
from art_unsloth.errors import InputError
from art_unsloth.text_files import read_text
from art_unsloth.types import name_key

_JSON = {".jsonl", ".ndjson", ".json"}
_DELIMITED = {".csv", ".tsv", ".txt"}
_PARQUET = {".parquet", ".pq"}
_WORKBOOKS = {".xlsx", ".xlsm"}
_UNSUPPORTED = {".xls", ".xlsb", ".ods", ".numbers", ".zip", ".arrow", ".yaml", ".yml"}


def iter_rows(
    path: Path, *, expected: Collection[str] = (), sheet: SheetChoice | None = None
) -> Iterator[Row]:
    """Every row that is not wholly empty, parsed only as far as the caller goes.

    `expected` names columns that the file may have. They tell a header from a title above it,
    and the right sheet from a cover sheet.
    """
    return without_empty(
        _parse(path, {name_key(name) for name in expected}, sheet or SheetChoice())
    )


def has_file_suffix(path: Path) -> bool:
    return path.suffix.lower() in {".gz"}.union(
        _JSON, _DELIMITED, _PARQUET, _WORKBOOKS, _UNSUPPORTED
    )


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() in _PARQUET


def _parse(path: Path, expected: set[str], sheet: SheetChoice) -> Iterator[Row]:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in _UNSUPPORTED:
        raise InputError(
            f"{path} is a {suffix} file, which is not a supported format.",
            "Save it as JSON Lines, JSON, CSV, TSV, Parquet or .xlsx.",
        )
    if suffix in _PARQUET:
        return parquet_rows(path)
    if suffix in _WORKBOOKS:
        return workbook_rows(path, expected, sheet)
    text = read_text(path)
    if suffix in _JSON or re.match(r'\s*(\[\s*)?\{\s*"', text):
        return json_rows(text, path.name, expected)
    return delimited_rows(text, path.name, expected)
