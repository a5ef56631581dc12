"""Special cases of HumanEval+ and MBPP+ (Liu et al. 2023), whose rows hold only test inputs."""

import ast
import dataclasses
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import zip_longest
from typing import Any

from art_unsloth.coding.assertions import Callee, case_of, parsed
from art_unsloth.coding.problems import Case, Rule, Statement, Suites, Unknown

CallArguments = Sequence[Sequence[Any]]

# In each of these prompts, an example contradicts the task, the reference and the tests.
WRONG_EXAMPLES = {
    ("HumanEval/47", "median"),
    ("HumanEval/116", "sort_array"),
    ("HumanEval/148", "bf"),
}
# These references return the items of a set, in an order that the prompt does not ask for.
_UNORDERED = {("Mbpp/579", "find_dissimilar"), ("Mbpp/769", "Diff")}


def suites_of(
    statement: Statement,
    base: CallArguments,
    plus: CallArguments | None,
    *,
    assertion: str,
    contract: str,
    atol: float,
) -> Suites:
    written = _written(assertion, Callee(statement.function or ""))
    rule = _rule(statement, atol)

    def cases(inputs: CallArguments) -> tuple[Case, ...]:
        typed = (_typed(each, written, "complex" in contract) for each in inputs)
        return tuple(Case(each, Unknown.FROM_REFERENCE, rule) for each in typed)

    checks = (dataclasses.replace(c, rule=rule) if c.rule == Rule() else c for c in written)
    return Suites(cases(base), None if plus is None else cases(plus), tuple(checks))


def is_also_right(statement: Statement, arguments: tuple[Any, ...], got: Any) -> bool:
    """A few problems have right answers besides the reference's. Is `got` one of them?"""
    oracle = _ORACLES.get((statement.id, statement.function or ""))
    if oracle and isinstance(got, int | float):
        with suppress(ArithmeticError, TypeError, ValueError):
            return oracle(got, *arguments)
    return False


def _is_root(x: float, coefficients: list[float]) -> bool:
    return abs(sum(c * math.pow(x, power) for power, c in enumerate(coefficients))) <= 1e-4


def _is_distance_from_the_right(got: float, first: int, second: int) -> bool:
    places = zip_longest(str(first)[::-1], str(second)[::-1], fillvalue="0")
    return got == sum(abs(int(a) - int(b)) for a, b in places)


def _is_area_by_upright_height(got: float, edge: float, height: float) -> bool:
    return abs(got - round(edge * (edge + math.hypot(edge, 2 * height)))) <= 1e-6


_ORACLES: dict[tuple[str, str], Callable[..., bool]] = {
    ("HumanEval/32", "find_zero"): _is_root,
    ("Mbpp/558", "digit_distance_nums"): _is_distance_from_the_right,
    ("Mbpp/581", "surface_Area"): _is_area_by_upright_height,
}


def _rule(statement: Statement, atol: float) -> Rule:
    if (statement.id, statement.function) in _UNORDERED:
        return Rule("set")
    for example in statement.examples:
        if example.rule.kind in ("set", "sorted", "truth"):
            return example.rule
    return Rule("close", atol) if atol else Rule()


def _written(assertion: str, callee: Callee) -> list[Case]:
    tree, cases = parsed(assertion), []
    for statement in ast.walk(tree) if tree else ():
        with suppress(ValueError):
            if isinstance(statement, ast.Assert):
                cases.append(case_of(statement.test, callee))
    return cases


def _typed(arguments: Sequence[Any], written: list[Case], has_complex: bool) -> tuple[Any, ...]:
    """Restores the tuples, sets and complex numbers that JSON lost, as the assertions show them."""
    typed = []
    for place, value in enumerate(arguments):
        models = [case.input[place] for case in written if place < len(case.input)]
        if has_complex and isinstance(value, str) and not any(isinstance(m, str) for m in models):
            with suppress(ValueError):
                value = complex(value) if "j" in value else float(value)
        typed.append(_like(value, models))
    return tuple(typed)


def _like(value: Any, models: list[Any]) -> Any:
    if isinstance(value, dict):
        inner = [item for model in models if isinstance(model, dict) for item in model.values()]
        return {key: _like(item, inner) for key, item in value.items()}
    collections = [model for model in models if isinstance(model, list | tuple | set)]
    if not isinstance(value, list) or not collections:
        return value
    inner = [item for model in collections for item in model]
    if len(collections) < len(models):  # collections mixed with plain values may nest to any depth
        inner += models
    items = [_like(item, inner) for item in value]
    kinds = {type(model) for model in collections}
    with suppress(TypeError):  # a set cannot hold every item
        return items if list in kinds else tuple(items) if tuple in kinds else set(items)
    return items
