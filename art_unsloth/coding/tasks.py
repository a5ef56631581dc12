"""The coding problem that a training task's columns describe."""

from art_unsloth.coding.formats import problem_from
from art_unsloth.coding.problems import Problem
from art_unsloth.data.rows import Row
from art_unsloth.types import Task


def problem_of(task: Task) -> Problem:
    """Its text is what the model is asked, and its answer may be the reference solution."""
    cells = task.info if task.answer is None else {**task.info, "answer": task.answer}
    return problem_from(Row(cells, f"The task {task.label}"), 0, task.question)
