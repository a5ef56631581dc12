"""Finds a run's tasks, code and model again after they or the run's folder have moved.

A file is read from its recorded path for as long as that exists. Otherwise it may have moved along
with the run, which its checksum confirms. For code, the last resort is the run's own copy.
"""

import os
import shutil
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from art_unsloth.runs.files import checksum
from art_unsloth.user_code import is_users_file, split_reference

CODE = "code"


def record_paths(settings: Mapping[str, Any], run: Path) -> dict[str, Any]:
    """What run.json keeps about the files that the settings name."""
    named = _named_files(settings)
    relative = {}
    for file in named:
        with suppress(ValueError):  # it is on another drive
            relative[str(file)] = os.path.relpath(file, run)
    copies = {str(file): str(copy / file.name) for file, copy in _code_folders(settings).items()}
    sums = {str(file): checksum(file) for file in named if file.is_file()}
    return {"relative_paths": relative, "code_copies": copies, "paths_sha256": sums}


def copy_code(settings: Mapping[str, Any], run: Path, refresh: bool) -> None:
    """Copy the Python files that the settings name, and the modules imported from their folders.

    Without `refresh` only new files are added, because an edit since the start is not what ran.
    """
    modules = [module for name, module in [*sys.modules.items()] if name != "__main__"]
    loaded = [getattr(module, "__dict__", {}).get("__file__") for module in modules]
    imported = [Path(name) for name in loaded if isinstance(name, str)]
    for named, copy in _code_folders(settings).items():
        home = named.resolve().parent
        inside = (file for file in imported if file.is_relative_to(home) and is_users_file(file))
        sources = {file.relative_to(home): file for file in inside} | {Path(named.name): named}
        for name, source in sources.items():
            target = run / copy / name
            if source.is_file() and source != target and (refresh or not target.exists()):
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source, target)


def moved_files(info: Mapping[str, Any], run: Path) -> dict[str, str]:
    """The new path of each recorded file that is gone. `info` is run.json."""
    moved = {}
    copies = {old: run / copy for old, copy in info.get("code_copies", {}).items()}
    for old, relative in info.get("relative_paths", {}).items():
        if os.path.exists(old):  # noqa: PTH110 (Path's own raises where it may not read)
            continue
        found, copy = Path(os.path.normpath(run / relative)), copies.get(old)
        if _is_the_same(found, old, info) and (
            not copy or _has_same_code(found.parent, copy.parent)
        ):
            moved[old] = str(found)
        elif copy and copy.is_file():
            moved[old] = str(copy)
    return moved


def with_new_paths(settings: Mapping[str, Any], moved: Mapping[str, str]) -> dict[str, Any]:
    return _map_names(settings, lambda name: moved.get(name, name))


def _is_the_same(found: Path, old: str, info: Mapping[str, Any]) -> bool:
    """Code must match its checksum. Data may lack one, as a resume compares it task by task."""
    recorded = info.get("paths_sha256", {}).get(old) or info.get("code_sha256", {}).get(found.name)
    for key, digest in info.get("files_sha256", {}).items():
        section, name = key.split(".")
        recorded = digest if info["settings"][section][name] == old else recorded
    try:
        return checksum(found) == recorded if recorded else found.suffix != ".py" and found.exists()
    except OSError:
        return False


def _has_same_code(folder: Path, copy: Path) -> bool:
    try:
        return all(
            checksum(folder / f.relative_to(copy)) == checksum(f) for f in copy.rglob("*.py")
        )
    except OSError:
        return False


def _code_folders(settings: Mapping[str, Any]) -> dict[Path, Path]:
    """For each Python file, where its folder is copied to in the run."""
    code = [file for file in _named_files(settings) if file.suffix == ".py"]
    homes = list(dict.fromkeys(file.parent for file in code))
    return {file: Path(CODE, str(homes.index(file.parent) + 1)) for file in code}


def _named_files(settings: Mapping[str, Any]) -> list[Path]:
    named: dict[Path, None] = {}

    def note(name: str) -> str:
        with suppress(OSError, ValueError):  # the text is not a path
            if Path(name).is_absolute() and os.access(name, os.R_OK):
                named[Path(name)] = None
        return name

    _map_names(settings, note)
    return list(named)


def _map_names(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, Mapping):
        return {key: _map_names(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_names(item, change) for item in value]
    if not isinstance(value, str):
        return value
    reference = split_reference(value)
    return f"{change(reference[0])}:{reference[1]}" if reference else change(value)
