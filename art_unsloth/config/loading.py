"""Builds a run's Config from presets, files and single overrides.

Each source is read into a plain dict, its relative paths are made absolute, and it is merged over
what it `extends`. The sources are then merged in order, and the result is validated once.
"""

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from art_unsloth.config.schema import FORMAT_VERSION, SECTIONS, Config
from art_unsloth.config.training_schema import BY_EPOCHS, TeacherSettings
from art_unsloth.config.trl_settings import from_trl, is_grpo_config
from art_unsloth.config.validation import validate
from art_unsloth.config.yaml_text import parse_yaml
from art_unsloth.errors import InputError, Problem, excerpt, suggest
from art_unsloth.text_files import read_text
from art_unsloth.user_code import load_module, load_object, split_reference

Settings = dict[str, Any]  # as they were written, before validation
Source = str | Path | Mapping[str, Any] | Config

_PACKAGE = Path(__file__).parent.parent
# A wheel has the presets inside the package. A checkout has them next to it.
PRESETS = _PACKAGE / "presets" if (_PACKAGE / "presets").is_dir() else _PACKAGE.parent / "presets"
MAX_PRESET_BYTES = 2**20

_FAMILY_PRESETS = {"qwen": "qwen-7b", "qwen3": "qwen3-1.7b", "llama": "llama-8b"}
# Lengths and batch sizes are not capped, so that a smoke test needs the real run's memory.
_SMOKE_TEST_CAPS = {
    "grpo": {"max_steps": 2, "warmup_steps": 0},
    "sft": {"max_steps": 2, "warmup_steps": 0},
    "eval": {"size": 8},
    "adapt": {"max_adaptation_steps": 2, "max_cycles": 1},
    "benchmark": {"max_problems": 1},
}
_SMOKE_TEST_TEACHER_TASKS = 16
_QUOTED = re.compile(r"""(?:"(?:[^"\\]|\\.)*"|'(?:[^']|'')*')""", re.DOTALL)
_FILE_NAME = re.compile(r"^[.~/]|\.(jsonl?|ndjson|csv|tsv|txt|parquet|xlsx?|gz)$", re.IGNORECASE)

# The settings that can name a file. A "source" may also be a Hub id or a built-in name, a "file"
# is always a path, "code" is either file.py:name or a built-in name, and an "argument" is a path
# only if that file exists.
_PATH_SETTINGS = {
    "model.name": "source",
    "model.adapter": "source",
    "grpo.vllm_adapter_dir": "file",
    "sft.data": "source",
    "sft.teacher.cache": "file",
    "data.train": "source",
    "data.train.source": "source",
    "data.eval": "source",
    "data.database": "file",
    "env.use": "code",
    "env.tools": "code",
    "env.agent": "code",
    "env.command": "argument",
    "env.mcp": "file",
    "env.options.id": "code",
    "env.options.describe": "code",
    "env.options.teacher.model_path": "file",
    "env.options.teacher.vlm_model_dir": "source",
    "rewards": "code",
    "rewards.use": "code",
    "rewards.options.model": "source",
    "benchmark.data_path": "file",
    "judge.model": "source",
    "eval.also": "source",
}
# Only these environments and rewards have options whose meaning is known here.
_KNOWN_OPTIONS = {"env": (None, "gym"), "rewards": ("reward_model", "helpfulness", "safety")}


def load_config(
    source: Source | None = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    model: str | None = None,
    test_mode: bool = False,
) -> Config:
    """Read a preset's name, a file, a dict or TRL's GRPOConfig. `overrides` has dotted keys."""
    sources = [] if source is None else [source]
    config, problems = assemble(sources, overrides or {}, model=model, test_mode=test_mode)
    if problems:
        raise InputError.of(problems)
    return config


def assemble(
    sources: list[Source],
    overrides: Mapping[str, Any],
    *,
    model: str | None = None,
    test_mode: bool = False,
) -> tuple[Config, list[Problem]]:
    """Later sources win. Bad values are returned as problems, but an unreadable source raises."""
    if not sources:
        is_quick = test_mode and model in (None, "qwen")
        sources = ["qwen-test" if is_quick else _FAMILY_PRESETS.get(model or "", "qwen-7b")]
        model = None if model in _FAMILY_PRESETS else model
    settings: Settings = {}
    for source in sources:
        settings = merge(settings, _read(source))
    if test_mode and (sources != ["qwen-test"] or model):
        settings = _as_smoke_test(settings)
    if model in _FAMILY_PRESETS:
        model = _read(_FAMILY_PRESETS[model])["model"]["name"]
    if model:
        overrides = {"model.name": model, **overrides}
    for key, value in overrides.items():
        top = key.partition(".")[0]
        change = _with_absolute_paths(_overridden(settings, key, value), top, Path.cwd())
        settings = merge(settings, from_trl({top: change}))
    return validate(settings)


def _read(source: Source) -> Settings:
    if isinstance(source, str | Path):
        return read_preset(find_preset(source, Path.cwd()))
    return expand(as_settings(source, "The config"), Path.cwd())


