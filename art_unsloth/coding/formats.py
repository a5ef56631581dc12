"""Reads a coding problem from a row, in any of the formats that docs/sandbox.md describes."""

import ast
import base64
import dataclasses
import hashlib
import json
import keyword
import math
import pickletools
import re
import textwrap
import zlib
from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import Any, TypeVar

from art_unsloth.coding import evalplus
from art_unsloth.coding.assertions import Callee, case_of, expression, parse, value_of
from art_unsloth.coding.problems import Case, CodingProblem, Rule, Statement, Suites, Unknown, brief
from art_unsloth.coding.programs import program_in
from art_unsloth.coding.sandbox import values
from art_unsloth.coding.statements import (
    callee_in,
    function_asserted,
    function_named_in,
    statement_of,
)
from art_unsloth.columns import name_key
from art_unsloth.data.layout import find_columns
from art_unsloth.data.rows import Row, is_blank
from art_unsloth.errors import InputError, excerpt
from art_unsloth.types import Task

T = TypeVar("T")

_IDS = ("task_id", "id", "question_id")
TEXTS = ("prompt", "question_content", "question", "problem", "description", "text")
_FUNCTIONS = ("entry_point", "function", "function_name", "fn_name")
_EXAMPLES = ("examples", "public_test_cases", "public_tests")
TESTS = ("tests", "private_test_cases", "hidden_tests", "test_cases", "test_list", "test")
_REFERENCES = (
    "canonical_solution",
    "reference",
    "reference_solution",
    "solution",
    "code",
    "answer",
)

_TESTS_FIX = (
    'Write each test as `assert f(1, 2) == 3`, or as {"input": [1, 2], "output": 3}. '
    "The second form needs the function's name in a column called entry_point. Without one, input "
    "and output are the text of standard input and output. docs/sandbox.md has the formats."
)
# LeetCode's starter code relies on these. `from math import *` would replace the built-in pow.
_LEETCODE_IMPORTS = (
    "import bisect, collections, functools, heapq, itertools, math, re, string, sys\n"
    + "".join(
        f"from {module} import *\n"
        for module in ("typing", "bisect", "collections", "functools", "heapq", "itertools")
    )
    + "from math import ceil, comb, factorial, floor, gcd, inf, isqrt, lcm, log2, sqrt"
)
_INPUTS = ("input", "args", "stdin")
_OUTPUTS = ("output", "expected", "expected_output", "stdout")
_PACKED = re.compile(r"e[AFJN][A-Za-z0-9+/=]+")  # how zlib data begins in base64
_MOST_UNPACKED = 2**30


def problem_from(row: Row, place: int, text: str | None = None) -> CodingProblem:
    """`text` replaces the row's own prompt. The tests are read only when they are asked for."""
    statement = _statement(row, place, _prompt(row) if text is None else text)
    whole = values.encode(sorted(row.values.items(), key=lambda cell: str(cell[0])))
    reference = _reference(row, statement)
    digest = hashlib.sha256(whole + values.encode([statement.text, statement.id])).hexdigest()
    return CodingProblem(statement, digest, reference, lambda: _suites(row, statement, reference))


def _read(row: Row, names: tuple[str, ...], reader: Callable[[Any], T], fix: str) -> T | None:
    """Reads the first of those columns that is filled in. A ValueError becomes an InputError."""
    return next(_read_each(row, names, reader, fix), None)


def _tests(row: Row, names: tuple[str, ...], callee: Callee | None) -> list[Case]:
    columns = _read_each(row, names, lambda cell: _tests_in(cell, callee), _TESTS_FIX)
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


def _prompt(row: Row) -> str:
    if text := _string(row, TEXTS):
        return text
    if find_columns(row, TEXTS):
        raise InputError(f"{row.where}: the prompt is empty.", "Fill it in, or delete the row.")
    raise InputError(
        f"{row.where}: there is no prompt among the columns {excerpt([*row.values], 200)}.",
        f"Call the problem's column one of {', '.join(TEXTS)}. A table needs a header row.",
    )


