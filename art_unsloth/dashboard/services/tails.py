"""The ends of a run's files. Links are not followed, as they may lead out of the runs folder."""

import os
import re
from pathlib import Path

from art_unsloth.runs.step_log import Row, parse_row

_FIRST_READ = 2**15
_LONGEST_READ = 2**26
_ESCAPE_CODES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


def last_rows(path: Path, count: int) -> list[Row]:
    size = _FIRST_READ
    while True:
        lines, is_whole_file = _last_lines(path, size)
        rows = list(filter(None, map(parse_row, lines[-count - 1 :])))  # the last may be torn
        if len(lines) > count or is_whole_file or size >= _LONGEST_READ:
            return rows[-count:]
        size *= 4


def last_text(path: Path, count: int) -> str:
    lines, _ = _last_lines(path, _FIRST_READ)
    return as_shown(lines[-count:])


def as_shown(lines: list[bytes]) -> str:
    """As a terminal would leave them: of a progress bar, only its last state."""
    shown = (line.rstrip().rpartition(b"\r")[2].decode(errors="replace") for line in lines)
    return _ESCAPE_CODES.sub("", "\n".join(shown)).strip()


def error_in(log: str) -> str | None:
    """The command line's own report of a failure, with its fix."""
    at = f"\n{log}".find("\nError: ")
    return log[at:] if at >= 0 else None


def _last_lines(path: Path, size: int) -> tuple[list[bytes], bool]:
    if path.is_symlink() or not path.is_file():
        return [], True
    with path.open("rb") as file:
        start = file.seek(max(0, file.seek(0, os.SEEK_END) - size))
        lines = file.readlines()
    return (lines[1:] if start and len(lines) > 1 else lines), not start
