"""Builds a Statement from a problem's visible text, with the examples that the text shows.

Hidden tests and reference solutions are never passed to this module.
"""

import ast
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from art_unsloth.coding.assertions import (
    Callee,
    bracket_end,
    called_name,
    case_of,
    compared,
    expression,
    parsed,
    value_at,
    value_of,
)
from art_unsloth.coding.problems import Case, Statement, as_json
from art_unsloth.coding.programs import DEFINITIONS, IMPORTS, Code, is_stub

Found = Iterator[tuple[int, Case]]  # each example with its position in the text

_ASSERT = re.compile(r"^[ \t]*assert\b(.+)", re.M)
_DOCTEST = re.compile(r"^[ \t\"']*>>>(.+)\n[ \t]*", re.M)
_GIVES = re.compile(r"`?\s*(?:# *)?(?:==?>|->|➞|→|==?|(?:should )?returns?|gives) *`?")
_GIVEN = re.compile(r"\bInput:\s*|\bFor (?=\w+ = )")
_LABEL = re.compile(r"[\s,]*(?:\w+ *[=:]\s*)?")
_RESULT = re.compile(r"\s*Output:\s*|[^\n]*?\b(?:output|result) should be *")
_HEADING = re.compile(r"^[ \t]*(for )?examples?\b.{0,4}$", re.I | re.M)
_LIST_HEADING = re.compile(r"^[ \t]*examples:?[ \t]*$", re.I | re.M)
_TYPED_LABEL = re.compile(r"^[ \t]*((?:sample|example) )?(input|output)(?: \d+)?:", re.I | re.M)
_TYPED_END = re.compile(r"\n[ \t]*(?:\n|```|(?:example|explanation|note)\b)", re.I)
_OPENING = re.compile(r"\s*(?:```\w*\n)?")
_PROSE = re.compile(r"[A-Za-z] [A-Za-z]{2}")
_SHORTEST_MATCH = 8  # characters; a shorter input could be in the text by chance
_MOST_SHOWN = 10_000


def function_named_in(text: str) -> str | None:
    """The function that the text leaves unwritten, or else the one that its asserts call."""
    code = _as_code(text)
    if code and isinstance(last := code.statements[-1], ast.FunctionDef) and is_stub(last):
        return last.name
    return function_asserted(re.findall(r"(?m)^[ \t]*(assert\b.*)", text))


def function_asserted(sources: Sequence[str]) -> str | None:
    nodes = (node for source in sources if (tree := parsed(source)) for node in ast.walk(tree))
    names = (called_name(node.test) for node in nodes if isinstance(node, ast.Assert))
    return next(filter(None, names), None)


def callee_in(text: str, function: str) -> Callee:
    header = re.search(rf"\bdef {re.escape(function)} ?(\(.*?\))\s*(->[^:\n]*)?:", text, re.S)
    match header and parsed(f"def f{header[1]}: pass"):
        case ast.Module(body=[ast.FunctionDef(args=arguments)]):
            names = [each.arg for each in arguments.args if each.arg != "self"]
            return Callee(function, names, takes_more=arguments.vararg is not None)
    return Callee(function)


def statement_of(name: str, text: str, function: str | None, given: Sequence[Case]) -> Statement:
    """`given` are examples from another column. The caller adds them to the text."""
    if function is None:
        known = [case.input[0].split() for case in given]
        typed = (case for case in _typed_examples_in(text) if case.input[0].split() not in known)
        return Statement(name, text, None, (*given, *typed))
    read = _examples_in(text, callee_in(text, function))
    examples = (*given, *(case for case in read if all(case.input != g.input for g in given)))
    code = _as_code(text)
    match code and code.statements:
        case [ast.Expr(ast.Constant(str()))] if quoted := re.fullmatch(
            r'(?s)\s*"""(.*)"""\s*', text
        ):
            return Statement(name, quoted[1].strip(), function, examples)  # as MBPP+ wraps it
        case [*above, ast.FunctionDef() as stub] if code and stub.name == function:
            kinds = (*IMPORTS, *DEFINITIONS, ast.Assign)
            helpers = code.lines_of([each for each in above if isinstance(each, kinds)])
            inner = [ast.unparse(each) for each in stub.body if isinstance(each, IMPORTS)]
            signature = "\n".join(
                code.source.split("\n")[stub.lineno - 1 : stub.body[0].lineno - 1]
            )
            preamble = "\n".join([*inner, helpers]).strip()
            return Statement(name, text, function, examples, preamble, signature.rstrip())
    return Statement(name, text, function, examples)


def _as_code(text: str) -> Code | None:
    for source in (text, f"{text.rstrip()}\n    pass"):  # it may end on the `def` line
        if (tree := parsed(source)) and tree.body:
            return Code(source, tree.body)
    return None


