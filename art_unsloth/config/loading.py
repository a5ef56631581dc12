"""Putting a run's settings together from a preset, a file and single overrides."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from art_unsloth.config.files import expand, find_preset, read_preset
from art_unsloth.config.paths import anchor_paths
from art_unsloth.config.schema import SECTIONS, Config
from art_unsloth.config.validation import validate
from art_unsloth.config.written import Settings, as_settings, merge
from art_unsloth.config.yaml_text import parse_yaml
from art_unsloth.errors import InputError, Problem

Source = str | Path | Mapping[str, Any] | Config

_FAMILY_PRESETS = {"qwen": "qwen-7b", "llama": "llama-8b"}
_QUOTED = re.compile(r"""(?:"(?:[^"\\]|\\.)*"|'(?:[^']|'')*')""", re.DOTALL)
_SMOKE_TEST = (
    ("grpo", "max_steps", 2),
    ("sft", "max_steps", 2),
    ("sft", "warmup_steps", 0),
    ("grpo", "warmup_steps", 0),
    ("eval", "size", 8),
    ("adapt", "max_adaptation_steps", 2),
    ("adapt", "max_cycles", 1),
    ("benchmark", "max_problems", 1),
)


def load_config(
    source: Source | None = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    model: str | None = None,
    test_mode: bool = False,
) -> Config:
    """Settings from a preset's name, a file or a dict. `overrides` has dotted keys."""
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
    """Later sources win. Bad values come back as problems; an unreadable source raises."""
    if not sources:
        is_quick = test_mode and model in (None, "qwen")
        sources = ["qwen-test" if is_quick else _FAMILY_PRESETS.get(model or "", "qwen-7b")]
        model = None if model in _FAMILY_PRESETS else model
    settings: Settings = {}
    for source in sources:
        settings = merge(settings, _read(source))
    if test_mode and (sources != ["qwen-test"] or model):
        settings = _shorten(settings)
    if model in _FAMILY_PRESETS:
        model = _read(_FAMILY_PRESETS[model])["model"]["name"]
    if model:
        overrides = {"model.name": model, **overrides}
    for key, value in overrides.items():
        change = {key.partition(".")[0]: _with_value(settings, key, value)}
        settings = merge(settings, anchor_paths(change, Path.cwd()))
    return validate(settings)


def parse_assignment(text: str) -> tuple[str, Any]:
    """The key and value of `section.key=value`. The value is YAML unless the setting is text."""
    key, equals, value = text.partition("=")
    key = key.strip()
    if not equals or not all(key.split(".")):
        raise InputError(f"--set {text!r} is not KEY=VALUE.", "Write it as --set lora.r=32.")
    section, _, name = key.partition(".")
    if section in SECTIONS:
        field = SECTIONS[section].model_fields.get(name)
    else:
        field = Config.model_fields.get(key)
    is_text = field is not None and field.annotation in (str, str | None)
    is_text |= key in ("data.train", "data.answer_column") and not value.startswith("[")
    is_quoted = _QUOTED.fullmatch(value)  # as a whole, unlike "Yes" or "No"
    if is_text and not is_quoted and value not in ("null", ""):
        return key, value
    parsed = parse_yaml(value, f"--set {key}")
    is_list = key == "rewards" or (
        field is not None and field.annotation in (list[str], list[str] | None)
    )
    if is_list and isinstance(parsed, str | int | float):
        return key, [item.strip() for item in (str(parsed) if is_quoted else value).split(",")]
    return key, parsed


def _read(source: Source) -> Settings:
    if isinstance(source, str | Path):
        return read_preset(find_preset(source, Path.cwd()))
    return expand(as_settings(source, "The config"), Path.cwd())


def _with_value(settings: Settings, key: str, value: Any) -> Any:
    """What to merge into the top-level entry that `key` lies in. A number picks from a list."""

    def changed(holder: Any, path: list[str]) -> Any:
        if not path:
            return value
        name, *rest = path
        if isinstance(holder, list):
            if not name.isdecimal() or len(name) > 9 or int(name) >= len(holder):
                fix = f"Pick an entry by its number, from 0 to {len(holder) - 1}."
                raise InputError(f"The list has no entry {name!r}.", fix, key)
            return [changed(x, rest) if i == int(name) else x for i, x in enumerate(holder)]
        if isinstance(holder, str) and key.startswith("rewards."):
            holder = {"use": holder}
        section = holder if isinstance(holder, dict) else {}
        return {**section, name: changed(section.get(name), rest)}

    top, *path = key.split(".")
    if top != "rewards":
        section = settings.get(top)  # a mapping inside it keeps its other keys
        return changed(section if len(path) > 1 and isinstance(section, dict) else None, path)
    if path and not (settings.get(top) and isinstance(settings[top], list)):
        fix = "Name them first, as in --set rewards=correctness,format."
        raise InputError("These settings list no rewards to change.", fix, key)
    return changed(settings.get(top), path)


def _shorten(settings: Settings) -> Settings:
    """Lengths and batch sizes stay, so that the smoke test needs the real run's memory."""
    config, problems = validate(settings)
    at_fault = {problem.key for problem in problems}
    for section, name, most in _SMOKE_TEST:
        if not at_fault & {section, f"{section}.{name}"}:  # or the smoke test would hide it
            value = getattr(getattr(config, section), name)
            settings = merge(
                settings, {section: {name: most if value is None else min(value, most)}}
            )
    return settings
