"""Reads Python values and assert lines without running them.

Running an assert line would put its expected value inside the sandbox, where a program could find
it. Functions here raise ValueError, with the reason, for anything that they cannot read.
"""

import ast
import math
import operator
import re
import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from art_unsloth.coding.problems import Case, Rule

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
_MOST_ITEMS = 10**6  # the largest value that an expression may build, in items or in bits
_STRING = r""""(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'"""
_BRACKET_OR_STRING = re.compile(rf"[(\[{{}}\])]|{_STRING}")
_NUMBER = r"\d+(?:\.\d+)?(?:e[-+]?\d+)?"
_ATOM = re.compile(
    rf"(?>{_STRING}|[-+]?{_NUMBER}(?: *[-+*/] *{_NUMBER})*|[Tt]rue|[Ff]alse|None)"
    r"(?!\w)"  # the start of a word is no value
)
_GOES_ON = re.compile(r""" *(?:\*\*|//|<<|>>|[-+*/%^]) *[-\w(\[{"']""")
_PARSING = threading.Lock()  # Python 3.11 keeps one depth counter for all threads' parsers
_WRAPPERS = {"set": Rule("set"), "sorted": Rule("sorted"), "bool": Rule("truth")}
_NOT_THE_FUNCTION = {*_WRAPPERS, "abs", "round", "isclose", "list", "tuple", "len", "range"}


def parse(source: str) -> ast.Module:
    """Like `ast.parse`, but safe in threads, and every failure is a SyntaxError."""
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
    match parsed(source.strip()):
        case ast.Module(body=[ast.Expr(value=node)]):
            return node
    raise ValueError("it is not one Python expression")


def dotted_name(node: ast.expr) -> str:
    if isinstance(node, ast.Attribute):
        return f"{dotted_name(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def value_of(node: ast.expr) -> Any:
    """Evaluates a literal, with the arithmetic and constructors that people use in tests."""
    try:
        return _value(node)
    except (TypeError, ArithmeticError, RecursionError) as error:
        raise ValueError(str(error)) from None


def value_at(text: str, start: int) -> tuple[Any, int]:
    """Reads the value that begins at `start` in ordinary text. Also returns where it ends."""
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


@dataclass(frozen=True)
class Callee:
    """The function that the tests call."""

    name: str
    parameters: Sequence[str] | None = None  # None where the statement does not give them
    takes_more: bool = False  # whether it has a `*rest` parameter

    def is_called(self, node: ast.AST) -> bool:
        if not isinstance(node, ast.Call):
            return False
        # HumanEval's tests call it `candidate`, and LeetCode's are methods.
        return dotted_name(node.func).removeprefix(".") in (self.name, "candidate")

    def arguments(self, node: ast.expr) -> tuple[Any, ...]:
        if not (isinstance(node, ast.Call) and self.is_called(node)):
            raise ValueError(f"it does not compare a call of {self.name} with a value")
        named = {keyword.arg: keyword.value for keyword in node.keywords}
        following = list(self.parameters or ())[len(node.args) :][: len(named)]
        if set(following) != set(named):
            raise ValueError("it passes an argument by name")
        return tuple(map(value_of, [*node.args, *(named[name] for name in following)]))


def called_name(test: ast.expr) -> str | None:
    calls = (node.func for node in ast.walk(test) if isinstance(node, ast.Call))
    for call in calls:
        match call:
            case ast.Attribute(ast.Call(ast.Name("Solution")), name):
                return name
            case ast.Name(name) if name not in _NOT_THE_FUNCTION:
                return name
    return None


def case_of(test: ast.expr, callee: Callee) -> Case:
    """Turns the expression after `assert` into a test case."""
    match test:
        case ast.Compare(left=left, ops=[ast.Eq() | ast.Is()], comparators=[right]):
            call, expected = _call_first(left, right, callee)
            return compared(call, value_of(expected), callee)
        case ast.Compare(
            left=ast.Call(func=ast.Name("abs"), args=[ast.BinOp(left, ast.Sub(), right)]),
            ops=[ast.Lt() | ast.LtE()],
            comparators=[bound],
        ):
            return _close(left, right, Rule("close", _tolerance(bound), 0), callee)
        case ast.Call(args=[left, right]) if dotted_name(test.func) in ("isclose", "math.isclose"):
            given = {keyword.arg: _tolerance(keyword.value) for keyword in test.keywords}
            rule = Rule("close", given.get("abs_tol", 0), given.get("rel_tol", 1e-9))
            return _close(left, right, rule, callee)
        case ast.UnaryOp(ast.Not(), operand):
            return Case(callee.arguments(operand), False, Rule("truth"))
    return Case(callee.arguments(test), True, Rule("truth"))


def compared(call: ast.expr, expected: Any, callee: Callee) -> Case:
    """The test case for `call == expected`. The call may be wrapped, as in `set(f(x))`."""
    match call:
        case ast.Call(func=ast.Name(name), args=[inner], keywords=[]) if (
            name in _WRAPPERS and name != callee.name
        ):
            return Case(callee.arguments(inner), expected, _WRAPPERS[name])
        case ast.Call(func=ast.Name("round"), args=[inner, ast.Constant(int(places))]):
            return Case(callee.arguments(inner), expected, Rule("close", 0.5 * 0.1**places, 0))
        case ast.Call(func=ast.Name("round"), args=[inner], keywords=[]) if callee.name != "round":
            return Case(callee.arguments(inner), expected, Rule("close", 0.5, 0))
    return Case(callee.arguments(call), expected)


def _call_first(left: ast.expr, right: ast.expr, callee: Callee) -> tuple[ast.expr, ast.expr]:
    return (right, left) if any(map(callee.is_called, ast.walk(right))) else (left, right)


def _close(left: ast.expr, right: ast.expr, rule: Rule, callee: Callee) -> Case:
    call, expected = _call_first(left, right, callee)
    return Case(callee.arguments(call), value_of(expected), rule)


def _tolerance(node: ast.expr) -> float:
    value = value_of(node)
    if not isinstance(value, int | float) or not 0 <= value < 1e300:
        raise ValueError("its tolerance is not a number of 0 or more")
    return value
