"""Makes tasks from a file, a hub data set or Python objects."""

import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from art_unsloth.config.schema import DataSettings
from art_unsloth.data.answers import letters, with_plain_numbers
from art_unsloth.data.files import SUFFIXES, iter_rows
from art_unsloth.data.hub import hub_rows
from art_unsloth.data.layout import (
    LABELS,
    Layout,
    expected_columns,
    find_columns,
    messages_in,
    missing_column,
    with_system_prompt,
)
from art_unsloth.data.rows import Row, is_blank, without_empty
from art_unsloth.data.workbook import SheetChoice
from art_unsloth.errors import InputError, excerpt
from art_unsloth.types import Rollout, Task

logger = logging.getLogger(__name__)


def is_file_source(source: str) -> bool:
    """Whether `source` is a path, and not the name of a hub data set or a built-in task."""
    # Unlike Path.exists, this does not raise on a name that is too long or not permitted.
    return Path(source).suffix.lower() in SUFFIXES or os.path.exists(source)  # noqa: PTH110


def load_tasks(source: str, settings: DataSettings, *, split: str) -> list[Task]:
    """Read the tasks of a file, or of one split of a hub data set or a folder."""
    return _tasks(list(source_rows(source, settings, split)), source, settings)


def source_rows(
    source: str, settings: DataSettings, split: str, replies: tuple[str, ...] = ()
) -> Iterator[Row]:
    """In a workbook, `split` names a sheet. `replies` are more column names to look for."""
    path = Path(source)
    split_key = "data.train_split" if split == settings.train_split else "data.eval_split"
    if os.path.isdir(source) or not (path.is_absolute() or is_file_source(source)):  # noqa: PTH112
        yield from without_empty(hub_rows(source, settings, split, split_key))
        return
    sheet = SheetChoice(split, None if split in ("train", "test") else split_key, replies)
    for row in iter_rows(path, expected=(*expected_columns(settings), *replies), sheet=sheet):
        if row.is_total and not settings.as_written:
            logger.warning("%s: left out, as it is a total below the table.", row.where)
        else:
            yield row


def tasks_from_python(
    items: Iterable[Task | Mapping[str, Any] | str], settings: DataSettings
) -> list[Task]:
    """A mapping is read as a file's row is. A Task only gains the system prompt."""
    # Iterating over these gives characters or column names, which would pass for prompts.
    is_frame = hasattr(items, "columns")
    if isinstance(items, str | bytes | Mapping) or is_frame or not isinstance(items, Iterable):
        raise InputError(
            f"The tasks are a {type(items).__name__}, not a list of tasks.",
            'Pass a list, one split of a data set, or frame.to_dict("records"). '
            "A file's path goes in data.train.",
        )
    rows = [_python_row(item, f"tasks[{index}]", settings) for index, item in enumerate(items)]
    return _tasks(rows, "The list of tasks", settings)


def _python_row(item: object, where: str, settings: DataSettings) -> Row | Task:
    if isinstance(item, Task):
        return replace(item, prompt=with_system_prompt(item.prompt, settings.system_prompt))
    if isinstance(item, str):
        return Row({settings.prompt_column or "prompt": item}, where)
    if not isinstance(item, Mapping):
        fix = 'Give a Task, a string, or a dict such as {"prompt": "2 + 2?", "answer": "4"}.'
        raise InputError(f"{where}: {excerpt(item)} is not a task.", fix)
    return Row(dict(item), where)


def load_completions(
    path: Path, settings: DataSettings, as_content: Callable[[str], str] = str
) -> list[Rollout]:
    """Read rows that have a task and a `completion` as rollouts to score.

    `as_content` is applied to a completion that is plain text, as the model sampled it.
    """
    own = settings.model_copy(update={"train_split": "train"})
    rows, completions = list(source_rows(str(path.absolute()), own, "train", ("completion",))), []
    for row in rows:
        if not (columns := find_columns(row, ("completion",))):
            raise InputError(
                f"{row.where}: there is no completion among {excerpt([*row.values], 200)}.",
                "Put the reply to score, as text or messages, in a column named completion.",
            )
        value = row.values[columns[0]]
        is_missing = is_blank(value) and not isinstance(value, str)
        completions.append([] if is_missing else messages_in(row, columns[0], "assistant"))
        if completions[-1] == [{"role": "assistant", "content": value}]:
            completions[-1][0]["content"] = as_content(value)
        del row.values[columns[0]]
    tasks = _tasks(rows, str(path), settings)
    return [Rollout.of(task, reply or "") for task, reply in zip(tasks, completions, strict=True)]


def with_layouts(rows: Sequence[Row], settings: DataSettings) -> Iterator[tuple[Row, Layout, Any]]:
    """Yield each row with its layout and its answer, whose meaning can depend on other rows."""
    alike = dict[tuple[str, ...], list[Row]]()
    for row in rows:
        alike.setdefault(tuple(row.values), []).append(row)
    layouts = {columns: Layout.of(own[-1], settings, own) for columns, own in alike.items()}
    pairs = [(row, layouts[tuple(row.values)]) for row in rows]
    # Some rows may lack an answer, but a named column that no row has is a misspelling.
    for name in settings.answer_columns if rows else ():
        if not any(name in layout.answers for layout in layouts.values()):
            raise missing_column(rows[-1], name, "data.answer_column")
    answers = [layout.answer(row) for row, layout in pairs]
    chosen = {
        place: (options, answers[place])
        for place, (row, layout) in enumerate(pairs)
        if answers[place] is not None and (options := layout.options_of(row))
    }
    lettered = dict(zip(chosen, letters([*chosen.values()], settings.answer_format), strict=True))
    answers = [lettered.get(place, answer) for place, answer in enumerate(answers)]
    if rows and not settings.as_written:
        answers = with_plain_numbers(answers, rows[0], settings.decimal_comma)
    return ((*pair, answer) for pair, answer in zip(pairs, answers, strict=True))


def _tasks(rows: Sequence[Row | Task], source: str, settings: DataSettings) -> list[Task]:
    if not rows:
        fix = "Add at least one task. A table needs a header row above it."
        raise InputError(f"{source} has no rows.", fix)
    read = with_layouts([row for row in rows if isinstance(row, Row)], settings)
    return [row if isinstance(row, Task) else _task(*next(read), i) for i, row in enumerate(rows)]


def _task(row: Row, layout: Layout, answer: Any, index: int) -> Task:
    for column in find_columns(row, ("seed",)):  # pandas writes 7 as 7.0 once the column has a gap
        if whole := re.fullmatch(r"\s*([-+]?[0-9]{1,40})(\.0+)?\s*", str(row.values[column])):
            index = int(whole[1])
    has_own_prompt = layout.prompts or layout.settings.prompt_column
    if not has_own_prompt and find_columns(row, ("environment",)):  # as in TRL, its reset() asks
        return Task([], answer, row.values, index)
    prompt = layout.messages(row)
    if prompt and prompt[-1]["role"] == "assistant":  # the model must not see the reply
        reply = prompt.pop()["content"]
        if all(name in LABELS for name in layout.answers[:1]):
            answer = None if is_blank(reply) or layout.rejects(row, True) else reply
    if all(is_blank(m["content"]) or m["content"] == layout.settings.system_prompt for m in prompt):
        raise layout.no_prompt(row)
    return Task(prompt, answer, row.values, index)
