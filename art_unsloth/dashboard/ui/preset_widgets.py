"""The layout of the Presets tab."""

from collections.abc import Callable
from typing import Any

import gradio as gr

from art_unsloth.dashboard.services.draft import Draft
from art_unsloth.dashboard.ui import text
from art_unsloth.dashboard.ui.preset_form import Form
from art_unsloth.dashboard.ui.save_panel import SavePanel


class PresetWidgets:
    def __init__(self, draw_rewards: Callable[[Draft | None], None]) -> None:
        self.form = Form()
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
                self._lay_out_form(draw_rewards)
            with gr.Column(scale=2, elem_classes="beside-form"):
                self.status = gr.HTML(elem_id="preset-status")
                self.memory = gr.HTML(elem_id="preset-memory")
                self.vram = gr.Textbox(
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
        self.outputs = [
            *(self.draft, self.reward_rows, self.picker, self.preview),
            *(self.status, self.yaml, self.command, *self.panel.outputs),
            *self.form.inputs.values(),
            *self.form.problem_slots.values(),
        ]

    def _lay_out_form(self, draw_rewards: Callable[[Draft | None], None]) -> None:
        form = self.form
        with _section("Model", "The model to improve. Its own weights stay frozen."):
            form.add("model", "name adapter backend sampler load_in_4bit")
        with _section("Data", "The tasks that it practises on."):
            form.add("data", "train eval prompt_column answer_column subset max_samples")
            form.add("data", "system_prompt")
            self.preview_button = gr.Button("Preview the tasks", size="md")
            self.preview = gr.HTML()
        with _section("Rewards", "What counts as a good reply. The total is the weighted sum."):
            gr.render([self.draft], [self.reward_rows.change], show_progress="hidden")(draw_rewards)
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


def _section(title: str, explanation: str) -> gr.Column:
    with gr.Column(elem_classes="card") as frame:
        gr.HTML(text.heading(title, explanation))
    return frame
