"""Which settings name files, and making those names absolute."""

import os
import re
from pathlib import Path
from typing import Any

from art_unsloth.config.written import Settings
from art_unsloth.user_code import split_reference

_NAMING_A_MODEL = ("reward_model", "helpfulness", "safety")
_FILE_NAME = re.compile(r"^[.~/]|\.(jsonl?|ndjson|csv|tsv|txt|parquet|xlsx?|gz)$", re.IGNORECASE)


def absolute_path(name: str | Path, folder: Path) -> Path:
    """A link keeps its own name: the suffix tells the format, and a cache's blobs have none."""
    path = folder / os.path.expanduser(name)  # noqa: PTH111 (Path's own raises on an unknown user)
    return path.resolve() if path.name == ".." else path.parent.resolve() / path.name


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

    def sources(value: Any) -> Any:
        if isinstance(value, dict) and "source" in value:
            return {**value, "source": source(value["source"])}
        return list(map(sources, value)) if isinstance(value, list | tuple) else source(value)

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
        ("data", "train", sources),
        ("data", "eval", source),
        ("eval", "also", sources),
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
