"""A run's evaluation tasks, kept in its folder so that it can be evaluated wherever it is."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from art_unsloth.errors import InputError
from art_unsloth.runs import files
from art_unsloth.types import Task


def task_row(task: Task) -> dict[str, Any]:
    """`Task(**row)` makes it again."""
    row = {"prompt": task.prompt, "answer": task.answer, "info": dict(task.info), "seed": task.seed}
    optional = {"source": task.source, "labels": [*task.labels], "instruction": task.instruction}
    return row | {key: value for key, value in optional.items() if value}


def keep_tasks(path: Path, tasks: Sequence[Task]) -> None:
    """Not if they hold Python objects that JSON would change, as those could score differently."""
    rows = [task_row(task) for task in tasks]
    lines = [json.dumps(row, default=str, skipkeys=True) for row in rows]
    if rows and repr(list(map(json.loads, lines))) == repr(rows):
        files.write_text(path, "".join(f"{line}\n" for line in lines))


def kept_tasks(path: Path) -> list[Task]:
    try:
        lines = path.read_bytes().splitlines() if path.exists() else []
        return [Task(**json.loads(line)) for line in lines]
    except (ValueError, TypeError) as error:
        fix = "Restore it, or give other tasks with --eval-file."
        raise InputError(f"{path} is damaged: {error}.", fix) from error
