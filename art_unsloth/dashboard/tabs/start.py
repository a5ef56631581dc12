"""The Start tab: from the user's file or agent to a run, with no YAML and no key to know."""

import ast
from contextlib import suppress
from pathlib import Path
from typing import Any

from art_unsloth.config import load_config
from art_unsloth.dashboard import html, jobs, launch
from art_unsloth.dashboard.controls import (
    MAX_UPLOAD_BYTES,
    box,
    button,
    finding,
    fold,
    grid,
    row,
    select,
    upload,
    waiting,
)
from art_unsloth.dashboard.forms import memory, settings
from art_unsloth.dashboard.forms.editor import START, Editor
from art_unsloth.dashboard.html import Html
from art_unsloth.dashboard.page import Page, action
from art_unsloth.dashboard.presets import Draft, preset_path
from art_unsloth.dashboard.results import BackgroundJob, Result
from art_unsloth.dashboard.tabs import panels, picking_preset, picking_run
from art_unsloth.data.files import SUFFIXES
from art_unsloth.errors import Problem
from art_unsloth.preflight.probe import probe_findings
from art_unsloth.training.rescue.plan import LONGER_CAP

_FOR_A_CPU = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SUGGESTED = [f"Qwen/Qwen2.5-{size}B-Instruct" for size in (7, 3, 1.5, 0.5)]
# Each model that is offered, and the preset whose settings it starts from.
_MODELS = {
    **dict.fromkeys(_SUGGESTED, "qwen-7b"),
    "unsloth/Llama-3.1-8B-Instruct": "llama-8b",
    "Qwen/Qwen3-4B": "qwen3-4b",
    "Qwen/Qwen3-1.7B": "qwen3-1.7b",
    _FOR_A_CPU: "smol-demo",
}
_COLUMNS = ("data.prompt_column", "data.answer_column")  # picked for one file, and dropped with it
_PROBE_SECONDS = 7200  # the weights may have to be downloaded
_NO_ANSWERS = (
    "No task has an answer, so nothing can tell a right reply from a wrong one. Pick the column "
    "that has the answers, or choose another reward under “All other settings”."
)
_PLAN_TONES: dict[str, html.Tone] = {"larger_model": "warn", "already_solved": "warn"}


def view(page: Page) -> Html:
    editor, suggestion = Editor(page, START), _suggested_model(page)
    if not editor.draft.config:
        again = button("Start again", sets={editor.prefix: None})
        return html.join(html.problems(editor.draft.problems), row(again))
    chosen = _written(editor.draft, "model.name")
    draft = _completed(editor.draft, page)
    if not draft.value("data.train"):
        later = html.empty("Next you will see how the rows were read, and try a model on them.")
        if draft.value("env.agent") or draft.value("env.command"):
            later = html.notice("Your agent needs tasks to work on. Upload a file of them.", "warn")
        return html.div("stack guide", _source(editor), later)
    read = None if draft.problems else panels.followed_tasks(page, START, draft.usable_settings())
    cards = [_source(editor), _rows(editor, read), _model(editor, str(chosen or ""), suggestion)]
    cards.append(_probe(editor, can_go=bool(read and read.value and read.value["tasks"])))
    rest = fold(START, "All other settings", settings.whole_form(editor, draft.problems))
    return html.div("stack guide", *cards, rest)


def _written(draft: Draft, key: str) -> Any:
    section, name = key.split(".")
    return (draft.written.get(section) or {}).get(name)


def _completed(draft: Draft, page: Page) -> Draft:
    """Adds the model and its preset. They are not kept, as the suggestion follows the GPU."""
    model = _written(draft, "model.name") or _suggested_model(page)
    other = "qwen-7b" if memory.typed_vram(page) or memory.own_vram() else "smol-demo"
    draft.set_text(f"extends: {_MODELS.get(model, other)}\n\n{draft.text}")
    draft.set_value("model.name", model)
    return draft


def _suggested_model(page: Page) -> str:
    """The largest Qwen2.5 that fits with room to spare, or else the smallest."""
    if not (vram := memory.typed_vram(page) or memory.own_vram()):
        return _FOR_A_CPU
    for name in _SUGGESTED:
        plan = memory.quick_plan(load_config(_MODELS[name], {"model.name": name}), vram)
        if plan["memory"]["verdict"] == "fits":
            break
    return name


