"""Finds the final answer in a reply. A "mark" is a way to point it out, such as \\boxed{}."""

import re
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction

from art_unsloth.data.answers import options_in
from art_unsloth.rewards.answers.numbers import numerals, stated_number, with_plain_numerals
from art_unsloth.rewards.answers.prose import (
    ALTERNATIVE,
    BULLET,
    NoAnswerError,
    plain,
    sentences,
    without_explanation,
)
from art_unsloth.rewards.answers.words import stated_letter
from art_unsloth.thinking import after_thinking

MAX_CHARACTERS = 32_000  # only the end of a longer reply is read, which bounds the time
MAX_MARKS = 20  # of each sort, counted from the end

_TAGGED = re.compile(r"<answer>((?:(?!</?answer>).)*+)(?:</answer>|\Z)", re.I | re.S)
_ANY_TAG = re.compile(r"</?[A-Za-z_]{2,20}>")
_BOX_OR_BRACE = re.compile(r"(\\(?:boxed|fbox) ?\{)|\\.|[{}]")
_BLANK_TO_FILL = re.compile(r"(?:[.…?_ ]|\\(?:h?phantom\{.*\}|q?quad|square|[,; ]))*")
_HASHES = re.compile(r"(?<!#)#### ?([^#\n][^\n]*+)")
_JSON_FIELD = re.compile(
    r'"(?:(?:final_)?answer|label)" ?: ?(?:"((?:[^"\\]|\\.)++)"|([-\w.]++))', re.I
)
_LEADS_TO_A_LABEL = re.compile(r"\b(?:the|my|our|final|correct) \Z", re.I)
_CONCLUDES = re.compile(r"(?:therefore|so|thus|hence|actually|wait)\b.*\d", re.I)
_LABEL = re.compile(
    r"(?<!/)(?<!per )\banswer[*_]{0,2}(?: ?[:：]|(?P<verb> (?:is|would be)\b:?| ?=)"
    r"|(?:(?<=# answer)|(?<=final answer)|(?<=answer\*\*))(?=\n))(?:\*\*|__)?",  # or a heading
    re.I,
)
_OPENS_WITH_A_VALUE = re.compile(r"[-+(\[€£¥₹]*(?:[\d\\]|\.\d|[A-J](?:[.):]|$))")
_CHOICE = re.compile(r"\(?([A-J])(?:[.):] .*|\)?)")
_GUESS = r"(?:maybe |perhaps )?[$\\(*]{0,4}(?:-?\d|[A-Z]|boxed|frac)"
_GUESS_AFTER = re.compile(
    rf"[\s$*.,;()\\\]]{{0,8}}(?i:or|maybe|perhaps|possibly|alternatively),? (?i:it is )?{_GUESS}"
    r"|[$*]{0,2}(?:, ?|\n)-?[\d.]++(?:,|\n|\Z)"
)
_GUESS_BEFORE = re.compile(r"(?:\d|\b[A-J])[$*,]{0,3} or [$\\(*]{0,4}\Z")


@dataclass(frozen=True)
class FinalAnswer:
    text: str  # the marked answer or, with no mark, all that the reply says after its thinking
    marked: bool = False
    contradicted: bool = False  # another answer is marked, or offered beside the mark
    boxes: tuple[str, ...] = ()  # what each \boxed{} holds

    @property
    def hedged(self) -> bool:
        """Whether a marked answer is contradicted, or itself offers alternatives with "or"."""
        return self.contradicted or (self.marked and bool(ALTERNATIVE.search(plain(self.text))))


@dataclass(frozen=True)
class _Mark:
    text: str
    start: int
    end: int


def final_answer(text: str, question: str = "") -> FinalAnswer:
    """Read <answer> tags, \\boxed{}, ####, a JSON field or "Answer:"; else "the answer is"."""
    text = after_thinking(text)
    text = re.sub(r"[^\S\n]+", " ", text[-MAX_CHARACTERS:].replace("\r", "")).strip()
    tags = [_Mark(m[1].strip(), *m.span()) for m in _TAGGED.finditer(text)]
    tags = [tag for tag in tags if tag.text.strip(".… ")][-MAX_MARKS:]
    outside = _blanked(text, tags)
    inner = [_untagged_answer(tag.text, question) for tag in tags]
    outer = _untagged_answer(outside, question, only_firm=bool(tags))
    if not tags:
        return outer
    answers = [*inner, outer] if outer.marked else inner
    contradicted = (
        any(answer.contradicted for answer in answers)
        or _disagree([answer.text for answer in answers], question)
        or _has_guess_beside(text, tags[-1])
    )
    return FinalAnswer(inner[-1].text, True, contradicted, inner[-1].boxes)


def _blanked(text: str, marks: list[_Mark]) -> str:
    """Overwrite marks with NULs, so that "Answer: \\boxed{5}" counts once and offsets hold."""
    for mark in marks:
        text = text[: mark.start] + "\0" * (mark.end - mark.start) + text[mark.end :]
    return text


