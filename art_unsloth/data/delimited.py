"""Rows from CSV and TSV text, whichever separator it really has. Every cell stays text."""

import csv
import logging
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice

from art_unsloth.data.grid import HEADER_SEARCH_ROWS, Record, find_header, grid_rows
from art_unsloth.data.rows import MAX_ROW_CHARACTERS, Row, too_long
from art_unsloth.errors import InputError

logger = logging.getLogger(__name__)

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\0"  # which no text file holds
_EXCEL_HINT = re.compile(r'"?sep=([^"\n])"?[,;\t ]*(?=\n|$)', re.IGNORECASE)
_QUOTED_HEADER = re.compile(r'\A\s*+"[^"\n]*"(?: *+[,;\t|] *+"[^"\n]*")+ *+$', re.MULTILINE)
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
    text = _QUOTED_HEADER.sub(_without_stray_spaces, text)
    dialect = _detect_dialect(text, delimiters, expected)
    if dialect.delimiter == "\t" and _has_literal_quotes(text, name, dialect):
        dialect = replace(dialect, quoted=False)
    return grid_rows(_records(text, name, dialect), expected, ragged=False)


def _without_stray_spaces(header: re.Match[str]) -> str:
    """`csv` takes none outside quotes, except after a separator."""
    return re.sub(r'(?m)(?:^ +)?("[^"]*") *', r"\1", header[0])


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


def _has_literal_quotes(text: str, name: str, dialect: _Dialect) -> bool:
    """Many programs write TSV with no quoting: it fails as quoted text, yet its lines all fit."""
    lines = (line[0] for line in _LINE.finditer(text) if line[0].strip())
    if '"' not in text or len({line.count("\t") for line in lines}) > 1:
        return False
    try:
        joined = [where for cells, where in _records(text, name, dialect) if "\n" in "".join(cells)]
    except InputError:
        return True
    if joined:
        logger.warning(
            "%s: quotes join this line and the next into one row, though each could be a row. "
            "If they are, put quotes around the whole cell and double those inside it.",
            joined[0],
        )
    return False


def _records(text: str, name: str, dialect: _Dialect) -> Iterator[Record]:
    taken: list[str] = []  # the lines of the record that is being read

    def lines() -> Iterator[str]:
        for line in _LINE.finditer(text):
            taken.append(line[0])
            yield line[0]

    reader = csv.reader(
        lines(),
        delimiter=dialect.delimiter,
        skipinitialspace=dialect.spaced,
        quoting=csv.QUOTE_MINIMAL if dialect.quoted else csv.QUOTE_NONE,
        strict=True,  # or else one stray quote swallows the rows below it
    )
    where = f"{name}, line 1"
    try:
        for cells in reader:
            if dialect.spaced and cells and not (rest := taken[0].lstrip(" ")).startswith('"'):
                cells[0] = taken[0].removesuffix(rest) + cells[0]  # no separator explains these
            taken.clear()
            yield Record(cells, where)
            where = f"{name}, line {reader.line_num + 1}"
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_long(where) from None
        raise InputError(
            f"{where}: a cell opens with a double quote that does not close at the cell's end.",
            'Put quotes around the whole cell and double those inside it: "Say ""hi"" twice".',
        ) from None
