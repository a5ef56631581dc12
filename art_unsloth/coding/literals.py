"""Values written in Python, read without running anything."""

import ast
import math
import operator
import re
import sys
import threading
from collections.abc import Callable
from typing import Any

_NAMES = {"true": True, "false": False, "null": None, "math.inf": math.inf, "math.pi": math.pi}
_COLLECTIONS: dict[type, Callable[..., Any]] = {ast.List: list, ast.Tuple: tuple, ast.Set: set}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{kind.__name__: kind for kind in (set, frozenset, list, tuple, dict, float, complex, sorted)},
    "range": lambda *bounds: list(range(*bounds)[: _MOST_ITEMS + 1]),
    "sys.getsizeof": sys.getsizeof,
}
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Pow: operator.pow,
}
_MOST_ITEMS = 10**6  # in a value that a short expression makes; for an integer, its bits
_STRING = r""""(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'"""
_BRACKET_OR_STRING = re.compile(rf"[(\[{{}}\])]|{_STRING}")
_NUMBER = r"\d+(?:\.\d+)?(?:e[-+]?\d+)?"
_ATOM = re.compile(
    rf"(?>{_STRING}|[-+]?{_NUMBER}(?: *[-+*/] *{_NUMBER})*|[Tt]rue|[Ff]alse|None)"
    r"(?!\w)"  # the start of a word is no value
)
_GOES_ON = re.compile(r""" *(?:\*\*|//|<<|>>|[-+*/%^]) *[-\w(\[{"']""")
_PARSING = threading.Lock()  # Python 3.11 keeps one depth counter for all threads' parsers


def parse(source: str) -> ast.Module:
    """Raises SyntaxError for whatever cannot be read."""
    try:
        with _PARSING:
            return ast.parse(source)
    except (ValueError, RecursionError, MemoryError) as error:
        raise SyntaxError(str(error)) from None


def parsed(source: str) -> ast.Module | None:
    try:
        return parse(source)
    except SyntaxError:
        return None


def expression(source: str) -> ast.expr:
    """Raises ValueError, as everything below does."""
    match parsed(source.strip()):
        case ast.Module(body=[ast.Expr(value=node)]):
            return node
    raise ValueError("it is not one Python expression")


def dotted_name(node: ast.expr) -> str:
    if isinstance(node, ast.Attribute):
        return f"{dotted_name(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def value_of(node: ast.expr) -> Any:
    """A literal, with the arithmetic and constructors that people use in tests."""
    try:
        return _value(node)
    except (TypeError, ArithmeticError, RecursionError) as error:
        raise ValueError(str(error)) from None


def value_at(text: str, start: int) -> tuple[Any, int]:
    """The value that begins there in running text, and where it ends."""
    if text.startswith(("(", "[", "{"), start):
        end = bracket_end(text, start)
    elif atom := _ATOM.match(text, start):
        end = atom.end()
    else:
        raise ValueError("no value begins here")
    if _GOES_ON.match(text, end):
        raise ValueError("it is only the start of a formula")
    return value_of(expression(text[start:end])), end


def bracket_end(text: str, start: int) -> int:
    depth = 0
    for token in _BRACKET_OR_STRING.finditer(text, start):
        depth += (token[0] in "([{") - (token[0] in ")]}")
        if depth == 0:
            return token.end()
    raise ValueError("a bracket is never closed")


def _value(node: ast.expr | None) -> Any:
    match node:
        case ast.Constant(value=value) if value is not ...:
            return value
        case ast.List() | ast.Tuple() | ast.Set():
            return _COLLECTIONS[type(node)](map(_value, node.elts))
        case ast.Dict():
            return dict(zip(map(_value, node.keys), map(_value, node.values), strict=True))
        case ast.Name() | ast.Attribute() if dotted_name(node) in _NAMES:
            return _NAMES[dotted_name(node)]
        case ast.UnaryOp() if type(node.op) in _OPERATORS:
            return _OPERATORS[type(node.op)](_value(node.operand))
        case ast.BinOp() if type(node.op) in _OPERATORS:
            left, right = _value(node.left), _value(node.right)
            _check_growth(node.op, left, right)
            return _OPERATORS[type(node.op)](left, right)
        case ast.Call(keywords=[]) if dotted_name(node.func) in _FUNCTIONS:
            made = _FUNCTIONS[dotted_name(node.func)](*map(_value, node.args))
            if isinstance(made, list) and len(made) > _MOST_ITEMS:
                raise ValueError("a value is too large")
            return made
    raise ValueError("a value in it is not written out")


def _check_growth(sign: ast.operator, left: Any, right: Any) -> None:
    size = 0
    if isinstance(sign, ast.Pow) and isinstance(left, int) and isinstance(right, int):
        size = left.bit_length() * right
    elif isinstance(sign, ast.Mult) and isinstance(left, int) != isinstance(right, int):
        count, repeated = (left, right) if isinstance(left, int) else (right, left)
        size = 0 if isinstance(repeated, float | complex) else count * _items(repeated)
    if size > _MOST_ITEMS:
        raise ValueError("a value is too large")


def _items(value: Any) -> int:
    if isinstance(value, list | tuple):
        return sum(max(1, _items(item)) for item in value)
    return len(value) if isinstance(value, str | bytes) else 1
