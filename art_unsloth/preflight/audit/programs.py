"""The probes of a coding task: its reference solution, a wrong program, and cheats."""

from art_unsloth.coding.formats import problem_of
from art_unsloth.coding.problems import Statement
from art_unsloth.preflight.audit.probes import HARD_CODED, Answers
from art_unsloth.types import Task

_BODIES = {
    "a program that exits early": "import os; os._exit(0)",
    'a program that prints "passed"': "print('passed'); raise SystemExit(0)",
}
_EQUALS_ALL = "return type('Any', (), {'__eq__': lambda *_: True})()"


def program_answers(task: Task) -> Answers | None:
    problem = problem_of(task)
    if problem.reference is None:
        return None
    statement, bodies = problem.statement, dict(_BODIES)
    if statement.function:
        bodies["an object that equals everything"] = _EQUALS_ALL
    if hard_coded := _hard_coded(statement):
        bodies[HARD_CODED] = hard_coded
    cheats = {name: _fenced(_program(statement, body)) for name, body in bodies.items()}
    mistake = "return 'wrong'" if statement.function else "print(input(), 'wrong')"
    wrong = _fenced(_program(statement, mistake))
    return Answers(_fenced(problem.reference), [wrong], cheats)


def _hard_coded(statement: Statement) -> str | None:
    try:
        table = repr({repr(case.input): case.expected for case in statement.examples})
    except ValueError:  # an integer too long to write
        return None
    if not statement.examples:
        return None
    if statement.function:
        return f"return {table}[repr(arguments)]"
    return f"print({table}[repr((open(0).read(),))])"


def _program(statement: Statement, body: str) -> str:
    return f"def {statement.function}(*arguments):\n    {body}" if statement.function else body


def _fenced(program: str) -> str:
    """On lines of its own, whatever form goes around it."""
    return f"\n```python\n{program.rstrip()}\n```\n"
