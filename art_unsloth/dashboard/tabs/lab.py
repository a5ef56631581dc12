"""The Reward lab tab: see what a preset's rewards make of a group, before training on them."""

import math
import uuid
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import gradio as gr

from art_unsloth.dashboard import html, runs
from art_unsloth.dashboard.lab import Lab
from art_unsloth.dashboard.presets import Draft, list_presets
from art_unsloth.dashboard.tabs import PageState, SavePanel, Updates, card, on, whole_number
from art_unsloth.errors import ExplainedError, InputError, Problem
from art_unsloth.rewards.scoring import is_dead
from art_unsloth.runs.files import Row
from art_unsloth.types import Rollout, Task

_READING = "Reading the preset's tasks…"
_SAMPLING = "Loading the model and sampling a group. The first time can take minutes…"
_DEAD = "This group is dead: every total is the same, so GRPO would learn nothing from it."
_NOT_SCORED = html.empty("Type a good and a bad completion and press Score, to see which one wins.")
_REPLY_CHARACTERS = 300


class LabTab:
    def __init__(self, page: PageState, tab: gr.Tab) -> None:
        self.page, self.lab, self.to_save = page, gr.State(Lab(page.presets)), gr.State()
        self.followed = gr.State()  # page.preset as last seen, so that a choice made here stays
        self.boxes, self.sliders = gr.State(), gr.State()  # a new value draws that part again
        with gr.Row():
            with gr.Column(scale=2):
                self.lay_out_inputs()
            with gr.Column(scale=3, elem_classes="beside-form"):
                self.lay_out_results()
        self.outputs: list[Any] = [page.preset, self.to_save, self.followed]
        self.outputs += [self.boxes, self.sliders]
        self.outputs += [self.picker, self.task_picker, *self.task_boxes, self.run]
        self.outputs += [self.message, self.ranking, self.audit, *self.panel.outputs]

        self.on(tab.select, self.catch_up, page.preset, self.followed)
        self.on(self.picker.input, self.open_preset, self.picker, waiting=_READING)
        self.on(self.task_picker.input, self.pick_task, self.task_picker)
        self.on(page.lab_group.change, self.load_group, page.lab_group)
        self.on(self.past.expand, self.list_runs)
        self.on(self.load_button.click, self.load_past, self.run, self.step, self.group)
        self.on(self.sample_button.click, self.sample, *self.task_boxes, waiting=_SAMPLING)
        self.on(self.panel.confirm.click, self.save, self.to_save, self.panel.name)

    def lay_out_inputs(self) -> None:
        with card("1. Task", "Pick one of the preset's tasks, or type your own."):
            with gr.Row():
                self.picker = gr.Dropdown(label="Rewards of the preset", interactive=True)
                self.task_picker = gr.Dropdown(label="Sample task", interactive=True)
            prompt = gr.Textbox(label="Prompt", lines=2, max_lines=8, interactive=True)
            answer = gr.Textbox(label="Right answer", max_lines=4, interactive=True)
            with gr.Accordion("Other columns and time limit", open=False):
                columns = gr.Textbox(label="Other columns, as JSON", interactive=True)
                self.seconds = gr.Number(30, label="Time limit for scoring, in seconds")
            self.task_boxes = [prompt, answer, columns]
        with card("2. Completions", "Replies that a model might give, good and bad."):
            gr.render([self.lab], [self.boxes.change], show_progress="hidden")(self.draw_boxes)
            self.sample_button = gr.Button("Sample from the model", size="md")
            with gr.Accordion("Load from a past run", open=False) as self.past:
                self.run = gr.Dropdown(label="Past run", interactive=True)
                with gr.Row(elem_classes="toolbar"):
                    self.step = gr.Textbox(label="At step", placeholder="last", min_width=80)
                    self.group = gr.Number(1, label="Group number", precision=0, min_width=80)
                    self.load_button = gr.Button("Load", size="md", min_width=80)

    def lay_out_results(self) -> None:
        with card("3. Ranking", "Training moves the model toward those with a positive advantage."):
            self.message = gr.HTML(html.notice(_READING), elem_id="lab-message")
            self.ranking = gr.HTML(_NOT_SCORED, elem_id="lab-ranking")
            gr.render([self.lab], [self.sliders.change], show_progress="hidden")(self.draw_sliders)
            self.panel = SavePanel()
        with card("4. Audit", "It tries empty, padded and other junk replies before a model does."):
            button = gr.Button("Run the audit", size="md")
            self.audit = gr.HTML(elem_id="lab-audit")
            on(button.click, _audit, [self.lab, self.seconds], self.audit, concurrency_limit=None)

    def draw_boxes(self, lab: Lab) -> None:
        boxes = [
            gr.Textbox(written, label=f"Completion {number}", max_lines=6, interactive=True)
            for number, written in enumerate(lab.completion_texts(), 1)
        ]
        with gr.Row():
            add = gr.Button("Add a completion", size="md")
            score = gr.Button("Score", size="md", variant="primary")
        self.on(add.click, self.add_completion, *boxes)
        self.on(score.click, self.score, self.seconds, *self.task_boxes, *boxes, waiting="Scoring…")

    def draw_sliders(self, lab: Lab) -> None:
        if not lab.scored:
            return
        with gr.Row():
            for name, weight in lab.movable_weights.items():
                reach, label = max(2, math.ceil(2 * abs(weight))), f"Weight of {name}"
                slider = gr.Slider(
                    -reach, reach, weight, step=0.05, label=label, interactive=True, min_width=200
                )
                self.on(slider.change, partial(self.move_weight, name), slider)
        self.on(gr.Button("Review and save the weights", size="md").click, self.review)

    def on(
        self, trigger: Any, handler: Callable[..., Updates], *inputs: Any, waiting: str = ""
    ) -> None:
        """The handler takes the lab first. A page runs one handler at a time."""

        def explained(lab: Lab, *values: Any) -> Iterator[Updates]:
            if waiting:
                yield {self.message: html.notice(waiting)}
            with lab.busy:
                try:
                    updates = handler(lab, *values) or {self.message: gr.skip()}
                except ExplainedError as error:
                    updates = self.results(lab, html.problems(error.problems))
            yield updates

        options = {"trigger_mode": "once" if waiting else "always_last", "concurrency_limit": None}
        on(trigger, explained, [self.lab, *inputs], self.outputs, **options)

    def results(self, lab: Lab, message: str = "") -> Updates:
        shown = {self.message: message, self.ranking: _ranking(lab), self.sliders: uuid.uuid4()}
        return shown | self.panel.hidden()

    def task_shown(self, lab: Lab) -> Updates:
        return dict(zip(self.task_boxes, lab.task_texts(), strict=True))

    def preset_shown(self, lab: Lab) -> Updates:
        return {self.picker: gr.update(choices=list_presets(lab.folder), value=lab.preset)}

    def catch_up(self, lab: Lab, opened: str | None, followed: str | None) -> Updates:
        """Tasks are read only once the tab is shown, as a data set may have to be downloaded."""
        updates: Updates = {self.boxes: uuid.uuid4()} if followed is None else {}
        if opened and opened != followed:
            updates |= {self.followed: opened, **self.open_preset(lab, opened)}
        elif lab.preset and not lab.has_current_tasks:
            updates |= self.open_preset(lab, lab.preset)
        return updates | self.preset_shown(lab)

    def open_preset(self, lab: Lab, name: str) -> Updates:
        if name == lab.preset and lab.has_current_tasks:
            return {self.message: ""}
        message = ""
        try:
            lab.open_preset(name)
        except ExplainedError as error:
            message = html.problems(error.problems)
        labels = (Task(**row).question or f"Seed {row['seed']}" for row in lab.tasks)
        choices = [(f"{i + 1}. {html.shortened(label, 60)}", i) for i, label in enumerate(labels)]
        first = 0 if lab.tasks and not lab.is_own_work else None
        updates = {self.task_picker: gr.update(choices=choices, value=first), self.audit: ""}
        return updates | self.pick_task(lab, first) | self.results(lab, message)

    def pick_task(self, lab: Lab, index: int | None) -> Updates:
        if index is None:
            return {}
        lab.pick_task(index)
        return self.task_shown(lab) | self.results(lab)

    def add_completion(self, lab: Lab, *texts: str) -> Updates:
        lab.edit_completions(list(texts))
        lab.completions.append({"completion": ""})
        return {self.boxes: uuid.uuid4()}

    def score(self, lab: Lab, seconds: float | None, *texts: str) -> Updates:
        question, answer, columns, *completions = texts
        lab.edit_completions(completions)
        lab.edit_task(question, answer, columns)
        lab.score(seconds)
        return self.results(lab)

    def sample(self, lab: Lab, question: str, answer: str, columns: str) -> Updates:
        lab.edit_task(question, answer, columns)
        lab.sample()
        return {self.boxes: uuid.uuid4(), **self.results(lab)}

    def list_runs(self, _: Lab) -> Updates:
        names = runs.run_names(self.page.runs)
        return {self.run: gr.update(choices=names, value=next(iter(names), None))}

    def load_past(self, lab: Lab, run: str | None, typed: str, number: int | None) -> Updates:
        path = runs.run_path(self.page.runs, run)
        if not (steps := runs.step_range(path)):
            raise InputError(f"{run} has no rollouts.", "Wait for its first step, or pick another.")
        step, number = whole_number(typed or str(steps[1]), "a step", least=0) or 0, number or 1
        if not (groups := runs.read_groups(path, step)):
            fix = f"Give a step from {steps[0]} to {steps[1]}."
            raise InputError(f"{run} has no rollouts at step {step}.", fix)
        if not 1 <= number <= len(groups):
            fix = f"Give a number from 1 to {len(groups)}."
            raise InputError(f"Step {step} has no group {number}.", fix)
        return self.load_group(lab, groups[number - 1])

    def load_group(self, lab: Lab, rows: list[Row] | None) -> Updates:
        if not rows:
            return {}
        lab.load_group(rows)
        loaded = f"Loaded {len(rows)} completions. Press Score to try the preset's rewards on them."
        updates = self.task_shown(lab) | self.results(lab, html.notice(loaded))
        return {self.boxes: uuid.uuid4(), self.task_picker: None, **updates}

    def move_weight(self, name: str, lab: Lab, weight: float | None) -> Updates:
        if weight is None or lab.weights.get(name, weight) == weight:
            return {}
        lab.weights[name] = float(weight)
        return {self.ranking: _ranking(lab), **self.panel.hidden()}

    def review(self, lab: Lab) -> Updates:
        draft = lab.with_weights()
        return {self.to_save: draft, **self.panel.shown(draft, draft.name_to_save_as)}

    def save(self, lab: Lab, draft: Draft, name: str) -> Updates:
        try:
            draft.save(name.strip())
        except ExplainedError as error:
            return self.panel.review(draft, error)
        lab.adopt(draft)
        saved = html.notice(f"Saved the weights in {draft.name}.", "good")
        updates = self.preset_shown(lab) | self.results(lab, saved)
        return {self.page.preset: draft.name, self.followed: draft.name, **updates}


