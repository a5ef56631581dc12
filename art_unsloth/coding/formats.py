"""A Problem from a row, in any of the formats that docs/sandbox.md describes."""

import dataclasses
import hashlib
import keyword
import math
import re
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from art_unsloth.coding import evalplus
from art_unsloth.coding.assertions import Callee
from art_unsloth.coding.cells import inputs_in, items_in, read_json, tests_in
from art_unsloth.coding.comparing import brief
from art_unsloth.coding.problems import Case, Problem, Statement, Suites
from art_unsloth.coding.programs import program_in
from art_unsloth.coding.sandbox import values
from art_unsloth.coding.statements import (
    callee_in,
    function_asserted,
    function_named_in,
    statement_of,
)
from art_unsloth.data.layout import find_columns
from art_unsloth.data.rows import Row, is_blank
from art_unsloth.errors import InputError, excerpt

T = TypeVar("T")

IDS = ("task_id", "id", "question_id")
TEXTS = ("prompt", "question_content", "question", "problem", "description", "text")
FUNCTIONS = ("entry_point", "function", "function_name", "fn_name")
EXAMPLES = ("examples", "public_test_cases", "public_tests")
TESTS = ("tests", "private_test_cases", "hidden_tests", "test_cases", "test_list", "test")
REFERENCES = ("canonical_solution", "reference", "reference_solution", "solution", "code", "answer")

_TESTS_FIX = (
    'Write each test as `assert f(1, 2) == 3`, or as {"input": [1, 2], "output": 3}; '
    "the second needs the function's name in a column called entry_point, or else both are the "
    "text of standard input and output. docs/sandbox.md has the formats."
)
# LeetCode's starter code counts on these. `math` would replace the built-in pow.
_LEETCODE_IMPORTS = (
    "import bisect, collections, functools, heapq, itertools, math, re, string, sys\n"
    + "".join(
        f"from {module} import *\n"
        for module in ("typing", "bisect", "collections", "functools", "heapq", "itertools")
    )
    + "from math import ceil, comb, factorial, floor, gcd, inf, isqrt, lcm, log2, sqrt"
)


def problem_from(row: Row, place: int, text: str | None = None) -> Problem:
    """`text` takes the place of the row's own. The tests are read only when they are asked for."""
    statement = _statement(row, place, _text(row) if text is None else text)
    whole = values.encode(sorted(row.values.items(), key=lambda cell: str(cell[0])))
    reference = _reference(row, statement)
    digest = hashlib.sha256(whole + values.encode([statement.text, statement.id])).hexdigest()
    return Problem(statement, digest, reference, lambda: _suites(row, statement, reference))


def _read(row: Row, names: tuple[str, ...], reader: Callable[[Any], T], fix: str) -> T | None:
    """Of the first of those columns that is filled in."""
    return next(_read_each(row, names, reader, fix), None)


def _tests(row: Row, names: tuple[str, ...], callee: Callee | None) -> list[Case]:
    columns = _read_each(row, names, lambda cell: tests_in(cell, callee), _TESTS_FIX)
    return [case for cases in columns for case in cases]


def _read_each(
    row: Row, names: tuple[str, ...], reader: Callable[[Any], T], fix: str
) -> Iterator[T]:
    for column in find_columns(row, names):
        if not is_blank(row.values[column]):
            try:
                yield reader(row.values[column])
            except ValueError as error:
                raise InputError(f"{row.where}, column {column!r}: {error}.", fix) from None


def _string(row: Row, names: tuple[str, ...]) -> str:
    def checked(value: Any) -> str:
        if not isinstance(value, str):
            raise ValueError(f"{brief(value)} is not text")
        return value.replace("\r\n", "\n")

    return _read(row, names, checked, "Give text.") or ""


def _text(row: Row) -> str:
    if text := _string(row, TEXTS):
        return text
    if find_columns(row, TEXTS):
        raise InputError(f"{row.where}: the prompt is empty.", "Fill it in, or delete the row.")
    raise InputError(
        f"{row.where}: there is no prompt among the columns {excerpt([*row.values], 200)}.",
        f"Call the problem's column one of {', '.join(TEXTS)}. A table needs a header row.",
    )


def _statement(row: Row, place: int, text: str) -> Statement:
    name = _read(row, IDS, lambda cell: str(cell).strip(), "Give a short name.") or str(place)
    if starter := _string(row, ("starter_code",)).rstrip():
        text = f"{text.rstrip()}\n\nStart from this code:\n\n```python\n{starter}\n```"
    function = _function(row, text, starter)
    callee = callee_in(text, function) if function else None
    given = _tests(row, EXAMPLES, callee)
    statement = statement_of(name, text, function, given)
    in_text = statement_of(name, text, function, ()).examples if given else ()
    if unshown := [case for case in given if not _is_shown(case, in_text, statement)]:
        statement = dataclasses.replace(statement, text=_with_examples(statement, unshown))
    if "class Solution" in starter:
        statement = dataclasses.replace(statement, preamble=_LEETCODE_IMPORTS)
    return statement


