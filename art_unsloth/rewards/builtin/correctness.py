"""The `correctness` reward."""

import math
from collections.abc import Callable, Mapping
from decimal import Decimal

from art_unsloth.errors import InputError
from art_unsloth.rewards.answers import Kind, compare, final_answer
from art_unsloth.types import Rollout, Score, Task


def correctness(
    *, kind: Kind = "auto", tolerance: float = 1e-6
) -> Callable[[Rollout], Score | None]:
    """1 if the reply's one final answer is the task's, else 0; unscored if the task has none.

    `kind` says how to compare, and `auto` decides from each reference. Numbers may differ by
    `tolerance`. Hedging between answers earns nothing.
    """
    if not 0 <= tolerance < math.inf:
        raise InputError(
            f"tolerance is {tolerance}, but must be a finite number, 0 or more.",
            "Give the largest difference that still counts as right, such as 0.01.",
        )

    def score(rollout: Rollout) -> Score | None:
        task = rollout.task
        references = _references(task.answer, task)
        if not references:
            return None
        if rollout.completion and rollout.completion[-1]["role"] == "tool":
            return Score(0, "ends on a tool call, with no answer")
        reply = rollout.text.partition("<tool_call>")[0] if rollout.tools else rollout.text
        answer = final_answer(_without_echo(reply, task, references))
        return max(compare(answer, each, kind, tolerance, task.question) for each in references)

    return score


def _references(answer: object, task: Task) -> list[str]:
    """Every right answer, as text."""
    if isinstance(answer, list | tuple):
        return [text for item in answer for text in _references(item, task)]
    if isinstance(answer, Mapping):
        raise InputError(
            f"The answer of task {task.label} is a mapping, which correctness cannot compare.",
            "Give text, a number, true or false, or a list of those; or write your own reward.",
        )
    if answer is None or (isinstance(answer, float) and math.isnan(answer)):
        return []
    # str() refuses an int of thousands of digits.
    text = str(Decimal(answer) if type(answer) is int else answer)
    return [text] if text.strip() else []


def _without_echo(reply: str, task: Task, references: list[str]) -> str:
    """Repeating the prompt is no answer, even when its last number happens to be right."""
    for message in task.prompt:
        asked = message["content"].strip()
        could_be_an_answer = asked.count(" ") < 2 or any(asked in each for each in references)
        if message["role"] != "assistant" and not could_be_an_answer:
            reply = reply.replace(asked, " ")
    return reply
