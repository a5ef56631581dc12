"""The Presets tab: a form and its YAML, kept in step, with the memory plan beside them."""

import functools
import itertools
import re
import shlex
import sys
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import gradio as gr

from art_unsloth.api import kind_of
from art_unsloth.backends.choice import Choice
from art_unsloth.backends.hardware import GIB, nvidia_gpus
from art_unsloth.config import Config
from art_unsloth.dashboard import html, jobs
from art_unsloth.dashboard.presets import TASK_SECONDS, Draft, list_presets
from art_unsloth.dashboard.tabs import FIRST_PRESET, PageState, SavePanel, Updates, card, on
from art_unsloth.dashboard.tabs.settings_form import FormField, SettingsForm
from art_unsloth.dashboard.yaml_edits import number
from art_unsloth.envs.tasks import BUILT_IN_TASKS
from art_unsloth.errors import ExplainedError, InputError, Problem
from art_unsloth.model_files import is_at_hand, read_model_json
from art_unsloth.preflight.memory.estimates import plan_memory
from art_unsloth.preflight.memory.fit import plan_target
from art_unsloth.preflight.memory.plan import KNOWN_SHAPES, Load, Plan, Shape
from art_unsloth.rewards.building import BUILT_IN
from art_unsloth.testtime.run import as_training, prompt_room
from art_unsloth.training.job.context import estimated_prompt_tokens, evaluation_length

# One queue keeps the handlers in the order of the edits.
_IN_ORDER = {"trigger_mode": "always_last", "concurrency_id": "presets"}
_PLAN_TONES: dict[str, html.Tone] = {"fits": "good", "tight": "warn", "does not fit": "bad"}
_PLAN_COLOURS = ("#4c78a8", "#f58518", "#54a24b", "#b279a2", "#eeca3b", "#9d9d9d")


