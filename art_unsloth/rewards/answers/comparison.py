"""Compares a final answer with the reference as a number, as maths, as a choice or as text."""

import re
from functools import lru_cache
from typing import Literal

from art_unsloth.data.answers import options_in
from art_unsloth.errors import excerpt
from art_unsloth.rewards.answers import maths
from art_unsloth.rewards.answers.extraction import FinalAnswer, final_answer
from art_unsloth.rewards.answers.numbers import Numeral, are_close, lone_number, stated_number
from art_unsloth.rewards.answers.prose import (
    ALTERNATIVE,
    HEDGED,
    NEGATION,
    NoAnswerError,
    only_object,
    plain,
    sentences,
    whole_object,
)
from art_unsloth.rewards.answers.words import (
    TRUTH,
    normalised,
    stated_letter,
    stated_truth,
    stated_words,
)
from art_unsloth.types import Score

Kind = Literal["auto", "number", "math", "choice", "text"]


def compare(
    answer: FinalAnswer, reference: str, kind: Kind, tolerance: float, question: str = ""
) -> Score:
    """Score 1 or 0, with the reason. The reference may be a worked solution."""
    expected, kind = _read_reference(reference, kind)
    if whole_object(expected) is None:
        answer = only_field(answer)
    if kind == "math" and "," in expected and answer.boxes[1:]:  # a box for each of several roots
        answer = FinalAnswer(", ".join(dict.fromkeys(answer.boxes)), marked=True)
    if options := options_in(question):
        letters = [x for x, words in options.items() if plain(words) == expected]
        letter = expected if expected in options else "".join(letters)
        expected, kind = (letter, "choice") if len(letter) == 1 else (expected, kind)
    if answer.contradicted:
        return Score(0, HEDGED)
    if not answer.text:
        return Score(0, "gives no answer")
    try:
        if answer.text in (expected, reference.strip()):
            is_right, given = True, answer.text
        elif (fields := whole_object(expected)) is not None:
            is_right, given = only_object(answer.text) == fields, answer.text
        elif kind == "number":
            is_right, given = _as_number(answer, expected, tolerance, question)
        elif kind == "math":
            is_right, given = _as_maths(answer, expected, tolerance)
        elif kind == "choice":
            given = stated_letter(answer.text, options)
            is_right = given == expected.strip("().").upper()
        else:
            is_right, given = _as_text(answer, expected, question)
    except NoAnswerError as error:
        return Score(0, str(error))
    verb = "matches" if is_right else "does not match"
    return Score(is_right, f"{excerpt(given, 50)} {verb} {excerpt(expected, 50)}")


def only_field(answer: FinalAnswer) -> FinalAnswer:
    """Whatever its key, the one value of {"sentiment": "positive"} is the answer."""
    values = list((whole_object(answer.text) or {}).values())
    if len(values) != 1 or not isinstance(values[0], str | int | float):
        return answer
    return FinalAnswer(str(values[0]), True, answer.contradicted)


@lru_cache(maxsize=1024)  # a group shares its reference
def _read_reference(reference: str, kind: Kind) -> tuple[str, Kind]:
    """The reference's own final answer, and the kind that it can be compared as."""
    marked = final_answer(reference)
    if not marked.marked and whole_object(reference) is not None:
        return reference, "text"
    expected = plain(marked.text if marked.marked else reference) or reference.strip()
    if kind == "auto":
        kind = _kind_of(expected)
    if kind == "choice" and not re.fullmatch(r"\(?[A-Za-z]\)?\.?", expected):
        kind = "number" if lone_number(expected) else "text"
    if kind == "number" and not _expected_number(expected):
        kind = "text"
    return expected, kind


def _kind_of(expected: str) -> Kind:
    if re.fullmatch(r"0\d+", expected):
        return "text"  # a code such as 007, whose zeros matter
    if lone_number(expected):
        return "number"
    if re.fullmatch(r"[A-J]\.?|\(?[A-Ja-j]\)", expected):
        return "choice"
    if maths.looks_like_maths(expected):
        return "math"
    is_working = re.search(r"\d ?= ?-?\d", expected)
    return "number" if is_working else "text"


@lru_cache(maxsize=1024)
def _expected_number(expected: str) -> Numeral | None:
    try:
        return lone_number(expected) or stated_number(expected, marked=False)
    except NoAnswerError:
        return None


def _as_number(
    answer: FinalAnswer, expected: str, tolerance: float, question: str = ""
) -> tuple[bool, str]:
    if answer.boxes and re.search(r"\d ?[A-Za-z](?:\^.*)?$", answer.text):  # a unit is \text{m}
        raise NoAnswerError("gives an expression where a worked-out number is wanted")
    wanted, given = _expected_number(expected), stated_number(answer.text, answer.marked, question)
    shown = given.text + given.following if given.unit else given.text
    return bool(wanted and are_close(wanted, given, tolerance)), shown


def _as_maths(answer: FinalAnswer, expected: str, tolerance: float) -> tuple[bool, str]:
    statement = plain(answer.text if answer.marked else "".join(sentences(answer.text)[-1:]))
    if ALTERNATIVE.search(statement) and not re.search(r",|\bor\b|\\pm|±", expected):
        raise NoAnswerError(HEDGED)  # unless several values are wanted, as for roots
    if re.search(NEGATION, statement) and statement != expected:
        raise NoAnswerError("denies its answer")
    given = re.split(r"\b(?:is|are|equals|get|gives|to)\b:? |[a-z]{2}: ", statement)[-1].rstrip(".")
    if given.replace(" ", "") == expected.replace(" ", ""):
        return True, given
    has_words = re.search(r"(?<![\\A-Za-z{])(?!sqrt|sin|cos|tan|log|exp)[A-Za-z]{3}", given)
    if has_words and lone_number(expected):
        return _as_number(answer, expected, tolerance)
    return maths.are_equivalent(expected.rstrip("."), given, tolerance), given


def _as_text(answer: FinalAnswer, expected: str, question: str) -> tuple[bool, str]:
    wanted, whole = normalised(expected), plain(answer.text)
    if normalised(whole) == wanted:
        return True, whole
    if wanted in TRUTH:
        return (truth := stated_truth(answer.text)) == TRUTH[wanted], truth
    claims = stated_words(answer.text, question)
    if wanted in claims:
        return True, wanted
    claim = max(claims, key=len)
    if ALTERNATIVE.search(claim):
        raise NoAnswerError(HEDGED)
    return False, claim
