"""The Presets tab: a form and its YAML, in step."""

import uuid
from collections.abc import Callable
from functools import partial
from typing import Any

import gradio as gr

from art_unsloth.errors import ExplainedError, Problem
from art_unsloth.rewards.building import BUILT_IN
from art_unsloth.ui import text
from art_unsloth.ui.context import Context
from art_unsloth.ui.memory_bar import memory_bar
from art_unsloth.ui.preset_form import Form
from art_unsloth.ui.save_panel import SavePanel, review
from art_unsloth.workbench.draft import Draft
from art_unsloth.workbench.presets import list_presets
from art_unsloth.workbench.yaml_edits import number

Updates = dict[Any, Any]

FIRST_PRESET = "smol-demo"  # it runs on any machine
_PREVIEWED = 5
_PREVIEW_CHARACTERS = 400


def build(context: Context) -> None:
    _PresetsTab(context)


class _PresetsTab:
    def __init__(self, context: Context) -> None:
        self.context, self.form = context, Form()
        self.draft = gr.State()
        self.reward_rows = gr.State()  # a new value draws the rows again
        with gr.Row(elem_classes="toolbar") as toolbar:
            self.picker = gr.Dropdown(label="Preset", interactive=True, scale=4)
            self.reload = gr.Button("Discard changes", min_width=130)
            self.copy = gr.Button("Copy", min_width=130)
            self.check = gr.Button("Check", min_width=130)
            self.review = gr.Button("Review and save", variant="primary", min_width=130)
        self.tab: Any = toolbar.parent
        self.panel = SavePanel()
        with gr.Row():
            with gr.Column(scale=3):
                self.lay_out_form()
            with gr.Column(scale=2, elem_classes="beside-form"):
                self.status = gr.HTML(elem_id="preset-status")
                self.memory = gr.HTML(elem_id="preset-memory")
                self.vram = gr.Textbox(
                    label="Plan for a card of (GiB)", placeholder="this machine", max_lines=1
                )
                self.yaml = gr.Code(
                    language="yaml",
                    label="YAML",
                    interactive=True,
                    max_lines=22,
                    wrap_lines=True,
                    buttons=["copy"],
                )
                self.command = gr.HTML()
        self.connect()

    def lay_out_form(self) -> None:
        form = self.form
        with _section("Model", "The model to improve. Its own weights stay frozen."):
            form.add("model", "name adapter backend load_in_4bit")
        with _section("Data", "The tasks that it practises on."):
            form.add("data", "train eval prompt_column answer_column subset max_samples")
            form.add("data", "system_prompt")
            self.preview_button = gr.Button("Preview the tasks", size="md")
            self.preview = gr.HTML()
        with _section("Rewards", "What counts as a good reply. The total is the weighted sum."):
            gr.render([self.draft], [self.reward_rows.change], show_progress="hidden")(
                self.draw_rewards
            )
            form.add_problem_slot("rewards")
            self.add_reward = gr.Button("Add a reward", size="md")
        with _section(
            "GRPO", "It tries each task several times, and moves toward the better tries."
        ):
            form.add("grpo", "num_generations temperature learning_rate beta")
            form.add("grpo", "per_device_train_batch_size gradient_accumulation_steps")
            form.add("grpo", "max_completion_length")
            form.add("model", "max_seq_length")
            form.add("grpo", "max_steps save_steps")
        with _section("LoRA", "The small adapter that is trained in place of the whole model."):
            form.add("lora", "r lora_alpha lora_dropout")
            form.add("lora", "target_modules")
        with _section("Evaluation", "Held-out tasks show whether it really got better."):
            form.add("eval", "size every")
        with _section("Weights & Biases", "Optional. Metrics always go to the run folder too."):
            form.add("wandb", "mode project entity name tags")

    def connect(self) -> None:
        context, panel = self.context, self.panel
        self.on(context.page.load, self.open_first)
        self.on(self.tab.select, self.catch_up)
        self.on(self.picker.input, self.pick, self.picker)
        self.on(self.reload.click, lambda draft: self.open(draft.name))
        self.on(self.yaml.input, self.edit_yaml, self.yaml)
        for key, widget in self.form.widgets.items():
            self.on(widget.input, partial(self.edit_field, key), widget)
        self.on(
            self.add_reward.click, partial(self.reshape_rewards, lambda d: d.add_reward("length"))
        )
        self.on(self.review.click, lambda draft: panel.shown(draft, draft.name_to_save_as))
        self.on(self.copy.click, self.offer_copy)
        self.on(panel.confirm.click, self.save, panel.name)
        gr.on(
            [self.yaml.change, self.status.change, self.vram.input],
            memory_bar,
            [self.draft, self.vram],
            self.memory,
            show_progress="hidden",
            trigger_mode="always_last",
            concurrency_id="presets",
        )
        # These wait for a child process, so they stay out of the edits' queue.
        self.preview_button.click(_preview, self.draft, self.preview, concurrency_limit=None)
        self.check.click(
            lambda: text.notice("Checking the model, the tasks and the rewards…"), None, self.status
        ).then(
            self.run_check,
            self.draft,
            [self.status, *self.form.problem_slots.values()],
            show_progress="hidden",
            concurrency_limit=None,
        )

    def on(self, event: Callable[..., Any], handler: Callable[..., Updates], *inputs: Any) -> None:
        """Handlers take the draft first. One queue keeps them in the order of the edits."""

        def explained(draft: Draft | None, *values: Any) -> Updates:
            try:
                return handler(draft, *values) or {self.status: gr.skip()}
            except ExplainedError as error:
                return {self.status: text.problems(error.problems)}

        outputs = [
            *(self.draft, self.reward_rows, self.context.preset, self.picker, self.preview),
            *(self.status, self.yaml, self.command, *self.panel.outputs),
            *self.form.widgets.values(),
            *self.form.problem_slots.values(),
        ]
        event(
            explained,
            [self.draft, *inputs],
            outputs,
            show_progress="hidden",
            trigger_mode="always_last",
            concurrency_id="presets",
        )

    def after_edit(self, draft: Draft) -> Updates:
        """Every opening, edit and save ends here. `draft.config` is None for unreadable YAML."""
        return {
            self.status: _status(draft),
            self.command: _command(draft),
            self.panel.review: review(draft),
            **self.form.place(draft.problems),
        }

    def open(self, name: str) -> Updates:
        draft = Draft(self.context.presets, name)
        return {
            self.draft: draft,
            self.preview: "",
            self.yaml: draft.mask.hide(draft.text),
            self.reward_rows: uuid.uuid4(),
            **self.form.values(draft),
            **self.named(draft),
        }

    def named(self, draft: Draft) -> Updates:
        picker = gr.update(choices=list_presets(self.context.presets), value=draft.name)
        updates = {self.context.preset: draft.name, self.picker: picker}
        return {**updates, **self.panel.hidden(), **self.after_edit(draft)}

    def open_first(self, _: None) -> Updates:
        return self.open(FIRST_PRESET)

    def pick(self, draft: Draft, name: str) -> Updates:
        if name == draft.name:
            return {}
        if draft.is_edited:
            cause = f"{draft.name} has unsaved changes."
            problem = Problem(cause, "Save or discard them before you open another preset.")
            return {self.picker: draft.name, self.status: text.problems([problem], "warn")}
        return self.open(name)

    def catch_up(self, draft: Draft | None) -> Updates:
        """The lab or an editor may have saved a preset meanwhile."""
        if draft and draft.is_stale and not draft.is_edited:
            return self.open(draft.name if draft.path.exists() else FIRST_PRESET)
        return {self.picker: gr.update(choices=list_presets(self.context.presets))}

    def edit_yaml(self, draft: Draft, typed: str) -> Updates:
        revealed = draft.mask.reveal(typed).rstrip("\n") + "\n"  # gr.Code drops the last one
        if revealed == draft.text:
            return {}
        draft.set_text(revealed)
        rows = {self.reward_rows: uuid.uuid4()} if draft.config else {}
        return {**rows, **self.form.values(draft), **self.after_edit(draft)}

    def edit_field(self, key: str, draft: Draft, typed: Any) -> Updates:
        typed = draft.mask.reveal(typed) if isinstance(typed, str) else typed
        value = self.form.fields[key].parsed(typed)
        if draft.config and value == draft.value(key):
            return {}
        draft.set_value(key, value)
        rows = {self.reward_rows: uuid.uuid4()} if key == "data.train" else {}  # a task has its own
        return {**rows, **self.after_form_edit(draft)}

    def after_form_edit(self, draft: Draft) -> Updates:
        return {self.yaml: draft.mask.hide(draft.text), **self.after_edit(draft)}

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
        return {self.reward_rows: uuid.uuid4(), **self.after_form_edit(draft)}

    def offer_copy(self, draft: Draft) -> Updates:
        name = draft.name_to_save_as if draft.is_shipped else f"{draft.name}-copy"
        return self.panel.shown(draft, name)

    def save(self, draft: Draft, name: str) -> Updates:
        try:
            draft.save(name.strip())
        except ExplainedError as error:
            return self.panel.refused(draft, error)
        saved = text.notice(f"Saved {draft.name}. Next, try its rewards in the Reward lab.", "good")
        return {**self.named(draft), self.status: saved}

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
        return {self.status: status, **self.form.place(problems)}


