"""Finds the program in a model's reply, completes it, and runs it on inputs."""

import ast
import re
import sys
import textwrap
from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import dataclass
from types import UnionType
from typing import Any

from art_unsloth.coding.assertions import parse
from art_unsloth.coding.problems import Case, Rule, Statement, same_output, same_value
from art_unsloth.coding.sandbox import Outcome, Sandbox
from art_unsloth.thinking import after_thinking

_CLASS = "Solution"  # LeetCode's problems ask for a method of it
_FUTURE = re.compile(r"^from __future__ import .*\n", re.M)
_FENCE = re.compile(r"(?:^[ \t]*```+|```+(?=py))[ \t]*([\w+#-]*)[ \t]*$|```+[ \t]*$", re.M | re.I)
_PYTHON = ("", "py", "py3", "python", "python3")
_CODE_START = re.compile(
    r"^(?:def |class |import \w|from [\w.]+ import |@\w|print\(|for .*:|while .*:|[\w, *]+=[^=])",
    re.M,
)
_MOST_CUTS = 20
DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
IMPORTS = (ast.Import, ast.ImportFrom)
_SCOPES = (ast.FunctionDef, ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_SCRIPT_NAMES = {
    "print",
    "input",
    "stdin",
    "argv",
    "exit",
    "quit",
    "__name__",
    "doctest",
    "unittest",
}


@dataclass(frozen=True)
class _Block:
    text: str
    is_closed: bool = False  # it has a closing fence, so all of it is meant as code


@dataclass(frozen=True)
class Code:
    source: str
    statements: list[ast.stmt]

    def lines_of(self, statements: list[ast.stmt]) -> str:
        """The source text of those statements, with a blank line around each definition."""
        lines, done = self.source.split("\n"), 0
        taken: list[str] = []
        for each in statements:
            decorators: list[ast.expr] = getattr(each, "decorator_list", [])
            first = decorators[0].lineno if decorators else each.lineno
            gap = [""] if isinstance(each, ast.FunctionDef | ast.ClassDef) else []
            before = gap if taken and taken[-1] else []
            taken += [*before, *lines[max(first - 1, done) : each.end_lineno], *gap]
            done = each.end_lineno or done
        return "\n".join(taken).strip("\n")


def program_in(reply: str, statement: Statement, any_name: bool = False) -> str | None:
    """The last program in the reply, ready to run, or None if there is none.

    `any_name` accepts a function of any name. It is for a model that was not told the name.
    """
    said = after_thinking(reply.replace("\r\n", "\n").replace("\r", "\n"))
    # Look between the answer tags first, and then in the whole reply.
    texts = [re.sub(r"(?m)^[ \t]*</?(?:think|answer)>|</?answer>[ \t]*$", "\n", said)]
    if "<answer>" in said:
        texts.insert(0, said.rpartition("<answer>")[2].partition("</answer>")[0])
    for blocks in map(_blocks, texts):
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
    most_timeouts: int = 1,
) -> Generator[Outcome, None, None]:
    """Runs one input at a time. An outcome's value is what the program returned or printed.

    It stops after `most_timeouts`, or an endless loop would cost the time limit on every input.
    """
    if statement.function is None:
        run = (sandbox.run(program, typed, seconds) for (typed,) in inputs)
    else:
        run = sandbox.call(program, statement.function, inputs, seconds)
    with closing(run):
        for outcome in run:
            yield outcome
            most_timeouts -= outcome.status == "timeout"
            if not most_timeouts:
                break


def agrees(statement: Statement, expected: Any, got: Any, rule: Rule | None = None) -> bool:
    """Compares like `==`, except that floats and the spacing of output may differ a little."""
    if statement.function is None:
        return isinstance(expected, str) and isinstance(got, str) and same_output(expected, got)
    return same_value(expected, got, rule or Rule())


def passes_example(statement: Statement, case: Case, outcome: Outcome) -> bool:
    return outcome.status == "ok" and agrees(statement, case.expected, outcome.value, case.rule)


def _script(blocks: list[_Block]) -> str | None:
    codes = [_code_in(block, may_cut=not block.is_closed) for block in reversed(blocks)]
    # A block of sample output may be valid Python too, but calls nothing.
    sources = [code.source for code in codes if code and _has(ast.Call, *code.statements)]
    reading = (source for source in sources if re.search(r"input\b|stdin|open\(0", source))
    source = next(reading, sources[0] if sources else None)
    return source and source.rstrip() + "\n"


