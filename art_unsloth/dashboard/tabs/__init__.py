"""The page's tabs, one to a file, and the widgets and state that they share."""

import difflib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import gradio as gr

from art_unsloth.dashboard import html
from art_unsloth.dashboard.launch import GpuInUseError
from art_unsloth.dashboard.presets import Draft
from art_unsloth.errors import ExplainedError, InputError

Updates = dict[Any, Any]  # a new value, or a `gr.update`, for each widget

FIRST_PRESET = "smol-demo"  # it runs on any machine
# There is one listener on the panel, because its buttons come and go with every refresh.
_REPORT_CLICKS = """
element.addEventListener('click', (event) => {
    const target = event.target.closest('[data-pick]');
    if (target) trigger('select', {index: 0, value: target.dataset.pick});
});
"""
# It waits a moment, because the event comes just before the tab is shown or hidden.
_TICK_IF_SHOWN = """async () => {
    await new Promise((resolve) => setTimeout(resolve, 100));
    return {__type__: 'update', active: Boolean(document.getElementById('%s')?.offsetParent)};
}"""


class PageState:
    def __init__(self, presets: Path, runs: Path, blocks: gr.Blocks) -> None:
        self.presets, self.runs, self.load = presets, runs, blocks.load
        # The preset that was last opened or saved. It has a value from the start, or opening the
        # first preset would replace one that was picked in another tab while the page loaded.
        self.preset = gr.State(FIRST_PRESET)
        self.run = gr.State()  # the name of the run that was last picked or started
        self.lab_group = gr.State()  # rows of rollouts.jsonl, which the lab loads when they change
        self.tabs = gr.Tabs()


def on(triggers: Any, handler: Any, inputs: Any = None, outputs: Any = None, **options: Any) -> Any:
    """Like `gr.on`, but with no progress animation over the outputs."""
    return gr.on(triggers, handler, inputs, outputs, show_progress="hidden", **options)


def keep_fresh(
    page: PageState,
    tab: gr.Tab,
    seconds: float,
    view: Callable[..., Updates],
    inputs: Sequence[Any],
    outputs: Sequence[Any],
) -> None:
    """Runs `view` when an input changes, and every few seconds while `tab` is open.

    Only changes are sent, as a repeated update would close an open list or drop a text selection.
    """

    def refresh(sent: dict[int, int], *values: Any) -> Any:
        changed = {}
        for output, update in view(*values).items():
            if sent.get(place := outputs.index(output)) != (digest := hash(repr(update))):
                sent[place], changed[output] = digest, update
        return changed or gr.skip()

    timer = gr.Timer(seconds, active=False)
    page.tabs.change(None, None, timer, js=_TICK_IF_SHOWN % tab.elem_id)
    triggers = [tab.select, timer.tick, *(each.change for each in inputs)]
    states = [gr.State({}), *inputs]
    on(triggers, refresh, states, outputs, trigger_mode="always_last", concurrency_limit=None)


def card(title: str, explanation: str, elem_id: str | None = None) -> gr.Column:
    with gr.Column(elem_classes="card", elem_id=elem_id) as frame:
        gr.HTML(html.heading(title, explanation))
    return frame


def clickable_html(elem_id: str) -> gr.HTML:
    """Its `select` event carries the `pick` of the `html.tag` that was clicked."""
    return gr.HTML(js_on_load=_REPORT_CLICKS, elem_id=elem_id)


def whole_number(typed: str | None, what: str, least: int = 1) -> int | None:
    """None for an empty box."""
    if not (typed := (typed or "").strip()):
        return None
    if not (typed.isdecimal() and len(typed) < 10 and int(typed) >= least):
        raise InputError(f"{typed} is not {what}.", f"Type {least} or more, or leave it empty.")
    return int(typed)


class RefusalPanel:
    """Shows why an action was refused. If the GPU is in use, a button goes ahead anyway."""

    def __init__(self, label: str) -> None:
        self.message = gr.HTML(elem_classes="message")
        self.anyway = gr.Button(
            f"{label} anyway", variant="stop", visible=False, elem_classes="narrow"
        )
        self.outputs = [self.message, self.anyway]

    def shown(self, error: InputError | None = None) -> Updates:
        is_warning = isinstance(error, GpuInUseError)
        message = html.problems(error.problems if error else [], "warn" if is_warning else "bad")
        return {self.message: message, self.anyway: gr.update(visible=is_warning)}

    def connect(
        self,
        triggers: Any,
        action: Callable[..., Iterable[Updates] | None],
        inputs: Sequence[Any],
        outputs: Sequence[Any] = (),
        **options: Any,
    ) -> None:
        """`action` takes `share_gpu` and then the inputs, and may return a series of updates."""

        def attempt(share_gpu: bool, *values: Any) -> Iterator[Updates]:
            try:
                updates = action(share_gpu, *values)
            except InputError as error:
                yield self.shown(error)
                return
            yield self.shown()
            yield from updates or ()

        outputs = [*self.outputs, *outputs]
        on(triggers, partial(attempt, False), inputs, outputs, **options)
        on(self.anyway.click, partial(attempt, True), inputs, outputs, **options)


class SavePanel:
    """Shows a draft's changes before it is saved. Its owner connects `confirm` and `name`."""

    def __init__(self) -> None:
        with gr.Column(visible=False, elem_classes="card save-panel") as self.frame:
            self.changes = gr.HTML()
            with gr.Row(elem_classes="toolbar"):
                self.name = gr.Textbox(label="Save as", max_lines=1, scale=3)
                self.confirm = gr.Button("Save", variant="primary", min_width=90)
                on(gr.Button("Cancel", min_width=90).click, self.hidden, None, self.frame)
        self.outputs = [self.frame, self.changes, self.name]

    def shown(self, draft: Draft, name: str) -> Updates:
        return {self.frame: gr.update(visible=True), self.name: name, **self.review(draft)}

    def hidden(self) -> Updates:
        return {self.frame: gr.update(visible=False)}

    def review(self, draft: Draft, refusal: ExplainedError | None = None) -> Updates:
        explanation = "A new name saves a copy, and leaves the original as it is."
        if draft.is_shipped:
            explanation = "Shipped presets stay as they are, so this is saved as a copy."
        title = html.heading(f"Changes to {draft.name}", explanation)
        classes = {"+": "diff-line good", "-": "diff-line bad"}
        diff = [*difflib.unified_diff(draft.saved_text.splitlines(), draft.text.splitlines(), n=2)]
        lines = [html.div(classes.get(x[0], ""), "⋯" if x[0] == "@" else x) for x in diff[2:]]
        changes = html.block(*lines) if lines else html.notice("Nothing was changed.")
        problems = html.problems(refusal.problems if refusal else [])
        return {self.changes: html.join(title, changes, problems)}
