"""Telling the model how to answer, where the user's prompts do not.

The words go into the system message. Copies of a task are then found as before, and `serve` and the
exports, which carry that message, ask the model as it was trained.
"""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from art_unsloth.config.schema import DataSettings
from art_unsloth.data.answers import options_in
from art_unsloth.data.layout import LABELS, shared_system_prompt, with_system_prompt
from art_unsloth.rewards.answers.maths import looks_like_maths
from art_unsloth.rewards.answers.numbers import lone_number
from art_unsloth.rewards.answers.words import label_key
from art_unsloth.rewards.forms import PLAIN, asked_forms, instructions
from art_unsloth.types import Message, Task

_ASK_FOR_A_MARK = 'End your reply with "Answer:" followed by your final answer.'
_ASKS_FOR_A_FORM = re.compile(
    r"\b(?:only|just) (?:the|a|one|with)\b|\b(?:one|single) (?:word|number|letter)\b"
    r"|\b(?:number|answer|letter) (?:only|alone)\b|nothing (?:but|else)",
    re.IGNORECASE,
)
_MOST_LABELS, _MOST_VALUES_OF_A_FIELD, _MOST_WORDS = 200, 30, 8
_LOOKED_AT = 100


def instructed(
    sources: Sequence[list[Task]], data: DataSettings, is_graded: bool
) -> list[list[Task]]:
    """Each source's tasks with their labels, and their instruction if `correctness` grades them."""
    found = [data.labels or ([] if data.as_written else _labels_of(tasks)) for tasks in sources]
    done = []
    for tasks, own in zip(sources, found, strict=True):
        # Sources with the same labels share them all, however few rows one of them has.
        alike = (
            other
            for other, theirs in zip(found, sources, strict=True)
            if _are_answered_from(other, tasks) or _are_answered_from(own, theirs)
        )
        shared = (label for other in alike for label in other)
        labels = tuple(dict.fromkeys(shared) if len(sources) > 1 else own)
        is_wanted = is_graded or data.labels or isinstance(data.answer_column, list)
        text = _instruction(tasks, labels) if is_wanted and not data.as_written else ""
        done.append([_asked(task, labels, text) for task in tasks] if labels or text else tasks)
    return done


def asked_like(
    training: Sequence[Task], others: list[Task], data: DataSettings, is_graded: bool
) -> list[Task]:
    """As training tasks of the same kind are asked, if there are any."""

    def has_fields(tasks: Iterable[Task]) -> bool:
        return any(isinstance(task.answer, Mapping) for task in tasks)

    ways = {(task.labels, task.instruction): task for task in training}
    fitting = [
        (labels, text)
        for (labels, text), task in ways.items()
        if has_fields([task]) == has_fields(others)
        and (not labels or _are_answered_from(labels, others))
    ]
    text = next(iter(ways))[1] if ways else ""
    system = shared_system_prompt(task.prompt for task in training)
    system = system and system.removesuffix(text).rstrip("\n") if text else system
    others = [
        replace(t, prompt=with_system_prompt(t.prompt, system)) if t.prompt else t for t in others
    ]
    if fitting:
        return [_asked(task, *max(fitting)) for task in others]
    return instructed([others], data.model_copy(update={"labels": None}), is_graded)[0]


def _are_answered_from(labels: Sequence[str], tasks: Sequence[Task]) -> bool:
    keys = {*map(label_key, labels)}
    return 2 * sum(label_key(str(task.answer)) in keys for task in tasks) >= len(tasks) > 0


def with_instruction(messages: list[Message], text: str) -> list[Message]:
    if not (text and messages) or text in messages[0]["content"]:
        return messages
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": text}, *messages]
    return [{**messages[0], "content": f"{messages[0]['content']}\n\n{text}"}, *messages[1:]]


def _asked(task: Task, labels: tuple[str, ...], text: str) -> Task:
    prompt = with_instruction(task.prompt, text)
    return replace(task, prompt=prompt, labels=task.labels or labels, instruction=text)


def _labels_of(tasks: Sequence[Task]) -> list[str]:
    if not tasks or options_in(tasks[0].question):
        return []
    info, answer = tasks[0].info, tasks[0].answer
    is_named_so = "answer" not in info and any(info.get(name) == answer for name in LABELS)
    return _small_set(((task.question, task.answer) for task in tasks), _MOST_LABELS, is_named_so)


def _small_set(pairs: Iterable[tuple[str, Any]], most: int, is_named_so: bool = False) -> list[str]:
    """The answers, if they recur so often that a new task is unlikely to bring another."""
    spellings, questions = dict[str, str](), set[tuple[str, str]]()
    for question, answer in pairs:
        if isinstance(answer, str | int) and (label := str(answer).strip()):
            key = label_key(label)
            spellings.setdefault(key, label)
            questions.add((question, key))
        if len(spellings) > most or isinstance(answer, list | tuple | Mapping | float):
            return []
    counts, labels = Counter(label for _, label in questions), sorted(spellings.values())
    singles = sum(count == 1 for count in counts.values())
    if len(labels) < 2 or any(label.count(" ") >= _MOST_WORDS or "\n" in label for label in labels):
        return []
    if is_named_so:
        return labels if singles <= len(questions) / 2 else []
    is_maths = any(lone_number(x) or looks_like_maths(x) or len(x) == 1 for x in labels)
    recurs = len(labels) <= len(questions) / 3 and singles <= len(questions) / 10
    return labels if recurs and not is_maths else []


def _instruction(tasks: Sequence[Task], labels: Sequence[str]) -> str:
    answered = [task for task in tasks if task.answer is not None and task.prompt]
    sample = answered[:: len(answered) // _LOOKED_AT + 1]

    def mostly(holds: Callable[[Task], object]) -> bool:
        return 2 * sum(bool(holds(task)) for task in sample) >= len(sample)

    def are_named(words: Iterable[object]) -> bool:
        wanted = [_spaced(str(word)) for word in words]
        return mostly(lambda task: all(x in _spaced(instructions(task)) for x in wanted))

    if sample and isinstance(sample[0].answer, Mapping):
        fields = [task for task in answered if isinstance(task.answer, Mapping)]
        names = dict.fromkeys(name for task in fields for name in task.answer)
        return "" if are_named(["json", *names]) else _ask_for_fields(fields, names)
    if labels:
        return "" if are_named(labels) else f"Answer with one of these labels: {_listed(labels)}"
    has_form = mostly(
        lambda t: asked_forms(t, False) != PLAIN or _ASKS_FOR_A_FORM.search(instructions(t))
    )
    return (
        ""
        if has_form or (sample[0].answer and str(sample[0].answer)[0] == "{")
        else _ASK_FOR_A_MARK
    )


def _ask_for_fields(tasks: Sequence[Task], names: Iterable[str]) -> str:
    lines = ["Reply with one JSON object that has these keys:"]
    for name in names:
        values = [(task.question, task.answer.get(name)) for task in tasks]
        labels = _small_set(values, _MOST_VALUES_OF_A_FIELD)
        may_lack = any(value is None or value == "" for _, value in values)
        hints = [f"one of {_listed(labels)}"] * bool(labels) + ["null if there is none"] * may_lack
        lines.append(
            f"{json.dumps(name, ensure_ascii=False)}{': ' * bool(hints)}{'; '.join(hints)}"
        )
    return "\n".join(lines)


def _listed(labels: Sequence[str]) -> str:
    return ", ".join(json.dumps(x, ensure_ascii=False) if "," in x else x for x in labels)


def _spaced(text: str) -> str:
    words = re.sub(r"[\W_]+", " ", text.casefold())
    return f" {words.strip()} "