def _function(blocks: list[_Block], statement: Statement, name: str, any_name: bool) -> str | None:
    codes = [code for block in blocks if (code := _code_in(block, may_cut=True))]
    for is_any in (False, True) if any_name else (False,):
        for index in reversed(range(len(codes))):
            if target := _target(codes[index], name, is_any):
                return _assembled(codes, index, target, name, statement.preamble)
    for block in reversed(blocks) if statement.signature else ():
        if code := _as_body(block.text, statement.signature):
            return _assembled([code], 0, name, name, statement.preamble)
    return None


def _target(code: Code, name: str, is_any: bool) -> str | None:
    """The expression that names the function, such as `f` or `Solution().f`, if it is there."""
    for each in reversed(code.statements):
        if isinstance(each, ast.ClassDef) and each.name == _CLASS:
            methods = [m for m in each.body if isinstance(m, ast.FunctionDef) and not is_stub(m)]
            for method in methods:
                if method.name == name or (is_any and not method.name.startswith("_")):
                    return f"{_CLASS}().{method.name}"
        elif is_stub(each):
            continue
        elif name in _bound_names(each) and isinstance(each, ast.FunctionDef | ast.Assign):
            return name
        elif is_any and isinstance(each, ast.FunctionDef) and each.args.args:
            return each.name
    return None


def _as_body(text: str, signature: str) -> Code | None:
    """Reads the text as the missing body of the prompt's function."""
    text = text.strip("\n")
    # Decoding may have stripped the first line's indentation.
    for body in (text, f"    {text.lstrip()}", textwrap.indent(text, "    ")):
        code = _leading_code(f"{signature}\n{body}")
        is_whole = code and not any(isinstance(s, ast.Return) for s in code.statements)
        if code and is_whole and _returns(code.statements[0]):
            return code
    return None


def _returns(node: ast.AST) -> bool:
    """Whether it has a return statement, not counting those of nested functions."""
    inner = (each for each in ast.iter_child_nodes(node) if not isinstance(each, ast.FunctionDef))
    return isinstance(node, ast.Return) or any(map(_returns, inner))


def _assembled(codes: list[Code], chosen: int, target: str, name: str, preamble: str) -> str:
    code = codes[chosen]
    kept = _without_test_code(code.statements, target.partition("(")[0])
    parts = [code.lines_of(kept)]
    defined = {bound for each in kept for bound in _bound_names(each)} | {name}
    # Imports and helpers may stand in the reply's other blocks, or in the prompt.
    given = _leading_code(preamble)
    for other in [*reversed(codes[:chosen]), *codes[chosen + 1 :], *filter(None, [given])]:
        words = set(re.findall(r"\w+", "\n".join(parts))) - defined
        helpers = [
            each
            for each in _without_test_code(other.statements, name)
            if _bound_names(each) - defined or (isinstance(each, IMPORTS) and other is given)
        ]
        bound = {bound for each in helpers for bound in _bound_names(each)}
        if other is given or bound & words:
            written = "\n".join(parts).split("\n")
            new = [
                each
                for each in helpers
                if not (isinstance(each, IMPORTS) and other.lines_of([each]) in written)
            ]
            parts.insert(0, other.lines_of(new))
            defined |= bound - {"*"}
    if target != name:
        parts.append(f"def {name}(*arguments):\n    return {target}(*arguments)")
    program = "\n\n".join(filter(None, parts)) + "\n"
    return "".join(_FUTURE.findall(program)) + _FUTURE.sub("", program)


def _blocks(text: str) -> list[_Block]:
    fences = list(_FENCE.finditer(text))
    # A completion of an open block has only the closing fence.
    blocks = [_Block(text[: fences[0].start()])] if len(fences) % 2 and not fences[0][1] else []
    for index in range(0, len(fences), 2):
        opening, closing = fences[index], fences[index + 1 : index + 2]
        if (opening[1] or "").lower() in _PYTHON:
            end = closing[0].start() if closing else None
            blocks.append(_Block(text[opening.end() : end], bool(closing)))
    return blocks if fences else [_Block(text)]


def _code_in(block: _Block, may_cut: bool) -> Code | None:
    """The code of a block, without any prose around it."""
    text = textwrap.dedent(block.text).strip("\n")
    texts = [text, text.lstrip()]
    if not block.is_closed and (start := _CODE_START.search(text.lstrip())):
        texts.append(text.lstrip()[start.start() :])
    codes = (_leading_code(each, may_cut) for each in dict.fromkeys(texts))
    return max(filter(None, codes), key=lambda code: len(code.source), default=None)


