"""The Presets tab: a form and its YAML, in step."""

import uuid
from collections.abc import Callable
from functools import partial
from typing import Any

import gradio as gr

from art_unsloth.dashboard.services.draft import Draft
from art_unsloth.dashboard.services.presets import list_presets
from art_unsloth.dashboard.services.yaml_edits import number
from art_unsloth.dashboard.ui import preset_views, text
from art_unsloth.dashboard.ui.context import FIRST_PRESET, Context
from art_unsloth.dashboard.ui.memory_bar import memory_bar
from art_unsloth.dashboard.ui.preset_widgets import PresetWidgets
from art_unsloth.dashboard.ui.save_panel import review
from art_unsloth.errors import ExplainedError, Problem
from art_unsloth.rewards.building import BUILT_IN

Updates = dict[Any, Any]


def build(context: Context) -> None:
    _PresetsTab(context)


class _PresetsTab:
    def __init__(self, context: Context) -> None:
        self.context, self.widgets = context, PresetWidgets(self.draw_rewards)
        self.connect()

    def connect(self) -> None:
        context, widgets, panel = self.context, self.widgets, self.widgets.panel
        self.on(context.page.load, self.open_first)
        self.on(widgets.tab.select, self.catch_up)
        self.on(widgets.picker.input, self.pick, widgets.picker)
        self.on(widgets.reload.click, lambda draft: self.open(draft.name))
        self.on(widgets.yaml.input, self.edit_yaml, widgets.yaml)
        for key, widget in widgets.form.inputs.items():
            self.on(widget.input, partial(self.edit_field, key), widget)
        self.on(
            widgets.add_reward.click,
            partial(self.reshape_rewards, lambda d: d.add_reward("length")),
        )
        self.on(widgets.review.click, lambda draft: panel.shown(draft, draft.name_to_save_as))
        self.on(widgets.copy.click, self.offer_copy)
        self.on(panel.confirm.click, self.save, panel.name)
        gr.on(
            [widgets.yaml.change, widgets.status.change, widgets.vram.input],
            memory_bar,
            [widgets.draft, widgets.vram],
            widgets.memory,
            show_progress="hidden",
            trigger_mode="always_last",
            concurrency_id="presets",
        )
        # These wait for a child process, so they stay out of the edits' queue.
        widgets.preview_button.click(
            preset_views.preview, widgets.draft, widgets.preview, concurrency_limit=None
        )
        widgets.check.click(
            lambda: text.notice("Checking the model, the tasks and the rewards…"),
            None,
            widgets.status,
        ).then(
            self.run_check,
            widgets.draft,
            [widgets.status, *widgets.form.problem_slots.values()],
            show_progress="hidden",
            concurrency_limit=None,
        )

    def on(self, event: Callable[..., Any], handler: Callable[..., Updates], *inputs: Any) -> None:
        """Handlers take the draft first. One queue keeps them in the order of the edits."""

        def explained(draft: Draft | None, *values: Any) -> Updates:
            try:
                return handler(draft, *values) or {self.widgets.status: gr.skip()}
            except ExplainedError as error:
                return {self.widgets.status: text.problems(error.problems)}

        event(
            explained,
            [self.widgets.draft, *inputs],
            [self.context.preset, *self.widgets.outputs],
            show_progress="hidden",
            trigger_mode="always_last",
            concurrency_id="presets",
        )

    def after_edit(self, draft: Draft) -> Updates:
        """Every opening, edit and save ends here. `draft.config` is None for unreadable YAML."""
        return {
            self.widgets.status: preset_views.status(draft),
            self.widgets.command: preset_views.command(draft),
            self.widgets.panel.review: review(draft),
            **self.widgets.form.place(draft.problems),
        }

    def open(self, name: str) -> Updates:
        draft = Draft(self.context.presets, name)
        return {
            self.widgets.draft: draft,
            self.widgets.preview: "",
            self.widgets.yaml: draft.mask.hide(draft.text),
            self.widgets.reward_rows: uuid.uuid4(),
            **self.widgets.form.values(draft),
            **self.named(draft),
        }

    def named(self, draft: Draft) -> Updates:
        picker = gr.update(choices=list_presets(self.context.presets), value=draft.name)
        updates = {self.context.preset: draft.name, self.widgets.picker: picker}
        return {**updates, **self.widgets.panel.hidden(), **self.after_edit(draft)}

    def open_first(self, _: None) -> Updates:
        return self.open(FIRST_PRESET)

    def pick(self, draft: Draft, name: str) -> Updates:
        if name == draft.name:
            return {}
        if draft.is_edited:
            cause = f"{draft.name} has unsaved changes."
            problem = Problem(cause, "Save or discard them before you open another preset.")
            return {
                self.widgets.picker: draft.name,
                self.widgets.status: text.problems([problem], "warn"),
            }
        return self.open(name)

    def catch_up(self, draft: Draft | None) -> Updates:
        """The lab or an editor may have saved a preset meanwhile."""
        if draft and draft.is_stale and not draft.is_edited:
            return self.open(draft.name if draft.path.exists() else FIRST_PRESET)
        return {self.widgets.picker: gr.update(choices=list_presets(self.context.presets))}

    def edit_yaml(self, draft: Draft, typed: str) -> Updates:
        revealed = draft.mask.reveal(typed).rstrip("\n") + "\n"  # gr.Code drops the last one
        if revealed == draft.text:
            return {}
        draft.set_text(revealed)
        rows = {self.widgets.reward_rows: uuid.uuid4()} if draft.config else {}
        return {**rows, **self.widgets.form.values(draft), **self.after_edit(draft)}

    def edit_field(self, key: str, draft: Draft, typed: Any) -> Updates:
        typed = draft.mask.reveal(typed) if isinstance(typed, str) else typed
        value = self.widgets.form.fields[key].parsed(typed)
        if draft.config and value == draft.value(key):
            return {}
        draft.set_value(key, value)
        rows = (
            {self.widgets.reward_rows: uuid.uuid4()} if key == "data.train" else {}
        )  # a task has its own
        return {**rows, **self.after_form_edit(draft)}

    def after_form_edit(self, draft: Draft) -> Updates:
        return {self.widgets.yaml: draft.mask.hide(draft.text), **self.after_edit(draft)}

    def draw_rewards(self, draft: Draft | None) -> None:
        entries = draft.rewards() if draft and draft.config else []
        for index, entry in enumerate(entries):
            assert draft
            shown = {k: draft.mask.hide(str(v)) for k, v in entry.items() if v is not None}
            with gr.Row(elem_classes="toolbar"):
                use = gr.Dropdown(
                    list(BUILT_IN),
                    value=shown.get("use"),
                    label=f"Reward {index + 1}",
                    info=None if index else "A built-in reward, or your own as file.py:function.",
                    allow_custom_value=True,
                    interactive=True,
                    scale=4,
                )
                weight = gr.Textbox(
                    shown.get("weight", ""),
                    label=f"Weight {index + 1}",
                    info=None if index else "0 only logs it.",
                    placeholder="1",
                    max_lines=1,
                    interactive=True,
                    min_width=110,
                )
                remove = gr.Button("Remove", size="md", min_width=90, interactive=len(entries) > 1)
            for event in (use.input, use.blur):  # a typed name is only taken on leaving the box
                self.on(event, partial(self.edit_reward, index, "use"), use)
            self.on(weight.input, partial(self.edit_reward, index, "weight"), weight)
            removal = partial(Draft.remove_reward, index=index)
            self.on(remove.click, partial(self.reshape_rewards, removal))

    def edit_reward(self, index: int, key: str, draft: Draft, typed: str | None) -> Updates:
        typed = draft.mask.reveal(typed or "").strip()
        value = (number(typed) if key == "weight" else typed) if typed else None
        if draft.config and draft.rewards()[index].get(key) == value:
            return {}
        draft.set_reward(index, key, value)
        return self.after_form_edit(draft)

    def reshape_rewards(self, change: Callable[[Draft], None], draft: Draft) -> Updates:
        change(draft)
        return {self.widgets.reward_rows: uuid.uuid4(), **self.after_form_edit(draft)}

    def offer_copy(self, draft: Draft) -> Updates:
        name = draft.name_to_save_as if draft.is_shipped else f"{draft.name}-copy"
        return self.widgets.panel.shown(draft, name)

    def save(self, draft: Draft, name: str) -> Updates:
        try:
            draft.save(name.strip())
        except ExplainedError as error:
            return self.widgets.panel.refused(draft, error)
        saved = text.notice(f"Saved {draft.name}. Next, try its rewards in the Reward lab.", "good")
        return {**self.named(draft), self.widgets.status: saved}

    def run_check(self, draft: Draft) -> Updates:
        try:
            report = draft.check()
            problems, notes = [Problem(**each) for each in report["problems"]], report["notes"]
            if plan := report.get("memory"):
                notes.insert(0, f"With the tasks measured, on this machine {plan['headline']}.")
        except ExplainedError as error:
            problems, notes = error.problems, []
        verdict = text.problems(problems) or text.notice("The check found no problems.", "good")
        status = text.join(verdict, *map(text.notice, notes))
        return {self.widgets.status: status, **self.widgets.form.place(problems)}
