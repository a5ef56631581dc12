"""Reading metrics.jsonl while a run appends to it, and while a resume cuts it back."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pydantic_core import from_json  # several times as fast as `json` on rows of floats

from art_unsloth.runs.step_log import Row

_PIECE_BYTES = 2**21  # small enough that the page's threads get their turns


class Piece(NamedTuple):
    rows: list[Row]
    starts_over: bool  # what was read before is no longer in the file
    is_last: bool


class MetricsTail:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0
        self._last_line = b""

    def read(self) -> Piece:
        """The next whole lines. A torn one is left for a later call."""
        with self._path.open("rb", buffering=2**16) as file:
            # Not by size: a resumed run may have grown past the old end since the last call.
            file.seek(self._offset - len(self._last_line))
            starts_over = file.read(len(self._last_line)) != self._last_line
            if starts_over:
                self._offset, self._last_line = file.seek(0), b""
            lines = file.readlines(_PIECE_BYTES)
        if lines and not lines[-1].endswith(b"\n"):
            lines.pop()
        size = sum(map(len, lines))
        if lines:
            self._offset, self._last_line = self._offset + size, lines[-1]
        return Piece(_parse(lines), starts_over, is_last=size < _PIECE_BYTES)


def _parse(lines: list[bytes]) -> list[Row]:
    try:
        rows = from_json(b"[%b]" % b",".join(lines), cache_strings="keys")
    except ValueError:
        rows = []
        for line in lines:
            with suppress(ValueError):
                rows.append(from_json(line))
    return [row for row in rows if isinstance(row, dict) and isinstance(row.get("step"), int)]