def _source(editor: Editor) -> Html:
    page, source = editor.page, editor.draft.value("data.train")
    where = "A path on the dashboard's machine, or a data set on the Hub such as openai/gsm8k."
    anew = {editor.name(key): "" for key in _COLUMNS if _written(editor.draft, key)}
    agent = fold(
        "agent",
        "Train the model inside my own agent",
        html.muted("The agent is given each task, and calls the model through the OpenAI API."),
        row(upload("Upload the agent's Python file", take_agent, [".py"])),
        page.message(take_agent),
        settings.fields(editor, ["env.agent", "env.command"], editor.draft.problems),
    )
    return html.card(
        "1. Your task",
        "Bring a file with one task in each row: a question or a text, and its right answer.",
        row(
            upload("Upload a file", take_file, SUFFIXES),
            html.muted(f"CSV, Excel, JSON Lines or Parquet, of up to {MAX_UPLOAD_BYTES >> 20} MiB"),
        ),
        page.message(take_file),
        row(
            box(
                editor.name("data.train"),
                "Or its path",
                html.as_text(source or ""),
                help=where,
                sets=anew,
            ),
            button("Start again", sets={editor.prefix: None, "result/probe": None})
            if editor.page.get(editor.text_name)
            else "",
        ),
        agent,
    )


@action
def take_file(page: Page, path: str) -> None:
    editor = Editor(page, START)
    for key in _COLUMNS:
        if _written(editor.draft, key):
            editor.draft.set_value(key, None)
    editor.draft.set_value("data.train", path)
    editor.keep()


@action
def take_agent(page: Page, path: str) -> None:
    """It guesses the function, without running the file."""
    names = []
    with suppress(SyntaxError, ValueError):  # the probe names such a fault
        for node in ast.parse((page.presets / path).read_bytes()).body:
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                taken = [each.arg for each in node.args.args]
                names += [node.name] * (
                    len(taken) > 1 and ("client" in taken or taken[0] == "task")
                )
    editor = Editor(page, START)
    editor.draft.set_value("env.agent", f"{path}:{names[-1]}" if names else None)
    editor.draft.set_value("env.command", None if names else ["python", path, "{prompt}"])
    editor.keep()
    guess = f"Its function {names[-1]} will be called" if names else "It will be run as a program"
    page.say(take_agent, [Problem(f"{guess} for each task.", "If not, change it below.")], "plain")


def _rows(editor: Editor, read: Result | None) -> Html:
    def column(key: str, label: str) -> Html:
        guess = found.get(key.removeprefix("data."))
        chosen = html.as_text(editor.value(key) or "")
        automatic = f"found by itself: {guess[0]}" if guess and not chosen else "find it by itself"
        choices = {"": automatic} | {name: name for name in found.get("columns", ())}
        return select(editor.name(key), label, choices, chosen)

    found = (read and read.value) or {}
    if read is None:
        body = settings.with_fixes(editor, editor.draft.problems)
    elif read.is_running:
        body = waiting(read, "Reading the tasks…")
    elif problems := panels.task_problems(read):
        body = finding(
            read, "", settings.with_fixes(editor, problems), row(panels.reread_button(editor.page))
        )
    else:
        is_unscored = found["columns"] and all(x["answer"] is None for x in found["tasks"])
        is_unscored = is_unscored and not {"rewards", "env"} & editor.draft.written.keys()
        warning = html.notice(_NO_ANSWERS, "warn") if is_unscored else ""
        body = finding(read, "", warning, panels.task_table(found))
    system = editor.draft.mask.hide(editor.value("data.system_prompt") or "")
    return html.card(
        "2. How it was read",
        "Check that the model is asked what you mean, and is held to the right answers.",
        grid(
            column("data.prompt_column", "The model reads the column"),
            column("data.answer_column", "The right answer is in"),
            box(
                editor.name("data.system_prompt"),
                "Instructions for every task (optional)",
                system,
                lines=2,
            ),
        ),
        body,
        id="start-rows",
    )


