"""Whether a program passes a problem's tests. Only inputs enter the sandbox."""

import logging
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass

from art_unsloth.coding import evalplus
from art_unsloth.coding.answer_key import AnswerKeys, Entry, Key
from art_unsloth.coding.comparing import brief
from art_unsloth.coding.problems import Case, Problem, Statement
from art_unsloth.coding.programs import passes_example, program_in, run_program
from art_unsloth.coding.sandbox import Outcome, Sandbox
from art_unsloth.types import Score

logger = logging.getLogger(__name__)

_NO_PROGRAM = "the reply holds no program"


@dataclass(frozen=True)
class Grade:
    base: bool | None  # None where no test is hidden
    plus: bool | None  # passes the base tests and the plus tests
    reason: str


@dataclass(frozen=True)
class _Failure:
    reason: str
    is_timeout: bool


class Grader:
    """Safe to share between threads. `seconds` is the limit for each input."""

    def __init__(self, sandbox: Sandbox, seconds: float, use_plus: bool) -> None:
        self._sandbox, self._seconds, self._use_plus = sandbox, seconds, use_plus
        self._keys = AnswerKeys(sandbox, seconds)

    def grade(self, problem: Problem, program: str | None) -> Grade:
        """A test on an input that the prompt shows must pass too, but is never enough."""
        base, plus = self._suites(problem)
        has_base = bool(base.hidden)
        has_plus = plus.exists and bool(base.hidden or plus.hidden)
        if not (has_base or has_plus):
            return Grade(None, None, _why_untested([base, plus]))
        on_base = self._first_failure(problem, program, base.entries, "base test")
        failure = on_base or self._first_failure(problem, program, plus.entries, "plus test")
        return Grade(
            not on_base if has_base else None,
            not failure if has_plus else None,
            failure or f"passed all {len(base.entries) + len(plus.entries)} tests",
        )

    def share_passed(self, problem: Problem, program: str | None) -> Score | None:
        """Of the hidden tests, or of the visible ones if none is hidden. None without either."""
        base, plus = self._suites(problem)
        hidden = base.hidden + plus.hidden
        if not (entries := hidden or base.entries + plus.entries):
            return None
        if program is None:
            return Score(0, _NO_PROGRAM)
        passed, first = 0, ""
        with closing(self._failures(problem.statement, program, entries)) as failures:
            for failure in failures:
                passed += failure is None
                first = first or (f"; {failure.reason}" if failure else "")
                if failure and failure.is_timeout:  # or an endless loop costs the limit every test
                    break
        counted = f"passed {passed} of {len(entries)} {'hidden' if hidden else 'visible'} tests"
        return Score(passed / len(entries), counted + first)

    def verify_reference(self, problem: Problem) -> str | None:
        """Why the reference solution does not pass as a model's reply would, or None if it does.

        A benchmark's known wrong examples, and inputs too heavy for it, are only logged.
        """
        statement = problem.statement
        if problem.reference is None:
            return "the problem has no reference solution"
        program = program_in(f"```python\n{problem.reference}\n```", statement)
        if program is None:
            return f"the reference is not valid Python, or lacks {statement.function or 'any call'}"
        # Results that came from the reference show only that it agrees with itself. These do more.
        if wrong := self._wrong_on(statement, program, problem.read_suites().written):
            return f"a written assertion fails: {wrong[0]}"
        if wrong := self._wrong_on(statement, program, statement.examples):
            if (statement.id, statement.function) not in evalplus.WRONG_EXAMPLES:
                return f"an example in the prompt fails: {wrong[0]}"
            logger.warning("%s: note: the prompt's example is wrong: %s", statement.id, wrong[0])
        keys = self._suites(problem)
        faults = [fault for key in keys for fault in key.faults]
        excused = sum(key.beyond_limits for key in keys) if any(k.hidden for k in keys) else 0
        if len(faults) > excused:
            return f"the reference gives no result for {len(faults)} of the inputs: {faults[0]}"
        if not (entries := [entry for key in keys for entry in key.entries]):
            return "the problem has no tests"
        return self._first_failure(problem, program, entries, "test")

    def _suites(self, problem: Problem) -> tuple[Key, Key]:
        base = self._keys.of(problem, plus=False)
        return base, self._keys.of(problem, plus=True) if self._use_plus else Key(exists=False)

    def _first_failure(
        self, problem: Problem, program: str | None, entries: Sequence[Entry], label: str
    ) -> str | None:
        if program is None:
            return _NO_PROGRAM
        with closing(self._failures(problem.statement, program, entries)) as failures:
            for number, failure in enumerate(failures, 1):
                if failure:
                    return f"{label} {number} of {len(entries)} fails: {failure.reason}"
        return None

    def _failures(
        self, statement: Statement, program: str, entries: Sequence[Entry]
    ) -> Generator[_Failure | None, None, None]:
        read = self._keys.value
        inputs = (read(entry.input) for entry in entries)
        with closing(run_program(self._sandbox, statement, program, inputs, self._seconds)) as run:
            for entry, outcome in zip(entries, run, strict=False):
                case = Case(read(entry.input), read(entry.expected), entry.rule)
                yield _failure(statement, case, outcome)

    def _wrong_on(self, statement: Statement, program: str, cases: Sequence[Case]) -> list[str]:
        inputs = (case.input for case in cases)
        outcomes = run_program(self._sandbox, statement, program, inputs, self._seconds)
        pairs = zip(cases, outcomes, strict=True)
        return [found.reason for pair in pairs if (found := _failure(statement, *pair))]


def _failure(statement: Statement, case: Case, outcome: Outcome) -> _Failure | None:
    if passes_example(statement, case, outcome):
        return None
    if outcome.status != "ok":
        what = outcome.error[:200] or "it failed"
    elif evalplus.is_also_right(statement, case.input, outcome.value):
        return None
    else:
        what = f"it gave {brief(outcome.value)}, not {brief(case.expected)}"
    return _Failure(f"on {brief(list(case.input))}, {what}", outcome.status == "timeout")


def _why_untested(keys: Sequence[Key]) -> str:
    if faults := [fault for key in keys for fault in key.faults]:
        return f"the reference solution gives no results: {faults[0]}"
    return "the problem has no tests beyond what its prompt shows"
