"""The form in the Presets tab. Its labels, help and bounds all come from the settings' schema."""

from contextlib import suppress
from typing import Any

import gradio as gr

from art_unsloth.config.loading import parse_assignment
from art_unsloth.config.schema import SECTIONS
from art_unsloth.dashboard import html
from art_unsloth.dashboard.presets import Draft
from art_unsloth.dashboard.tabs import Updates
from art_unsloth.dashboard.yaml_edits import number
from art_unsloth.errors import InputError, Problem

_BOUNDS = {
    **dict.fromkeys(("minimum", "ge"), "at least"),  # pydantic writes either name
    **dict.fromkeys(("exclusiveMinimum", "gt"), "above"),
    **dict.fromkeys(("maximum", "le"), "at most"),
    **dict.fromkeys(("exclusiveMaximum", "lt"), "below"),
}


class FormField:
    def __init__(self, key: str) -> None:
        section, name = key.split(".")
        declared = SECTIONS[section].model_fields[name]
        schema = SECTIONS[section].model_json_schema()["properties"][name]
        options = schema.get("anyOf", [schema])
        shape = {"type": "string", **schema, **options[0]}  # "text or a list" is typed as text
        if shape["type"] == "boolean" and (word := options[-1].get("const")):  # such as auto
            shape["enum"] = [word, "true", "false"]
        self.key, self.label, self.choices = key, declared.title or key, shape.get("enum", [])
        self.kind = "choice" if self.choices else shape["type"]
        self.is_optional = {"type": "null"} in options
        bounds = ", ".join(f"{words} {shape[b]:g}" for b, words in _BOUNDS.items() if b in shape)
        hint = "separate them with commas" if self.kind == "array" else bounds
        self.help = f"{declared.description} {hint.capitalize()}." if hint else declared.description

    def widget(self) -> Any:
        shared: dict[str, Any] = {"label": self.label, "info": self.help, "interactive": True}
        if self.kind == "boolean":
            return gr.Checkbox(**shared)
        if self.choices:  # the YAML may hold any value, and the form shows it with its problem
            return gr.Dropdown(self.choices, allow_custom_value=True, **shared)
        # Numbers get a text box too, as gr.Number refuses a bad one with a toast and rewrites 2e-4.
        lines = 8 if self.key == "data.system_prompt" else 1
        return gr.Textbox(max_lines=lines, placeholder="unset" * self.is_optional, **shared)

    def shown(self, value: Any, mask: html.KeyMask) -> str | bool:
        if self.kind == "boolean":
            return value is True
        if isinstance(value, list) and self.kind != "string":
            value = ", ".join(map(str, value))
        if isinstance(value, bool | list):
            value = html.as_text(value)
        return "" if value is None else mask.hide(str(value))

    def parsed(self, typed: str | bool | None) -> Any:
        if not isinstance(typed, str):
            return typed
        if self.kind == "array":
            return [item.strip() for item in typed.split(",") if item.strip()]
        if not typed.strip():
            return None
        if self.key in ("data.train", "data.answer_column") and typed.startswith("["):
            with suppress(InputError):  # the list is still being typed
                return parse_assignment(f"{self.key}={typed}")[1]
        if self.choices and typed in ("true", "false"):
            return typed == "true"
        return number(typed.strip()) if self.kind in ("integer", "number") else typed.strip()


class SettingsForm:
    def __init__(self) -> None:
        self.fields: dict[Any, FormField] = {}  # by widget
        self.problem_slots: dict[str, gr.HTML] = {}  # each also takes the keys below its own

    def add(self, section: str, names: str) -> None:
        """Lays the fields out two to a row."""
        keys = [f"{section}.{name}" for name in names.split()]
        for start in range(0, len(keys), 2):
            with gr.Row():
                for key in keys[start : start + 2]:
                    field, elem_id = FormField(key), key.replace(".", "-")
                    with gr.Column(min_width=220, elem_classes="field", elem_id=elem_id):
                        self.fields[field.widget()] = field
                        self.problem_slots[key] = gr.HTML()

    def values(self, draft: Draft) -> Updates:
        fields = self.fields.items() if draft.config else ()
        return {widget: each.shown(draft.value(each.key), draft.mask) for widget, each in fields}

    def place(self, problems: list[Problem]) -> Updates:
        return {
            slot: html.problems(p for p in problems if f"{p.key}.".startswith(f"{key}."))
            for key, slot in self.problem_slots.items()
        }