def _untagged_answer(text: str, question: str, only_firm: bool = False) -> FinalAnswer:
    boxes = _boxes(text)
    rest = _ANY_TAG.sub(lambda tag: " " * len(tag[0]), _blanked(text, boxes))
    labels, phrases, loose = _labels(rest)
    fields = [_Mark(m[1] or m[2], *m.span()) for m in _JSON_FIELD.finditer(rest)][-MAX_MARKS:]
    firm = [*labels, *fields, *_hashes(rest), *boxes]
    marks = firm if firm or only_firm else phrases or loose
    if not marks:
        return FinalAnswer(" ".join(filter(None, rest.split(" "))).strip())
    contradicted = (
        _disagree([mark.text for mark in marks], question)
        or _has_guess_beside(text, marks[-1])
        or (not firm and _concludes_otherwise(rest, marks[-1]))
    )
    return FinalAnswer(marks[-1].text, True, contradicted, tuple(box.text for box in boxes))


def _boxes(text: str) -> list[_Mark]:
    if "box" not in text:
        return []
    boxes: list[_Mark] = []
    opened = []
    for match in _BOX_OR_BRACE.finditer(text):
        if match[1] or match[0] == "{":
            opened.append(match)
        elif match[0] == "}" and opened and (box := opened.pop())[1]:
            content = text[box.end() : match.start()].strip()
            is_outer = boxes and boxes[-1].start > box.start()
            if not (_BLANK_TO_FILL.fullmatch(content) or is_outer):
                boxes.append(_Mark(content, box.start(), match.end()))
    return boxes[-MAX_MARKS:]


def _hashes(text: str) -> list[_Mark]:
    """GSM8K's "#### 72", as opposed to a Markdown heading."""
    return [
        _Mark(match[1].strip(), *match.span())
        for match in list(_HASHES.finditer(text))[-MAX_MARKS:]
        if re.fullmatch(r"[-$*\d.,/% ]+(?:[a-z]+ ?){0,2}\.?", match[1])
        or (match.end() == len(text) and "\0" not in match[1] and not _LABEL.search(match[1]))
    ]


def _labels(text: str) -> tuple[list[_Mark], list[_Mark], list[_Mark]]:
    """Values after "Answer:", values after "the answer is", and a last sentence after either.

    A label that is followed by anything else only introduces the working, so it is ignored.
    """
    labels: list[_Mark] = []
    phrases: list[_Mark] = []
    loose: list[_Mark] = []
    matches = list(_LABEL.finditer(text))[-MAX_MARKS:]
    for index, label in enumerate(matches):
        stop = matches[index + 1].start() if index + 1 < len(matches) else len(text)
        after = text[label.end() : stop]
        if after.lstrip(" ").startswith("\n"):
            after = BULLET.sub("", after)
        following = sentences(after)
        if not following or "\0" in after[: after.index(following[0]) + len(following[0])]:
            continue
        if len(following) == 1 and _LEADS_TO_A_LABEL.search(after):
            continue  # "Answer: The final answer is 5"
        end = text.index(following[0], label.end()) + len(following[0])
        content = without_explanation(following[0]).rstrip(".").strip("*_ ").rstrip(".")
        content = content.rstrip("!") if label["verb"] else content  # in prose it is no factorial
        mark = _Mark(content, label.start(), end)
        goes_on = any(re.search(r"\d", sentence) for sentence in following[1:])
        if _is_a_value(plain(content), goes_on):
            (phrases if label["verb"] else labels).append(mark)
        elif len(following) == 1 and stop == len(text):
            loose.append(mark)
    return labels, phrases, loose


def _is_a_value(text: str, goes_on: bool) -> bool:
    """`goes_on` means that more numbers follow, in which case a sum is only the first step."""
    if text.endswith(":") or (goes_on and re.search(r"[\d)] ?=|^[A-Za-z]{2,} \$?\d", text)):
        return False
    if _OPENS_WITH_A_VALUE.match(text):
        return True
    if re.match(r"(?:let|first|we|to|as|step)\b", text, re.I):
        return False
    return len(re.findall(r"[^\W\d]{2,}", text)) <= (1 if re.search(r"\d", text) else 3)


def _has_guess_beside(text: str, mark: _Mark) -> bool:
    before = text[max(0, mark.start - 20) : mark.start]
    return bool(_GUESS_AFTER.match(text, mark.end) or _GUESS_BEFORE.search(before))


def _concludes_otherwise(text: str, mark: _Mark) -> bool:
    """True of "The answer is 12. Actually, it is 13."."""
    last = plain("".join(sentences(text[mark.end :])[-1:]))
    meaning = _meaning(mark.text)
    if not isinstance(meaning, Fraction) or not _CONCLUDES.match(last):
        return False
    return meaning not in [numeral.value for numeral in numerals(with_plain_numerals(last))]


def _disagree(answers: list[str], question: str) -> bool:
    different = set(answers)
    return len(different) > 1 and len({_meaning(each, question) for each in different}) > 1


def _meaning(answer: str, question: str = "") -> object:
    """It is equal for one answer said twice, as in "Answer: $18 in all" and "\\boxed{18}"."""
    if options := options_in(question):  # an option's text means its letter
        with suppress(NoAnswerError):
            return stated_letter(answer, options)
    text = plain(answer).rstrip(".")
    if choice := _CHOICE.fullmatch(text):
        return choice[1].casefold()
    try:
        return stated_number(answer, marked=True).value
    except NoAnswerError:
        return re.sub(r"^[a-z] ?=|[\\{} ]|\((\w+)\)", r"\1", text.casefold())
