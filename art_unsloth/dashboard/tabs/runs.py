"""The Runs tab: start, stop and resume runs, and see how each is doing."""

import json
from contextlib import suppress
from datetime import datetime
from typing import Any

from art_unsloth.dashboard import html, launch
from art_unsloth.dashboard.controls import box, button, checkbox, fold, row, select
from art_unsloth.dashboard.forms import settings
from art_unsloth.dashboard.forms.editor import Editor
from art_unsloth.dashboard.forms.fields import TEACHER, setting_fields
from art_unsloth.dashboard.html import Html
from art_unsloth.dashboard.metrics import WARM_START
from art_unsloth.dashboard.page import Page, action
from art_unsloth.dashboard.presets import Draft, list_presets, preset_path
from art_unsloth.dashboard.runs import (
    PROBLEMS,
    LaunchRecord,
    RunState,
    list_runs,
    read_run,
    run_path,
)
from art_unsloth.dashboard.tabs import gains, picked_preset, picked_run, picking_preset, picking_run
from art_unsloth.errors import InputError, Problem
from art_unsloth.runs.folder import RunFolder
from art_unsloth.sweeps import describe_trial
from art_unsloth.testtime.report import problem_table
from art_unsloth.testtime.run import ADAPT_MAY_CHANGE
from art_unsloth.training.evaluation import verdict
from art_unsloth.training.resume import MAY_CHANGE

_TONES: dict[str, html.Tone] = {"running": "good", "stopping": "warn", "failed": "bad"}
_COLUMNS = ("Run", "Status", "Progress", "Time left", "Before → after", "Started")
_METHODS = {"train": "GRPO", "sft": "Supervised only", "sweep": "A sweep of learning rates"}
# By the kind of run: the settings that a resume may change, and the one that makes it longer.
_ON_RESUME = {
    "grpo": (MAY_CHANGE, "grpo.max_steps"),
    "sft": ((*MAY_CHANGE, "sft.max_steps", "sft.num_train_epochs"), "sft.max_steps"),
    "adapt": (ADAPT_MAY_CHANGE, "benchmark.max_problems"),
}


def view(page: Page) -> Html:
    runs, name, preset = list_runs(page.runs), picked_run(page), _preset_to_run(page)
    run = next((each for each in runs if each.name == name), None)
    page.refresh_in(1 if any(each.is_alive for each in runs) else 3)
    unsaved = html.notice(f"{preset} has unsaved changes, which a run would not have.", "warn")
    return html.div(
        "stack",
        row(
            select(
                "to-run", "Preset to run", list_presets(page.presets), preset, sets={"steps": None}
            ),
            select("method", "Method", _METHODS, "train"),
            box("steps", "Steps", placeholder="as in the preset"),
            checkbox("force", "Even if it may not fit"),
            button("Start", start, kind="primary"),
        ),
        html.div("", unsaved if page.get(f"draft/preset/{preset}/text") else ""),
        page.message(start),
        html.tag("div", run_table(runs, run), id="run-table"),
        _panel(page, run) if run else "",
    )


def _preset_to_run(page: Page) -> str:
    return page.get("to-run") or picked_preset(page)


@action
def start(page: Page) -> None:
    method: Any = page.get("method") if page.get("method") in _METHODS else "train"
    steps = page.number("steps", "a number of steps")
    options = [f"--max-steps={steps}"] * bool(steps)
    options += ["--force"] * (page.get("force") == "true" and method != "sweep")
    preset = preset_path(page.presets, _preset_to_run(page))
    name = launch.start_run(page.runs, preset, method, options, page.share_gpu)
    page.update(picking_run(name) | {"force": None, "steps": None})


@action
def stop(page: Page, name: str) -> None:
    launch.stop_run(run_path(page.runs, name))


