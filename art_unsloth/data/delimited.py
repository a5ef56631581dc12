"""Rows from CSV and TSV text, separated as its header is. Every cell stays text."""

import csv
import io
import logging
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

from art_unsloth.data.grid import HEADER_SEARCH_ROWS, Record, find_header, grid_rows
from art_unsloth.data.rows import MAX_ROW_CHARACTERS, Row, too_long
from art_unsloth.errors import InputError

logger = logging.getLogger(__name__)

_DELIMITERS = ",;\t|"
_EXCEL_HINT = re.compile(r'"?sep=([^"\n])"?[,;\t ]*(?=\n|$)', re.IGNORECASE)


def delimited_rows(text: str, name: str, expected: set[str]) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    hint = _EXCEL_HINT.match(text)
    text = text[hint.end() :] if hint else text  # its line break stays, so line numbers hold
    delimiters = hint[1] if hint else _DELIMITERS
    lines = [line[0] for line in islice(re.finditer(r".*\w.*", text), HEADER_SEARCH_ROWS)] or [""]
    top = [Record(re.split(f"[{re.escape(delimiters)}]", x.replace('"', "")), "") for x in lines]
    header = lines[find_header(top, expected)]
    text = text.replace(header, re.sub(r'(?:^ +)?("[^"]*") *', r"\1", header), 1)
    splits = {
        each: Record(next(csv.reader([header], delimiter=each), []), "") for each in delimiters
    }
    delimiter = max(splits, key=lambda x: (splits[x].count_named(expected), splits[x].filled))
    later = splits[delimiter].cells[1:]
    options: dict[str, Any] = {
        "delimiter": delimiter if later else "\0",  # in a list of prompts, commas need no quotes
        "skipinitialspace": bool(later) and all(name.startswith(" ") for name in later),
    }
    if delimiter == "\t" and _has_literal_quotes(text, name):
        options["quoting"] = csv.QUOTE_NONE
    rows = grid_rows(_records(text, name, options), expected, ragged=False)
    return (replace(r, has_semicolons=True) for r in rows) if options["delimiter"] == ";" else rows


def _has_literal_quotes(text: str, name: str) -> bool:
    """Many programs write TSV with no quoting: it fails as quoted text, yet its lines all fit."""
    if '"' not in text or len({x.count("\t") for x in text.split("\n") if x.strip()}) > 1:
        return False
    try:
        joined = [x for x in _records(text, name, {"delimiter": "\t"}) if "\n" in "".join(x.cells)]
    except InputError:
        return True
    for record in joined[:1]:
        logger.warning("%s: quotes join this line and the next into one row.", record.where)
    return False


def _records(text: str, name: str, options: dict[str, Any]) -> Iterator[Record]:
    # Strict, or else one stray quote swallows the rows below it.
    reader, where = csv.reader(io.StringIO(text), strict=True, **options), f"{name}, line 1"
    try:
        for cells in reader:
            yield Record(cells, where)
            where = f"{name}, line {reader.line_num + 1}"
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_long(where) from None
        raise InputError(
            f"{where}: a cell opens with a double quote that does not close at the cell's end.",
            'Put quotes around the whole cell and double those inside it: "Say ""hi"" twice".',
        ) from None