def _section(title: str, explanation: str) -> gr.Column:
    with gr.Column(elem_classes="card") as card:
        gr.HTML(text.heading(title, explanation))
    return card


def _status(draft: Draft) -> text.Html:
    if draft.problems:
        return text.problems(draft.problems)
    if draft.is_edited:
        return text.notice("You have unsaved changes.", "warn")
    if draft.is_shipped:
        return text.notice("This is a shipped preset. Change what you like, and save it as a copy.")
    return text.notice("All changes are saved.")


def _command(draft: Draft) -> text.Html:
    caption = "The same run from a terminal" + (", without the unsaved changes" * draft.is_edited)
    return text.join(text.tag("div", caption, classes="muted"), text.block(draft.command()))


def _preview(draft: Draft) -> text.Html:
    try:
        tasks, total = draft.first_tasks(_PREVIEWED)
    except ExplainedError as error:
        return text.problems(error.problems)
    rows = [
        (
            text.shortened(
                "\n".join(message["content"] for message in task["prompt"]), _PREVIEW_CHARACTERS
            ),
            "none"
            if task["answer"] is None
            else text.shortened(task["answer"], _PREVIEW_CHARACTERS),
        )
        for task in tasks
    ]
    caption = text.tag("div", f"The first {len(tasks)} of {total:,} tasks", classes="muted")
    return text.join(caption, text.table(["Prompt", "Answer"], rows))
