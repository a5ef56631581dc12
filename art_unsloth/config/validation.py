"""From settings as written to a Config, with every problem found in one pass."""

import copy
import difflib
import math
from collections.abc import Iterator
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from art_unsloth.config.files import Settings
from art_unsloth.config.schema import (
    FORMAT_VERSION,
    SECTIONS,
    Config,
    GrpoSettings,
    RewardSettings,
    Section,
)
from art_unsloth.errors import InputError, Problem, excerpt, suggest

# Keys from older tutorials, which no spelling match would lead to their successors.
_SUCCESSORS = {
    "grpo.max_prompt_length": "model.max_seq_length",
    "grpo.warmup_ratio": "grpo.warmup_steps",
    "grpo.num_train_epochs": "grpo.max_steps",
    "grpo.batch_size": "grpo.per_device_train_batch_size",
    "grpo.lr": "grpo.learning_rate",
    "lora.rank": "lora.r",
}
_BATCH_KEYS = {
    "grpo",
    "grpo.num_generations",
    "grpo.per_device_train_batch_size",
    "grpo.gradient_accumulation_steps",
}


def validate(settings: Settings) -> tuple[Config, list[Problem]]:
    """Bad values fall back to their defaults, so that the rest can still be checked."""
    version = settings.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(
            f"These settings have format {version}, and this release reads up to {FORMAT_VERSION}.",
            "Upgrade art-unsloth.",
            "format_version",
        )
    settings = copy.deepcopy(settings)
    found: dict[str | None, Problem] = {}
    while True:
        try:
            config = Config.model_validate(settings)
            break
        except ValidationError as error:
            details = error.errors()
            if not found:  # later rounds only see what the removals left behind
                for detail in details:
                    problem = _explain(detail)
                    found.setdefault(problem.key, problem)
            _remove(settings, details[0]["loc"])
    if not _BATCH_KEYS & found.keys():
        return config, [*found.values(), *_conflicts(config.grpo)]
    return config, list(found.values())


def _remove(settings: Settings, location: tuple[Any, ...]) -> None:
    """Drop a bad setting; in the rewards, the whole entry."""
    holder: Any = settings.get(location[0])
    if len(location) > 1 and isinstance(holder, dict | list):
        del holder[location[1]]
    else:
        del settings[location[0]]


def _explain(detail: ErrorDetails) -> Problem:
    section, path = _locate(detail["loc"])
    key, name = ".".join(path), path[-1]
    if detail["type"] in ("extra_forbidden", "invalid_key"):
        return Problem("There is no such setting.", _nearest(key, section), key)
    if detail["type"] == "missing":
        return Problem("This is missing.", str(section.model_fields[name].description), key)
    if detail["type"] == "model_type":
        inner = SECTIONS.get(name, RewardSettings)
        fix = f"Give it keys: {', '.join(inner.model_fields)}."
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
    if path[0] in SECTIONS and len(path) > 1:
        return SECTIONS[path[0]], path[:2]
    return Config, path[:1]


def _nearest(key: str, section: type[Section]) -> str:
    prefix, _, name = key.rpartition(".")
    if section is RewardSettings:
        return f"{suggest(name, section.model_fields)} A reward's own options go under `options`."
    own = [f"{prefix}.{field}".lstrip(".") for field in section.model_fields]
    elsewhere = [f"{other}.{name}" for other, kind in SECTIONS.items() if name in kind.model_fields]
    alike = difflib.get_close_matches(name, section.model_fields, n=1)
    nearest = [f"{prefix}.{field}".lstrip(".") for field in alike]
    if candidates := [*filter(None, [_SUCCESSORS.get(key)]), *elsewhere, *nearest]:
        return f"Did you mean {candidates[0]}?"
    return f"Choose from: {', '.join(own)}."


def _conflicts(grpo: GrpoSettings) -> Iterator[Problem]:
    # Unsloth would raise the batch size to fit, without a word.
    if grpo.rollouts_per_step % grpo.num_generations:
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
    if grpo.save_steps % grpo.num_iterations:
        yield Problem(
            "A checkpoint would fall between two steps that share their rollouts.",
            f"Make it a multiple of grpo.num_iterations, {grpo.num_iterations}.",
            "grpo.save_steps",
        )