class PresetsTab:
    def __init__(self, page: PageState, tab: gr.Tab) -> None:
        self.page, self.form, self.draft = page, SettingsForm(), gr.State()
        self.reward_rows = gr.State()  # a new value draws the rows again
        with gr.Row(elem_classes="toolbar"):
            self.picker = gr.Dropdown(label="Preset", interactive=True, scale=4)
            discard = gr.Button("Discard changes", min_width=130)
            copy, check = gr.Button("Copy", min_width=130), gr.Button("Check", min_width=130)
            review = gr.Button("Review and save", variant="primary", min_width=130)
        self.panel = SavePanel()
        with gr.Row():
            with gr.Column(scale=3):
                self.lay_out_form()
            with gr.Column(scale=2, elem_classes="beside-form"):
                self.status = gr.HTML(elem_id="preset-status")
                memory = gr.HTML(elem_id="preset-memory")
                vram = gr.Textbox(
                    label="Plan for a GPU of (GiB)", placeholder="this machine", max_lines=1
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
        verdict = [self.status, *self.form.problem_slots.values()]
        self.outputs = [page.preset, self.draft, self.reward_rows, self.picker, self.preview]
        self.outputs += [self.yaml, self.command, *self.panel.outputs, *self.form.fields, *verdict]

        self.on(page.load, lambda _: self.open(FIRST_PRESET))
        self.on(tab.select, self.catch_up)
        self.on(self.picker.input, self.pick, self.picker)
        self.on(discard.click, lambda draft: self.open(draft.name))
        self.on(self.yaml.input, self.edit_yaml, self.yaml)
        for widget, field in self.form.fields.items():
            self.on(widget.input, partial(self.edit_field, field), widget)
        self.on(self.add_button.click, self.add_reward)
        self.on(review.click, lambda draft: self.panel.shown(draft, draft.name_to_save_as))
        self.on(copy.click, self.offer_copy)
        self.on(self.panel.confirm.click, self.save, self.panel.name)
        edits = [self.yaml.change, self.status.change, vram.input]
        on(edits, _memory_bar, [self.draft, vram], memory, **_IN_ORDER)
        # These two wait for a child process, so they stay out of the edits' queue.
        self.preview_button.click(_preview, self.draft, self.preview, concurrency_limit=None)
        waiting = html.notice("Checking the model, the tasks and the rewards…")
        announced = check.click(lambda: waiting, None, self.status)
        announced.then(
            self.check, self.draft, verdict, show_progress="hidden", concurrency_limit=None
        )

    def lay_out_form(self) -> None:
        form = self.form
        with card("Model", "The model to improve. Its own weights stay frozen."):
            form.add("model", "name adapter backend sampler load_in_4bit")
        with card("Data", "The tasks that it practises on."):
            form.add("data", "train eval prompt_column answer_column subset max_samples")
            form.add("data", "system_prompt")
            self.preview_button, self.preview = gr.Button("Preview the tasks", size="md"), gr.HTML()
        with card("Rewards", "What counts as a good reply. The total is the weighted sum."):
            render = gr.render([self.draft], [self.reward_rows.change], show_progress="hidden")
            render(self.draw_rewards)
            form.problem_slots["rewards"] = gr.HTML()
            self.add_button = gr.Button("Add a reward", size="md")
        with card("GRPO", "It tries each task several times, and moves toward the better tries."):
            form.add("grpo", "num_generations temperature learning_rate beta")
            form.add("grpo", "per_device_train_batch_size gradient_accumulation_steps")
            form.add("grpo", "max_completion_length")
            form.add("model", "max_seq_length")
            form.add("grpo", "max_steps save_steps")
        with card("LoRA", "The small adapter that is trained in place of the whole model."):
            form.add("lora", "r lora_alpha lora_dropout")
            form.add("lora", "target_modules")
        with card("Evaluation", "Held-out tasks show whether it really got better."):
            form.add("eval", "size every")
        with card("Weights & Biases", "Optional. Metrics always go to the run folder too."):
            form.add("wandb", "mode project entity name tags")

    def draw_rewards(self, draft: Draft | None) -> None:
        if not (draft and draft.config):
            return
        for index, entry in enumerate(entries := draft.rewards()):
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
            self.on(remove.click, partial(self.remove_reward, index))

    def on(self, trigger: Any, handler: Callable[..., Updates | None], *inputs: Any) -> None:
        """The handler takes the draft first. An error that it raises is shown as the status."""

        def explained(*values: Any) -> Updates:
            try:
                return handler(*values) or {self.status: gr.skip()}
            except ExplainedError as error:
                return {self.status: html.problems(error.problems)}

        on(trigger, explained, [self.draft, *inputs], self.outputs, **_IN_ORDER)

    def shown(self, draft: Draft, *, yaml: bool = True, rewards: bool = False) -> Updates:
        """The updates after any opening, edit or save. The part being typed in is left alone."""
        updates = {self.status: _status(draft), self.command: _command(draft)}
        updates |= self.panel.review(draft) | self.form.place(draft.problems)
        text = {self.yaml: draft.mask.hide(draft.text)} if yaml else {}
        return {**updates, **text, **({self.reward_rows: uuid.uuid4()} if rewards else {})}

    def named(self, draft: Draft) -> Updates:
        picker = gr.update(choices=list_presets(self.page.presets), value=draft.name)
        return {self.page.preset: draft.name, self.picker: picker, **self.panel.hidden()}

    def open(self, name: str) -> Updates:
        draft = Draft(self.page.presets, name)
        updates = self.named(draft) | self.form.values(draft) | self.shown(draft, rewards=True)
        return {self.draft: draft, self.preview: "", **updates}

    def pick(self, draft: Draft, name: str) -> Updates:
        if name == draft.name:
            return {}
        if draft.is_edited:
            fix = "Save or discard them before you open another preset."
            warning = html.problems([Problem(f"{draft.name} has unsaved changes.", fix)], "warn")
            return {self.picker: draft.name, self.status: warning}
        return self.open(name)

    def catch_up(self, draft: Draft | None) -> Updates:
        """The lab or an editor may have saved a preset while another tab was open."""
        if draft and draft.is_stale and not draft.is_edited:
            return self.open(draft.name if draft.path.exists() else FIRST_PRESET)
        return {self.picker: gr.update(choices=list_presets(self.page.presets))}

    def edit_yaml(self, draft: Draft, typed: str) -> Updates:
        revealed = draft.mask.reveal(typed).rstrip("\n") + "\n"  # gr.Code drops the last newline
        if revealed == draft.text:
            return {}
        draft.set_text(revealed)
        return self.form.values(draft) | self.shown(draft, yaml=False, rewards=bool(draft.config))

    def edit_field(self, field: FormField, draft: Draft, typed: Any) -> Updates:
        value = field.parsed(draft.mask.reveal(typed) if isinstance(typed, str) else typed)
        if draft.config and value == draft.value(field.key):
            return {}
        draft.set_value(field.key, value)
        return self.shown(draft, rewards=field.key == "data.train")  # a task has its own rewards

    def edit_reward(self, index: int, key: str, draft: Draft, typed: str | None) -> Updates:
        typed = draft.mask.reveal(typed or "").strip()
        value = (number(typed) if key == "weight" else typed) if typed else None
        if draft.config and draft.rewards()[index].get(key) == value:
            return {}
        draft.set_reward(index, key, value)
        return self.shown(draft)

    def add_reward(self, draft: Draft) -> Updates:
        draft.add_reward("length")
        return self.shown(draft, rewards=True)

    def remove_reward(self, index: int, draft: Draft) -> Updates:
        draft.remove_reward(index)
        return self.shown(draft, rewards=True)

    def offer_copy(self, draft: Draft) -> Updates:
        name = draft.name_to_save_as if draft.is_shipped else f"{draft.name}-copy"
        return self.panel.shown(draft, name)

    def save(self, draft: Draft, name: str) -> Updates:
        try:
            draft.save(name.strip())
        except ExplainedError as error:
            return self.panel.review(draft, error)
        saved = html.notice(f"Saved {draft.name}. Next, try its rewards in the Reward lab.", "good")
        return self.named(draft) | self.shown(draft, yaml=False) | {self.status: saved}

    def check(self, draft: Draft) -> Updates:
        try:
            report = jobs.call(jobs.check, TASK_SECONDS, draft.usable_settings())
            problems, notes = [Problem(**each) for each in report["problems"]], report["notes"]
            if plan := report.get("memory"):
                notes.insert(0, f"With the tasks measured, on this machine {plan['headline']}.")
        except ExplainedError as error:
            problems, notes = error.problems, []
        verdict = html.problems(problems) or html.notice("The check found no problems.", "good")
        status = html.join(verdict, *map(html.notice, notes))
        return {self.status: status, **self.form.place(problems)}


def _status(draft: Draft) -> html.Html:
    if draft.problems:
        return html.problems(draft.problems)
    if draft.is_edited:
        return html.notice("You have unsaved changes.", "warn")
    if draft.is_shipped:
        return html.notice("This is a shipped preset. Change what you like, and save it as a copy.")
    return html.notice("All changes are saved.")


def _command(draft: Draft) -> html.Html:
    """The command that trains with the saved preset, started the way that the dashboard was."""
    started, here = Path(sys.argv[0]), Path.cwd()
    script = ["python", str(started.with_name("train_agent.py"))]
    program = script if started.name == "dashboard.py" else ["art-unsloth"]
    path = draft.path.relative_to(here) if draft.path.is_relative_to(here) else draft.path
    options = ["--preset", draft.name] if draft.is_shipped else ["--config", str(path)]
    caption = "The same run from a terminal" + (", without the unsaved changes" * draft.is_edited)
    return html.join(html.div("muted", caption), html.block(shlex.join(program + options)))


def _preview(draft: Draft) -> html.Html:
    def row(task: dict[str, Any]) -> html.Html:
        prompt = "\n".join(message["content"] for message in task["prompt"])
        prompt = prompt or f"The environment makes it from seed {task['seed']}."
        answer = "none" if task["answer"] is None else task["answer"]
        return html.table_row(html.shortened(each, 400) for each in (prompt, answer))

    try:
        tasks, total = jobs.call(jobs.first_tasks, TASK_SECONDS, draft.usable_settings(), 5)
    except ExplainedError as error:
        return html.problems(error.problems)
    caption = html.div("muted", f"The first {len(tasks)} of {total:,} tasks")
    return html.join(caption, html.table(["Prompt", "Answer"], map(row, tasks)))


def _memory_bar(draft: Draft | None, typed_vram: str | None) -> html.Html:
    typed = re.match(r"\s*(\d{1,5}(\.\d+)?)", typed_vram or "")
    plan = draft and draft.config and quick_plan(draft.config, float(typed[1]) if typed else None)
    if not plan:
        return html.empty("There is no memory plan for this model yet. Check fetches its config.")
    whole = max(plan.peak_gib, plan.target.capacity_gib) * GIB
    parts, legend = [], []
    for item, colour in zip(plan.at_peak(), itertools.cycle(_PLAN_COLOURS)):
        parts.append(html.tag("i", style=f"width:{item.bytes / whole:.2%};background:{colour}"))
        dot = html.tag("i", style=f"background:{colour}")
        legend.append(html.tag("span", dot, f"{item.name} {item.bytes / GIB:.1f}"))
    caveat = "The bar assumes that your own prompts are short. Check measures them."
    return html.div(
        "",
        html.div("", html.badge(plan.verdict, _PLAN_TONES[plan.verdict]), f" {plan.headline}."),
        html.div("memory-bar", *parts),
        html.div("memory-legend muted", *legend),
        html.div("muted", f"{plan.trainable_parameters:,} trainable parameters. {caveat}"),
    )


def quick_plan(config: Config, vram: float | None) -> Plan | None:
    """A plan that is fast enough for every keystroke, as it uses no network and no user's code."""
    if _gpu_gib() and config.model.device in ("auto", "cuda"):
        vram = vram or _gpu_gib()
    shape = KNOWN_SHAPES.get(config.model.name)
    with suppress(InputError, ValueError, OSError):  # the name may still be being typed
        if not shape and is_at_hand(config.model.name):
            shape = Shape.of(read_model_json(config.model.name, "config.json"))
    if not (shape and (target := plan_target(config, Choice("torch", ""), vram))):
        return None
    if kind_of(config) == "adapt":
        prompt = estimated_prompt_tokens([], None) + prompt_room(config)
        return plan_memory(as_training(config), Load(shape, target, prompt))
    built_in = None if config.data.database else BUILT_IN_TASKS.get(config.data.train_name)
    tasks = built_in.generate(3, config.data, held_out=False) if built_in else []
    prompt = estimated_prompt_tokens(tasks, None) + len(config.data.system_prompt or "") // 3
    transcript = prompt + config.grpo.max_completion_length if config.sft.data else 0
    size, longest = config.eval.size, prompt + evaluation_length(config)
    longest = min(longest, config.model.max_seq_length or longest) if size else 0
    load = Load(shape, target, prompt, transcript, evaluated=size, evaluation_tokens=longest)
    return plan_memory(config, load)


@functools.cache  # asking nvidia-smi on each edit would be slow
def _gpu_gib() -> float:
    return next((gpu.memory_gib for gpu in nvidia_gpus()), 0.0)
