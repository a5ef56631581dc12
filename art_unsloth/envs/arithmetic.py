"""Exact arithmetic on a model's text, which is parsed and never run."""

import ast
import operator
import re
import warnings
from collections.abc import Callable
from fractions import Fraction

_MAX_LENGTH = 200  # with no powers, this also bounds the size of the result
_SPELLINGS = {
    r"\\times|\\cdot|[x×·]": "*",
    r"\\div|÷": "/",
    "[−–]": "-",
    r"\\left|\\right|\\[()\[\],]|[$`\s]": " ",
}
# Python's parser also knows comments, 2e3 and 2_3, which would hide numbers or join them.
_PLAIN = re.compile(r"[-+*/(). 0-9]*")
_NOT_PLAIN = "only numbers, + - * / and brackets are allowed"
_OPERATORS: dict[type, Callable[..., Fraction]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}


def evaluate(expression: str) -> Fraction:
    """Raises ValueError for anything but numbers, + - * / and brackets."""
    text = expression
    for spelling, sign in _SPELLINGS.items():
        text = re.sub(spelling, sign, text)
    text = text.strip()
    if not _PLAIN.fullmatch(text):
        raise ValueError(_NOT_PLAIN)
    if len(text) > _MAX_LENGTH:
        raise ValueError(f"it is longer than {_MAX_LENGTH} characters")
    try:
        with warnings.catch_warnings(action="ignore"):
            return _value(ast.parse(text, mode="eval").body)
    except (SyntaxError, MemoryError, RecursionError):
        raise ValueError("it is not an arithmetic expression") from None
    except ZeroDivisionError:
        raise ValueError("it divides by zero") from None


def _value(node: ast.expr) -> Fraction:
    match node:
        case ast.Constant(value=number) if type(number) in (int, float):
            return Fraction(str(number))
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](_value(left), _value(right))
        case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](_value(operand))
    raise ValueError(_NOT_PLAIN)
