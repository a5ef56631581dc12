"""The Rollouts tab: what the model wrote at a step, and how it was scored."""

import json
import time
from functools import partial
from pathlib import Path
from typing import Any, get_args

import gradio as gr

from art_unsloth.dashboard.services.rollouts import (
    SEARCH_STEPS,
    Filter,
    find_step,
    matching,
    read_groups,
    step_range,
)
from art_unsloth.dashboard.services.run_list import run_names, run_path
from art_unsloth.dashboard.ui import text
from art_unsloth.dashboard.ui.context import Context
from art_unsloth.dashboard.ui.live import Updates, keep_fresh, picking_panel, ticks
from art_unsloth.dashboard.ui.rollout_views import group_view
from art_unsloth.dashboard.ui.text import Html, join
from art_unsloth.errors import InputError

_REFRESH_SECONDS = 2
_NO_RUN = (Html(), text.empty("Pick a run above, or start one in the Runs tab."))
_NO_ROLLOUTS = "No rollouts so far. They come with GRPO's first step; supervised training has none."


def build(context: Context) -> None:
    with gr.Row(elem_classes="controls"):
        picked = gr.Dropdown([], label="Run to read", allow_custom_value=True, scale=3)
        wanted = gr.Radio(list(get_args(Filter)), value="all", label="Show", scale=4, min_width=480)
        step = gr.Textbox(label="Step", placeholder="newest", max_lines=1, scale=1, min_width=100)
        earlier = gr.Button("Earlier", scale=0, min_width=90)
        later = gr.Button("Later", scale=0, min_width=90)
    position, message = gr.HTML(elem_id="rollout-step"), gr.HTML(elem_classes="message")
    groups = picking_panel("rollout-groups")

    def view(name: str | None, typed: str | None, show: Filter) -> Updates:
        try:
            heading, body = (
                draw_step(run_path(context.runs, name), typed, show) if name else _NO_RUN
            )
        except InputError as error:
            heading, body = Html(), text.problems(error.problems)
        return {
            picked: {"choices": run_names(context.runs)},
            position: {"value": heading},
            groups: {"value": body},
        }

    def on_move(name: str | None, typed: str | None, show: Filter, direction: int) -> tuple:
        try:
            folder = run_path(context.runs, name or "")
            here = _step(typed, (step_range(folder) or (0, 0))[1])
        except InputError:
            return gr.skip(), gr.skip()  # the view says why
        if (found := find_step(folder, here + direction, direction, show)) is None:
            side = "after" if direction > 0 else "before"
            return gr.skip(), text.notice(f"No match within {SEARCH_STEPS} steps {side} {here}.")
        return str(found), ""

    def on_send(event: gr.SelectData) -> tuple[Any, ...]:
        name, at, place = json.loads(event.value)  # of the group as drawn: the run may have gone on
        try:
            group = read_groups(run_path(context.runs, name), at)[place]
        except (InputError, IndexError):
            gone = text.notice("That group is gone: its run was resumed or removed.", "warn")
            return gr.skip(), gr.skip(), gone
        # The lab hears only of a change, and the same group may be sent twice.
        return [{**row, "sent": time.time()} for row in group], gr.Tabs(selected="lab"), ""

    quiet: dict[str, Any] = {"show_progress": "hidden"}
    choice: list[Any] = [picked, step, wanted]
    earlier.click(partial(on_move, direction=-1), choice, [step, message], **quiet)
    later.click(partial(on_move, direction=1), choice, [step, message], **quiet)
    groups.select(on_send, None, [context.lab_group, context.tabs, message], **quiet)
    context.run.change(lambda name: name, context.run, picked, **quiet)
    picked.change(lambda: ("", ""), None, [step, message], **quiet)
    gr.on([wanted.change, step.input], lambda: "", None, message, **quiet)
    triggers = ticks(context, "rollouts", _REFRESH_SECONDS)
    keep_fresh(
        view, choice, [picked, position, groups], [*triggers, *(each.change for each in choice)]
    )


def draw_step(folder: Path, typed: str | None, show: Filter) -> tuple[Html, Html]:
    """A heading, and the groups below it."""
    if not (span := step_range(folder)):
        return Html(), text.empty(_NO_ROLLOUTS)
    step = _step(typed, newest=span[1])
    hint = "Clear Step to follow the newest." if typed else "Following the newest step."
    heading = text.heading(f"Step {step:,} of {span[1]:,}", hint)
    groups = read_groups(folder, step)
    views = [
        group_view(group, shown, json.dumps([folder.name, step, place]))
        for place, group in enumerate(groups)
        if (shown := matching(group, show))
    ]
    nothing = "Nothing here passes the filter." if groups else "This step has no rollouts."
    onward = f"{nothing} Earlier and Later go to the nearest step with a match."
    return heading, join(*views) if views else text.empty(onward)


def _step(typed: str | None, newest: int) -> int:
    if not (typed := (typed or "").strip()):
        return newest
    if not (typed.isdecimal() and len(typed) < 12):
        raise InputError(f"{typed} is not a step.", "Type its number, or nothing for the newest.")
    return int(typed)
