"""The panels that several tabs show: a preset's tasks, and a draft's changes before it is saved."""

import difflib
from typing import Any

from art_unsloth.config.loading import Settings
from art_unsloth.dashboard import html, jobs
from art_unsloth.dashboard.controls import box, button, row
from art_unsloth.dashboard.page import Action, Page
from art_unsloth.dashboard.presets import Draft
from art_unsloth.dashboard.results import BackgroundJob, Result, digest
from art_unsloth.errors import Problem

TASK_SECONDS = 300  # a data set from the hub has to be downloaded first
_SHAPING_TASKS = ("data", "env", "rewards", "sandbox", "benchmark")
_TASKS_SHOWN = 5


def followed_tasks(page: Page, name: str, settings: Settings) -> Result:
    own = {section: settings[section] for section in _SHAPING_TASKS}
    return page.follow(
        name, BackgroundJob(jobs.read_tasks, TASK_SECONDS, own, (page.get("reread"),))
    )


def task_problems(read: Result) -> list[Problem]:
    return [*read.problems, *(Problem(**each) for each in (read.value or {}).get("problems", ()))]


def reread_button(page: Page) -> html.Html:
    """For a fault that is not in the files, such as a lost connection to the hub."""
    return button("Read them again", sets={"reread": digest(page.get("reread"))})


def task_table(read: dict[str, Any]) -> html.Html:
    def cells(task: dict[str, Any]) -> list[str]:
        said = (m["content"] for m in task["prompt"] if m["role"] != "system")
        prompt = "\n".join(said) or f"The environment makes it from seed {task['seed']}."
        answer = "none" if task["answer"] is None else html.as_text(task["answer"])
        return [html.shortened(each, 400) for each in (prompt, answer)]

    if not (tasks := read["tasks"][:_TASKS_SHOWN]):
        return html.Html()
    facts = f"These are the first {len(tasks)} of {read['count']:,} tasks."
    if labels := tasks[0].get("labels"):
        facts += f" Their answers are {len(labels)} labels."
    if unused := read["unused_columns"]:
        facts += f" The model does not see these columns: {', '.join(unused)}."
    system = (m["content"] for m in tasks[0]["prompt"] if m["role"] == "system")
    return html.join(
        html.muted(facts),
        *(html.notice(f"System prompt: {html.shortened(each, 2000)}") for each in system),
        html.table(["Prompt", "Answer"], map(cells, tasks)),
    )


def save_panel(page: Page, draft: Draft, name: str, save: Action) -> html.Html:
    """`save` gets the suggested name, and finds a typed one under save-as."""
    explanation = "A new name saves a copy, and leaves the original as it is."
    if draft.is_shipped or not draft.path:
        explanation = "The original stays as it is, so this is saved as a copy."
    classes = {"+": "diff-line good", "-": "diff-line bad"}
    diff = [*difflib.unified_diff(draft.saved_text.splitlines(), draft.text.splitlines(), n=2)]
    lines = [html.div(classes.get(x[0], ""), "⋯" if x[0] == "@" else x) for x in diff[2:]]
    return html.card(
        f"Changes to {draft.name}",
        explanation,
        html.block(*lines) if lines else html.notice("Nothing was changed."),
        page.message(save),
        row(
            box("save-as", "Save as", name),
            button("Save", save, name, kind="primary"),
            button("Cancel", sets={"saving": None, "save-as": None}),
        ),
        id="save-panel",
    )


def save_as(page: Page, draft: Draft, suggested: str) -> None:
    draft.save(page.get("save-as", suggested).strip())
    page.update({"saving": None, "save-as": None})
