"""The settings as a form sees them. Labels, help and bounds all come from the schema."""

import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from art_unsloth.config.loading import parse_assignment
from art_unsloth.config.schema import SECTIONS
from art_unsloth.dashboard.services.yaml_edits import number
from art_unsloth.errors import InputError

Kind = Literal["text", "number", "list", "switch", "choice"]

_KINDS: dict[str, Kind] = {
    "integer": "number",
    "number": "number",
    "array": "list",
    "boolean": "switch",
}
_BOUNDS = {
    **dict.fromkeys(("minimum", "ge"), "at least"),  # pydantic writes either
    **dict.fromkeys(("exclusiveMinimum", "gt"), "above"),
    **dict.fromkeys(("maximum", "le"), "at most"),
    **dict.fromkeys(("exclusiveMaximum", "lt"), "below"),
}


@dataclass(frozen=True)
class Field:
    key: str
    label: str
    help: str
    kind: Kind
    choices: list[str]
    is_optional: bool

    def shown(self, value: Any) -> str | bool:
        if self.kind == "switch":
            return value is True
        if isinstance(value, bool):
            return str(value).lower()
        if isinstance(value, list):
            is_text = self.kind == "text"  # a field that may also take a list shows it as JSON
            return (
                json.dumps(value, ensure_ascii=False, default=str)
                if is_text
                else ", ".join(map(str, value))
            )
        return "" if value is None else str(value)

    def parsed(self, typed: str | bool | None) -> Any:
        if not isinstance(typed, str):
            return typed
        if self.kind == "list":
            return [item.strip() for item in typed.split(",") if item.strip()]
        if not typed.strip():
            return None
        if self.key in ("data.train", "data.answer_column") and typed.startswith("["):
            with suppress(InputError):  # it is still being typed
                return parse_assignment(f"{self.key}={typed}")[1]
        if self.kind == "choice" and typed in ("true", "false"):
            return typed == "true"
        return number(typed.strip()) if self.kind == "number" else typed.strip()


def field(key: str) -> Field:
    section, name = key.split(".")
    schema = SECTIONS[section].model_json_schema()["properties"][name]
    options = schema.get("anyOf", [schema])
    shape = {"type": "string", **schema, **options[0]}  # text or a list is typed as text
    if shape["type"] == "boolean" and (word := options[-1].get("const")):  # such as auto
        shape["enum"] = [word, "true", "false"]
    declared = SECTIONS[section].model_fields[name]
    bounds = ", ".join(
        f"{words} {shape[bound]:g}" for bound, words in _BOUNDS.items() if bound in shape
    )
    kind: Kind = "choice" if "enum" in shape else _KINDS.get(shape["type"], "text")
    hint = "Separate them with commas." if kind == "list" else bounds and f"{bounds.capitalize()}."
    return Field(
        key,
        declared.title or key,
        f"{declared.description} {hint}".strip(),
        kind,
        shape.get("enum", []),
        {"type": "null"} in options,
    )
