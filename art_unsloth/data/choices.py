"""Multiple choice: a row's options, and the letter that its answer stands for."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from string import ascii_uppercase as LETTERS
from typing import Any

from art_unsloth.data.columns import written_list
from art_unsloth.data.rows import is_blank
from art_unsloth.errors import InputError, excerpt

OPTION_COLUMN = re.compile(r"(?i:choices|options|(?:op|option|choice)[ _]?(?:[a-j]|\d))|[A-J]")
_LETTERED = re.compile(r"^ ?\(?([A-Z]) ?[.):] *(.*)", re.MULTILINE)
_SEPARATORS = (r"[\n|]", r"[ ,;]+(?=\(?[B-Jb-j] ?[.)] )", ";", ",")
_FORMATS = {"text": None, "index_from_0": 0, "index_from_1": 1}


def options_in(question: str) -> dict[str, str]:
    """Those that a prompt lists, a line each, by their letters."""
    found = dict(_LETTERED.findall(question))
    return found if len(found) > 1 and "".join(found) == LETTERS[: len(found)] else {}


@dataclass(frozen=True)
class Options:
    texts: list[str]
    where: str
    names: Sequence[str] = ()  # the row's own letters or numbers for them

    @classmethod
    def read(cls, cells: list[Any], where: str) -> "Options | None":
        """From a column for each option, or from one column with all of them."""
        filled = {letter: x for letter, x in zip(LETTERS, cells, strict=False) if not is_blank(x)}
        value = cells[0] if len(cells) == 1 else filled
        if isinstance(value, str):  # NumPy writes a list with no commas
            value = written_list(re.sub(r"""(['"])\s+(?=['"])""", r"\1,", value)) or value
        if isinstance(value, str):
            splits = (re.split(separator, value.strip()) for separator in _SEPARATORS)
            value = next((parts for parts in splits if parts[1:]), value)
        if isinstance(value, list) and all(isinstance(x, dict) and "text" in x for x in value):
            value = {
                x.get("label", letter): x["text"] for x, letter in zip(value, LETTERS, strict=False)
            }
        if isinstance(value, dict) and isinstance(value.get("text"), list):  # as in ARC
            value = dict(zip(value.get("label") or LETTERS, value["text"], strict=False))
        elif isinstance(value, dict) and any(len(str(key)) > 1 for key in value):
            return None  # settings of some kind
        if not isinstance(value, list | dict) or len(value) < 2:
            return None
        if len(value) > len(LETTERS):
            fix = "Build the prompt yourself, with data.prompt_template."
            raise InputError(f"{where}: {len(value)} options are too many for letters.", fix)
        texts = [str(x).strip() for x in (value.values() if isinstance(value, dict) else value)]
        if len(own := options_in("\n".join(x[:2].upper() + x[2:] for x in texts))) == len(
            texts
        ):  # as AQuA's "A)21"
            texts = list(own.values())
        return cls(texts, where, [str(key) for key in value] if isinstance(value, dict) else ())

    def __str__(self) -> str:
        return "\n".join(map("{}. {}".format, LETTERS, self.texts))

    def letter_of(self, answer: Any, first_index: int | None) -> str | None:
        """A whole number is an index, unless `first_index` is None."""
        text, places = str(answer).strip(), range(len(self.texts))
        if first_index is not None and text not in self.names and re.fullmatch(r"\d+(\.0)?", text):
            places_by_name = {text: int(float(text)) - first_index}
        else:
            named = (self.texts, self.names or LETTERS)  # the later ones win
            places_by_name = {
                x.casefold(): i for names in named for i, x in enumerate(names) if i in places
            }
        place = places_by_name.get(
            text.casefold(), places_by_name.get(text.casefold().strip("()."))
        )
        return LETTERS[place] if place is not None and place in places else None


def letters(rows: Sequence[tuple[Options, Any]], answer_format: str) -> list[str | None]:
    """Only the whole column can tell whether 1 is the first option, the second, or an option."""
    is_typed = all(type(answer) is int for _, answer in rows)
    formats = [*_FORMATS] if answer_format == "auto" else [answer_format]
    readings = {x: [own.letter_of(answer, _FORMATS[x]) for own, answer in rows] for x in formats}
    whole = {name: found for name, found in readings.items() if all(found)}
    if is_typed and "index_from_0" in whole:  # as in MMLU, whose options may be small numbers
        whole.pop("text", None)
    if len({tuple(found) for found in whole.values()}) > 1:
        cause = f"{rows[0][0].where}: the answer {rows[0][1]} could mean more than one option."
        raise InputError(
            cause, f"Say how answers are written: {' or '.join(whole)}.", "data.answer_format"
        )
    best = min(readings.values(), key=lambda found: found.count(None))
    if None in best:
        options, answer = rows[best.index(None)]
        raise InputError(
            f"{options.where}: the answer {excerpt(answer)} is none of {excerpt(options.texts)}.",
            "Correct it. If this is not multiple choice, set data.as_written to true.",
        )
    return next(iter(whole.values()))
