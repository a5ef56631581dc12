"""Tasks from a file, a hub data set or Python objects."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from art_unsloth.config.schema import DataSettings
from art_unsloth.data.columns import (
    answer_names,
    find_columns,
    messages_in,
    missing_column,
    prompt_names,
    task_from_row,
    with_system_prompt,
)
from art_unsloth.data.hub import hub_rows
from art_unsloth.data.rows import Row, is_blank, without_empty
from art_unsloth.data.tables import has_file_suffix, iter_rows
from art_unsloth.data.workbook import SheetChoice
from art_unsloth.errors import InputError, excerpt
from art_unsloth.types import Rollout, Task

_USUAL_SPLITS = ("train", "test")
Sample = Callable[[Iterable[tuple[int, Row]]], list[tuple[int, Row]]]


def is_file_source(source: str) -> bool:
    """Whether `source` is a path, and not the name of a hub data set or a built-in task."""
    # Unlike Path.exists, this does not raise on a name that is too long or not permitted.
    return has_file_suffix(Path(source)) or os.path.exists(source)  # noqa: PTH110


def load_tasks(
    source: str, settings: DataSettings, *, split: str, sample: Sample = list
) -> list[Task]:
    """Of a file, or of a split of a hub data set or a folder. `sample` chooses among its rows."""
    return _tasks(sample(enumerate(source_rows(source, settings, split))), source, settings)


def source_rows(
    source: str, settings: DataSettings, split: str, replies: tuple[str, ...] = ()
) -> Iterable[Row]:
    """A workbook's splits are its sheets. `replies` are columns to look for beside a task's."""
    path = Path(source)
    split_key = "data.train_split" if split == settings.train_split else "data.eval_split"
    is_folder = os.path.isdir(source)  # noqa: PTH112
    if not is_folder and (path.is_absolute() or is_file_source(source)):
        sheet = SheetChoice(split, None if split in _USUAL_SPLITS else split_key, replies)
        return iter_rows(path, expected=(*_expected_columns(settings), *replies), sheet=sheet)
    return without_empty(hub_rows(source, settings.subset, split, split_key))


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
    return _tasks(enumerate(_python_rows(items, settings)), "The list of tasks", settings)


def load_completions(path: Path, settings: DataSettings) -> list[Rollout]:
    """Rows that have a `completion` beside the task, as rollouts to score."""
    rows, completions = [], []
    sheet = SheetChoice(replies=("completion",))
    for row in iter_rows(path, expected=(*_expected_columns(settings), "completion"), sheet=sheet):
        columns = find_columns(row, sheet.replies)
        if not columns:
            raise InputError(
                f"{row.where}: there is no completion among {excerpt([*row.values], 200)}.",
                "Put the reply to score, as text or messages, in a column named completion.",
            )
        value = row.values[columns[0]]
        is_missing = is_blank(value) and not isinstance(value, str)
        completions.append([] if is_missing else messages_in(row, columns[0], "assistant"))
        del row.values[columns[0]]
        rows.append(row)
    tasks = _tasks(enumerate(rows), str(path), settings)
    return [Rollout.of(task, reply or "") for task, reply in zip(tasks, completions, strict=True)]


def _expected_columns(settings: DataSettings) -> tuple[str, ...]:
    return (*prompt_names(settings), *answer_names(settings))


def _python_rows(items: Iterable[object], settings: DataSettings) -> Iterator[Row | Task]:
    for index, item in enumerate(items):
        where = f"tasks[{index}]"
        if isinstance(item, Task):
            prompt = with_system_prompt(item.prompt, settings.system_prompt)
            yield Task(prompt, item.answer, item.info, item.seed)
        elif isinstance(item, Mapping):
            yield Row(dict(item), where)
        elif isinstance(item, str):
            yield Row({prompt_names(settings)[0]: item}, where)
        else:
            raise InputError(
                f"{where}: {excerpt(item)} is not a task.",
                'Give a Task, a string, or a dict such as {"prompt": "2 + 2?", "answer": "4"}.',
            )


def _tasks(
    rows: Iterable[tuple[int, Row | Task]], source: str, settings: DataSettings
) -> list[Task]:
    tasks: list[Task] = []
    last_row, has_answers = None, False
    for index, row in rows:
        if isinstance(row, Task):
            tasks.append(row)
        else:
            tasks.append(task_from_row(row, index, settings))
            last_row = row
            has_answers = has_answers or bool(find_columns(row, answer_names(settings)))
    if not tasks:
        raise InputError(
            f"{source} has no rows.", "Add at least one task. A table needs a header row above it."
        )
    # Some rows may lack an answer, but a named column that no row has is a misspelling.
    if settings.answer_column and last_row and not has_answers:
        raise missing_column(
            source, settings.answer_column, [*last_row.values], "data.answer_column"
        )
    return tasks
