"""JSON Lines files whose rows are in step order, and so can be searched without reading them."""

import bisect
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

Row = dict[str, Any]

_TAIL_BYTES = 2**16


def offset_of_first(file: BinaryIO, is_late: Callable[[Row], bool]) -> int:
    """Where the late rows begin. A row that a crash tore counts as late."""

    def line_start(offset: int) -> int:
        file.seek(max(offset - 1, 0))
        if offset:
            file.readline()
        return file.tell()

    def starts_late(offset: int) -> bool:
        line_start(offset)
        row = parse_row(file.readline())
        return row is None or is_late(row)

    size = file.seek(0, os.SEEK_END)
    return line_start(bisect.bisect_left(range(size), True, key=starts_late))


def parse_row(line: bytes) -> Row | None:
    try:
        row = json.loads(line) if line.endswith(b"\n") else None
    except ValueError:
        return None
    return row if isinstance(row, dict) and isinstance(row.get("step"), int) else None


def read_rows(path: Path) -> Iterator[Row]:
    """The whole rows; none if there is no file."""
    if path.exists():
        with path.open("rb") as file:
            yield from filter(None, map(parse_row, file))


def drop_late_rows(path: Path, is_late: Callable[[Row], bool]) -> None:
    if path.exists():
        with path.open("r+b") as file:
            file.truncate(offset_of_first(file, is_late))


def last_step(path: Path) -> int:
    """Of the last whole row; -1 if there is none."""
    if not path.exists():
        return -1
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _TAIL_BYTES))
        steps = [row["step"] for row in map(parse_row, file) if row]
    return steps[-1] if steps else -1
