"""Reads answers whose meaning depends on their whole column: choices and decimal commas."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from string import ascii_uppercase as LETTERS
from typing import Any

from art_unsloth.data.rows import Row, is_blank, written_list
from art_unsloth.errors import InputError, excerpt

OPTION_COLUMN = re.compile(r"(?i:choices|options|(?:op|option|choice)[ _]?(?:[a-j]|\d))|[A-J]")
_LETTERED = re.compile(r"^ ?\(?([A-Z]) ?[.):] *(.*)", re.MULTILINE)
_SEPARATORS = (r"[\n|]", r"[ ,;]+(?=\(?[B-Jb-j] ?[.)] )", ";", ",")
_FORMATS = {"text": None, "index_from_0": 0, "index_from_1": 1}
_WITH_POINT = re.compile(r"[-+$€£ ]*(?:[1-9]\d{0,2}(?:,\d\d)*(?:,\d{3})+|\d*)(?:\.\d+)?[ %€a-z]*")
_WITH_COMMA = re.compile(r"[-+$€£ ]*(?:[1-9]\d{0,2}(?:[. ]\d{3})+|\d+)(?:,\d+)?[ %€a-z]*")


def options_in(question: str) -> dict[str, str]:
    """The options that a prompt lists on lines of their own, by letter."""
    found = dict(_LETTERED.findall(question))
    return found if len(found) > 1 and "".join(found) == LETTERS[: len(found)] else {}


@dataclass(frozen=True)
class Choices:
    texts: list[str]
    where: str
    names: Sequence[str] = ()  # the row's own letters or numbers for them

    @classmethod
    def read(cls, cells: list[Any], where: str) -> "Choices | None":
        """Read the options from one cell each, or from a single cell that holds them all."""
        filled = {letter: x for letter, x in zip(LETTERS, cells, strict=False) if not is_blank(x)}
        value = cells[0] if len(cells) == 1 else filled
        if isinstance(value, str):  # NumPy writes a list with no commas
            value = written_list(re.sub(r"""(['"])\s+(?=['"])""", r"\1,", value)) or value
        if isinstance(value, str):
            splits = (re.split(separator, value.strip()) for separator in _SEPARATORS)
            value = next((parts for parts in splits if parts[1:]), value)
        if isinstance(value, list) and all(isinstance(x, dict) and "text" in x for x in value):
            value = {x.get("label", chr(ord("A") + i)): x["text"] for i, x in enumerate(value)}
        if isinstance(value, dict) and isinstance(value.get("text"), list):  # as in ARC
            value = dict(zip(value.get("label") or LETTERS, value["text"], strict=False))
        elif isinstance(value, dict) and any(len(str(key)) > 1 for key in value):
            return None  # these are settings of some kind, not options
        if not isinstance(value, list | dict) or len(value) < 2:
            return None
        if len(value) > len(LETTERS):
            fix = "Build the prompt yourself, with data.prompt_template."
            raise InputError(f"{where}: {len(value)} options are too many for letters.", fix)
        texts = [str(x).strip() for x in (value.values() if isinstance(value, dict) else value)]
        own = options_in("\n".join(x[:2].upper() + x[2:] for x in texts))  # as AQuA's "A)21"
        texts = list(own.values()) if len(own) == len(texts) else texts
        return cls(texts, where, [str(key) for key in value] if isinstance(value, dict) else ())

    def __str__(self) -> str:
        return "\n".join(map("{}. {}".format, LETTERS, self.texts))

    def letter_of(self, answer: Any, first_index: int | None) -> str | None:
        """The letter of the option that `answer` names. With `first_index`, numbers are indexes."""
        text, places = str(answer).strip(), range(len(self.texts))
        if first_index is not None and text not in self.names and re.fullmatch(r"\d+(\.0)?", text):
            place: int | None = int(float(text)) - first_index
        else:
            named = (self.texts, self.names or LETTERS)  # the later ones win
            known = {x.casefold(): i for xs in named for i, x in enumerate(xs) if i in places}
            place = known.get(text.casefold(), known.get(text.casefold().strip("().")))
        return LETTERS[place] if place is not None and place in places else None


def letters(rows: Sequence[tuple[Choices, Any]], answer_format: str) -> list[str | None]:
    """Each answer's letter. The whole column tells whether 1 is an index or an option's text."""
    is_typed = all(type(answer) is int for _, answer in rows)
    formats = [*_FORMATS] if answer_format == "auto" else [answer_format]
    readings = {x: [own.letter_of(answer, _FORMATS[x]) for own, answer in rows] for x in formats}
    whole = {name: found for name, found in readings.items() if all(found)}
    if is_typed and "index_from_0" in whole:  # as in MMLU, whose options may be small numbers
        whole.pop("text", None)
    if len({tuple(found) for found in whole.values()}) > 1:
        cause = f"{rows[0][0].where}: the answer {rows[0][1]} could mean more than one option."
        fix = f"Say how answers are written: {' or '.join(whole)}."
        raise InputError(cause, fix, "data.answer_format")
    best = min(readings.values(), key=lambda found: found.count(None))
    if None in best:
        options, answer = rows[best.index(None)]
        raise InputError(
            f"{options.where}: the answer {excerpt(answer)} is none of {excerpt(options.texts)}.",
            "Correct it. If this is not multiple choice, set data.as_written to true.",
        )
    return next(iter(whole.values()))


def with_decimal_point(text: str) -> str:
    is_number = _WITH_COMMA.fullmatch(text)
    return re.sub(r"[. ](?=\d{3})", "", text).replace(",", ".") if is_number else text


def with_decimal_points(answers: list[Any], first: Row, has_commas: bool | None) -> list[Any]:
    """`has_commas` is None unless the user has said. All the fields of an answer count together."""
    cells = (x for each in answers for x in (each.values() if isinstance(each, dict) else [each]))
    if has_commas is None:
        has_commas = _has_commas({cell for cell in cells if isinstance(cell, str)}, first)

    def converted(answer: Any) -> Any:
        if isinstance(answer, dict):
            return {name: converted(value) for name, value in answer.items()}
        return with_decimal_point(answer) if isinstance(answer, str) else answer

    return list(map(converted, answers)) if has_commas else answers


def _has_commas(texts: set[str], first: Row) -> bool:
    """Whether the column uses decimal commas. If most answers are not numbers, "2,5" is a list."""
    if not (examples := [text for text in texts if "," in text and _WITH_COMMA.fullmatch(text)]):
        return False
    commas, points = ({*filter(form.fullmatch, texts)} for form in (_WITH_COMMA, _WITH_POINT))
    only_comma, only_point = commas - points, points - commas
    is_likely = first.has_semicolons or (only_comma and len(commas | points) >= 0.9 * len(texts))
    is_clear = first.has_semicolons or len(only_comma) > 2 or any(x[:2] == "0," for x in only_comma)
    if is_likely and (bool(only_comma) == bool(only_point) or not is_clear):
        file = first.where.partition(", line")[0]
        cause = f"{file}: it is not clear whether the answer {min(examples)!r} has a decimal comma."
        raise InputError(cause, "Set it to true or false.", "data.decimal_comma")
    return bool(is_likely and only_comma)
