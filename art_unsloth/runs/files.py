"""Writing so that a crash at any moment leaves the old state or the new one."""

import json
import math
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any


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
    """A folder to fill, which takes the place of `path` only once it is complete."""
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
    _sync_names(path.parent)  # before anything older is removed
    shutil.rmtree(old, ignore_errors=True)


def is_set_aside(path: Path) -> bool:
    """Whether `whole_folder` is between its two renames, or ended there."""
    return _old(path).exists() and not path.exists()


def restore(path: Path) -> None:
    if is_set_aside(path):
        _old(path).rename(path)


def remove_folder(path: Path) -> None:
    """It loses its name first, so that nobody finds half of it."""
    shutil.rmtree(_partial(path), ignore_errors=True)
    shutil.rmtree(path.rename(_partial(path)))


def remove_leftovers(folder: Path) -> None:
    """Of writes and removals that a crash broke off."""
    for leftover in (*folder.glob(".*.partial"), *folder.glob(".*.old")):
        if leftover.is_dir():
            shutil.rmtree(leftover)
        elif not leftover.name.startswith(".."):  # a hidden file is the dashboard's to write
            leftover.unlink()


def sync(path: Path) -> None:
    if path.is_file():
        with path.open("r+b") as file:
            os.fsync(file.fileno())


def _sync_names(folder: Path) -> None:
    with suppress(OSError):  # not every file system can
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _old(path: Path) -> Path:
    return path.with_name(f".{path.name}.old")


def _partial(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")
