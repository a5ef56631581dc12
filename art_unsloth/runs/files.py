"""File handling that survives a crash: atomic writes, step logs and checksums.

A write that is interrupted leaves either the old state or the new one. A step log is a JSON Lines
file whose rows are in step order, so it can be searched without being read in full. Checksums tell
whether a checkpoint, a model or a file still holds what the run left in it.
"""

import bisect
import functools
import hashlib
import json
import math
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

Row = dict[str, Any]

_TAIL_BYTES = 2**16
MANIFEST = "complete.json"
_MODEL_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja")
_SAMPLES_PER_FILE, _SAMPLE_BYTES = 128, 4096


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON: a number that is not finite becomes null, and any other object its text."""
    return json.dumps(_finite(value), indent=indent, default=str)


def _finite(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {str(key): _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return value


def write_text(path: Path, text: str) -> None:
    partial = _partial(path)
    try:
        partial.write_text(text, encoding="utf-8")
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    write_text(path, to_json(value, indent=2) + "\n")


def append_rows(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write("".join(to_json(row) + "\n" for row in rows))


@contextmanager
def whole_folder(path: Path) -> Iterator[Path]:
    """Yield a folder to fill. It replaces `path` only when the block has completed."""
    partial, old = _partial(path), _old(path)
    restore(path)
    for leftover in (partial, old):
        shutil.rmtree(leftover, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        for file in partial.iterdir():
            sync(file)
        if path.exists():
            path.rename(old)
        partial.rename(path)
    finally:
        restore(path)
        shutil.rmtree(partial, ignore_errors=True)
    _sync_names(path.parent)  # the rename must be on disk before the old folder is removed
    shutil.rmtree(old, ignore_errors=True)


def is_set_aside(path: Path) -> bool:
    """Whether `whole_folder` is between its two renames, or crashed between them."""
    return _old(path).exists() and not path.exists()


def restore(path: Path) -> None:
    if is_set_aside(path):
        _old(path).rename(path)


def remove_folder(path: Path) -> None:
    """The folder is renamed first, so that nobody finds half of it under its name."""
    shutil.rmtree(_partial(path), ignore_errors=True)
    shutil.rmtree(path.rename(_partial(path)))


def remove_leftovers(folder: Path) -> None:
    """Remove what is left of writes and removals that a crash interrupted."""
    for leftover in (*folder.glob(".*.partial"), *folder.glob(".*.old")):
        if leftover.is_dir():
            shutil.rmtree(leftover)
        elif not leftover.name.startswith(".."):  # the dashboard may be writing a hidden file
            leftover.unlink()


def sync(path: Path) -> None:
    if path.is_file():
        with path.open("r+b") as file:
            os.fsync(file.fileno())


def _sync_names(folder: Path) -> None:
    with suppress(OSError):  # not every file system can sync a folder
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _old(path: Path) -> Path:
    return path.with_name(f".{path.name}.old")


def _partial(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


def offset_of_first(file: BinaryIO, is_late: Callable[[Row], bool]) -> int:
    """Bisect for the first row that `is_late`. A row that a crash cut short counts as late."""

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
    """Yield the complete rows of a step log. A missing file has none."""
    if path.exists():
        with path.open("rb") as file:
            yield from filter(None, map(parse_row, file))


def drop_late_rows(path: Path, is_late: Callable[[Row], bool]) -> None:
    if path.exists():
        with path.open("r+b") as file:
            file.truncate(offset_of_first(file, is_late))


def last_step(path: Path) -> int:
    """The step of the last complete row, or -1 if there is none."""
    if not path.exists():
        return -1
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _TAIL_BYTES))
        steps = [row["step"] for row in map(parse_row, file) if row]
    return steps[-1] if steps else -1


def write_manifest(checkpoint: Path) -> None:
    sums = {file.name: checksum(file) for file in checkpoint.iterdir() if file.name != MANIFEST}
    write_json(checkpoint / MANIFEST, sums)


def is_whole(checkpoint: Path) -> bool:
    return (checkpoint / MANIFEST).is_file() and not damaged_files(checkpoint)


def damaged_files(checkpoint: Path) -> list[str]:
    """The files that are missing or differ from the manifest. It is empty without a manifest."""
    try:
        listed = json.loads((checkpoint / MANIFEST).read_bytes()).items()
    except FileNotFoundError:
        return []
    except (OSError, ValueError, AttributeError):
        return [MANIFEST]
    return [name for name, recorded in listed if not _matches(checkpoint / name, recorded)]


def _matches(file: Path, recorded: str | int) -> bool:
    """A run of format 1 recorded sizes, where later ones record checksums."""
    try:
        return recorded == (file.stat().st_size if isinstance(recorded, int) else checksum(file))
    except OSError:
        return False


def checksum(path: Path) -> str:
    """The SHA-256 of a file, or a digest of a model's folder."""
    if path.is_dir():
        return _model_digest(path)
    status = path.stat()
    return _sha256(path, (status.st_ino, status.st_size, status.st_ctime_ns))


@functools.lru_cache(maxsize=256)  # a checkpoint is checked often, and may be a gigabyte
def _sha256(file: Path, _version: tuple[int, ...]) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _model_digest(model: Path) -> str:
    """Only samples of the weights are read, because reading all of them would take a minute."""
    digest = hashlib.sha256()
    for small in filter(Path.is_file, map(model.joinpath, _MODEL_FILES)):
        digest.update(small.read_bytes())
    for weights in sorted([*model.glob("*.safetensors")] or model.glob("pytorch_model*.bin")):
        with weights.open("rb") as file:
            size = weights.stat().st_size
            for offset in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES_PER_FILE)):
                file.seek(offset)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()
