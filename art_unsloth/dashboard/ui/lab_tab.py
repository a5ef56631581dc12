"""The Reward lab tab: see what a preset's rewards make of a group, before training on them."""

import math
import uuid
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import gradio as gr

from art_unsloth.dashboard.services.draft import Draft
from art_unsloth.dashboard.services.lab import Lab, past_group
from art_unsloth.dashboard.services.presets import list_presets
from art_unsloth.dashboard.services.run_list import run_names
from art_unsloth.dashboard.ui import lab_views, text
from art_unsloth.dashboard.ui.context import Context
from art_unsloth.dashboard.ui.lab_widgets import READING, LabWidgets
from art_unsloth.errors import ExplainedError
from art_unsloth.types import Task

Updates = dict[Any, Any]


def build(context: Context) -> None:
    _LabTab(context)


class _LabTab:
    def __init__(self, context: Context) -> None:
        self.context = context
        self.to_save = gr.State()
        self.followed = gr.State()  # context.preset as last seen, so that a choice made here stays
        self.widgets = LabWidgets(Lab(context.presets), self.draw_boxes, self.draw_sliders)
        self.connect()

    def connect(self) -> None:
        context, widgets = self.context, self.widgets
        self.on(widgets.tab.select, self.catch_up, context.preset, self.followed)
        self.on(widgets.picker.input, self.open_preset, widgets.picker, waiting=READING)
        self.on(widgets.task_picker.input, self.pick_task, widgets.task_picker)
        self.on(context.lab_group.change, self.load_group, context.lab_group)
        self.on(widgets.past.expand, self.list_runs)
        self.on(widgets.load_button.click, self.load_past, widgets.run, widgets.step, widgets.group)
        sampling = "Loading the model and sampling a group. The first time can take minutes…"
        self.on(widgets.sample_button.click, self.sample, *widgets.task_boxes, waiting=sampling)
        self.on(widgets.panel.confirm.click, self.save, self.to_save, widgets.panel.name)
        widgets.audit_button.click(
            _audit,
            [widgets.lab, widgets.seconds],
            widgets.audit,
            show_progress="hidden",
            concurrency_limit=None,
        )

    def on(
        self,
        event: Callable[..., Any],
        handler: Callable[..., Updates],
        *inputs: Any,
        waiting: str = "",
    ) -> None:
        """Handlers take the lab first, and run one at a time for each page."""

        def explained(lab: Lab, *values: Any) -> Iterator[Updates]:
            if waiting:
                yield {self.widgets.message: text.notice(waiting)}
            with lab.busy:
                try:
                    updates = handler(lab, *values) or {self.widgets.message: gr.skip()}
                except ExplainedError as error:
                    updates = self.results(lab, text.problems(error.problems))
            yield updates

        outputs = [self.to_save, self.followed, self.context.preset, *self.widgets.outputs]
        event(
            explained,
            [self.widgets.lab, *inputs],
            outputs,
            show_progress="hidden",
            trigger_mode="once" if waiting else "always_last",
            concurrency_limit=None,
        )

    def results(self, lab: Lab, message: str = "") -> Updates:
        return {
            self.widgets.message: message,
            self.widgets.ranking: lab_views.ranking(lab),
            self.widgets.sliders_drawn: uuid.uuid4(),
            **self.widgets.panel.hidden(),
        }

    def task_shown(self, lab: Lab) -> Updates:
        return dict(zip(self.widgets.task_boxes, lab.task_texts(), strict=True))

    def catch_up(self, lab: Lab, opened: str | None, followed: str | None) -> Updates:
        """Tasks are read only once the tab is shown, as a hub data set has to be downloaded."""
        updates: Updates = {
            self.widgets.picker: gr.update(choices=list_presets(self.context.presets))
        }
        if followed is None:
            updates[self.widgets.boxes_drawn] = uuid.uuid4()
        if opened and opened != followed:
            updates |= {self.followed: opened, **self.open_preset(lab, opened)}
        elif lab.preset and not lab.has_current_tasks:
            updates |= self.open_preset(lab, lab.preset)
        return updates

    def open_preset(self, lab: Lab, name: str) -> Updates:
        if name == lab.preset and lab.has_current_tasks:
            return {self.widgets.message: ""}
        message = ""
        try:
            lab.open_preset(name)
        except ExplainedError as error:
            message = text.problems(error.problems)
        tasks = (Task(**row) for row in lab.tasks)
        labels = [text.shortened(task.question or f"Seed {task.seed}", 60) for task in tasks]
        choices = [(f"{index + 1}. {label}", index) for index, label in enumerate(labels)]
        updates = {self.widgets.task_picker: gr.update(choices=choices, value=None)}
        if lab.tasks and not lab.is_own_work:
            lab.pick_task(0)
            updates = {
                self.widgets.task_picker: gr.update(choices=choices, value=0),
                **self.task_shown(lab),
            }
        return {**updates, **self.named(name), self.widgets.audit: "", **self.results(lab, message)}

    def named(self, name: str) -> Updates:
        return {
            self.widgets.picker: gr.update(choices=list_presets(self.context.presets), value=name)
        }

    def pick_task(self, lab: Lab, index: int | None) -> Updates:
        if index is None:
            return {}
        lab.pick_task(index)
        return {**self.task_shown(lab), **self.results(lab)}

    def draw_boxes(self, lab: Lab) -> None:
        boxes = [
            gr.Textbox(written, label=f"Completion {number}", max_lines=6, interactive=True)
            for number, written in enumerate(lab.completion_texts(), 1)
        ]
        with gr.Row():
            add = gr.Button("Add a completion", size="md")
            score = gr.Button("Score", size="md", variant="primary")
        self.on(add.click, self.add_completion, *boxes)
        self.on(
            score.click,
            self.score,
            self.widgets.seconds,
            *self.widgets.task_boxes,
            *boxes,
            waiting="Scoring…",
        )

    def add_completion(self, lab: Lab, *texts: str) -> Updates:
        lab.edit_completions(list(texts))
        lab.completions.append({"completion": ""})
        return {self.widgets.boxes_drawn: uuid.uuid4()}

    def score(
        self, lab: Lab, seconds: float | None, question: str, answer: str, columns: str, *texts: str
    ) -> Updates:
        lab.edit_completions(list(texts))
        lab.edit_task(question, answer, columns)
        lab.score(seconds)
        return self.results(lab)

    def sample(self, lab: Lab, question: str, answer: str, columns: str) -> Updates:
        lab.edit_task(question, answer, columns)
        lab.sample()
        return {self.widgets.boxes_drawn: uuid.uuid4(), **self.results(lab)}

    def list_runs(self, _: Lab) -> Updates:
        names = run_names(self.context.runs)
        return {self.widgets.run: gr.update(choices=names, value=next(iter(names), None))}

    def load_past(self, lab: Lab, run: str | None, step: str, group: int | None) -> Updates:
        return self.load_group(lab, past_group(self.context.runs, run, step.strip(), group or 1))

    def load_group(self, lab: Lab, rows: list[dict[str, Any]] | None) -> Updates:
        if not rows:
            return {}
        lab.load_group(rows)
        loaded = f"Loaded {len(rows)} completions. Press Score to try the preset's rewards on them."
        updates = {
            self.widgets.boxes_drawn: uuid.uuid4(),
            self.widgets.task_picker: None,
            **self.task_shown(lab),
        }
        return {**updates, **self.results(lab, text.notice(loaded))}

    def draw_sliders(self, lab: Lab) -> None:
        if not lab.scored:
            return
        with gr.Row():
            for name, weight in lab.movable_weights.items():
                reach = max(2, math.ceil(2 * abs(weight)))
                slider = gr.Slider(
                    -reach,
                    reach,
                    weight,
                    step=0.05,
                    label=f"Weight of {name}",
                    interactive=True,
                    min_width=200,
                )
                self.on(slider.change, partial(self.move_weight, name), slider)
        self.on(gr.Button("Review and save the weights", size="md").click, self.review)

    def move_weight(self, name: str, lab: Lab, weight: float | None) -> Updates:
        if weight is None or lab.weights.get(name, weight) == weight:
            return {}
        lab.weights[name] = float(weight)
        return {self.widgets.ranking: lab_views.ranking(lab), **self.widgets.panel.hidden()}

    def review(self, lab: Lab) -> Updates:
        draft = lab.with_weights()
        return {self.to_save: draft, **self.widgets.panel.shown(draft, draft.name_to_save_as)}

    def save(self, lab: Lab, draft: Draft, name: str) -> Updates:
        try:
            draft.save(name.strip())
        except ExplainedError as error:
            return self.widgets.panel.refused(draft, error)
        lab.adopt(draft)
        saved = text.notice(f"Saved the weights in {draft.name}.", "good")
        updates = {self.context.preset: draft.name, self.followed: draft.name}
        return {**updates, **self.named(draft.name), **self.results(lab, saved)}


def _audit(lab: Lab, seconds: float | None) -> Iterator[text.Html]:
    yield text.notice("Trying to cheat the rewards…")
    try:
        yield lab_views.audit(lab.audit(seconds))
    except ExplainedError as error:
        yield text.problems(error.problems)
