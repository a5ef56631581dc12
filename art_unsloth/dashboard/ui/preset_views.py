"""A draft's state, command and first tasks, as HTML."""

from typing import Any

from art_unsloth.dashboard.services.draft import Draft
from art_unsloth.dashboard.ui import text
from art_unsloth.errors import ExplainedError

_PREVIEWED = 5
_PREVIEW_CHARACTERS = 400


def status(draft: Draft) -> text.Html:
    if draft.problems:
        return text.problems(draft.problems)
    if draft.is_edited:
        return text.notice("You have unsaved changes.", "warn")
    if draft.is_shipped:
        return text.notice("This is a shipped preset. Change what you like, and save it as a copy.")
    return text.notice("All changes are saved.")


def command(draft: Draft) -> text.Html:
    caption = "The same run from a terminal" + (", without the unsaved changes" * draft.is_edited)
    return text.join(text.tag("div", caption, classes="muted"), text.block(draft.command()))


def preview(draft: Draft) -> text.Html:
    try:
        tasks, total = draft.first_tasks(_PREVIEWED)
    except ExplainedError as error:
        return text.problems(error.problems)
    caption = text.tag("div", f"The first {len(tasks)} of {total:,} tasks", classes="muted")
    return text.join(caption, text.table(["Prompt", "Answer"], map(_task_cells, tasks)))


def _task_cells(task: dict[str, Any]) -> list[str]:
    prompt = "\n".join(message["content"] for message in task["prompt"])
    prompt = prompt or f"The environment makes it from seed {task['seed']}."
    answer = "none" if task["answer"] is None else task["answer"]
    return [text.shortened(each, _PREVIEW_CHARACTERS) for each in (prompt, answer)]