def _examples_in(text: str, callee: Callee) -> tuple[Case, ...]:
    readers = (_asserts, _doctests, _arrows, _labelled)
    found = sorted((each for read in readers for each in read(text, callee)), key=lambda f: f[0])
    # Above an "Examples" heading, `f(1) = 3` is usually a definition and not an example.
    heading = _LIST_HEADING.search(text) or _HEADING.search(text)
    below = [each for each in found if heading and each[0] > heading.start()]
    cases: list[Case] = []
    for _, case in below or found:
        if all(case.input != other.input for other in cases):
            cases.append(case)
    return tuple(cases)


def _typed_examples_in(text: str) -> Iterator[Case]:
    """Reads `Input:` and `Output:` pairs, except those that only describe the format."""
    heading, labels = _HEADING.search(text), list(_TYPED_LABEL.finditer(text))
    ends = [*(label.start() for label in labels), len(text)]
    for first, second, end in zip(labels, labels[1:], ends[2:], strict=False):
        if (first[2].lower(), second[2].lower()) == ("input", "output"):
            typed = _block(text[first.end() : second.start()])
            printed = _block(text[second.end() : end])
            is_announced = first[1] or (heading and heading.start() < first.start())
            is_sample = is_announced or not (heading or _PROSE.search(f"{typed}\n{printed}"))
            if typed and printed and is_sample:
                yield Case((f"{typed}\n",), f"{printed}\n")


def _block(text: str) -> str:
    lines = _TYPED_END.split(_OPENING.sub("", text, count=1))[0].splitlines()
    return "\n".join(line.strip() for line in lines).strip()


def shown_in(statement: Statement) -> Callable[[tuple[Any, ...]], bool]:
    """Returns a test for whether the statement shows an input, in an example or elsewhere."""
    if statement.function is None:
        inputs = {tuple(case.input[0].split()) for case in statement.examples}
        words = f" {' '.join(statement.text.split())} "

        def is_typed(given: tuple[Any, ...]) -> bool:
            typed = tuple(given[0].split())
            line = " ".join(typed)
            return typed in inputs or (len(line) >= _SHORTEST_MATCH and f" {line} " in words)

        return is_typed
    called = (arguments for _, arguments in _calls(statement.text, Callee(statement.function)))
    shown = [as_json(each) for each in (*called, *(case.input for case in statement.examples))]
    squeezed = _squeezed(statement.text)

    def is_passed(given: tuple[Any, ...]) -> bool:
        if as_json(given) in shown:
            return True
        with suppress(ValueError):  # an integer too long to write
            written = _squeezed(repr(list(given))[1:-1])
            is_collection = any(isinstance(each, list | tuple | dict) for each in given)
            return is_collection and len(written) >= _SHORTEST_MATCH and f"({written})" in squeezed
        return False

    return is_passed


def _squeezed(text: str) -> str:
    return "".join(text[:_MOST_SHOWN].replace('"', "'").split())


def _asserts(text: str, callee: Callee) -> Found:
    for line in _ASSERT.finditer(text):
        with suppress(ValueError):
            test = expression(line[1])
            has_message = isinstance(test, ast.Tuple) and len(test.elts) == 2
            yield line.start(), case_of(test.elts[0] if has_message else test, callee)  # type: ignore[attr-defined]


def _doctests(text: str, callee: Callee) -> Found:
    for line in _DOCTEST.finditer(text):
        with suppress(ValueError):
            call, below = expression(line[1]), text[line.end() :].partition("\n")[0]
            if isinstance(call, ast.Compare):
                if below.strip() != "False":
                    yield line.start(), case_of(call, callee)
            elif below.startswith(("(", "[", "{")):  # it may go on for several lines
                yield line.start(), compared(call, value_at(text, line.end())[0], callee)
            else:
                yield line.start(), compared(call, value_of(expression(below)), callee)


def _calls(text: str, callee: Callee) -> Iterator[tuple[int, tuple[Any, ...]]]:
    """Yields where each call of the function ends, and its arguments."""
    for name in re.finditer(rf"(?<!def )\b{re.escape(callee.name)} ?\(", text):
        with suppress(ValueError):
            end = bracket_end(text, name.end() - 1)
            yield end, callee.arguments(expression(text[name.start() : end]))


def _arrows(text: str, callee: Callee) -> Found:
    for end, arguments in _calls(text, callee):
        if sign := _GIVES.match(text, end):
            with suppress(ValueError):
                yield end, Case(arguments, value_at(text, sign.end())[0])


def _labelled(text: str, callee: Callee) -> Found:
    """Reads `Input: n = 5` above `Output: 1`, or `For n = 5 the output should be 1`."""
    for given in _GIVEN.finditer(text) if callee.parameters else ():
        with suppress(ValueError):
            arguments, end = [], given.end()
            for _ in callee.parameters or ():
                label = _LABEL.match(text, end)
                value, end = value_at(text, label.end() if label else end)
                arguments.append(value)
            if result := _RESULT.match(text, end):
                yield end, Case(tuple(arguments), value_at(text, result.end())[0])
