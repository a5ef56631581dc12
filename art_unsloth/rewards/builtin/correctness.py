"""The `correctness` reward."""

import json
import math
import re
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any

from art_unsloth.data.answers import with_decimal_point
from art_unsloth.data.layout import as_text
from art_unsloth.data.rows import is_blank
from art_unsloth.errors import InputError, excerpt
from art_unsloth.rewards.answers.comparing import Kind, compare
from art_unsloth.rewards.answers.finding import (
    MAX_CHARACTERS,
    FinalAnswer,
    final_answer,
)
from art_unsloth.rewards.answers.numbers import lone_number
from art_unsloth.rewards.answers.prose import HEDGED, NoAnswerError, only_object
from art_unsloth.rewards.answers.words import TRUTH, label_key, normalised, stated_label
from art_unsloth.types import Rollout, Score, Task, after_thinking, name_key

FIELD = "field."  # starts the name of each field's own score
GIVEN_LABEL = "label"  # among a rollout's reasons


def correctness(
    *, kind: Kind = "auto", tolerance: float = 1e-6
) -> Callable[[Rollout], Score | None]:
    """1 if the reply's one final answer is the task's, else 0; unscored if the task has none.

    `kind` says how to compare, and `auto` decides from each reference. Numbers may differ by
    `tolerance`. Hedging between answers earns nothing. An answer that is a mapping is asked for
    as JSON, and each of its fields earns a share.
    """
    if not 0 <= tolerance < math.inf:
        raise InputError(
            f"tolerance is {tolerance}, but must be a finite number, 0 or more.",
            "Give the largest difference that still counts as right, such as 0.01.",
        )

    def judge(answer: FinalAnswer, references: list[str], question: str = "") -> Score:
        return max(compare(answer, each, kind, tolerance, question) for each in references)

    def score_field(value: Any, wanted: Any) -> Score:
        if value == wanted or (is_blank(value) and is_blank(wanted)):
            return Score(1)
        if isinstance(wanted, list) and isinstance(value, list):  # in any order
            given, listed = (
                sorted(normalised(as_text(x)) for x in side) for side in (value, wanted)
            )
            return Score(given == listed)
        if is_blank(value) or is_blank(wanted) or isinstance(wanted, list):
            return Score(0)
        # An address or a code holds digits too, but is no number and no algebra.
        has_letters = re.search(r"[^\W\d]", reference := as_text(wanted))
        own_kind = (
            "text" if has_letters and kind == "auto" and not isinstance(wanted, float) else kind
        )
        return compare(FinalAnswer(as_text(value), marked=True), reference, own_kind, tolerance)

    def score_fields(rollout: Rollout, reply: str) -> Score:
        found = only_object(after_thinking(reply)[-MAX_CHARACTERS:]) or {}
        given = {name_key(key): value for key, value in found.items()}
        shares = {
            name: float(name_key(name) in given and score_field(given[name_key(name)], wanted))
            for name, wanted in rollout.task.answer.items()
        }
        rollout.scores |= {f"{FIELD}{name}": share for name, share in shares.items()}
        wrong = ", ".join(str(name) for name, share in shares.items() if not share)
        reason = f"is wrong in {wrong}" if given else "gives no single JSON object"
        return Score(
            sum(shares.values()) / len(shares), reason if wrong else "is right in every field"
        )

    def label_in(answer: FinalAnswer, labels: tuple[str, ...]) -> str:
        if answer.contradicted:
            raise NoAnswerError(HEDGED)
        if not all(label.casefold() in TRUTH or lone_number(label) for label in labels):
            return stated_label(answer.text, labels)
        if found := [
            label for label in labels if judge(answer, [label])
        ]:  # yes for true, 1.0 for 1
            return found[0]
        raise NoAnswerError("names no label")

    def score(rollout: Rollout) -> Score | None:
        task = rollout.task
        references = _references(task.answer)
        if not references:
            return None
        if rollout.completion and rollout.completion[-1]["role"] == "tool":
            return Score(0, "ends on a tool call, with no answer")
        reply = rollout.text.partition("<tool_call>")[0] if rollout.tools else rollout.text
        if isinstance(task.answer, Mapping):
            return score_fields(rollout, reply)
        if _had_a_decimal_comma(task):
            reply = re.sub(r"\d[\d.]*,\d+", lambda found: with_decimal_point(found[0]), reply)
        answer = final_answer(_without_echo(reply, task, references))
        if not task.labels:
            return judge(answer, references, task.question)
        try:
            known = set(map(label_key, task.labels))
            unknown = (x.strip() for x in references if label_key(x) not in known)
            label = rollout.reasons[GIVEN_LABEL] = label_in(answer, (*task.labels, *unknown))
        except NoAnswerError as error:
            return Score(0, str(error))
        is_right = label_key(label) in map(label_key, references)
        verb = "matches" if is_right else "does not match"
        return Score(is_right, f"{excerpt(label)} {verb} {excerpt(references[0])}")

    return score


def _had_a_decimal_comma(task: Task) -> bool:
    """Then a reply may have one too."""
    cells = (cell for cell in task.info.values() if isinstance(cell, str) and "," in cell)
    return any(cell != task.answer == with_decimal_point(cell) for cell in cells)


def _references(answer: object) -> list[str]:
    """Every right answer, as text."""
    if isinstance(answer, list | tuple):
        return [text for item in answer for text in _references(item)]
    if isinstance(answer, Mapping):
        return [json.dumps(dict(answer), default=str)] if answer else []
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