def _statement(row: Row, place: int, text: str) -> Statement:
    name = _read(row, _IDS, lambda cell: str(cell).strip(), "Give a short name.") or str(place)
    if starter := _string(row, ("starter_code",)).rstrip():
        text = f"{text.rstrip()}\n\nStart from this code:\n\n```python\n{starter}\n```"
    function = _function(row, text, starter)
    callee = callee_in(text, function) if function else None
    given = _tests(row, _EXAMPLES, callee)
    statement = statement_of(name, text, function, given)
    in_text = statement_of(name, text, function, ()).examples if given else ()
    if unshown := [case for case in given if not _is_shown(case, in_text, statement)]:
        statement = dataclasses.replace(statement, text=_with_examples(statement, unshown))
    if "class Solution" in starter:
        statement = dataclasses.replace(statement, preamble=_LEETCODE_IMPORTS)
    return statement


def _function(row: Row, text: str, starter: str) -> str | None:
    if name := _string(row, _FUNCTIONS).strip().removesuffix("()"):
        if name.isidentifier() and not keyword.iskeyword(name):
            return name
        raise InputError(
            f"{row.where}: {excerpt(name)} is not the name of a function.",
            "Give the name alone, or leave it empty for standard input and output.",
        )
    if method := re.search(r"(?m)^[ \t]*def (?!_)(\w+)", starter):
        return method[1]

    def asserted(cell: Any) -> str | None:
        return function_asserted(
            [item.strip() for item in _items_in(cell) if isinstance(item, str)]
        )

    # The name is all that may be taken from hidden tests: no program could pass without it.
    # LiveCodeBench's hidden tests are skipped, because they are slow to unpack and hold no asserts.
    columns = _EXAMPLES if find_columns(row, ("question_content",)) else (*_EXAMPLES, *TESTS)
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
    cell = _read(row, _REFERENCES, lambda cell: cell, "")
    if not isinstance(cell, str):
        return None
    if find_columns(row, ("base_input",)):
        # An EvalPlus solution bypasses `program_in`, so verifying it also checks that function.
        is_body = statement.signature and not re.search(rf"(?m)^def {statement.function}\b", cell)
        return f"{statement.text}{cell}" if is_body else f"{statement.preamble}\n{cell}"
    return program_in(cell, statement) or cell


def _suites(row: Row, statement: Statement, reference: str | None) -> Suites:
    callee = callee_in(statement.text, statement.function) if statement.function else None
    if reference is None and (needy := _read(row, ("base_input", "inputs"), _items_in, _TESTS_FIX)):
        raise InputError(
            f"{row.where}: there are {len(needy)} inputs, but no solution to give their results.",
            "Add a column named reference, or give tests that hold their outputs.",
        )
    if find_columns(row, ("base_input",)):
        return _evalplus_suites(row, statement)
    given, tests = _tests(row, _EXAMPLES, callee), _tests(row, TESTS, callee)
    fix = "List the inputs: for a function each is a list of arguments, and otherwise text."
    inputs = _read(row, ("inputs",), lambda cell: _inputs_in(cell, callee), fix) or []
    tests += [Case(each, Unknown.FROM_REFERENCE) for each in inputs]
    return Suites((*given, *tests) if tests else statement.examples)


def _evalplus_suites(row: Row, statement: Statement) -> Suites:
    if statement.function is None:
        fix = "Name it in a column called entry_point."
        raise InputError(f"{row.where}: the problem names no function.", fix)

    def arguments(cell: Any) -> list[tuple[Any, ...]]:
        return _inputs_in(cell, Callee(""))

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
        atol=_read(row, ("atol",), tolerance, "Give a number of 0 or more.") or 0,
    )


def problem_of(task: Task) -> CodingProblem:
    """The problem that a training task describes. Its answer may be the reference solution."""
    cells = task.info if task.answer is None else {**task.info, "answer": task.answer}
    return problem_from(Row(cells, f"The task {task.label}"), 0, task.question)


def read_json(text: str | bytes) -> Any:
    try:
        return json.loads(text, strict=False)
    except json.JSONDecodeError:
        raise
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    except ValueError:  # int() refuses thousands of digits
        return json.loads(text, strict=False, parse_int=lambda digits: int(Decimal(digits)))


def _items_in(cell: Any) -> list[Any]:
    """The items of a cell. In a table, a list is text, written as JSON or as Python."""
    if isinstance(cell, str):
        text = cell.strip()
        if _PACKED.fullmatch(text):
            text = _unpacked(text)
        if not text.startswith(("[", "{")):
            return [cell]
        try:
            cell = read_json(text)
        except ValueError as error:
            try:
                cell = value_of(expression(text))
            except ValueError:
                raise ValueError(f"it begins like a list but is not valid JSON ({error})") from None
    if isinstance(cell, list | tuple):
        return list(cell)
    return [] if cell is None or cell == {} else [cell]


