"""Rows from CSV and TSV text, whichever separator it really has. Every cell stays text."""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice

from art_unsloth.data.grid import HEADER_SEARCH_ROWS, Record, find_header, grid_rows
from art_unsloth.data.rows import MAX_ROW_CHARACTERS, Row, too_long
from art_unsloth.errors import InputError

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\0"  # which no text file holds
_EXCEL_HINT = re.compile(r'"?sep=([^"\n])"?[,;\t ]*(?=\n|$)', re.IGNORECASE)
_LINE = re.compile(r".*\n|.+")


@dataclass(frozen=True)
class _Dialect:
    delimiter: str
    spaced: bool = False  # typed as "a, b" and not "a,b"
    quoted: bool = True


def delimited_rows(text: str, name: str, expected: set[str], usual_delimiter: str) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    delimiters = usual_delimiter + _DELIMITERS.replace(usual_delimiter, "")
    if hint := _EXCEL_HINT.match(text):
        delimiters = hint[1]
        text = text[hint.end() :]  # its line break stays, so line numbers hold
    dialect = _detect_dialect(text, delimiters, expected)
    if dialect.delimiter == "\t" and _has_literal_quotes(text, dialect):
        dialect = replace(dialect, quoted=False)
    return grid_rows(_records(text, name, dialect), expected, ragged=False)


def _detect_dialect(text: str, delimiters: str, expected: set[str]) -> _Dialect:
    """Goes by the header alone. `csv.Sniffer` counts characters, and prose is full of commas."""
    headers = {each: _header(text, _Dialect(each), expected) for each in delimiters}
    delimiter, header = max(
        headers.items(), key=lambda pair: (pair[1].count_named(expected), pair[1].filled)
    )
    if len(header.cells) == 1:
        return _Dialect(_NO_DELIMITER)  # a list of prompts, whose commas need no quotes
    return _Dialect(delimiter, spaced=all(cell.startswith(" ") for cell in header.cells[1:]))


def _header(text: str, dialect: _Dialect, expected: set[str]) -> Record:
    top: list[Record] = []
    with suppress(InputError):  # a wrong delimiter trips on quotes; real faults are raised later
        records = (record for record in _records(text, "", dialect) if record.filled)
        for record in islice(records, HEADER_SEARCH_ROWS):
            top.append(record)
    return top[find_header(top, expected)] if top else Record([], "")


def _has_literal_quotes(text: str, dialect: _Dialect) -> bool:
    """Many programs write TSV with no quoting: it fails as quoted text, yet its lines all fit."""
    if '"' not in text:
        return False
    with suppress(InputError):
        for _ in _records(text, "", dialect):
            pass
        return False
    return len({line[0].count("\t") for line in _LINE.finditer(text) if line[0].strip()}) == 1


def _records(text: str, name: str, dialect: _Dialect) -> Iterator[Record]:
    reader = csv.reader(
        (line[0] for line in _LINE.finditer(text)),
        delimiter=dialect.delimiter,
        skipinitialspace=dialect.spaced,
        quoting=csv.QUOTE_MINIMAL if dialect.quoted else csv.QUOTE_NONE,
        strict=True,  # or else one stray quote swallows the rows below it
    )
    where = f"{name}, line 1"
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
