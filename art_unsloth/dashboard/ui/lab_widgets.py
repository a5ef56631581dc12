"""The layout of the Reward lab tab."""

from collections.abc import Callable
from typing import Any

import gradio as gr

from art_unsloth.dashboard.services.lab import Lab
from art_unsloth.dashboard.ui import lab_views, text
from art_unsloth.dashboard.ui.save_panel import SavePanel

READING = "Reading the preset's tasks…"


class LabWidgets:
    def __init__(
        self, blank: Lab, draw_boxes: Callable[[Lab], None], draw_sliders: Callable[[Lab], None]
    ) -> None:
        self.lab = gr.State(blank)  # each page gets a deep copy
        # A new value in one of these draws its part again.
        self.boxes_drawn, self.sliders_drawn = gr.State(), gr.State()
        with gr.Row() as row:
            with gr.Column(scale=2):
                self._lay_out_task()
                self._lay_out_completions(draw_boxes)
            with gr.Column(scale=3, elem_classes="beside-form"):
                self._lay_out_results(blank, draw_sliders)
        self.tab: Any = row.parent
        self.outputs = [
            *(self.boxes_drawn, self.sliders_drawn),
            *(self.picker, self.task_picker, *self.task_boxes, self.run),
            *(self.message, self.ranking, self.audit, *self.panel.outputs),
        ]

    def _lay_out_task(self) -> None:
        with gr.Column(elem_classes="card"):
            gr.HTML(text.heading("1. Task", "Pick one of the preset's tasks, or type your own."))
            with gr.Row():
                self.picker = gr.Dropdown(label="Rewards of the preset", interactive=True)
                self.task_picker = gr.Dropdown(label="Sample task", interactive=True)
            self.task_boxes = [gr.Textbox(label="Prompt", lines=2, max_lines=8, interactive=True)]
            self.task_boxes.append(gr.Textbox(label="Right answer", max_lines=4, interactive=True))
            with gr.Accordion("Other columns and time limit", open=False):
                self.task_boxes.append(gr.Textbox(label="Other columns, as JSON", interactive=True))
                self.seconds = gr.Number(30, label="Time limit for scoring, in seconds")

    def _lay_out_completions(self, draw_boxes: Callable[[Lab], None]) -> None:
        with gr.Column(elem_classes="card"):
            gr.HTML(
                text.heading("2. Completions", "Replies that a model might give, good and bad.")
            )
            gr.render([self.lab], [self.boxes_drawn.change], show_progress="hidden")(draw_boxes)
            self.sample_button = gr.Button("Sample from the model", size="md")
            with gr.Accordion("Load from a past run", open=False) as self.past:
                self.run = gr.Dropdown(label="Past run", interactive=True)
                with gr.Row(elem_classes="toolbar"):
                    self.step = gr.Textbox(label="At step", placeholder="last", min_width=80)
                    self.group = gr.Number(1, label="Group number", precision=0, min_width=80)
                    self.load_button = gr.Button("Load", size="md", min_width=80)

    def _lay_out_results(self, blank: Lab, draw_sliders: Callable[[Lab], None]) -> None:
        with gr.Column(elem_classes="card"):
            explanation = "Training moves the model toward completions with a positive advantage."
            gr.HTML(text.heading("3. Ranking", explanation))
            self.message = gr.HTML(text.notice(READING), elem_id="lab-message")
            self.ranking = gr.HTML(lab_views.ranking(blank), elem_id="lab-ranking")
            gr.render([self.lab], [self.sliders_drawn.change], show_progress="hidden")(draw_sliders)
            self.panel = SavePanel()
        with gr.Column(elem_classes="card"):
            explanation = (
                "It tries empty, padded and other junk replies, before a model finds them."
            )
            gr.HTML(text.heading("4. Audit", explanation))
            self.audit_button = gr.Button("Run the audit", size="md")
            self.audit = gr.HTML(elem_id="lab-audit")