@action
def resume(page: Page, name: str) -> None:
    run, changes = read_run(run_path(page.runs, name)), dict[str, Any]()
    if run.has_begun and not run.sweep:
        allowed, length = _ON_RESUME[RunFolder(run.path).kind]
        old = Draft.of_run(page.presets, run.path).usable_settings()
        new = Editor(page, f"run/{name}").draft.usable_settings()
        if steps := page.number("resume-to", "a number of steps"):
            section, key = length.split(".")
            new[section][key] = steps
        for section, _, key in (each.partition(".") for each in allowed):
            if key and old[section][key] != new[section][key]:
                changes[f"{section}.{key}"] = new[section][key]
    launch.resume_run(page.runs, name, changes, page.get("force") == "true", page.share_gpu)
    page.update({"force": None, f"draft/run/{name}/sent": "yes"})


@action
def copy_settings(page: Page, name: str) -> None:
    draft = Draft.of_run(page.presets, run_path(page.runs, name))
    draft.save(draft.name_to_save_as)
    page.update(picking_preset(draft.name) | {"tab": "presets"})


def run_table(runs: list[RunState], picked: RunState | None) -> Html:
    def cells(run: RunState) -> list[object]:
        count = len(run.alarms)
        alarms = html.badge(f"{count} alarm{'s' * (count > 1)}", "warn") if count else ""
        return [
            html.tag("button", run.name),
            html.join(_status(run), " ", alarms),
            _progress(run),
            "" if run.seconds_left is None else html.duration(run.seconds_left),
            _before_and_after(run),
            _local_time(run.started),
        ]

    if not runs:
        return html.empty("There are no runs yet. Begin in the Start tab, or pick a preset above.")
    attributes = [
        {"classes": "picked" * (run is picked), "data_set": json.dumps(picking_run(run.name))}
        for run in runs
    ]
    return html.table(_COLUMNS, map(cells, runs), attributes)


def _before_and_after(run: RunState) -> str:
    """Over all its stages."""
    if not (stages := [*(run.result or {}).values()]):
        return ""
    first = next(each for each in stages if each["metric"] == stages[-1]["metric"])
    return " → ".join(verdict.figures(stages[-1] | {"before": first["before"]})[:2])


def _panel(page: Page, run: RunState) -> Html:
    editor, launched, draft = None, LaunchRecord.read(run.path), f"draft/run/{run.name}/"
    if page.get(f"{draft}sent") and run.status != "starting":  # a refusal keeps what was typed
        page.update({f"{draft}sent": None} if run.refusal else {draft: None, "resume-to": None})
    with suppress(InputError):  # its settings are damaged, which a resume will say
        if run.can_resume and not run.sweep:
            editor = Editor(page, f"run/{run.name}")
    buttons = [button("Stop", stop, run.name, kind="stop")] if run.is_alive else []
    if run.can_resume and not (run.sweep and run.status == "finished"):
        limit = "Resume up to problem" if run.stage == PROBLEMS else "Resume up to step"
        buttons += [] if run.sweep else [box("resume-to", limit, placeholder="as planned")]
        buttons.append(button("Resume", resume, run.name))
    links = _links(page, run) if run.has_begun else []
    if launched and launched.preset and not run.has_begun:
        to_preset = picking_preset(launched.preset) | {"tab": "presets"}
        links.append(button("Open its preset", sets=to_preset))
    details = html.tag(
        "div",
        html.div("run-title", html.tag("h2", run.name), _status(run)),
        row(*buttons),
        page.message(stop, resume, copy_settings),
        row(*links),
        html.div("stack", run_details(run, editor)),
        _resume_form(editor, run) if editor else "",
        classes="stack",
        id="run-details",
    )
    log = html.log_tail(run.log_tail()) or html.empty("The log is empty.")
    return html.div("columns", details, html.tag("div", log, id="run-log"))


def _links(page: Page, run: RunState) -> list[Html]:
    plotted = [run.name + WARM_START] if run.stage == "warm start" or not run.step else [run.name]
    if not RunFolder(run.path).warm_start.path.is_dir():
        plotted = [run.name]
    if run.sweep:
        plotted = [f"{run.name}/{x}" for x in run.sweep["trials"] if (run.path / x).is_dir()]
    is_shown = {*plotted} <= {*json.loads(page.get("plots", "[]"))}
    anew = {} if is_shown else {"plots": json.dumps(plotted), "from": None, "to": None}
    links = [button("See metrics", sets={**anew, "tab": "metrics"})]
    if not run.sweep:
        use = "primary" if run.status == "finished" else ""
        links += [
            button("See rollouts", sets=picking_run(run.name) | {"tab": "rollouts"}),
            button("Use or download it", sets=picking_run(run.name) | {"tab": "use"}, kind=use),
            button("Copy its settings", copy_settings, run.name),
        ]
    elif run.status == "finished":
        links.append(button("Use or download it", sets=picking_run(run.name) | {"tab": "use"}))
    return links