def _model(editor: Editor, chosen: str, suggestion: str) -> Html:
    page, config = editor.page, editor.draft.config
    models = {"": f"{suggestion} (suggested)"} | {name: name for name in _MODELS}
    other = button("Another model…", kind="small", data_focus=editor.name("model.name"))
    plan = memory.quick_plan(config, memory.typed_vram(page)) if config else {}
    limit = editor.value("grpo.max_time") or ""
    return html.card(
        "3. Model",
        "A larger model learns harder tasks, and takes longer.",
        grid(
            select(editor.name("model.name"), "Model to train", models, chosen, help=other),
            memory.vram_box(page),
            box(editor.name("grpo.max_time"), "End within", str(limit), placeholder="such as 8h"),
        ),
        memory.memory_bar(editor, plan, "The probe measures your prompts."),
        id="start-model",
    )


def _probe_job(draft: Draft) -> BackgroundJob:
    own = draft.usable_settings()
    return BackgroundJob(
        jobs.probe, _PROBE_SECONDS, own, gpu=launch.gpu_for(own["model"]["device"])
    )


def _probe(editor: Editor, can_go: bool) -> Html:
    page, draft = editor.page, editor.draft
    result = page.result("probe", None if draft.problems else _probe_job(draft))
    if result is None:
        body = Html()
    elif result.is_running:
        note = " It has the settings from before your last change." * result.is_old
        body = waiting(result, f"Trying the model, which takes a few minutes.{note}", "probe")
    else:
        found = _findings(result.value) if result.value else ""
        body = finding(result, "Probe again.", settings.with_fixes(editor, result.problems), found)
    plan = result.value["plan"] if result and result.value and not result.is_old else None
    label = "Train with this plan" if plan else "Train without a probe"
    is_idle = can_go and not (result and result.is_running)
    return html.card(
        "4. Try it, then train",
        "A probe tries the model on a few tasks, and says how it can learn them and in what time.",
        body,
        row(
            button("Probe", probe, kind="" if plan else "primary", disabled=not is_idle),
            button(
                "Train anyway" if plan in _PLAN_TONES else label,
                train,
                kind="primary" if plan and plan not in _PLAN_TONES else "",
                disabled=not is_idle,
            ),
        ),
        page.message(probe, train),
        id="start-probe",
    )


def _findings(found: dict[str, Any]) -> Html:
    def cells(example: dict[str, Any]) -> list[str]:
        scores = (
            f"{k} {'unscored' if x is None else f'{x:g}'}" for k, x in example["scores"].items()
        )
        return [
            *(html.shortened(example[part], 300) for part in ("prompt", "reply")),
            ", ".join(scores),
        ]

    is_done = found["is_automatic"] or found["plan"] == "longer_cap"
    advice = found["advice"] + " The run does that by itself." * is_done
    tone = _PLAN_TONES.get(found["plan"], "good")
    return html.join(
        html.notice(html.join(html.tag("b", "Plan: "), advice), tone),
        html.tag("ul", *(html.tag("li", line.strip()) for line in probe_findings(found))),
        html.table(["Task", "A real reply", "Scores"], map(cells, found["examples"])),
    )


@action
def probe(page: Page) -> None:
    draft = _completed(Editor(page, START).draft, page)
    job = _probe_job(draft)
    if not page.share_gpu:
        launch.require_free_gpu(page.runs, job.settings["model"]["device"])
    page.start("probe", job)


@action
def train(page: Page) -> None:
    """The settings are saved as a preset, so that the run can be changed and repeated."""
    draft = _completed(Editor(page, START).draft, page)
    job = _probe_job(draft)
    found = page.result("probe", job)
    if found and found.value and not found.is_old and found.value["plan"] == "longer_cap":
        cap = LONGER_CAP * found.value["max_completion_length"]
        draft.set_value("grpo.max_completion_length", cap)
    if not page.share_gpu:
        launch.require_free_gpu(page.runs, job.settings["model"]["device"])
    assert draft.config
    draft.save(draft.unused_name(Path(draft.config.data.sources[0].source).name.partition(".")[0]))
    run = launch.start_run(page.runs, preset_path(page.presets, draft.name), share_gpu=True)
    page.update({**picking_preset(draft.name), **picking_run(run), "plots": None, "tab": "runs"})
