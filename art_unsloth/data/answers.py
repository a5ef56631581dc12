"""Reads answers whose meaning depends on their whole column: choices and numbers."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from string import ascii_uppercase as LETTERS
from typing import Any

from art_unsloth.data.rows import Row, is_blank, written_list
from art_unsloth.errors import InputError, excerpt

OPTION_COLUMN = re.compile(r"((op|option|choice|answer)[-_ ]?([a-j]|\d+)|[a-j])", re.IGNORECASE)
_LETTERED = re.compile(r"^ ?\(?([A-Z]) ?[.):] *(.*)", re.MULTILINE)
_FORMATS = ("letter", "text", "index_from_0", "index_from_1")
_SIGN = r"(?:[A-Z]{3}\s)?[-+−$€£\s]*(?=\.?\d)"
_UNIT = r"(?:\s?(?:[^\W\d]|[%$€£°])[\w/.°]*+){0,3}\s*"
_WITH_POINT = re.compile(_SIGN + r"(?:[1-9]\d{0,2}(?:,\d\d)*(?:,\d{3})+|\d*)(?:\.\d+)?" + _UNIT)
_WITH_COMMA = re.compile(_SIGN + r"(?:[1-9]\d{0,2}(?:[.\s]\d{3})+|\d+)(?:,\d+)?" + _UNIT)
_MAY_BE_A_LIST = re.compile(r"\s*[-−]?[1-9]\d*,(?:0|[1-9]\d*)\s*")
_IN_THE_RED = re.compile(r"^\s*(?:\(([\d.,$€£%\s]+)\)|([\d.,$€£%]+)-)\s*$")  # (3.5) and 3.5-


def options_in(question: str) -> dict[str, str]:
    """The options that a prompt lists on lines of their own, by letter."""
    found = dict(_LETTERED.findall(question))
    return found if len(found) > 1 and "".join(found) == LETTERS[: len(found)] else {}


def _unlettered(texts: list[str]) -> list[str] | None:
    """The options without their own letters, as in AQuA's "A)21", if they all have them."""
    pairs = zip(LETTERS, texts, strict=False)
    found = [re.fullmatch(rf"(?is)\(?{letter} ?[.):]\s*(.*)", text) for letter, text in pairs]
    return [x[1] for x in found if x] if texts[1:] and all(found) else None


def _split(text: str) -> list[str]:
    """The options in one cell. Their letters part them best, and a number's comma never does."""
    for gap in (r"\n\s*", r"[\s,;|]+"):
        if _unlettered(parts := re.split(rf"{gap}(?=\(?[B-Jb-j] ?[.):])", text)):
            return parts
    comma = r"(?<!\d),|,(?!\d)" if ", " in text else r",(?!0\d\d)"
    return re.split(next((x for x in (r"[\n|]", ";") if re.search(x, text)), comma), text)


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
        if isinstance(value, str):
            value = written_list(value) or _split(value.strip())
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
        names = [str(key) for key in value] if isinstance(value, dict) else ()
        return cls(_unlettered(texts) or texts, where, names)

    def __str__(self) -> str:
        return "\n".join(map("{}. {}".format, LETTERS, self.texts))

    def meanings(self, answer: Any) -> dict[str, str | None]:
        """The letter that `answer` stands for in each format that it could be written in."""
        text, own = str(answer).strip(), dict(enumerate(LETTERS[: len(self.texts)]))
        bare = text.casefold().strip("().")
        found: dict[str, str | None] = {}
        for name, written in (("text", self.texts), ("letter", self.names or [*own.values()])):
            if close := [x for x in written if x.casefold() in (text.casefold(), bare)]:
                found[name] = own[written.index(text if text in close else close[0])]
        if text not in self.names and re.fullmatch(r"\d{1,9}(\.0)?", text):
            found |= {f"index_from_{n}": own.get(int(float(text)) - n) for n in (0, 1)}
        return found


