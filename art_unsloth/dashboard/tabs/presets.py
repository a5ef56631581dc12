"""The Presets tab: a form and its YAML, kept in step, with the memory plan beside them."""

import shlex
import sys
from pathlib import Path

from art_unsloth.dashboard import html, jobs
from art_unsloth.dashboard.controls import box, button, finding, row, select, waiting
from art_unsloth.dashboard.forms import memory, settings
from art_unsloth.dashboard.forms.editor import Editor
from art_unsloth.dashboard.html import Html
from art_unsloth.dashboard.page import Page, action
from art_unsloth.dashboard.presets import Draft, list_presets
from art_unsloth.dashboard.results import BackgroundJob, Result
from art_unsloth.dashboard.tabs import panels, picked_preset, picking_preset
from art_unsloth.errors import InputError, Problem


def view(page: Page) -> Html:
    name = picked_preset(page)
    drafts = {rest.partition("/")[0] for rest in page.under("draft/preset/")}
    try:
        editor = _editor(page)
    except InputError as error:  # its file is gone, or cannot be read
        kept = page.get(f"draft/preset/{name}/text")
        rescued = html.join(html.muted("Your unsaved text:"), html.block(kept)) if kept else ""
        picker = select("preset", "Preset", list_presets(page.presets), name, sets=picking_preset())
        return html.div("stack", row(picker), html.problems(error.problems), rescued)
    draft = editor.draft
    is_unsaved = {each: each in drafts for each in list_presets(page.presets)}
    is_unsaved[name] = draft.is_edited
    names = {each: each + " (unsaved)" * unsaved for each, unsaved in is_unsaved.items()}
    toolbar = row(
        select("preset", "Preset", names, name, sets={**picking_preset(), "saving": None}),
        button("Discard changes", sets={editor.prefix: None}, disabled=not draft.is_edited),
        button("Copy", sets={"saving": "copy", "save-as": None}),
        button("Check", check),
        button("Review and save", sets={"saving": "preset", "save-as": None}, kind="primary"),
    )
    saving = {"copy": draft.unused_name(draft.name), "preset": draft.name_to_save_as}
    suggested = saving.get(page.get("saving"))
    panel = panels.save_panel(page, draft, suggested, save) if suggested else html.div("")

    checked = page.result("check", None if draft.problems else _check_job(editor))
    checked = None if checked and checked.is_old else checked
    problems = [*draft.problems, *(_problems_of(checked) if checked else ())]
    text = draft.mask.hide(draft.text)
    side = html.div(
        "stack beside",
        html.tag("div", _status(editor, checked), page.message(check), id="preset-status"),
        html.tag("div", _plan(editor, checked), id="preset-memory"),
        memory.vram_box(page),
        box(editor.text_name, "YAML", text, lines=14, classes="code"),
        _command(draft),
    )
    form = html.div("stack", settings.whole_form(editor, problems), _preview(editor))
    return html.div("stack", toolbar, panel, html.div("columns", form, side))


def _editor(page: Page) -> Editor:
    return Editor(page, f"preset/{picked_preset(page)}")


def _check_job(editor: Editor) -> BackgroundJob:
    vram = memory.typed_vram(editor.page)
    return BackgroundJob(jobs.check, panels.TASK_SECONDS, editor.draft.usable_settings(), (vram,))


@action
def check(page: Page) -> None:
    page.start("check", _check_job(_editor(page)))


@action
def save(page: Page, suggested: str) -> None:
    editor = _editor(page)
    panels.save_as(page, editor.draft, suggested)
    page.update({editor.prefix: None, **picking_preset(editor.draft.name)})


def _problems_of(checked: Result) -> list[Problem]:
    reported = checked.value["problems"] if checked.value else ()
    return [*checked.problems, *(Problem(**each) for each in reported)]


def _status(editor: Editor, checked: Result | None) -> Html:
    draft = editor.draft
    if draft.is_edited and draft.is_stale:
        state = html.notice("The file has changed on disk since you began these changes.", "warn")
    elif draft.is_edited:
        state = html.notice("You have unsaved changes. This browser keeps them for you.", "warn")
    elif draft.is_shipped:
        state = html.notice("This is a shipped preset. Change what you like, and save a copy.")
    else:
        state = html.notice("All changes are saved.")
    if not checked:
        return html.join(state, settings.with_fixes(editor, draft.problems))
    if checked.is_running:
        return html.join(state, waiting(checked, "Checking the model, the tasks and the rewards…"))
    clean = html.notice("The check found no problems.", "good")
    if checked.warnings:
        clean = html.notice("Nothing would stop the run, but read the warnings.", "warn")
    notes = (
        html.notice(html.join(note, settings.fix_buttons(editor, note)))
        for note in (checked.value["notes"] if checked.value else ())
    )
    verdict = settings.with_fixes(editor, _problems_of(checked)) or clean
    return html.join(state, finding(checked, "", verdict, *notes))


def _plan(editor: Editor, checked: Result | None) -> Html:
    """There is only ever one plan on the page. The check's replaces the guess."""
    if checked and checked.value and "memory" in checked.value:
        return memory.memory_bar(editor, checked.value, "The check has measured your prompts.")
    config = editor.draft.config
    plan = memory.quick_plan(config, memory.typed_vram(editor.page)) if config else {}
    return memory.memory_bar(editor, plan, "It takes your prompts as short. Check measures them.")


def _preview(editor: Editor) -> Html:
    page, draft = editor.page, editor.draft
    if page.get("preview") != draft.name or draft.problems:
        return row(button("Preview the tasks", sets={"preview": draft.name}))
    read = panels.followed_tasks(page, "preview", draft.usable_settings())
    body = waiting(read, "Reading the tasks…")
    if not read.is_running:
        problems = settings.with_fixes(editor, panels.task_problems(read))
        body = finding(read, "", problems or panels.task_table(read.value))
    return html.card("Preview", "The tasks as they are read with these settings.", body)


def _command(draft: Draft) -> Html:
    """The command that trains with the saved preset, started the way that the dashboard was."""
    assert draft.path
    started, here = Path(sys.argv[0]), Path.cwd()
    script = ["python", str(started.with_name("train_agent.py"))]
    program = script if started.name == "dashboard.py" else ["art-unsloth"]
    path = draft.path.relative_to(here) if draft.path.is_relative_to(here) else draft.path
    options = ["--preset", draft.name] if draft.is_shipped else ["--config", str(path)]
    caption = "The same run from a terminal" + (", without the unsaved changes" * draft.is_edited)
    return html.div("", html.muted(caption), html.block(shlex.join(program + options)))
