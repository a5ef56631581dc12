"""The built-in tools `calculator` and `python`."""

import ast
import operator
import re
import warnings
from collections.abc import Callable
from decimal import Decimal, localcontext
from fractions import Fraction

from art_unsloth.coding.sandbox import Sandbox
from art_unsloth.config import Config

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
_DECIMALS = 8


def evaluate(expression: str) -> Fraction:
    """Exact arithmetic on a model's text, which is parsed and never run.

    Raises ValueError for anything but numbers, + - * / and brackets.
    """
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


def calculator(expression: str) -> str:
    """Work out an arithmetic expression with + - * / and brackets."""
    value = evaluate(expression.replace(",", ""))
    if value.denominator == 1:
        return str(value)
    with localcontext(prec=len(str(int(value))) + _DECIMALS):
        return f"{Decimal(value.numerator) / value.denominator:f}"


def python_tool(config: Config) -> Callable[[str], str]:
    sandbox = Sandbox(config.sandbox)
    seconds = min(config.sandbox.timeout, 0.8 * config.env.tool_timeout)  # it must time out first

    def python(code: str) -> str:
        """Run a Python script and show what it prints. Nothing is kept between calls."""
        outcome = sandbox.run(code, seconds=seconds, show_errors=True)
        printed = outcome.value.strip()
        if outcome.status == "error":  # the end of a traceback says the most
            raise RuntimeError(printed[-config.env.max_result_length // 2 :] or outcome.error)
        if outcome.status != "ok":
            raise RuntimeError(outcome.error)
        return printed or "It printed nothing. Use print()."

    return python
