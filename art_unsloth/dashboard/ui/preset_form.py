"""The widgets of the preset form, and what they show of a draft."""

from typing import Any

import gradio as gr

from art_unsloth.dashboard.services.draft import Draft
from art_unsloth.dashboard.services.fields import Field, field
from art_unsloth.dashboard.ui import text
from art_unsloth.errors import Problem

_FIELDS_A_ROW = 2


class Form:
    def __init__(self) -> None:
        self.inputs: dict[str, Any] = {}
        self.problem_slots: dict[str, gr.HTML] = {}
        self.fields: dict[str, Field] = {}

    def add(self, section: str, names: str) -> None:
        keys = [f"{section}.{name}" for name in names.split()]
        for start in range(0, len(keys), _FIELDS_A_ROW):
            with gr.Row():
                for key in keys[start : start + _FIELDS_A_ROW]:
                    with gr.Column(
                        min_width=220, elem_classes="field", elem_id=key.replace(".", "-")
                    ):
                        self.fields[key] = field(key)
                        self.inputs[key] = _widget(self.fields[key])
                        self.add_problem_slot(key)

    def add_problem_slot(self, key: str) -> None:
        """It also takes the problems of the keys below `key`."""
        self.problem_slots[key] = gr.HTML()

    def values(self, draft: Draft) -> dict[Any, Any]:
        if not draft.config:
            return {}
        shown = {key: each.shown(draft.value(key)) for key, each in self.fields.items()}
        return {
            self.inputs[key]: draft.mask.hide(value) if isinstance(value, str) else value
            for key, value in shown.items()
        }

    def place(self, problems: list[Problem]) -> dict[Any, Any]:
        def of(key: str) -> text.Html:
            return text.problems(p for p in problems if f"{p.key}.".startswith(f"{key}."))

        return {slot: of(key) for key, slot in self.problem_slots.items()}


def _widget(each: Field) -> gr.components.Component:
    shared: dict[str, Any] = {"label": each.label, "info": each.help, "interactive": True}
    if each.kind == "switch":
        return gr.Checkbox(**shared)
    if each.kind == "choice":  # the YAML may hold any value, and the form shows it with its problem
        return gr.Dropdown(each.choices, allow_custom_value=True, **shared)
    # Numbers too: gr.Number would refuse a bad one with a toast, and rewrites 2e-4.
    is_prose = each.key == "data.system_prompt"
    placeholder = "unset" if each.is_optional else ""
    return gr.Textbox(max_lines=8 if is_prose else 1, placeholder=placeholder, **shared)
