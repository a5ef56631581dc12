"""Reads the rows of a file. JSON and Parquet are read here, and tables in their own modules."""

import json
import logging
import re
import sys
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from art_unsloth.columns import name_key
from art_unsloth.data.rows import (
    Row,
    check_length,
    check_nesting,
    json_value,
    too_deep,
    without_empty,
)
from art_unsloth.data.tables import delimited_rows
from art_unsloth.data.workbook import SheetChoice, workbook_rows
from art_unsloth.errors import InputError, excerpt
from art_unsloth.text_files import check_file, check_size, read_text

logger = logging.getLogger(__name__)

_JSON = {".jsonl", ".ndjson", ".json"}
PARQUET = {".parquet", ".pq"}
_WORKBOOKS = {".xlsx", ".xlsm"}
_UNSUPPORTED = {".xls", ".xlsb", ".ods", ".numbers", ".zip", ".arrow", ".yaml", ".yml"}
SUFFIXES = {".gz", ".csv", ".tsv", ".txt", *_JSON, *PARQUET, *_WORKBOOKS, *_UNSUPPORTED}
_NOT_JSON = r"(?m)^[ \t]*(?://|#).*|,(?=\s*\]\s*\Z)"  # a comment, or a comma after the last row
_NEXT_VALUE = re.compile(r"[^\s,]")
_HALF_A_CHARACTER = re.compile("[\ud800-\udfff]")
_ROW_FIX = 'Write each row as one JSON object, such as {"prompt": "2 + 2?", "answer": "4"}.'


def iter_rows(
    path: Path, *, expected: Collection[str] = (), sheet: SheetChoice | None = None
) -> Iterator[Row]:
    """Yield every row that is not empty. The file is parsed only as far as the caller reads.

    `expected` names columns that the file may have. They help to tell the header from a title
    above it, and the right sheet from a cover sheet.
    """
    keys = set(map(name_key, expected))
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in _UNSUPPORTED:
        raise InputError(
            f"{path} is a {suffix} file, which is not a supported format.",
            "Save it as JSON Lines, JSON, CSV, TSV, Parquet or .xlsx.",
        )
    if suffix in PARQUET:
        rows = _parquet_rows(path)
    elif suffix in _WORKBOOKS:
        rows = workbook_rows(path, keys, sheet or SheetChoice())
    else:
        text = read_text(path)
        is_json = suffix in _JSON or re.match(r'\s*(\[\s*)?\{\s*"', text)
        rows = (json_rows if is_json else delimited_rows)(text, path.name, keys)
    return without_empty(rows)


def json_rows(text: str, name: str, expected: set[str]) -> Iterator[Row]:
    if re.search(_NOT_JSON, text):
        text = re.sub(rf'{_NOT_JSON}|("(?:[^"\\]|\\.)*+")', r"\1", text)  # but not in a string
    start, end, line = 0, 0, 1
    # Not strict, so that a tab typed inside a string is kept.
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats, strict=False)
    while found := _NEXT_VALUE.search(text, end):
        line, start = line + text.count("\n", start, found.start()), found.start()
        where, is_first = f"{name}, line {line}", not end
        try:
            value, end = decoder.raw_decode(text, start)
        except RecursionError:
            raise too_deep(where) from None
        except ValueError as error:
            is_cut = getattr(error, "pos", 0) >= len(text.rstrip())
            fix = "The file ends too early. Export it again." if is_cut else _ROW_FIX
            raise InputError(f"{where}: the row is not valid JSON ({error}).", fix) from None
        check_nesting(value, where)
        rows = _rows_in(value, name, expected, is_first and not _NEXT_VALUE.search(text, end))
        for number, row in enumerate([value] if rows is None else rows, 1):
            yield _as_row(row, where if rows is None else f"{where}, row {number}")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = {sys.intern(key): value for key, value in pairs}  # rows then share their keys
    if len(values) < len(pairs):
        [(repeated, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {excerpt(repeated)} appears twice")
    return values


def _rows_in(value: Any, name: str, expected: set[str], is_whole_file: bool) -> list[Any] | None:
    """The rows of an array or of a file like {"data": [...]}. None if `value` is itself a row."""
    if isinstance(value, list):  # `role` and `content` may also be only columns
        return value if not _is_chat(value) or expected & {*map(name_key, value[0])} else None
    lists = [x for x in value.values() if isinstance(x, list)] if isinstance(value, dict) else []
    tables = [x for x in lists if x and isinstance(x[0], dict) and not _is_chat(x)]
    if len(tables) != 1 or not is_whole_file:
        return None
    own = expected & {*map(name_key, value)}
    if own and expected & {*map(name_key, tables[0][0])} - {"text", "label"}:
        fix = "Remove that key to read the rows inside it."
        logger.warning("%s: read as one row, because of its key %r. %s", name, min(own), fix)
    return None if own else tables[0]


def _is_chat(items: list[Any]) -> bool:
    forms = ({"role", "content"}, {"role", "tool_calls"}, {"from", "value"})
    return bool(items) and all(
        isinstance(item, dict) and any(form <= item.keys() for form in forms) for item in items
    )


def _as_row(value: Any, where: str) -> Row:
    check_length(len(written := json.dumps(value, ensure_ascii=False)), where)
    if half := _HALF_A_CHARACTER.search(written):  # valid JSON, but no tokenizer takes it
        fix = "The text was probably cut inside an emoji. Delete that escape."
        raise InputError(f"{where}: {half[0]!a} is only half of a character.", fix)
    if isinstance(value, str) or (isinstance(value, list) and _is_chat(value)):
        return Row({"prompt" if isinstance(value, str) else "messages": value}, where)
    if not isinstance(value, dict):
        raise InputError(f"{where}: {excerpt(value)} is not a row.", _ROW_FIX)
    return Row(value, where)


def _parquet_rows(path: Path) -> Iterator[Row]:
    from pyarrow import ArrowException, parquet

    check_file(path)
    number = unpacked_bytes = 0
    try:
        with parquet.ParquetFile(path) as file:
            if len(set(names := file.schema_arrow.names)) < len(names):
                fix = "Give each column a name of its own."
                raise InputError(f"{path} has two columns of the same name.", fix)
            for batch in file.iter_batches(batch_size=256):
                check_size(path, unpacked_bytes := unpacked_bytes + batch.nbytes)
                for values in batch.to_pylist():
                    where = f"{path.name}, row {(number := number + 1)}"
                    texts = (x for x in values.values() if isinstance(x, str | bytes))
                    check_length(sum(map(len, texts)), where)
                    yield Row(json_value(values), where)
    except (ArrowException, OSError, ValueError, OverflowError) as error:
        fix = "Download or export it again, and check that its suffix fits its format."
        raise InputError(f"{path} cannot be read as Parquet. It may be damaged.", fix) from error
