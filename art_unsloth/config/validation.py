"""Turns written settings into a Config, and reports all their problems at once."""

import difflib
import math
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from art_unsloth.config.schema import SECTIONS, UNUSABLE, Config, GrpoSettings, RewardSettings
from art_unsloth.config.section import Section
from art_unsloth.config.training_schema import TeacherSettings
from art_unsloth.config.trl_settings import UNSUPPORTED
from art_unsloth.errors import Problem, excerpt, suggest

# Keys from older tutorials. A match by spelling would not find the settings that replace them.
_RENAMED = {
    "grpo.batch_size": "grpo.per_device_train_batch_size",
    "grpo.lr": "grpo.learning_rate",
    "lora.rank": "lora.r",
    "model.model_name": "model.name",
}
_KEYS = [
    "extends",
    *Config.model_fields,
    *(f"{section}.{name}" for section, kind in SECTIONS.items() for name in kind.model_fields),
]
_BATCH_KEYS = {
    "grpo.num_generations",
    "grpo.per_device_train_batch_size",
    "grpo.gradient_accumulation_steps",
}


def validate(settings: dict[str, Any]) -> tuple[Config, list[Problem]]:
    """Bad values fall back to their defaults, so that the rest can still be checked."""
    settings = dict(settings)
    found: dict[str | None, Problem] = {}
    while True:
        try:
            config = Config.model_validate(settings)
            break
        except ValidationError as error:
            details = error.errors()
            if not found:  # later rounds would report the effects of our own removals
                for detail in details:
                    problem = _explain(detail)
                    found.setdefault(problem.key, problem)
            _remove(settings, details[0]["loc"])
    grpo, invalid = config.grpo, set(found)
    return config, [*found.values(), *_conflicts(grpo, invalid), *_server_conflicts(grpo, invalid)]


def _remove(settings: dict[str, Any], location: tuple[Any, ...]) -> None:
    """Drop a bad setting. Its section or list is copied first, because it may be the caller's."""
    top, holder = location[0], settings[location[0]]
    if len(location) > 1 and isinstance(holder, dict):
        settings[top] = {k: v for k, v in holder.items() if k != location[1] and type(k) is str}
    elif len(location) > 1 and isinstance(holder, list | tuple):
        settings[top] = [UNUSABLE if i == location[1] else x for i, x in enumerate(holder)]
    else:
        del settings[top]


def _explain(detail: ErrorDetails) -> Problem:
    section, path = _locate(detail["loc"])
    key, name = ".".join(path), path[-1]
    if key == "data.train" and isinstance(detail["input"], list):
        fix = "Give each as a name, or as {source: NAME, weight: 2} with a weight above 0."
        return Problem(f"{excerpt(detail['input'])} is not a list of sources.", fix, key)
    if detail["type"] in ("extra_forbidden", "invalid_key"):
        if section is Config and "." in key:
            fix = "Nest it in its section, as in `lora: {r: 8}`. Dotted keys are for overrides."
            return Problem("A file cannot use a dotted name as a key.", fix, key)
        return Problem("There is no such setting.", _nearest(key, section), key)
    if detail["type"] == "missing":
        return Problem(
            "This required setting is missing.", str(section.model_fields[name].description), key
        )
    if detail["type"] == "model_type":
        if key == "sft.teacher":
            fix = "Write it as {model: NAME, base_url: http://localhost:11434/v1}."
            return Problem(f"{excerpt(detail['input'])} is not a teacher.", fix, key)
        if name not in SECTIONS:
            fix = "Give a built-in reward's name, file.py:function, or a mapping with `use`."
            return Problem(f"{excerpt(detail['input'])} is not a reward.", fix, key)
        fix = f"Give it keys: {', '.join(f'{name}.{k}' for k in SECTIONS[name].model_fields)}."
        return Problem(f"{excerpt(detail['input'])} is not a section.", fix, key)
    wanted = detail["msg"].removeprefix("Value error, ").removeprefix("Input ")
    field = section.model_fields[name]
    default = "" if field.is_required() or field.default is None else f" Default: {field.default}."
    return Problem(
        f"{excerpt(detail['input'])} cannot be used: {wanted[0].lower()}{wanted[1:]}.",
        f"Change it. {field.description or ''}{default}",
        key,
    )


