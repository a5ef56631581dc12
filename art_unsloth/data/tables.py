"""Reads tables of text cells: parses CSV and TSV, finds the header, and names the cells."""

import csv
import io
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import Any, NamedTuple

from art_unsloth.columns import name_key
from art_unsloth.data.rows import MAX_ROW_CHARACTERS, Row, check_length, too_long
from art_unsloth.errors import InputError, excerpt

logger = logging.getLogger(__name__)

HEADER_SEARCH_ROWS = 30

_WIDE_TITLE_ROWS = 3
_FOOTER_ROWS = 3
_TOTAL = re.compile(
    r"\W*((grand |sub-? ?)?totals?( [a-z]+){0,3}|sum|average|mean|count|summe|gesamt|totale|totaal"
    r"|somme|suma)(?: \(.*\))?[^\w?]*",
    re.IGNORECASE,
)
_WORDS = re.compile(r"\W*(?![A-Z]{3}\W*\d)[^\W\d]{2}")  # but not EUR 6
_RULE = re.compile(r"\s*(:?-{3,}:?\s*)?")  # as under the header of a Markdown table
_FORMULA_ERRORS = {"#DIV/0!", "#N/A", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#SPILL!", "#VALUE!"}
_DELIMITERS = ",;\t|"
_EXCEL_HINT = re.compile(r'"?sep=([^"\n])"?[,;\t ]*(?=\n|$)', re.IGNORECASE)


class Record(NamedTuple):
    cells: list[str]
    where: str

    @property
    def filled(self) -> int:
        return sum(1 for cell in self.cells if cell.strip())

    @property
    def keys(self) -> set[str]:
        return set(map(name_key, self.cells)) - {""}

    def count_named(self, expected: set[str]) -> int:
        return len(expected & self.keys)


def top_of(records: Iterable[Record]) -> list[Record]:
    """The first records that are not empty: the header is among them."""
    return list(islice((record for record in records if record.filled), HEADER_SEARCH_ROWS))


def find_header(top: list[Record], expected: set[str]) -> int:
    """The index of the header, below any title."""
    named = [record.count_named(expected) for record in top]
    best = named.index(max(named))
    table = top[best + 1 :]
    is_title = top[best].filled == 1 and len(table) > 1 and all(row.filled > 1 for row in table)
    if is_title and named[best] and named[best + 1]:  # as `Question` above `question,level`
        return best + 1
    if named[best] > 1 or (named[best] and _heads_a_table(top, best, expected)):
        return best
    wide = [index for index, record in enumerate(top) if record.filled > 1]
    return wide[0] if wide and len(wide) > (len(top) - wide[0]) / 2 and len(wide) > 1 else 0


def _heads_a_table(top: list[Record], index: int, expected: set[str]) -> bool:
    """A row with one known name need not be the header: `question` may be a cell's value."""
    header, below = top[index], top[index + 1 :]
    wide = sum(above.filled >= max(header.filled, 2) for above in top[:index])
    recurs = any(row.count_named(expected) and row.keys != header.keys for row in below)
    return not wide or (wide <= _WIDE_TITLE_ROWS and bool(below) and not recurs)


def grid_rows(records: Iterator[Record], expected: set[str], *, ragged: bool) -> Iterator[Row]:
    """Turn records into rows. With `ragged`, their width is not checked, as in a spreadsheet.

    In delimited text, a row of the wrong width is the only sign of a stray delimiter.
    """
    top = top_of(records)
    if not top:
        return
    index = find_header(top, expected)
    for title in top[:index]:
        text = excerpt(" ".join(title.cells).strip())
        logger.warning("%s: skipped %s as a title above the header.", title.where, text)
    names, keys = _column_names(top[index]), top[index].keys
    spellings = {name_key(name): name for name in names} | {name: name for name in names}
    warned_of_short_row = warned_of_error = False
    last: list[Row] = []  # held back until it is known whether they end the table
    for record in chain(top[index + 1 :], records):
        cells, where = record
        if not (first := next(filter(str.strip, cells), None)):
            continue
        if name_key(first) in keys and _repeats(record, keys, expected):
            logger.warning("%s: skipped a repeat of the header.", where)
            # Files that were joined may order their columns differently.
            names = [spellings.get(n, spellings.get(name_key(n), n)) for n in _column_names(record)]
            continue
        if "---" in first and all(map(_RULE.fullmatch, cells)):
            logger.warning("%s: skipped a row of dashes.", where)
            continue
        check_length(sum(map(len, cells)), where)
        if not ragged and any(map(str.strip, cells[len(names) :])):
            raise InputError(
                f"{where}: the row has {len(cells)} cells, but the header names {len(names)}.",
                "Put double quotes around a cell that holds the separator, or name every column.",
            )
        if not ragged and len(cells) < len(names) and not warned_of_short_row:
            warned_of_short_row = True
            logger.warning("%s: fewer cells than the header; missing cells count as empty.", where)
        if not warned_of_error and (errors := _FORMULA_ERRORS.intersection(cells)):
            warned_of_error = True
            logger.warning("%s: %s is a formula's error, and is read as text.", where, min(errors))
        last.append(Row(_name_cells(names, cells), where, text_only=True))
        if len(last) > _FOOTER_ROWS + 1:
            yield last.pop(0)
    yield from _with_footer_marked(last)


def _repeats(record: Record, header: set[str], expected: set[str]) -> bool:
    """Whether it names the header's columns again, perhaps with others added or left out."""
    keys = record.keys
    shared = keys & header
    is_alike = shared in (keys, header) and len(shared) > 1 and header & expected <= shared
    return keys == header or (is_alike and len(keys) == record.filled)


def _with_footer_marked(rows: list[Row]) -> list[Row]:
    """Mark a last row as a total only if it has just figures, as "Total" may also be a prompt."""
    cells = [[cell for cell in row.values.values() if cell.strip()] for row in rows]
    for place in range(len(rows) - 1, 0, -1):
        label, *others = cells[place]
        is_total = _TOTAL.fullmatch(label) and not _TOTAL.fullmatch(cells[0][0])
        if is_total and label not in cells[place - 1] and not any(map(_WORDS.match, others)):
            rows[place] = replace(rows[place], is_total=True)
        elif not others and min(map(len, cells[:place])) > 1:
            cause = f"{excerpt(label)} looks like a note below the table, but is read as a row."
            logger.warning("%s: %s Delete it if it is not one.", rows[place].where, cause)
        else:
            break
    return rows


def _column_names(header: Record) -> list[str]:
    names = [cell.strip() for cell in header.cells]
    while not names[-1]:
        names.pop()
    [(commonest, count)] = Counter(filter(None, names)).most_common(1)
    if count > 1:
        raise InputError(
            f"{header.where}: the header has {count} columns named {excerpt(commonest)}.",
            "Give each column a name of its own.",
        )
    return names


def _name_cells(names: list[str], cells: list[str]) -> dict[str, str]:
    values = dict.fromkeys(filter(None, names), "")
    for index, cell in enumerate(cells):
        if index < len(names) and names[index]:
            values[names[index]] = cell
        elif cell.strip():
            values.setdefault(f"column {index + 1}", cell)
    return values


def delimited_rows(text: str, name: str, expected: set[str]) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    hint = _EXCEL_HINT.match(text)
    text = text[hint.end() :] if hint else text  # its line break stays, so line numbers hold
    delimiters = hint[1] if hint else _DELIMITERS
    lines = [line[0] for line in islice(re.finditer(r".*\w.*", text), HEADER_SEARCH_ROWS)] or [""]
    top = [Record(re.split(f"[{re.escape(delimiters)}]", x.replace('"', "")), "") for x in lines]
    header = lines[find_header(top, expected)]
    text = text.replace(header, re.sub(r'(?:^ +)?("[^"]*") *', r"\1", header), 1)
    splits = {x: Record(next(csv.reader([header], delimiter=x), []), "") for x in delimiters}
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
    """Many programs write TSV without quoting. Its lines then all fit, but its quotes do not."""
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
    lines, line = io.StringIO(text).readlines(), 0
    reader, where = csv.reader(lines, strict=True, **options), f"{name}, line 1"
    try:
        for cells in reader:
            if options.get("skipinitialspace") and (indent := re.match(' +(?=[^ "])', lines[line])):
                cells[0] = indent[0] + cells[0]  # no separator explains these spaces
            yield Record(cells, where)
            where = f"{name}, line {(line := reader.line_num) + 1}"
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_long(where) from None
        raise InputError(
            f"{where}: a cell opens with a double quote that does not close at the cell's end.",
            'Put quotes around the whole cell and double those inside it: "Say ""hi"" twice".',
        ) from None
