"""A Statement from a problem's visible text. Nothing hidden is handed to this module."""

import ast
import re
from collections.abc import Sequence

from art_unsloth.coding.assertions import Callee, called_name
from art_unsloth.coding.examples import examples_in, typed_examples_in
from art_unsloth.coding.literals import parsed
from art_unsloth.coding.problems import Case, Statement
from art_unsloth.coding.replies import Code
from art_unsloth.coding.trimming import DEFINITIONS, IMPORTS, is_stub


def function_named_in(text: str) -> str | None:
    """The one that the text leaves to be written, or asserts something of."""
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
    """`given` are examples that come apart from the text, which must show them too."""
    if function is None:
        known = [case.input[0].split() for case in given]
        typed = (case for case in typed_examples_in(text) if case.input[0].split() not in known)
        return Statement(name, text, None, (*given, *typed))
    read = examples_in(text, callee_in(text, function))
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