def _leading_code(text: str, may_cut: bool = True) -> Code | None:
    """The start of the text that parses. A broken function is dropped whole, never repaired."""
    lines = text.split("\n")
    for _ in range(_MOST_CUTS if may_cut else 1):
        source = "\n".join(lines)
        try:
            statements = parse(source).body
        except SyntaxError as error:
            upward = range(min(error.lineno or len(lines), len(lines)) - 1, 0, -1)
            lines = lines[: next((n for n in upward if re.match(r"[^\s#]", lines[n])), 0)]
        else:
            return Code(source, statements) if statements else None
    return None


def _without_test_code(statements: list[ast.stmt], function: str) -> list[ast.stmt]:
    """Drops asserts, prints and example calls. Keeps constants, and loops that fill tables."""
    own = [each for each in statements if _is_definition(each, function)]
    testing = {function, "input", "stdin"}
    for each in own * 2:  # twice, as `main` may stand above the test that it calls
        if _mentioned(each) & testing:
            testing |= _bound_names(each)
    testing |= _SCRIPT_NAMES - {name for each in own for name in _bound_names(each)}
    kept = []
    for each in statements:
        is_test = _mentioned(each) & testing or _has(ast.Assert | ast.Return, each)
        if each in own or isinstance(each, IMPORTS) or not (is_test or _has_no_effect(each)):
            kept.append(each)
        else:
            testing |= _bound_names(each)
    used = {name for each in kept if not isinstance(each, IMPORTS) for name in _mentioned(each)}
    return [each for each in kept if not _is_needless_import(each, used)]


def _bound_names(statement: ast.stmt) -> set[str]:
    if isinstance(statement, DEFINITIONS):
        return {statement.name}
    if isinstance(statement, IMPORTS):
        return {alias.asname or alias.name.partition(".")[0] for alias in statement.names}
    names = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
    return {name.id for name in names if isinstance(name.ctx, ast.Store)}


def is_stub(statement: ast.stmt) -> bool:
    """Whether it is a function whose body is still to be written."""

    def is_placeholder(line: ast.stmt) -> bool:
        match line:
            case ast.Raise(ast.Name(name) | ast.Call(ast.Name(name))):
                return name == "NotImplementedError"
        return isinstance(line, (ast.Pass, *IMPORTS)) or _has_no_effect(line)

    return isinstance(statement, ast.FunctionDef) and all(map(is_placeholder, statement.body))


def _is_definition(statement: ast.stmt, function: str) -> bool:
    is_assigned = isinstance(statement, ast.Assign) and function in _bound_names(statement)
    return is_assigned or isinstance(statement, DEFINITIONS)


def _has_no_effect(statement: ast.stmt) -> bool:
    """True for a docstring, or a line of prose or output that happens to be valid Python."""
    if isinstance(statement, ast.AnnAssign):
        return statement.value is None
    is_expression = isinstance(statement, ast.Expr)
    return is_expression and not _has(ast.Call | ast.Yield | ast.YieldFrom, statement)


def _has(kind: type | UnionType, *statements: ast.stmt) -> bool:
    return any(isinstance(node, kind) for each in statements for node in ast.walk(each))


def _mentioned(statement: ast.stmt) -> set[str]:
    """The global names that the statement reads. Parameters and locals do not count."""
    names: set[str] = set()
    waiting: list[tuple[ast.AST, set[str]]] = [(statement, set())]
    while waiting:
        node, local = waiting.pop()
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) and node.id not in local:
            names.add(node.id)
        elif isinstance(node, ast.Attribute) and node.attr in _SCRIPT_NAMES:
            names.add(node.attr)
        inner = local | _locals(node) if isinstance(node, _SCOPES) else local
        for child in ast.iter_child_nodes(node):
            waiting.append((child, local if isinstance(child, ast.arguments) else inner))
    return names


def _locals(scope: ast.AST) -> set[str]:
    nodes = list(ast.walk(scope))
    stored = {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    inner = {node.name for node in nodes[1:] if isinstance(node, DEFINITIONS)}
    shared = {name for node in nodes if isinstance(node, ast.Global) for name in node.names}
    return (stored | inner | {node.arg for node in nodes if isinstance(node, ast.arg)}) - shared


def _is_needless_import(statement: ast.stmt, used: set[str]) -> bool:
    """The sandbox has only the standard library, so an unused `import pytest` would be fatal."""
    if not isinstance(statement, IMPORTS) or _bound_names(statement) & used:
        return False
    module = getattr(statement, "module", None) or statement.names[0].name
    return module.partition(".")[0] not in sys.stdlib_module_names