def _locate(location: tuple[Any, ...]) -> tuple[type[Section], list[str]]:
    """The section that holds a setting and its path, without pydantic's tags for unions."""
    path = [str(part) for part in location]
    if path[0] == "rewards" and len(path) > 1:
        return RewardSettings, path[:3]
    if path[:2] == ["sft", "teacher"] and len(path) > 2:
        return TeacherSettings, path[:3]
    if path[0] in SECTIONS and len(path) > 1:
        return SECTIONS[path[0]], path[:2]
    return Config, path[:1]


def _nearest(key: str, section: type[Section]) -> str:
    prefix, _, name = key.rpartition(".")
    if section is RewardSettings:
        return f"{suggest(name, section.model_fields)} A reward's own options go under `options`."
    if section is TeacherSettings:
        return suggest(name, section.model_fields)
    if prefix == "grpo" and name in UNSUPPORTED:
        return UNSUPPORTED[name]
    if key in _RENAMED:
        return f"Did you mean {_RENAMED[key]}?"
    if key == "extends":
        return "Only a preset can extend another. Choose it with --preset or --config."
    own = [each for each in _KEYS if each.rpartition(".")[0] == prefix]
    # Prefer the exact name in any section, then a similar one in this section, then one elsewhere.
    for keys, cutoff in ((own, 1.0), (_KEYS, 1.0), (own, 0.8), (_KEYS, 0.8), (own, 0.6)):
        by_name = {each.rpartition(".")[2]: each for each in reversed(keys)}
        if alike := difflib.get_close_matches(name.lower(), by_name, n=1, cutoff=cutoff):
            return f"Did you mean {by_name[alike[0]]}?"
    return f"Choose from: {', '.join(own)}."


def _conflicts(grpo: GrpoSettings, invalid: set[str | None]) -> Iterator[Problem]:
    """An `invalid` setting has been reset to its default, so a conflict with it is not real."""
    # Unsloth would silently raise the batch size to make this fit.
    if grpo.rollouts_per_step % grpo.num_generations and not invalid & _BATCH_KEYS:
        batch = grpo.per_device_train_batch_size
        unit = grpo.num_generations // math.gcd(batch, grpo.num_generations)
        accumulation = math.ceil(grpo.gradient_accumulation_steps / unit) * unit
        yield Problem(
            f"A step has grpo.per_device_train_batch_size {batch} x accumulation "
            f"{grpo.gradient_accumulation_steps} = {grpo.rollouts_per_step} rollouts, which is "
            f"not a whole number of groups of grpo.num_generations {grpo.num_generations}.",
            f"Set grpo.gradient_accumulation_steps to {accumulation}.",
            "grpo.gradient_accumulation_steps",
        )
    if grpo.loss_type == "cispo" and (grpo.epsilon_high or 1) < 1:
        yield Problem(
            "For cispo this is the highest ratio itself, so below 1 it would clip every token.",
            "Set it to null, or to a ratio such as 5.",
            "grpo.epsilon_high",
        )
    if grpo.save_steps % grpo.num_iterations and "grpo.save_steps" not in invalid:
        yield Problem(
            "A checkpoint would fall between two steps that share their rollouts.",
            f"Make it a multiple of grpo.num_iterations, {grpo.num_iterations}.",
            "grpo.save_steps",
        )


def _server_conflicts(grpo: GrpoSettings, invalid: set[str | None]) -> Iterator[Problem]:
    url, key = grpo.vllm_server_base_url, "grpo.vllm_server_base_url"
    if url is not None and not _is_plain_address(url):  # never quote it: it may hold a key
        fix = "Write it as http://sampler:8000, and export a key as VLLM_API_KEY."
        yield Problem("This is not an http or https address without a login or query.", fix, key)
    if url and not grpo.uses_server and "grpo.vllm_mode" not in invalid:
        cause = "A server is named, but grpo.vllm_mode is colocate, so it would go unused."
        yield Problem(cause, "Set grpo.vllm_mode to server, or this to null.", key)
    if (theirs := grpo.vllm_server_adapter_dir) and grpo.uses_server:
        key = "grpo.vllm_server_adapter_dir"
        if not theirs.startswith("/"):
            fix = "Give the folder's absolute path on the server."
            yield Problem("vLLM would mistake a relative path for a Hub id.", fix, key)
        if not (url and grpo.vllm_adapter_dir):
            cause = "This needs both grpo.vllm_adapter_dir and grpo.vllm_server_base_url."
            yield Problem(cause, "Set both of those, or this to null.", key)


def _is_plain_address(text: str) -> bool:
    try:
        url = urlsplit(text)
        is_address = url.scheme in ("http", "https") and bool(url.hostname) and url.port != 0
    except ValueError:
        return False
    return is_address and text.isprintable() and not set(text) & set("@?# ")