def merge(base: Settings, over: Settings) -> Settings:
    """Sections are merged key by key. Lists and single values are replaced."""
    merged = dict(base)
    for key, value in over.items():
        if key == "grpo" and isinstance(value, dict):
            value = _lengths_in_place_of_earlier(value)
        if isinstance(base.get(key), dict) and isinstance(value, dict):
            merged[key] = base[key] | value
        elif value is not None or key not in SECTIONS:  # a commented-out section reads as None
            merged[key] = value
    return merged


def _lengths_in_place_of_earlier(grpo: Settings) -> Settings:
    """A length can be given in two ways, and the one that is given later counts."""
    steps = {"max_steps": BY_EPOCHS} if "num_train_epochs" in grpo else {}
    return steps | ({"warmup_ratio": None} if "warmup_steps" in grpo else {}) | grpo


def _as_smoke_test(settings: Settings) -> Settings:
    config, problems = validate(settings)
    invalid = {problem.key for problem in problems}
    for section, caps in _SMOKE_TEST_CAPS.items():
        for name, cap in caps.items():
            if not invalid & {section, f"{section}.{name}"}:  # capping would hide the mistake
                value = getattr(getattr(config, section), name)
                capped = cap if value in (None, BY_EPOCHS) else min(value, cap)
                settings = merge(settings, {section: {name: capped}})
    if config.sft.teacher:  # its replies may cost money
        capped = min(config.sft.teacher.max_tasks, _SMOKE_TEST_TEACHER_TASKS)
        settings = merge(settings, {"sft": _overridden(settings, "sft.teacher.max_tasks", capped)})
    return settings


def parse_assignment(text: str) -> tuple[str, Any]:
    """Split `section.key=value`. The value is read as YAML, unless the setting takes text."""
    key, equals, value = text.partition("=")
    key = key.strip()
    if not equals or not all(key.split(".")):
        raise InputError(f"--set {text!r} is not KEY=VALUE.", "Write it as --set lora.r=32.")
    section, _, name = key.partition(".")
    holder, name = (SECTIONS[section], name) if section in SECTIONS else (Config, key)
    if key.startswith("sft.teacher."):
        holder, name = TeacherSettings, key.removeprefix("sft.teacher.")
    annotation = getattr(holder.model_fields.get(name), "annotation", None)
    is_text = annotation in (str, str | None)
    is_text |= key in ("data.train", "data.answer_column") and not value.startswith("[")
    is_quoted = _QUOTED.fullmatch(value)  # the whole value, so not: "Yes" or "No"
    if is_text and not is_quoted and value not in ("null", ""):
        return key, value
    parsed = parse_yaml(value, f"--set {key}")
    is_list = key == "rewards" or annotation in (list[str], list[str] | None)
    if is_list and isinstance(parsed, str | int | float):
        return key, [item.strip() for item in (str(parsed) if is_quoted else value).split(",")]
    return key, parsed


def _overridden(settings: Settings, key: str, value: Any) -> Any:
    """The top-level entry to merge in so that `key` gets `value`. A number indexes a list."""

    def changed(holder: Any, path: list[str]) -> Any:
        if not path:
            return value
        name, *rest = path
        if isinstance(holder, list):
            if not name.isdecimal() or len(name) > 9 or int(name) >= len(holder):
                fix = f"Pick an entry by its number, from 0 to {len(holder) - 1}."
                raise InputError(f"The list has no entry {name!r}.", fix, key)
            return [changed(x, rest) if i == int(name) else x for i, x in enumerate(holder)]
        if isinstance(holder, str) and top == "rewards":
            holder = {"use": holder}
        section = holder if isinstance(holder, dict) else {}
        return {**section, name: changed(section.get(name), rest)}

    top, *path = key.split(".")
    entry = settings.get(top)
    if top != "rewards":  # a mapping inside a section, such as env.options, keeps its other keys
        return changed(entry if len(path) > 1 and isinstance(entry, dict) else None, path)
    if path and not (entry and isinstance(entry, list)):
        fix = "Name them first, as in --set rewards=correctness,format."
        raise InputError("These settings list no rewards to change.", fix, key)
    return changed(entry, path)


def preset_names() -> list[str]:
    return sorted(path.stem for path in PRESETS.glob("*.yaml"))


def find_preset(name: str | Path, folder: Path, key: str | None = None) -> Path:
    """Find a shipped preset by its name, or any other by its path relative to `folder`."""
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


def read_preset(path: Path, extended_by: tuple[Path, ...] = ()) -> Settings:
    """Read a YAML or Python preset, together with everything that it extends."""
    chain = (*extended_by, path)
    if path in extended_by:
        cause = f"These presets extend each other: {' -> '.join(each.name for each in chain)}."
        raise InputError(cause, "Remove `extends` from one of them.", "extends")
    if path.suffix == ".py":
        content = load_object(path, "config")
    else:
        content = parse_yaml(read_text(path, max_bytes=MAX_PRESET_BYTES), str(path))
    if content is None:  # an unsaved file would otherwise start a 7B run on the defaults
        raise InputError(f"{path} holds no settings.", "Start it with `extends: smol-demo`.")
    settings = as_settings(content, str(path))
    if path.name == "config.yaml":
        _migrate_run_config(settings, path.with_name("run.json"))
    if path.suffix == ".py" and isinstance(settings.get("rewards"), list | tuple):
        settings["rewards"] = [_by_reference(entry, path) for entry in settings["rewards"]]
    return expand({"name": path.stem, **settings}, path.parent, chain)


