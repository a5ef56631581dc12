"""Saving a draft in two steps: see the difference, then confirm."""

from typing import Any

import gradio as gr

from art_unsloth.dashboard.services.draft import Draft
from art_unsloth.dashboard.ui import text
from art_unsloth.errors import ExplainedError

_LINE_CLASSES = {"+": "diff-line good", "-": "diff-line bad"}


class SavePanel:
    """Hidden until `shown`. Its owner connects `confirm` and `name`."""

    def __init__(self) -> None:
        with gr.Column(visible=False, elem_classes="card save-panel") as self.frame:
            self.review = gr.HTML()
            with gr.Row(elem_classes="toolbar"):
                self.name = gr.Textbox(label="Save as", max_lines=1, scale=3)
                self.confirm = gr.Button("Save", variant="primary", min_width=90)
                cancel = gr.Button("Cancel", min_width=90)
        cancel.click(self.hidden, None, self.frame, show_progress="hidden")
        self.outputs = [self.frame, self.review, self.name]

    def shown(self, draft: Draft, name: str) -> dict[Any, Any]:
        return {self.frame: gr.update(visible=True), self.name: name, self.review: review(draft)}

    def hidden(self) -> dict[Any, Any]:
        return {self.frame: gr.update(visible=False)}

    def refused(self, draft: Draft, error: ExplainedError) -> dict[Any, Any]:
        return {self.review: text.join(review(draft), text.problems(error.problems))}


def review(draft: Draft) -> text.Html:
    explanation = "A new name saves a copy, and leaves the original as it is."
    if draft.is_shipped:
        explanation = "Shipped presets stay as they are, so this is saved as a copy."
    lines = [
        text.tag("div", "⋯" if line[0] == "@" else line, classes=_LINE_CLASSES.get(line[0], ""))
        for line in draft.difference()
    ]
    changes = text.block(text.join(*lines)) if lines else text.notice("Nothing was changed.")
    return text.join(text.heading(f"Changes to {draft.name}", explanation), changes)
