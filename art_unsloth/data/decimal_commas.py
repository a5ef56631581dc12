"""Whether 1,250 is more than a thousand or little more than one. Only its column can tell."""

import re
from typing import Any

from art_unsloth.data.rows import Row
from art_unsloth.errors import InputError

_WITH_POINT = re.compile(r"[-+$€£ ]*(?:[1-9]\d{0,2}(?:,\d\d)*(?:,\d{3})+|\d*)(?:\.\d+)?[ %€a-z]*")
_WITH_COMMA = re.compile(r"[-+$€£ ]*(?:[1-9]\d{0,2}(?:[. ]\d{3})+|\d+)(?:,\d+)?[ %€a-z]*")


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
    """Among answers that are mostly no numbers, "2,5" is a list."""
    if not (examples := [text for text in texts if "," in text and _WITH_COMMA.fullmatch(text)]):
        return False
    commas, points = ({*filter(form.fullmatch, texts)} for form in (_WITH_COMMA, _WITH_POINT))
    pros, cons = commas - points, points - commas
    is_likely = first.has_semicolons or (pros and len(commas | points) >= 0.9 * len(texts))
    is_shown = first.has_semicolons or len(pros) > 2 or any(x.startswith("0,") for x in pros)
    if is_likely and (bool(pros) == bool(cons) or not is_shown):
        file = first.where.partition(", line")[0]
        cause = f"{file}: it is not clear whether the answer {min(examples)!r} has a decimal comma."
        raise InputError(cause, "Set it to true or false.", "data.decimal_comma")
    return bool(is_likely and pros)