def as_settings(content: object, origin: str) -> Settings:
    """Refuses a newer format before any key is used, because its keys may mean other things."""
    if isinstance(content, Config):
        return content.model_dump()
    content = {"grpo": content} if is_grpo_config(content) else content
    if not isinstance(content, Mapping):
        fix = "Write sections of `key: value` lines, as the shipped presets do."
        raise InputError(f"{origin} holds {excerpt(content)}, not settings.", fix)
    with suppress(TypeError, ValueError, OverflowError):  # validation reports such a version
        if float(version := content.get("format_version", FORMAT_VERSION)) > FORMAT_VERSION:
            found = f"{origin} has format {excerpt(version)}"
            cause = f"{found}, but this release reads up to {FORMAT_VERSION}."
            raise InputError(cause, "Upgrade art-unsloth.", "format_version")
    return {
        str(key): {str(k): v for k, v in value.items()} if isinstance(value, Mapping) else value
        for key, value in content.items()
    }


def as_it_began(stored: Settings) -> Settings:
    """A run's settings, in which those that did not exist yet keep the behaviour that it had."""
    earlier: Settings = {"model": {"tool_format": "generic"}}
    earlier["grpo"] = {"vllm_importance_sampling_correction": False}
    return stored | {name: section | stored.get(name, {}) for name, section in earlier.items()}


def _migrate_run_config(settings: Settings, run_json: Path) -> None:
    """Runs of format 1 stored OPENAI_API_KEY as a default. Their users never chose to send it."""
    with suppress(OSError, ValueError, LookupError, TypeError):  # this is not a run's config
        is_old = json.loads(run_json.read_bytes())["format_version"] == 1
        settings |= {} if "extends" in settings else as_it_began(settings)
        if is_old and settings["judge"]["api_key_env"] == "OPENAI_API_KEY":
            settings["judge"]["api_key_env"] = None


def _by_reference(reward: Any, path: Path) -> Any:
    """Turn a function that a .py config lists into `file.py:name`, which config.yaml can store."""
    if isinstance(reward, dict) and "use" in reward:
        return {**reward, "use": _by_reference(reward["use"], path)}
    names = [name for name, value in vars(load_module(path)).items() if value is reward]
    return f"{path}:{names[0]}" if callable(reward) and names else reward


def expand(settings: Settings, folder: Path, extended_by: tuple[Path, ...] = ()) -> Settings:
    """Merge `settings` over the preset that they extend. Their paths are relative to `folder`."""
    own = {
        key: _with_absolute_paths(value, key, folder) for key, value in from_trl(settings).items()
    }
    parent = own.pop("extends", None)
    if parent is None:
        return merge({}, own)
    if not isinstance(parent, str | Path):
        raise InputError("Only one preset can be extended.", "Give a name or a path.", "extends")
    return merge(read_preset(find_preset(parent, folder, "extends"), extended_by), own)


def _with_absolute_paths(value: Any, key: str, folder: Path) -> Any:
    """A copy of the setting `key` whose file names still work from another working directory."""
    if isinstance(value, dict) and any(known.startswith(f"{key}.") for known in _PATH_SETTINGS):
        copy = {name: _with_absolute_paths(x, f"{key}.{name}", folder) for name, x in value.items()}
        if "options" in value and value.get("use") not in _KNOWN_OPTIONS.get(key, ()):
            copy["options"] = value["options"]
        return copy
    kind = _PATH_SETTINGS.get(key)
    if kind and isinstance(value, list | tuple):
        return [_with_absolute_paths(entry, key, folder) for entry in value]
    if not (kind and isinstance(value, str | Path) and value):
        return value
    if kind == "code":
        reference = split_reference(value) if isinstance(value, str) else None
        return f"{absolute_path(reference[0], folder)}:{reference[1]}" if reference else value
    if kind == "argument":
        is_file = os.path.isfile(folder / value)  # noqa: PTH113 (as below)
        return str(absolute_path(value, folder)) if is_file else str(value)
    is_path = kind == "file" or isinstance(value, Path) or _FILE_NAME.search(value)
    exists = os.path.exists(folder / value)  # noqa: PTH110 (Path's own raises on an odd name)
    return str(absolute_path(value, folder)) if is_path or exists else value


def absolute_path(name: str | Path, folder: Path) -> Path:
    """A symlink is not followed: its suffix tells the format, and its target may have none."""
    path = folder / os.path.expanduser(name)  # noqa: PTH111 (Path's own raises on an unknown user)
    return path.resolve() if path.name == ".." else path.parent.resolve() / path.name
