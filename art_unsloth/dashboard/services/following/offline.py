"""Following the files that the W&B client writes when it is offline.

A `.wandb` file is a LevelDB log of protobuf records. It is read here and not by `wandb leet`,
which needs a process for each run and starts at the top: blocks of a fixed size let us skip to
the newest steps. The tests read files from the real client, and so fail if the format changes.
"""

import bisect
import json
import math
import os
import struct
import zlib
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import BinaryIO

from art_unsloth.runs.step_log import Row
from art_unsloth.runs.wandb_child import STEP

_FILE_HEADER = b":W&B\xe1\xbe\x00"  # ends with the format's version
_BLOCK_BYTES = 2**15
_CHUNK_HEADER = struct.Struct("<IHB")  # checksum, length, kind
_WHOLE, _FIRST, _MIDDLE, _LAST = 1, 2, 3, 4
_RECORD_HISTORY, _HISTORY_ITEM = 2, 1  # field numbers in wandb_internal.proto
_ITEM_KEY, _ITEM_NESTED_KEY, _ITEM_VALUE = 1, 2, 16
_ROWS_A_READ = 1000


class OfflineRun:
    """Each start of a run makes a new file. Steps up to `known_step` may be skipped."""

    name = "W&B's offline files"

    def __init__(self, run_folder: Path, known_step: int) -> None:
        self.problem: str | None = None
        self._folder = run_folder / "wandb"  # not run.json's path, which a move leaves stale
        self._known_step = known_step
        self._offsets: dict[Path, int] = {}

    def read(self) -> list[Row]:
        rows: list[Row] = []
        paths = sorted(self._folder.glob("offline-run-*/*.wandb"))
        self.problem = None if paths else "The run folder holds no offline W&B files."
        for path in paths:
            try:
                rows += islice(self._new_rows(path), _ROWS_A_READ - len(rows))
            except (OSError, ValueError):
                self.problem = f"W&B's file in {path.parent.name} cannot be read."
        return rows

    def close(self) -> None:
        """No file stays open between reads."""

    def _new_rows(self, path: Path) -> Iterator[Row]:
        with path.open("rb") as file:
            if not _FILE_HEADER.startswith(file.read(len(_FILE_HEADER))):
                raise ValueError("unknown format")
            if path not in self._offsets:
                self._offsets[path] = _block_before(file, self._known_step)
            for record, end in _records(file, self._offsets[path]):
                self._offsets[path] = end
                if row := _history_row(record):
                    yield row


def _block_before(file: BinaryIO, step: int) -> int:
    """The offset of a block from which every row after `step` can be read."""

    def first_step(block: int) -> float:
        rows = (_history_row(record) for record, _ in _records(file, block * _BLOCK_BYTES))
        return next((row[STEP] for row in rows if isinstance(row.get(STEP), int)), math.inf)

    blocks = range(file.seek(0, os.SEEK_END) // _BLOCK_BYTES + 1)
    return max(bisect.bisect_right(blocks, float(step), key=first_step) - 1, 0) * _BLOCK_BYTES


def _records(file: BinaryIO, offset: int) -> Iterator[tuple[bytes, int]]:
    """Each whole record that starts at or after `offset`, and where it ends."""
    offset, parts = max(offset, len(_FILE_HEADER)), []
    while True:
        if (room := -offset % _BLOCK_BYTES) < _CHUNK_HEADER.size:
            offset += room
        file.seek(offset)
        header = file.read(_CHUNK_HEADER.size)
        if len(header) < _CHUNK_HEADER.size:
            return
        checksum, length, kind = _CHUNK_HEADER.unpack(header)
        chunk = file.read(length)
        if len(chunk) < length:
            return
        if zlib.crc32(header[-1:] + chunk) != checksum:
            raise ValueError("wrong checksum")
        offset += _CHUNK_HEADER.size + length
        if kind in (_WHOLE, _FIRST):
            parts = [chunk]
        elif parts:  # else it is the rest of a record that began before the offset
            parts.append(chunk)
        if parts and kind in (_WHOLE, _LAST):
            yield b"".join(parts), offset
            parts = []


def _history_row(record: bytes) -> Row:
    """Empty for a record of another kind."""
    row = {}
    for history in _fields(record).get(_RECORD_HISTORY, []):
        for item in map(_fields, _fields(history).get(_HISTORY_ITEM, [])):
            key = b".".join(item.get(_ITEM_NESTED_KEY) or item.get(_ITEM_KEY, []))
            row[key.decode()] = json.loads(item.get(_ITEM_VALUE, [b"null"])[0].decode())
    return row


def _fields(message: bytes) -> dict[int, list[bytes]]:
    """A protobuf message's strings and inner messages, by field number."""
    fields: dict[int, list[bytes]] = {}
    position = 0
    while position < len(message):
        tag, position = _varint(message, position)
        number, wire_type = divmod(tag, 8)
        if wire_type not in (0, 2):
            raise ValueError("unknown kind of field")
        size, position = _varint(message, position)
        if wire_type == 2:
            fields.setdefault(number, []).append(message[position : position + size])
            position += size
    return fields


def _varint(message: bytes, start: int) -> tuple[int, int]:
    value = 0
    for position in range(start, len(message)):
        value |= (message[position] & 0x7F) << 7 * (position - start)
        if message[position] < 0x80:
            return value, position + 1
    raise ValueError("unfinished number")