def _changeable(run: RunState) -> list[str]:
    allowed = _ON_RESUME[RunFolder(run.path).kind][0]
    return [k for k in setting_fields() if k in allowed or k.startswith(f"{TEACHER}.")]


def _resume_form(editor: Editor, run: RunState) -> Html:
    problems = editor.draft.problems
    return fold(
        "resume",
        "Change settings for the resume" + " (changed)" * editor.draft.is_edited,
        html.muted("Only these can change in the middle of a run. For others, copy its settings."),
        row(button("Discard changes", sets={editor.prefix: None}, kind="small")),
        settings.fields(editor, _changeable(run), problems) if editor.draft.config else "",
        is_open=bool(problems),
    )


def run_details(run: RunState, editor: Editor | None = None) -> Html:
    def fixable(message: str, tone: html.Tone) -> Html:
        buttons = settings.fix_buttons(editor, message, _changeable(run)) if editor else ""
        return html.notice(html.join(message, buttons), tone)

    parts = [fixable(f"The last resume was refused. {run.refusal}", "warn")] if run.refusal else []
    parts += [fixable(run.cause, "bad")] if run.cause else []
    if run.stage == PROBLEMS:
        return html.join(*parts, _adapted_problems(run))
    if run.sweep:
        return html.join(*parts, _sweep(run), gains.of_run(run))
    if run.is_alive and not run.step:
        parts.append(html.notice("Before step 1, it checks, loads the model and evaluates it."))
    if run.status == "stopping":
        parts.append(html.notice("It stops as soon as its last finished step is saved.", "warn"))
    alarms = (
        Problem(str(each.get("cause")), str(each.get("fix")), f"Alarm at step {each['step']}")
        for each in run.alarms
    )
    return html.join(*parts, gains.of_run(run), *(fixable(str(each), "warn") for each in alarms))


def _sweep(run: RunState) -> Html:
    def cells(name: str, values: dict[str, Any]) -> list[object]:
        scores = (each["scores"].get(name, "") for each in rounds)
        shown = ("failed" if x is None else x if x == "" else f"{x:.3f}" for x in scores)
        winner = html.badge("winner", "good") if name == run.sweep.get("winner") else ""
        return [html.join(name, " ", winner), describe_trial(values), *shown]

    rounds = run.sweep["rounds"]
    header = ["Trial", "Settings", *(f"At step {each['step']}" for each in rounds)]
    table = html.table(header, (cells(*each) for each in run.sweep["trials"].items()))
    about = "These are validation scores. After each round, the worse half of the trials drops out."
    return html.tag("div", html.muted(about), table, id="sweep")


def _adapted_problems(run: RunState) -> Html:
    if not run.problems:
        return html.empty("No problem is finished yet.")
    header, *rows = problem_table(run.problems)
    words = html.block("\n".join(run.conclusions)) if run.conclusions else ""
    return html.join(html.table(header, rows), words)


def _status(run: RunState) -> Html:
    return html.badge(run.status, _TONES.get(run.status, "plain"))


def _progress(run: RunState) -> str:
    if run.summary and not run.steps and "warm_start" in run.summary:
        return "warm start only"
    stage = "" if run.stage == "GRPO" else f" {run.stage}"
    if not run.steps:
        return f"step {run.step:,}{stage}" if run.step else ""
    filled = html.tag("span", style=f"width: {min(1, run.step / run.steps):.0%}")
    bar = html.tag("span", filled, classes="run-bar")
    return html.join(bar, f"{run.step:,} / {run.steps:,}{stage}")


def _local_time(moment: str) -> str:
    with suppress(ValueError):
        return f"{datetime.fromisoformat(moment).astimezone():%Y-%m-%d %H:%M}"
    return ""
