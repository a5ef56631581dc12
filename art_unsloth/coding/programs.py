"""From a model's reply to a program, and from a program to results."""

import ast
import re
import textwrap
from collections.abc import Generator, Iterable
from typing import Any

from art_unsloth.coding.comparing import same_output, same_value
from art_unsloth.coding.problems import Case, Rule, Statement
from art_unsloth.coding.replies import Block, Code, code_in, leading_code, readings
from art_unsloth.coding.sandbox import Outcome, Sandbox
from art_unsloth.coding.trimming import IMPORTS, bound_names, is_stub, without_trials

_CLASS = "Solution"  # LeetCode's problems ask for a method of it
_FUTURE = re.compile(r"^from __future__ import .*\n", re.M)


def program_in(reply: str, statement: Statement, any_name: bool = False) -> str | None:
    """The reply's last program, ready to run. `any_name` is for a model that was told no name."""
    for blocks in readings(reply):
        if statement.function is None:
            program = _script(blocks)
        else:
            program = _function(blocks, statement, statement.function, any_name)
        if program:
            return program
    return None


def run_program(
    sandbox: Sandbox,
    statement: Statement,
    program: str,
    inputs: Iterable[tuple[Any, ...]],
    seconds: float,
) -> Generator[Outcome, None, None]:
    """An outcome for each input, as it is asked for. Its value is returned or printed."""
    if statement.function is None:
        for (typed,) in inputs:
            yield sandbox.run(program, typed, seconds)
    else:
        yield from sandbox.call(program, statement.function, inputs, seconds)


def agrees(statement: Statement, expected: Any, got: Any, rule: Rule | None = None) -> bool:
    """As `==`, so a tuple is no list, but floats and the spacing of output may differ a little."""
    if statement.function is None:
        return isinstance(expected, str) and isinstance(got, str) and same_output(expected, got)
    return same_value(expected, got, rule or Rule())


def passes_example(statement: Statement, case: Case, outcome: Outcome) -> bool:
    return outcome.status == "ok" and agrees(statement, case.expected, outcome.value, case.rule)


def _script(blocks: list[Block]) -> str | None:
    codes = [code_in(block, may_cut=not block.is_closed) for block in reversed(blocks)]
    # A block of sample output may be valid Python too, but calls nothing.
    sources = [code.source for code in codes if code and _has(ast.Call, code.statements)]
    reading = (source for source in sources if re.search(r"input\b|stdin|open\(0", source))
    source = next(reading, sources[0] if sources else None)
    return source and source.rstrip() + "\n"


def _function(blocks: list[Block], statement: Statement, name: str, any_name: bool) -> str | None:
    codes = [code for block in blocks if (code := code_in(block, may_cut=True))]
    for is_any in (False, True) if any_name else (False,):
        for index in reversed(range(len(codes))):
            if target := _target(codes[index], name, is_any):
                return _assembled(codes, index, target, name, statement.preamble)
    for block in reversed(blocks) if statement.signature else ():
        if code := _as_body(block.text, statement.signature):
            return _assembled([code], 0, name, name, statement.preamble)
    return None


def _target(code: Code, name: str, is_any: bool) -> str | None:
    """How the code's function is called: by a name, or as a method."""
    for each in reversed(code.statements):
        if isinstance(each, ast.ClassDef) and each.name == _CLASS:
            methods = [m for m in each.body if isinstance(m, ast.FunctionDef) and not is_stub(m)]
            for method in methods:
                if method.name == name or (is_any and not method.name.startswith("_")):
                    return f"{_CLASS}().{method.name}"
        elif is_stub(each):
            continue
        elif name in bound_names(each) and isinstance(each, ast.FunctionDef | ast.Assign):
            return name
        elif is_any and isinstance(each, ast.FunctionDef) and each.args.args:
            return each.name
    return None


def _as_body(text: str, signature: str) -> Code | None:
    text = text.strip("\n")
    # Decoding may have stripped the first line's indentation.
    for body in (text, f"    {text.lstrip()}", textwrap.indent(text, "    ")):
        code = leading_code(f"{signature}\n{body}")
        is_whole = code and not any(isinstance(s, ast.Return) for s in code.statements)
        if code and is_whole and _returns(code.statements[0]):
            return code
    return None


def _returns(node: ast.AST) -> bool:
    """Itself, and not in a function that it only defines."""
    inner = (each for each in ast.iter_child_nodes(node) if not isinstance(each, ast.FunctionDef))
    return isinstance(node, ast.Return) or any(map(_returns, inner))


def _assembled(codes: list[Code], chosen: int, target: str, name: str, preamble: str) -> str:
    code = codes[chosen]
    kept = without_trials(code.statements, target.partition("(")[0])
    parts = [code.lines_of(kept)]
    defined = {bound for each in kept for bound in bound_names(each)} | {name}
    # Imports and helpers may stand in the reply's other blocks, or in the prompt.
    given = leading_code(preamble)
    for other in [*reversed(codes[:chosen]), *codes[chosen + 1 :], *filter(None, [given])]:
        words = set(re.findall(r"\w+", "\n".join(parts))) - defined
        helpers = [
            each
            for each in without_trials(other.statements, name)
            if bound_names(each) - defined or (isinstance(each, IMPORTS) and other is given)
        ]
        bound = {bound for each in helpers for bound in bound_names(each)}
        if other is given or bound & words:
            written = "\n".join(parts).split("\n")
            parts.insert(0, other.lines_of([h for h in helpers if not _is_in(h, other, written)]))
            defined |= bound - {"*"}
    if target != name:
        parts.append(f"def {name}(*arguments):\n    return {target}(*arguments)")
    program = "\n\n".join(filter(None, parts)) + "\n"
    return "".join(_FUTURE.findall(program)) + _FUTURE.sub("", program)


def _is_in(statement: ast.stmt, code: Code, lines: list[str]) -> bool:
    return isinstance(statement, IMPORTS) and code.lines_of([statement]) in lines


def _has(kind: type, statements: list[ast.stmt]) -> bool:
    return any(isinstance(node, kind) for each in statements for node in ast.walk(each))