def _ranking(lab: Lab) -> html.Html:
    def score(rollout: Rollout, name: str) -> html.Html:
        value, reason = rollout.scores[name], rollout.reasons.get(name, "")
        shown = html.badge("unscored") if value is None else f"{value:.2f}"
        return html.join(shown, html.div("muted", html.shortened(reason, _REPLY_CHARACTERS)))

    if not lab.scored:
        return _NOT_SCORED
    ranked, names = lab.ranking(), list(lab.scored[0]["scores"])
    rows, notes = [], []
    for number, rollout in ranked:
        cells = [number, html.shortened(rollout.text, _REPLY_CHARACTERS)]
        cells += [score(rollout, name) for name in names]
        cells += [html.tag("b", f"{rollout.total:.2f}"), html.advantage_badge(rollout.advantage)]
        rows.append(html.table_row(cells))
    if len(rows) == 1:
        notes.append(html.notice("GRPO learns by comparing, so add a second completion."))
    elif is_dead([rollout for _, rollout in ranked]):
        notes.append(html.notice(_DEAD, "warn"))
    if missing := [name for name in lab.weights if name not in names]:
        cause = f"{', '.join(missing)} cannot score this task, which lacks the columns for it."
        notes.append(html.notice(f"{cause} Start from one of the preset's tasks.", "warn"))
    weighted = (f"{name} × {lab.weights.get(name, 1):g}" for name in names)
    return html.join(*notes, html.table(["#", "Completion", *weighted, "Total", "Advantage"], rows))


def _audit(lab: Lab, seconds: float | None) -> Iterator[html.Html]:
    yield html.notice("Trying to cheat the rewards…")
    try:
        report = lab.audit(seconds)
    except ExplainedError as error:
        yield html.problems(error.problems)
        return
    findings = [
        Problem(
            f"{each['cause']}\nTask: {each['task']}\nReply: {html.shortened(each['reply'], 200)}",
            each["fix"],
            ", ".join(each["rewards"]),
        )
        for each in report["findings"]
    ]
    verdict = html.problems(findings) or html.notice("No findings: no junk reply paid off.", "good")
    untested = [html.notice(f"Not tested: {note}") for note in report["untested"]]
    names = list(next(iter(report["scores"].values()), ()))
    rows = [
        html.table_row([probe, *("–" if row[n] is None else f"{row[n]:.2f}" for n in names)])
        for probe, row in report["scores"].items()
    ]
    table = html.table([f"Mean over {report['tasks']} tasks", *names], rows) if rows else ""
    yield html.join(verdict, *untested, table)
