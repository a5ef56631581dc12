"""The Runs tab: start, stop and resume, and see how each run is doing."""

from collections.abc import Callable
from functools import partial
from typing import Any

import gradio as gr

from art_unsloth.dashboard.services.launching import resume_run, start_run, stop_run
from art_unsloth.dashboard.services.presets import list_presets, preset_path
from art_unsloth.dashboard.services.run_list import list_runs, run_path
from art_unsloth.dashboard.ui.context import FIRST_PRESET, Context
from art_unsloth.dashboard.ui.live import Updates, keep_fresh, picking_panel, refusal, ticks
from art_unsloth.dashboard.ui.run_views import run_details, run_log, run_table, run_title
from art_unsloth.errors import InputError
from art_unsloth.types import Kind

_REFRESH_SECONDS = 2


def build(context: Context) -> None:
    with gr.Row(elem_classes="controls"):
        preset = gr.Dropdown(
            list_presets(context.presets),
            value=FIRST_PRESET,
            label="Preset to run",
            allow_custom_value=True,
            scale=3,
        )
        kind = gr.Dropdown([("GRPO", "grpo"), ("Supervised only", "sft")], label="Method", scale=2)
        steps = gr.Textbox(label="Steps", placeholder="as in the preset", max_lines=1, scale=2)
        start = gr.Button("Start", variant="primary", scale=1)
    start_message = gr.HTML(elem_classes="message")
    start_anyway = gr.Button("Start anyway", variant="stop", visible=False, elem_classes="narrow")
    table = picking_panel("run-table")
    with gr.Column(visible=False) as panel, gr.Row():
        with gr.Column(elem_id="run-details"):
            title = gr.HTML()
            with gr.Row(elem_classes="controls"):
                stop = gr.Button("Stop", variant="stop", min_width=90)
                resume = gr.Button("Resume", min_width=90)
                longer = gr.Textbox(
                    label="Resume up to step",
                    placeholder="Resume up to step (optional)",
                    container=False,
                    max_lines=1,
                    scale=2,
                )
            message = gr.HTML(elem_classes="message")
            resume_anyway = gr.Button("Resume anyway", variant="stop", visible=False)
            with gr.Row():
                see_metrics, see_rollouts = gr.Button("See metrics"), gr.Button("See rollouts")
                use = gr.Button("Use it")
            details = gr.HTML()
        log = gr.HTML(elem_id="run-log", scale=1)

    def view(name: str | None) -> Updates:
        runs = list_runs(context.runs)
        run = next((each for each in runs if each.name == name), None)
        updates: Updates = {
            preset: {"choices": list_presets(context.presets)},
            table: {"value": run_table(runs, run)},
            panel: {"visible": run is not None},
        }
        if run:
            updates[title] = {"value": run_title(run)}
            updates[details] = {"value": run_details(run)}
            updates[log] = {"value": run_log(run)}
            updates[stop] = {"interactive": run.is_alive}
            updates[resume] = {"interactive": run.can_resume}
        return updates

    def on_start(name: str, method: Kind, count: str, share_gpu: bool = False) -> tuple[Any, ...]:
        return _attempt(
            lambda: start_run(
                context.runs,
                preset_path(context.presets, name),
                kind=method,
                max_steps=_steps(count),
                share_gpu=share_gpu,
            )
        )

    def on_resume(name: str, count: str, share_gpu: bool = False) -> tuple[Any, ...]:
        return _attempt(
            lambda: resume_run(
                run_path(context.runs, name), max_steps=_steps(count), share_gpu=share_gpu
            )
        )

    def on_stop(name: str) -> tuple[Any, ...]:
        return _attempt(lambda: stop_run(run_path(context.runs, name)))

    def on_pick(event: gr.SelectData) -> tuple[Any, ...]:
        return str(event.value), "", gr.update(visible=False)

    def newest() -> str | None:
        return next((run.name for run in list_runs(context.runs)), None)

    quiet: dict[str, Any] = {"show_progress": "hidden"}
    of_start, of_run = (
        [context.run, start_message, start_anyway],
        [context.run, message, resume_anyway],
    )
    start.click(on_start, [preset, kind, steps], of_start, **quiet)
    start_anyway.click(partial(on_start, share_gpu=True), [preset, kind, steps], of_start, **quiet)
    resume.click(on_resume, [context.run, longer], of_run, **quiet)
    resume_anyway.click(partial(on_resume, share_gpu=True), [context.run, longer], of_run, **quiet)
    stop.click(on_stop, context.run, of_run, **quiet)
    table.select(on_pick, None, of_run, **quiet)
    see_metrics.click(lambda: gr.Tabs(selected="metrics"), None, context.tabs, **quiet)
    see_rollouts.click(lambda: gr.Tabs(selected="rollouts"), None, context.tabs, **quiet)
    use.click(lambda: gr.Tabs(selected="use"), None, context.tabs, **quiet)
    context.preset.change(lambda name: name or gr.skip(), context.preset, preset, **quiet)
    context.page.load(newest, None, context.run, **quiet)
    triggers = [*ticks(context, "runs", _REFRESH_SECONDS), context.run.change]
    keep_fresh(
        view, [context.run], [preset, table, panel, title, details, log, stop, resume], triggers
    )


def _attempt(action: Callable[[], str | None]) -> tuple[Any, ...]:
    """The run to pick, the message, and the button that overrules a warning."""
    try:
        return action() or gr.skip(), "", gr.update(visible=False)
    except InputError as error:
        return gr.skip(), *refusal(error)


def _steps(typed: str | None) -> int | None:
    if not (typed := (typed or "").strip()):
        return None
    if not (typed.isdecimal() and len(typed) < 10 and int(typed)):
        raise InputError(f"{typed} is not a number of steps.", "Type 1 or more, or leave it empty.")
    return int(typed)
