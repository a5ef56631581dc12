"""A task's own answers, as a model could write them."""

import json
from collections.abc import Mapping

from art_unsloth.rewards.answers.finding import final_answer
from art_unsloth.rewards.answers.prose import whole_object
from art_unsloth.rewards.forms import instructions
from art_unsloth.types import Task


def reference_answer(task: Task) -> str | None:
    return next(map(short_answer, references_of(task)), None)


def references_of(task: Task) -> list[str]:
    # A mapping is a reply only if the prompt names its keys. Others hold what a checker needs.
    if isinstance(task.answer, Mapping):
        asked = instructions(task).lower()
        is_asked = all(str(key).lower() in asked for key in ("json", *task.answer))
        return [json.dumps(dict(task.answer), default=str)] if is_asked else []
    listed = task.answer if isinstance(task.answer, list | tuple) else [task.answer]
    texts = [str(each) for each in listed if isinstance(each, str | int | float)]
    return [text for text in texts if text.strip()]


def short_answer(reference: str) -> str:
    """A worked solution's own final answer."""
    if whole_object(reference) is not None:
        return reference
    found = final_answer(reference)
    return found.text.strip() if found.marked and found.text.strip() else reference