def letters(rows: Sequence[tuple[Choices, Any]], answer_format: str) -> list[str | None]:
    """Each answer's letter. The whole column tells whether C or 1 is an option's own text."""
    meanings = [own.meanings(answer) for own, answer in rows]
    formats = _FORMATS if answer_format == "auto" else [answer_format]
    readings = {x: [m.get(x, m.get("letter", m.get("text"))) for m in meanings] for x in formats}
    fits = {x: sum(x in m for m in meanings) for x in formats if all(readings[x])}
    whole = {x: readings[x] for x in fits if fits[x] == max(fits.values())}
    if "index_from_0" in whole and all(type(answer) is int for _, answer in rows):
        whole.pop("text", None)  # as in MMLU, whose options may be small numbers
    if len({tuple(found) for found in whole.values()}) > 1:
        cause = f"{rows[0][0].where}: the answer {rows[0][1]} could mean more than one option."
        fix = f"Say how answers are written: {' or '.join(whole)}."
        raise InputError(cause, fix, "data.answer_format")
    best = min(readings.values(), key=lambda found: found.count(None))
    if None in best:
        own, answer = rows[best.index(None)]
        cause = f"{own.where}: the answer {excerpt(answer)} is none of {excerpt(own.texts)}."
        fix = "Correct it. If this is not multiple choice, set data.as_written to true."
        raise InputError(cause, fix)
    return next(iter(whole.values()))


def with_decimal_point(text: str) -> str:
    is_number = _WITH_COMMA.fullmatch(text)
    return re.sub(r"(?<=\d)[.\s](?=\d{3})", "", text).replace(",", ".") if is_number else text


def with_plain_numbers(answers: list[Any], first: Row, has_commas: bool | None) -> list[Any]:
    """`has_commas` is None unless the user has said. All the fields of an answer count together."""
    cells = (x for each in answers for x in (each.values() if isinstance(each, dict) else [each]))
    texts = {cell for cell in cells if isinstance(cell, str) and re.search(r"\d", cell)}
    signed = {text: _IN_THE_RED.sub(r"-\1\2", text) for text in texts}
    form = _WITH_COMMA if has_commas or first.has_semicolons else _WITH_POINT
    are_amounts = all(form.fullmatch(x) or _WITH_POINT.fullmatch(x) for x in signed.values())
    if not (are_amounts and texts & {*signed.values()}):  # "(3)" may also be an option's number
        signed = {text: text for text in texts}
    if _has_commas({*signed.values()}, first) if has_commas is None else has_commas:
        signed = {text: with_decimal_point(own) for text, own in signed.items()}

    def converted(answer: Any) -> Any:
        if isinstance(answer, dict):
            return {name: converted(value) for name, value in answer.items()}
        return signed.get(answer, answer) if isinstance(answer, str) else answer

    return list(map(converted, answers))


def _has_commas(texts: set[str], first: Row) -> bool:
    """Whether the answers that have digits use decimal commas. "2,5" may also be a list."""
    commas, points = ({*filter(form.fullmatch, texts)} for form in (_WITH_COMMA, _WITH_POINT))
    are_numbers = len(commas | points) >= 0.9 * len(texts)
    mark = r"\d[.,]\d" if first.has_semicolons and are_numbers else ","
    if not (examples := {text for text in commas if re.search(mark, text)}):
        return False
    only_comma, only_point = examples - points, points - commas
    is_sure = not only_point and not all(map(_MAY_BE_A_LIST.fullmatch, only_comma))
    has_lists = any(re.search(r"\d, ?-?\d", text) for text in texts - commas - points)
    is_likely = first.has_semicolons or is_sure or (only_comma and are_numbers)
    is_clear = first.has_semicolons or (is_sure and not has_lists)
    if is_likely and (bool(only_comma) == bool(only_point) or not is_clear):
        file = first.where.partition(", line")[0]
        cause = f"{file}: it is not clear if answers like {min(examples)!r} use decimal commas."
        raise InputError(cause, "Set it to true or false.", "data.decimal_comma")
    return bool(is_likely and only_comma)
