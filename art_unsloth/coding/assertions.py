"""Assert lines as cases. Running one would put its expected value in the sandbox."""

import ast
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from art_unsloth.coding.literals import dotted_name, value_of
from art_unsloth.coding.problems import Case, Rule

_WRAPPERS = {"set": Rule("set"), "sorted": Rule("sorted"), "bool": Rule("truth")}
_NOT_THE_FUNCTION = {*_WRAPPERS, "abs", "round", "isclose", "list", "tuple", "len", "range"}


@dataclass(frozen=True)
class Callee:
    name: str
    parameters: Sequence[str] | None = None  # None where the statement does not give them
    takes_more: bool = False  # as `*rest` does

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
    """From what follows `assert`. Raises ValueError, saying why it cannot be read."""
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
    """`call` may be wrapped, as in `set(f(x))`."""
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
        raise ValueError("its tolerance is not a number from 0 up")
    return value
