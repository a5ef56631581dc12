"""Cases from one cell of a row. Everything here raises ValueError, saying what is wrong."""

import ast
import base64
import json
import pickletools
import re
import textwrap
import zlib
from contextlib import suppress
from decimal import Decimal
from typing import Any

from art_unsloth.coding.assertions import Callee, case_of
from art_unsloth.coding.comparing import brief
from art_unsloth.coding.literals import expression, parse, value_of
from art_unsloth.coding.problems import Case, Rule, Unknown
from art_unsloth.types import name_key

_INPUTS = ("input", "args", "stdin")
_OUTPUTS = ("output", "expected", "expected_output", "stdout")
_PACKED = re.compile(r"e[AFJN][A-Za-z0-9+/=]+")  # base64 of what zlib begins with
_MOST_UNPACKED = 2**30


def read_json(text: str | bytes) -> Any:
    try:
        return json.loads(text, strict=False)
    except json.JSONDecodeError:
        raise
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    except ValueError:  # int() refuses thousands of digits
        return json.loads(text, strict=False, parse_int=lambda digits: int(Decimal(digits)))


def items_in(cell: Any) -> list[Any]:
    """A table holds a list as text: in JSON, or as Python writes it."""
    if isinstance(cell, str):
        text = cell.strip()
        if _PACKED.fullmatch(text):
            text = _unpacked(text)
        if not text.startswith(("[", "{")):
            return [cell]
        cell = _read_list(text)
    if isinstance(cell, list | tuple):
        return list(cell)
    return [] if cell is None or cell == {} else [cell]


def tests_in(cell: Any, callee: Callee | None) -> list[Case]:
    """`callee` is None for a problem on standard input."""
    cases = []
    for item in items_in(cell):
        if isinstance(item, str):
            cases += _asserted(item, callee)
        elif isinstance(item, dict):
            cases.append(_from_fields(item, callee))
        elif isinstance(item, list | tuple) and len(item) == 2:
            cases.append(_from_fields({"input": item[0], "output": item[1]}, callee))
        else:
            raise ValueError(f"{brief(item)} is neither an assert line nor an input and an output")
    return cases


def inputs_in(cell: Any, callee: Callee | None) -> list[Case]:
    return [Case(_input(item, callee), Unknown.FROM_REFERENCE) for item in items_in(cell)]


def _read_list(text: str) -> Any:
    try:
        return read_json(text)
    except ValueError as error:
        with suppress(ValueError):
            return value_of(expression(text))
        raise ValueError(f"it begins like a list, but is not valid JSON ({error})") from None


def _unpacked(text: str) -> str:
    """LiveCodeBench packs a pickle of one string. It is only disassembled, never loaded."""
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
