"""Leaving out of a function's code what only tries it out: asserts, prints and example calls."""

import ast
import sys

DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
IMPORTS = (ast.Import, ast.ImportFrom)
_SCOPES = (ast.FunctionDef, ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_TALKS = {"print", "input", "stdin", "argv", "exit", "quit", "__name__", "doctest", "unittest"}


def without_trials(statements: list[ast.stmt], function: str) -> list[ast.stmt]:
    """Constants, and the loops that fill tables, stay."""
    own = [each for each in statements if _is_definition(each, function)]
    trying = {function, "input", "stdin"}
    for each in own * 2:  # twice, as `main` may stand above the test that it calls
        if _mentioned(each) & trying:
            trying |= bound_names(each)
    trying |= _TALKS - {name for each in own for name in bound_names(each)}
    kept = []
    for each in statements:
        is_trial = _mentioned(each) & trying or any(
            isinstance(node, ast.Assert | ast.Return) for node in ast.walk(each)
        )
        if each in own or isinstance(each, IMPORTS) or not (is_trial or _is_idle(each)):
            kept.append(each)
        else:
            trying |= bound_names(each)
    used = {name for each in kept if not isinstance(each, IMPORTS) for name in _mentioned(each)}
    return [each for each in kept if not _is_needless_import(each, used)]


def bound_names(statement: ast.stmt) -> set[str]:
    if isinstance(statement, DEFINITIONS):
        return {statement.name}
    if isinstance(statement, IMPORTS):
        return {alias.asname or alias.name.partition(".")[0] for alias in statement.names}
    names = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
    return {name.id for name in names if isinstance(name.ctx, ast.Store)}


def is_stub(statement: ast.stmt) -> bool:
    """A function whose body is still to be written."""
    return isinstance(statement, ast.FunctionDef) and all(
        isinstance(each, (ast.Pass, *IMPORTS)) or _is_idle(each) or _is_unwritten(each)
        for each in statement.body
    )


def _is_unwritten(statement: ast.stmt) -> bool:
    match statement:
        case ast.Raise(ast.Name(name) | ast.Call(ast.Name(name))):
            return name == "NotImplementedError"
    return False


def _is_definition(statement: ast.stmt, function: str) -> bool:
    is_assigned = isinstance(statement, ast.Assign) and function in bound_names(statement)
    return is_assigned or isinstance(statement, DEFINITIONS)


def _is_idle(statement: ast.stmt) -> bool:
    """A docstring, or a line of prose or of output that happens to be valid Python."""
    if isinstance(statement, ast.AnnAssign):
        return statement.value is None
    return isinstance(statement, ast.Expr) and not any(
        isinstance(node, ast.Call | ast.Yield | ast.YieldFrom) for node in ast.walk(statement)
    )


def _mentioned(statement: ast.stmt) -> set[str]:
    """The names that it takes from the module, so no parameters and no locals."""
    names: set[str] = set()
    waiting: list[tuple[ast.AST, set[str]]] = [(statement, set())]
    while waiting:
        node, local = waiting.pop()
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) and node.id not in local:
            names.add(node.id)
        elif isinstance(node, ast.Attribute) and node.attr in _TALKS:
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
    if not isinstance(statement, IMPORTS) or bound_names(statement) & used:
        return False
    module = getattr(statement, "module", None) or statement.names[0].name
    return module.partition(".")[0] not in sys.stdlib_module_names
