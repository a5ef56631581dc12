"""The Runs tab: start, stop and resume runs, and see how each is doing."""

from contextlib import suppress
from datetime import datetime
from functools import partial

import gradio as gr

from art_unsloth.dashboard import html, launch, tabs
from art_unsloth.dashboard.presets import list_presets, preset_path
from art_unsloth.dashboard.runs import PROBLEMS, RunState, list_runs, run_names, run_path
from art_unsloth.dashboard.tabs import PageState, RefusalPanel, Updates, on, whole_number
from art_unsloth.errors import InputError, Problem
from art_unsloth.runs.files import Row
from art_unsloth.testtime.report import problem_table
from art_unsloth.training.evaluation import verdict
from art_unsloth.types import Kind

_TONES: dict[str, html.Tone] = {"running": "good", "stopping": "warn", "failed": "bad"}
_COLUMNS = ("Run", "Status", "Progress", "Time left", "Before → after", "Started")
_LINKS = {"metrics": "See metrics", "rollouts": "See rollouts", "use": "Use it"}


def build(page: PageState, tab: gr.Tab) -> None:
    with gr.Row(elem_classes="controls"):
        preset = gr.Dropdown(
            list_presets(page.presets),
            value=tabs.FIRST_PRESET,
            label="Preset to run",
            allow_custom_value=True,
            scale=3,
        )
        kind = gr.Dropdown([("GRPO", "grpo"), ("Supervised only", "sft")], label="Method", scale=2)
        steps = gr.Textbox(label="Steps", placeholder="as in the preset", max_lines=1, scale=2)
        start = gr.Button("Start", variant="primary", scale=1)
    start_refusal, table = RefusalPanel("Start"), tabs.clickable_html("run-table")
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
            refusal = RefusalPanel("Resume")
            with gr.Row():
                for target, label in _LINKS.items():
                    on(gr.Button(label).click, partial(gr.update, selected=target), None, page.tabs)
            details = gr.HTML()
        log = gr.HTML(elem_id="run-log", scale=1)

    def view(name: str | None) -> Updates:
        runs = list_runs(page.runs)
        run = next((each for each in runs if each.name == name), None)
        updates: Updates = {
            preset: gr.update(choices=list_presets(page.presets)),
            table: run_table(runs, run),
            panel: gr.update(visible=run is not None),
        }
        if run:
            updates[title] = html.div("run-title", html.tag("h2", run.name), _status(run))
            updates[details] = run_details(run)
            updates[log] = html.log_tail(run.log_tail()) or html.empty("The log is empty.")
            updates[stop] = gr.update(interactive=run.is_alive)
            updates[resume] = gr.update(interactive=run.can_resume)
        return updates

    def on_start(share_gpu: bool, name: str, method: Kind, typed: str) -> list[Updates]:
        path, count = preset_path(page.presets, name), whole_number(typed, "a number of steps")
        return [{page.run: launch.start_run(page.runs, path, method, count, share_gpu)}]

    def on_resume(share_gpu: bool, name: str, typed: str) -> None:
        count = whole_number(typed, "a number of steps")
        launch.resume_run(run_path(page.runs, name), count, share_gpu)

    def on_stop(name: str) -> Updates:
        try:
            launch.stop_run(run_path(page.runs, name))
        except InputError as error:
            return refusal.shown(error)
        return refusal.shown()

    def on_pick(event: gr.SelectData) -> Updates:
        return {page.run: str(event.value), **refusal.shown()}

    start_refusal.connect(start.click, on_start, [preset, kind, steps], [page.run])
    refusal.connect(resume.click, on_resume, [page.run, longer])
    on(stop.click, on_stop, page.run, refusal.outputs)
    on(table.select, on_pick, None, [page.run, *refusal.outputs])
    on(page.preset.change, lambda name: name or gr.skip(), page.preset, preset)
    on(page.load, lambda: next(iter(run_names(page.runs)), None), None, page.run)
    outputs = [preset, table, panel, title, details, log, stop, resume]
    tabs.keep_fresh(page, tab, 2, view, [page.run], outputs)


def run_table(runs: list[RunState], picked: RunState | None) -> html.Html:
    def row(run: RunState) -> html.Html:
        count = len(run.alarms)
        alarms = html.badge(f"{count} alarm{'s' * (count > 1)}", "warn") if count else ""
        cells = (
            html.tag("button", run.name),
            html.join(_status(run), " ", alarms),
            _progress(run),
            "" if run.seconds_left is None else _duration(run.seconds_left),
            " → ".join(verdict.figures([*run.result.values()][-1])[:2]) if run.result else "",
            _local_time(run.started),
        )
        return html.table_row(cells, classes="picked" if run is picked else "", pick=run.name)

    if not runs:
        return html.empty("There are no runs yet. Pick a preset above and press Start.")
    return html.table(_COLUMNS, map(row, runs))


def run_details(run: RunState) -> html.Html:
    parts = [html.notice(run.cause, "bad")] if run.cause else []
    if run.stage == PROBLEMS:
        return html.join(*parts, _adapted_problems(run))
    if run.is_alive and not run.step:
        parts.append(html.notice("Before step 1, it checks, loads the model and evaluates it."))
    if run.status == "stopping":
        parts.append(html.notice("It stops as soon as its last finished step is saved.", "warn"))
    comparisons = [*(run.result or {}).items(), *run.summary.get("also", {}).items()]
    parts += [_comparison(title, result) for title, result in comparisons]
    if (retention := run.summary.get("retention")) and retention["worse"]:
        parts.append(html.notice(verdict.describe_retention(retention), "bad"))
    if run.result == {}:
        parts.append(html.notice("Nothing was evaluated, so it is not known whether it improved."))
    alarms = (
        Problem(str(row.get("cause")), str(row.get("fix")), f"Alarm at step {row['step']}")
        for row in run.alarms
    )
    return html.join(*parts, html.problems(alarms, "warn"))


def _adapted_problems(run: RunState) -> html.Html:
    if not run.problems:
        return html.empty("No problem is finished yet.")
    header, *rows = problem_table(run.problems)
    table, words = html.table(header, map(html.table_row, rows)), "\n".join(run.conclusions)
    return html.join(table, html.tag("pre", words, classes="conclusions") if words else "")


def _status(run: RunState) -> html.Html:
    return html.badge(run.status, _TONES.get(run.status, "plain"))


def _progress(run: RunState) -> str:
    stage = "" if run.stage == "GRPO" else f" {run.stage}"
    if not run.steps:
        return f"step {run.step:,}{stage}" if run.step else ""
    filled = html.tag("span", style=f"width: {min(1, run.step / run.steps):.0%}")
    bar = html.tag("span", filled, classes="run-bar")
    return html.join(bar, f"{run.step:,} / {run.steps:,}{stage}")


def _comparison(title: str, result: Row) -> html.Html:
    gain = verdict.describe_gain(result).replace(" -> ", " → ")
    words = " ".join([gain, *verdict.describe_conditions(result)])
    tones: tuple[html.Tone, ...] = ("plain", "good", "bad")
    bold = html.tag("b", f"{title[0].upper()}{title[1:]}: ")
    return html.notice(html.join(bold, words), tones[verdict.direction(result)])


def _duration(seconds: float) -> str:
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{seconds:.0f} s" if seconds < 90 else f"{hours} h " * bool(hours) + f"{minutes} min"


def _local_time(moment: str) -> str:
    with suppress(ValueError):
        return f"{datetime.fromisoformat(moment).astimezone():%Y-%m-%d %H:%M}"
    return ""
