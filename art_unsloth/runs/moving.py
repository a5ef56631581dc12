"""Finding a run's tasks, code and model again after they have moved along with its folder."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from art_unsloth.user_code import split_reference


def relative_paths(settings: Mapping[str, Any], run: Path) -> dict[str, str]:
    """For each file that the settings name, the way to it from the run folder."""
    ways = {}

    def note(name: str) -> str:
        with suppress(OSError, ValueError):  # text that is no path, or another drive
            if Path(name).is_absolute() and Path(name).exists():
                ways[name] = os.path.relpath(name, run)
        return name

    _with_names(settings, note)
    return ways


def moved_files(ways: Mapping[str, str], run: Path) -> dict[str, str]:
    """The new path of each file that is found by its way: a copied project edits its own.

    A folder is only followed once the old one is gone, as one of that name may be another model.
    """
    places = {old: os.path.normpath(run / way) for old, way in ways.items()}
    exists, is_folder = os.path.exists, os.path.isdir  # Path's own raise where they may not read
    return {
        old: new for old, new in places.items() if new != old and exists(new) and not is_folder(old)
    }


def with_new_paths(settings: Mapping[str, Any], moved: Mapping[str, str]) -> dict[str, Any]:
    return _with_names(settings, lambda name: moved.get(name, name))


def _with_names(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, Mapping):
        return {key: _with_names(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_names(item, change) for item in value]
    if not isinstance(value, str):
        return value
    reference = split_reference(value)
    return f"{change(reference[0])}:{reference[1]}" if reference else change(value)
