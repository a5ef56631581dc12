"""Preset files: finding them, reading them and following `extends`."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from art_unsloth.config.paths import absolute_path, anchor_paths
from art_unsloth.config.written import Settings, as_settings, merge
from art_unsloth.config.yaml_text import parse_yaml, to_yaml
from art_unsloth.errors import InputError, suggest
from art_unsloth.text_files import read_text
from art_unsloth.user_code import load_module, load_object

__all__ = [
    "MAX_PRESET_BYTES",
    "PRESETS",
    "Settings",
    "absolute_path",
    "as_settings",
    "expand",
    "find_preset",
    "parse_yaml",
    "preset_names",
    "read_preset",
    "to_yaml",
]

_PACKAGE = Path(__file__).parent.parent
# A wheel holds the presets inside the package; a checkout holds them beside it.
PRESETS = _PACKAGE / "presets" if (_PACKAGE / "presets").is_dir() else _PACKAGE.parent / "presets"

MAX_PRESET_BYTES = 2**20


def preset_names() -> list[str]:
    return sorted(path.stem for path in PRESETS.glob("*.yaml"))


def find_preset(name: str | Path, folder: Path, key: str | None = None) -> Path:
    """A shipped preset by its name, or any other by its path from `folder`."""
    if str(name) in preset_names():
        return PRESETS / f"{name}.yaml"
    for candidate in (absolute_path(name, folder), absolute_path(f"{name}.yaml", folder)):
        if os.path.isfile(candidate):  # noqa: PTH113 (Path's own raises on a name that is too long)
            return candidate.resolve()
    if Path(name).suffix in (".yaml", ".yml", ".py"):
        fix = f"Correct the path, or name a preset. {suggest(Path(name).stem, preset_names())}"
        raise InputError(f"There is no file {absolute_path(name, folder)}.", fix, key)
    fix = suggest(str(name), preset_names())
    raise InputError(f"There is no preset called {str(name)!r}.", fix, key)


def read_preset(path: Path, _children: tuple[Path, ...] = ()) -> Settings:
    if path in _children:
        chain = " -> ".join(p.name for p in (*_children, path))
        raise InputError(f"These extend each other: {chain}.", "Break the circle.", "extends")
    if path.suffix == ".py":
        content = load_object(path, "config")
    else:
        content = parse_yaml(read_text(path, max_bytes=MAX_PRESET_BYTES), str(path))
    if content is None:  # an unsaved file would otherwise start a 7B run on the defaults
        raise InputError(f"{path} holds no settings.", "Start it with `extends: smol-demo`.")
    settings = as_settings(content, str(path))
    if path.name == "config.yaml":
        _migrate_stored(settings, path.with_name("run.json"))
    if path.suffix == ".py" and isinstance(settings.get("rewards"), list | tuple):
        settings["rewards"] = [_by_reference(entry, path) for entry in settings["rewards"]]
    return expand({"name": path.stem, **settings}, path.parent, (*_children, path))


def _migrate_stored(settings: Settings, run_record: Path) -> None:
    """A run of format 1 wrote out OPENAI_API_KEY as the default. Nobody asked to send that key."""
    with suppress(OSError, ValueError, LookupError, TypeError):  # it is no such run's
        is_old = json.loads(run_record.read_bytes())["format_version"] == 1
        if is_old and settings["judge"]["api_key_env"] == "OPENAI_API_KEY":
            settings["judge"]["api_key_env"] = None


def _by_reference(reward: Any, path: Path) -> Any:
    """A function that a .py config lists becomes `file.py:name`, which config.yaml can hold."""
    if isinstance(reward, dict) and "use" in reward:
        return {**reward, "use": _by_reference(reward["use"], path)}
    names = [name for name, value in vars(load_module(path)).items() if value is reward]
    return f"{path}:{names[0]}" if callable(reward) and names else reward


def expand(settings: Settings, folder: Path, children: tuple[Path, ...] = ()) -> Settings:
    """`settings` laid over what it extends, with its paths counted from `folder`."""
    own = anchor_paths(settings, folder)
    parent = own.pop("extends", None)
    if parent is None:
        return merge({}, own)
    if not isinstance(parent, str | Path):
        raise InputError("Only one preset can be extended.", "Give a name or a path.", "extends")
    return merge(read_preset(find_preset(parent, folder, "extends"), children), own)
