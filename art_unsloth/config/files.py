"""Preset files: finding them, reading them and following `extends`."""

import io
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError

from art_unsloth.config.schema import SECTIONS, Config
from art_unsloth.config.version import refuse_newer_format
from art_unsloth.errors import InputError, excerpt, suggest
from art_unsloth.text_files import read_text
from art_unsloth.user_code import load_module, load_object, split_reference

Settings = dict[str, Any]  # as written, before validation

_PACKAGE = Path(__file__).parent.parent
# A wheel holds the presets inside the package; a checkout holds them beside it.
PRESETS = _PACKAGE / "presets" if (_PACKAGE / "presets").is_dir() else _PACKAGE.parent / "presets"

_MAX_BYTES = 2**20
_MAX_VALUES = 100_000
_MAX_DEPTH = 50
_NAMING_A_MODEL = ("reward_model", "helpfulness", "safety")
_FILE_NAME = re.compile(r"^[.~/]|\.(jsonl?|ndjson|csv|tsv|txt|parquet|xlsx?|gz)$", re.IGNORECASE)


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


def absolute_path(name: str | Path, folder: Path) -> Path:
    """A link keeps its own name: the suffix tells the format, and a cache's blobs have none."""
    path = folder / os.path.expanduser(name)  # noqa: PTH111 (Path's own raises on an unknown user)
    return path.resolve() if path.name == ".." else path.parent.resolve() / path.name


def read_preset(path: Path, _children: tuple[Path, ...] = ()) -> Settings:
    if path in _children:
        chain = " -> ".join(p.name for p in (*_children, path))
        raise InputError(f"These extend each other: {chain}.", "Break the circle.", "extends")
    if path.suffix == ".py":
        content = load_object(path, "config")
    else:
        content = parse_yaml(read_text(path, max_bytes=_MAX_BYTES), str(path))
    if content is None:  # an unsaved file would otherwise start a 7B run on the defaults
        raise InputError(f"{path} holds no settings.", "Start it with `extends: smol-demo`.")
    settings = as_settings(content, str(path))
    if path.suffix == ".py" and isinstance(settings.get("rewards"), list | tuple):
        settings["rewards"] = [_by_reference(entry, path) for entry in settings["rewards"]]
    return expand({"name": path.stem, **settings}, path.parent, (*_children, path))


def _by_reference(reward: Any, path: Path) -> Any:
    """A function that a .py config lists becomes `file.py:name`, which config.yaml can hold."""
    if isinstance(reward, dict) and "use" in reward:
        return {**reward, "use": _by_reference(reward["use"], path)}
    names = [name for name, value in vars(load_module(path)).items() if value is reward]
    return f"{path}:{names[0]}" if callable(reward) and names else reward


def as_settings(content: object, origin: str) -> Settings:
    if isinstance(content, Config):
        return content.model_dump()
    if not isinstance(content, Mapping):
        raise InputError(
            f"{origin} holds {excerpt(content)}, not settings.",
            "Write sections of `key: value` lines, as the shipped presets do.",
        )
    refuse_newer_format(content, origin)
    return {
        str(key): {str(k): v for k, v in value.items()} if isinstance(value, Mapping) else value
        for key, value in content.items()
    }


def expand(settings: Settings, folder: Path, children: tuple[Path, ...] = ()) -> Settings:
    """`settings` laid over what it extends, with its paths counted from `folder`."""
    own = anchor_paths(settings, folder)
    parent = own.pop("extends", None)
    if parent is None:
        return merge({}, own)
    if not isinstance(parent, str | Path):
        raise InputError("Only one preset can be extended.", "Give a name or a path.", "extends")
    return merge(read_preset(find_preset(parent, folder, "extends"), children), own)


def merge(base: Settings, over: Settings) -> Settings:
    """Sections merge; lists and values replace."""
    merged = dict(base)
    for key, value in over.items():
        if value is None and key in SECTIONS:
            continue  # a section whose lines are all commented out
        below = merged.get(key)
        if isinstance(below, dict) and isinstance(value, dict):
            value = {**below, **value}
        merged[key] = value
    return merged


