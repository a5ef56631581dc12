"""One setting as a box. Its kind, help and bounds all come from the settings' schema."""

import functools
import shlex
import tomllib
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from art_unsloth.config.schema import SECTIONS
from art_unsloth.config.training_schema import TeacherSettings
from art_unsloth.config.yaml_text import parse_yaml
from art_unsloth.dashboard import controls, html
from art_unsloth.dashboard.yaml_edits import number
from art_unsloth.errors import InputError
from art_unsloth.rewards.building import options_of

TEACHER = "sft.teacher"
_LABELS = tomllib.loads(Path(__file__).with_name("labels.toml").read_text("utf-8"))
_LONG_TEXTS = ("system_prompt", "criteria")
_BOUNDS = {
    **dict.fromkeys(("minimum", "ge"), "at least"),  # pydantic writes either name
    **dict.fromkeys(("exclusiveMinimum", "gt"), "above"),
    **dict.fromkeys(("maximum", "le"), "at most"),
    **dict.fromkeys(("exclusiveMaximum", "lt"), "below"),
}


class FormField:
    def __init__(self, key: str, label: str, schema: dict[str, Any], help: str = "") -> None:
        options = [x for each in schema.get("anyOf", [schema]) for x in each.get("anyOf", [each])]
        shape = {"type": "string", **schema, **options[0]}  # "text or a list" is typed as text
        self.key, self.label, self.kind = key, label, shape["type"]
        self.is_optional = {"type": "null"} in options
        self.may_be_list = any(each.get("type") == "array" for each in options)
        self.choices = shape.get("enum", [])
        if self.kind == "boolean" and len(options) > 1:
            self.choices = [
                *(each["const"] for each in options if "const" in each),
                "true",
                "false",
            ]
        bounds = ", ".join(f"{words} {shape[b]:g}" for b, words in _BOUNDS.items() if b in shape)
        hints = {"array": "Separate them with commas", "object": "Write it as {name: value}"}
        hint = "" if key == "env.command" else hints.get(self.kind, bounds.capitalize())
        self.help = f"{help} {hint}." if hint else help

    def control(self, name: str, value: Any, mask: html.KeyMask, *below: object) -> html.Html:
        shown = mask.hide(self._shown(value))
        shared: dict[str, Any] = {"key": self.key, "help": html.join(self.help, *below)}
        if self.choices:
            choices = {"": "unset"} if self.is_optional else {}
            choices |= {each: each for each in self.choices}
            return controls.select(name, self.label, choices, shown, **shared)
        if self.kind == "boolean":
            return controls.checkbox(name, self.label, value is True, **shared)
        lines = 3 if self.key.endswith(_LONG_TEXTS) else 1
        hint = "unset" if self.is_optional else None
        return controls.box(name, self.label, shown, lines=lines, placeholder=hint, **shared)

    def parsed(self, typed: str) -> Any:
        """Text that cannot be read is passed on, for validation to refuse."""
        if not (typed := typed.strip()):
            return None if self.is_optional else {"array": [], "object": {}}.get(self.kind)
        if self.kind == "object" or (self.may_be_list and typed.startswith("[")):
            with suppress(InputError):
                return parse_yaml(typed, self.key)
            return typed
        if self.key == "env.command":
            with suppress(ValueError):
                return shlex.split(typed)
            return typed
        if self.kind == "array":
            return [item.strip() for item in typed.split(",") if item.strip()]
        if self.kind == "boolean":
            return {"true": True, "false": False}.get(typed, typed)
        return number(typed) if self.kind in ("integer", "number") else typed

    def _shown(self, value: Any) -> str:
        if isinstance(value, list) and all(isinstance(item, str) for item in value):
            if self.key == "env.command":
                return shlex.join(value)
            if self.kind == "array" and not any(set(item) & set(",[") for item in value):
                return ", ".join(value)
        return "" if value is None or value == {} else html.as_text(value)


@functools.cache
def setting_fields() -> dict[str, FormField]:
    """Every setting of every section, by its dotted key."""
    fields = {}
    for section, kind in (SECTIONS | {TEACHER: TeacherSettings}).items():
        for name, schema in kind.model_json_schema()["properties"].items():
            if (key := f"{section}.{name}") != TEACHER:
                help = kind.model_fields[name].description or ""
                help = help.replace("judge", "teacher") if section == TEACHER else help
                fields[key] = FormField(key, _LABELS[section][name], schema, help)
    return fields


@functools.cache
def option_fields(use: str) -> dict[str, FormField]:
    """The options of a built-in reward."""
    return {
        name: FormField(name, _LABELS["options"][name], TypeAdapter(x.annotation).json_schema())
        for name, x in options_of(use).items()
    }