def _tests_in(cell: Any, callee: Callee | None) -> list[Case]:
    """`callee` is None for a problem on standard input."""
    cases = []
    for item in _items_in(cell):
        if isinstance(item, str):
            cases += _asserted(item, callee)
        elif isinstance(item, dict):
            cases.append(_from_fields(item, callee))
        elif isinstance(item, list | tuple) and len(item) == 2:
            cases.append(_from_fields({"input": item[0], "output": item[1]}, callee))
        else:
            raise ValueError(f"{brief(item)} is neither an assert line nor an input and an output")
    return cases


def _inputs_in(cell: Any, callee: Callee | None) -> list[tuple[Any, ...]]:
    return [_input(item, callee) for item in _items_in(cell)]


def _unpacked(text: str) -> str:
    """LiveCodeBench packs its tests as a pickled string. We disassemble it and never load it."""
    try:
        unpacker = zlib.decompressobj()
        pickled = unpacker.decompress(base64.b64decode(text), _MOST_UNPACKED)
        strings = [value for _, value, _ in pickletools.genops(pickled) if isinstance(value, str)]
    except (ValueError, zlib.error) as error:
        raise ValueError(f"its packed tests are damaged or over 1 GiB ({error})") from None
    if len(strings) != 1 or not strings[0].startswith("["):
        raise ValueError("its packed tests hold something other than a JSON list")
    return strings[0]


def _asserted(source: str, callee: Callee | None) -> list[Case]:
    source = textwrap.dedent(source).strip()
    try:
        statements = parse(source).body
    except SyntaxError as error:
        raise ValueError(f"{brief((error.text or source).strip())} is not valid Python") from None
    cases = []
    for statement in statements:
        # HumanEval keeps its asserts in `def check(candidate)`.
        for each in statement.body if isinstance(statement, ast.FunctionDef) else [statement]:
            try:
                cases += _case_in(each, callee)
            except ValueError as error:
                line = source.split("\n")[each.lineno - 1].strip()
                raise ValueError(f"{line[:80]!r} cannot be a test, as {error}") from None
    return cases


def _case_in(statement: ast.stmt, callee: Callee | None) -> list[Case]:
    match statement:
        case ast.Import() | ast.ImportFrom() | ast.Assert(test=ast.Constant(True)):
            return []
        case ast.Assign(targets=[ast.Name("METADATA")]) | ast.Expr(ast.Call(ast.Name("check"))):
            return []
        case ast.Assert(test=test) | ast.Expr(ast.Compare() as test):
            if callee is None:
                raise ValueError("the problem names no function")
            return [case_of(test, callee)]
    raise ValueError("it is not an assert line")


def _from_fields(item: dict[Any, Any], callee: Callee | None) -> Case:
    fields = {name_key(key): value for key, value in item.items()}
    given, wanted = ([fields[n] for n in names if n in fields] for names in (_INPUTS, _OUTPUTS))
    if not given or not wanted:
        raise ValueError(f"the test {brief(item)} lacks an input or an output")
    if callee is None:
        return Case(_input(given[0], None), _text(wanted[0]))
    if fields.get("testtype") == "functional":  # LiveCodeBench: a line of JSON for each argument
        arguments = [read_json(line) for line in _text(given[0]).split("\n") if line.strip()]
        return Case(tuple(arguments), read_json(_text(wanted[0])), Rule("json"))
    return Case(_input(given[0], callee), wanted[0], Rule("json"))


def _input(value: Any, callee: Callee | None) -> tuple[Any, ...]:
    if callee is None:
        if not isinstance(value, str):
            raise ValueError(f"{brief(value)} is not text, and no entry_point names a function")
        return (value,)
    arguments = tuple(value) if isinstance(value, list | tuple) else (value,)
    if callee.parameters and not callee.takes_more and len(arguments) > len(callee.parameters):
        raise ValueError(
            f"the input {brief(value)} lists {len(arguments)} arguments, and {callee.name} takes "
            f"{len(callee.parameters)} (a list that is one argument needs a list around it)"
        )
    return arguments


def _text(value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise ValueError(f"{brief(value)} is not text, and no entry_point names a function")
    return str(Decimal(value) if isinstance(value, int) else value)