def anchor_paths(settings: Settings, folder: Path) -> Settings:
    """A copy whose file names are absolute, so that they outlive a change of folder."""

    def source(value: Any) -> Any:
        """Anything that is not a file here is a hub id or a built-in name."""
        is_path = isinstance(value, Path) or (
            isinstance(value, str)
            and value
            and (_FILE_NAME.search(value) or _exists(folder, value))
        )
        return str(absolute_path(value, folder)) if is_path else value

    def file(value: Any) -> Any:
        return source(Path(value)) if value and isinstance(value, str | Path) else value

    def code(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [code(entry) for entry in value]
        if isinstance(value, dict) and "use" in value:
            options = value.get("options")
            if value["use"] in _NAMING_A_MODEL and isinstance(options, dict) and "model" in options:
                value = {**value, "options": {**options, "model": source(options["model"])}}
            return {**value, "use": code(value["use"])}
        reference = split_reference(value) if isinstance(value, str) else None
        return f"{absolute_path(reference[0], folder)}:{reference[1]}" if reference else value

    def game(options: Any) -> Any:
        """The `gym` environment's options may name code and a teacher's model."""
        if not isinstance(options, dict):
            return options
        anchors = {
            "id": code,
            "describe": code,
            "teacher": game,
            "model_path": file,
            "vlm_model_dir": source,
        }
        return {key: anchors[key](x) if key in anchors else x for key, x in options.items()}

    anchored = dict(settings)
    env = anchored.get("env")
    if isinstance(env, dict) and "options" in env and env.get("use") in (None, "gym"):
        anchored["env"] = {**env, "options": game(env["options"])}
    for section, key, anchor in [
        ("model", "name", source),
        ("model", "adapter", source),
        ("sft", "data", source),
        ("judge", "model", source),
        ("grpo", "vllm_adapter_dir", file),
        ("data", "database", file),
        ("benchmark", "data_path", file),
        ("env", "tools", code),
        ("data", "train", source),
        ("data", "eval", source),
        ("env", "use", code),
    ]:
        if isinstance(anchored.get(section), dict) and key in anchored[section]:
            anchored[section] = {**anchored[section], key: anchor(anchored[section][key])}
    if isinstance(anchored.get("rewards"), list | tuple):
        anchored["rewards"] = [code(entry) for entry in anchored["rewards"]]
    return anchored


def _exists(folder: Path, name: str) -> bool:
    try:
        return (folder / name).exists()
    except (OSError, ValueError):  # too long or too odd to be a path
        return False


def parse_yaml(text: str, origin: str) -> Any:
    """Read as YAML 1.2, in which 5e-6 is a number and `no` is text."""
    try:
        content = YAML(typ="safe", pure=True).load(text)
    except (YAMLError, ValueError, TypeError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{origin}, line {mark.line + 1}" if mark else origin
        fix = "Indent with spaces, name each key once, and quote text that holds `: ` or ` #`."
        if unseen := re.search(r"(^ *|:)\u00a0", text, re.MULTILINE):
            line = text.count("\n", 0, unseen.end()) + 1
            fix = f"Line {line} has a no-break space, as text from a web page does. Retype it."
        cause = f"{where} is not valid YAML: {getattr(error, 'problem', None) or error}."
        raise InputError(cause, fix) from error
    except RecursionError:
        raise _too_large(origin) from None
    # Aliases can make a few lines stand for billions of values, or for themselves.
    pending, seen = [(content, 0)], 0
    while pending:
        value, depth = pending.pop()
        if isinstance(value, dict | list):
            seen += len(value)
            if seen > _MAX_VALUES or depth > _MAX_DEPTH:
                raise _too_large(origin)
            inner = value.values() if isinstance(value, dict) else value
            pending += [(item, depth + 1) for item in inner]
    return content


def _too_large(origin: str) -> InputError:
    return InputError(
        f"{origin} expands to more than {_MAX_VALUES:,} values or {_MAX_DEPTH} levels.",
        "Remove the aliases that repeat each other, and keep tasks in a file of their own.",
    )


def to_yaml(config: Config) -> str:
    yaml = YAML()
    yaml.width = 4096
    # Written as they are, Unicode's line breaks would be read back as spaces.
    yaml.allow_unicode = not re.search("[\x85\u2028\u2029]", config.model_dump_json())
    text = io.StringIO()
    yaml.dump(config.model_dump(mode="json"), text)
    return text.getvalue()
