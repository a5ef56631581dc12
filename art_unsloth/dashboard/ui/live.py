"""What the tabs that refresh by themselves have in common."""

from collections.abc import Callable, Sequence
from typing import Any

import gradio as gr

from art_unsloth.dashboard.services.gpus import GpuInUseError
from art_unsloth.dashboard.ui.context import Context
from art_unsloth.dashboard.ui.text import Html, escape, join, problems
from art_unsloth.errors import InputError

# One listener on the panel, as its buttons come and go with every refresh.
_REPORT_CLICKS = """
element.addEventListener('click', (event) => {
    const target = event.target.closest('[data-pick]');
    if (target) trigger('select', {index: 0, value: target.dataset.pick});
});
"""
# The event comes just before the tab is shown or hidden.
_TICK_IF_SHOWN = """async () => {
    await new Promise((resolve) => setTimeout(resolve, 100));
    return {__type__: 'update', active: Boolean(document.getElementById('%s-tab')?.offsetParent)};
}"""

Updates = dict[Any, dict[str, Any]]


def ticks(context: Context, tab: str, seconds: float) -> list[Any]:
    """Triggers that repeat only while `tab` is open, so that the others cost a run no CPU."""
    timer = gr.Timer(seconds, active=False)
    context.tabs.change(None, None, timer, js=_TICK_IF_SHOWN % tab)
    assert isinstance(timer.parent, gr.Tab)
    return [timer.parent.select, timer.tick]


def keep_fresh(
    view: Callable[..., Updates],
    inputs: Sequence[Any],
    outputs: Sequence[Any],
    triggers: Sequence[Any],
) -> None:
    """Run `view` on each trigger, one at a time for each page, and send only what changed.

    An update that repeats itself would close an open list and drop a selection of text.
    """
    sent = gr.State({})

    def refresh(last: dict[int, int], *values: Any) -> Any:
        updates, changed = view(*values), {}
        for place, output in enumerate(outputs):
            if output in updates and last.get(place) != (digest := hash(repr(updates[output]))):
                last[place], changed[output] = digest, gr.update(**updates[output])
        return changed or gr.skip()

    gr.on(
        triggers,
        refresh,
        [sent, *inputs],
        outputs,
        show_progress="hidden",
        trigger_mode="always_last",
        concurrency_limit=None,
    )


def refusal(error: InputError) -> tuple[Any, Any]:
    """The message, and the update of the button that overrules a warning."""
    is_warning = isinstance(error, GpuInUseError)
    message = problems(error.problems, "warn" if is_warning else "bad")
    return message, gr.update(visible=is_warning)


def picking_panel(elem_id: str) -> gr.HTML:
    """Its `select` event has the value of the `pickable` element that was clicked."""
    return gr.HTML(js_on_load=_REPORT_CLICKS, elem_id=elem_id)


def pickable(name: str, value: object, *content: object, classes: str = "") -> Html:
    opening = f'<{name} class="{escape(classes)}" data-pick="{escape(value)}">'
    return join(Html(opening), *content, Html(f"</{name}>"))
