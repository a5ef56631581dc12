"""Settings as they are written, before validation, and laying some over others."""

from collections.abc import Mapping
from typing import Any

from art_unsloth.config.schema import SECTIONS, Config
from art_unsloth.config.version import refuse_newer_format
from art_unsloth.errors import InputError, excerpt

Settings = dict[str, Any]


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