def _function(row: Row, text: str, starter: str) -> str | None:
    if name := _string(row, FUNCTIONS).strip().removesuffix("()"):
        if name.isidentifier() and not keyword.iskeyword(name):
            return name
        raise InputError(
            f"{row.where}: {excerpt(name)} is not the name of a function.",
            "Give the name alone, or leave it empty for standard input and output.",
        )
    if method := re.search(r"(?m)^[ \t]*def (?!_)(\w+)", starter):
        return method[1]

    def asserted(cell: Any) -> str | None:
        return function_asserted([item.strip() for item in items_in(cell) if isinstance(item, str)])

    # Hidden tests give only the name, without which none can pass. LiveCodeBench's are slow to
    # unpack, and hold no asserts.
    columns = EXAMPLES if find_columns(row, ("question_content",)) else (*EXAMPLES, *TESTS)
    names = filter(None, _read_each(row, columns, asserted, _TESTS_FIX))
    return function_named_in(text) or next(names, None)


def _is_shown(case: Case, in_text: tuple[Case, ...], statement: Statement) -> bool:
    if statement.function:
        return any(case.input == other.input for other in in_text)
    words = f" {' '.join(statement.text.split())} "
    return all(f" {' '.join(part.split())} " in words for part in (case.input[0], case.expected))


def _with_examples(statement: Statement, cases: list[Case]) -> str:
    if statement.function is None:
        shown = [f"Input:\n{c.input[0].rstrip()}\nOutput:\n{c.expected.rstrip()}" for c in cases]
        return "\n\n".join([statement.text.rstrip(), *shown])
    lead = "# " if statement.signature else ""
    calls = [f"{statement.function}({', '.join(map(_written, c.input))})" for c in cases]
    lines = [f"{call} == {_written(c.expected)}" for call, c in zip(calls, cases, strict=True)]
    return "\n".join([statement.text.rstrip(), "", *(lead + x for x in ["Examples:", *lines])])


def _written(value: Any) -> str:
    try:
        return repr(value)
    except ValueError:  # an integer of thousands of digits
        return brief(value)


def _reference(row: Row, statement: Statement) -> str | None:
    cell = _read(row, REFERENCES, lambda cell: cell, "")
    if not isinstance(cell, str):
        return None
    if find_columns(row, ("base_input",)):
        # Untouched, so that it can check our handling of replies.
        is_body = statement.signature and not re.search(rf"(?m)^def {statement.function}\b", cell)
        return f"{statement.text}{cell}" if is_body else f"{statement.preamble}\n{cell}"
    return program_in(cell, statement) or cell


def _suites(row: Row, statement: Statement, reference: str | None) -> Suites:
    callee = callee_in(statement.text, statement.function) if statement.function else None
    if reference is None and (needy := _read(row, ("base_input", "inputs"), items_in, _TESTS_FIX)):
        raise InputError(
            f"{row.where}: there are {len(needy)} inputs, but no solution to give their results.",
            "Add a column named reference, or give tests that hold their outputs.",
        )
    if find_columns(row, ("base_input",)):
        return _evalplus_suites(row, statement)
    given, tests = _tests(row, EXAMPLES, callee), _tests(row, TESTS, callee)
    fix = "List the inputs: for a function each is a list of arguments, and otherwise text."
    inputs = _read(row, ("inputs",), lambda cell: inputs_in(cell, callee), fix) or []
    return Suites((*given, *tests, *inputs) if tests or inputs else statement.examples)


def _evalplus_suites(row: Row, statement: Statement) -> Suites:
    if statement.function is None:
        fix = "Name it in a column called entry_point."
        raise InputError(f"{row.where}: the problem names no function.", fix)

    def arguments(cell: Any) -> list[tuple[Any, ...]]:
        return [case.input for case in inputs_in(cell, Callee(""))]

    def tolerance(cell: Any) -> float:
        value = read_json(cell) if isinstance(cell, str) else cell
        if not isinstance(value, int | float) or not 0 <= value < math.inf:
            raise ValueError(f"{brief(cell)} is not a tolerance")
        return value

    fix = "Give a list that holds a list of arguments for each test."
    return evalplus.suites_of(
        statement,
        _read(row, ("base_input",), arguments, fix) or [],
        _read(row, ("plus_input",), arguments, fix),
        assertion=_string(row, ("assertion", "test")),
        contract=_string(row, ("contract",)),
        atol=_read(row, ("atol",), tolerance, "Give a number from 0 up.") or 0,
    )
