"""Which lettered option an answer picks."""

import re

from art_unsloth.rewards.answers.prose import (
    ALTERNATIVE,
    BULLET,
    HEDGED,
    NEGATION,
    NoAnswerError,
    plain,
    sentences,
    without_explanation,
)

_LONE = re.compile(r"(?:option |choice )?[(\[]?([a-z])[)\]]?\.?", re.I)
_LABELLED = re.compile(r"(?:^| )\(?([A-Z])[.):](?= |$)")
# "A" and "I" before most words are English and not options.
_LETTER = re.compile(
    r"(?<![\w'-])(?![AI] (?!(?:is|or|and|because|since)\b)[a-z])([A-Z])(?![\w'-])|\(([a-z])\)"
)
_REJECTED = re.compile(
    rf"{NEGATION}(?: be)?(?: option)? \(?[A-Z]\b"
    r"|\b[A-Z]\)? (?:is|are)(?: not|n't| wrong| incorrect)"
)


def lone_letter(text: str) -> str | None:
    match = _LONE.fullmatch(text)
    return match[1].upper() if match else None


def stated_letter(text: str) -> str:
    """The one letter in the last sentence that names any."""
    lines = [plain(sentence) for sentence in sentences(BULLET.sub("", text))]
    naming = [(line, letters) for line in lines if (letters := _letters(line))]
    if not naming:
        raise NoAnswerError("picks no option")
    line, letters = naming[-1]
    if line.endswith("?"):
        raise NoAnswerError("ends with a question")
    if len(letters) > 1:
        raise NoAnswerError(HEDGED)
    if len(naming) > 1 and naming[-2][1] != letters and _is_another_guess(line, naming[-2][0]):
        raise NoAnswerError(HEDGED)
    return letters.pop()


def _letters(line: str) -> set[str]:
    if letter := lone_letter(line):
        return {letter}
    line = _REJECTED.sub("", line if ALTERNATIVE.search(line) else without_explanation(line))
    if _LABELLED.match(line) and not ALTERNATIVE.search(line) and re.search("[a-z]{2}", line):
        return set(_LABELLED.findall(line.rstrip(".")))  # "B) Vitamin C" picks B
    return {(upper or lower).upper() for upper, lower in _LETTER.findall(line)}


def _is_another_guess(line: str, previous: str) -> bool:
    return bool(
        ALTERNATIVE.search(line)
        or (_LABELLED.match(line) and _LABELLED.match(previous))
        or _LETTER.sub("", line) == _LETTER.sub("", previous)
    )
