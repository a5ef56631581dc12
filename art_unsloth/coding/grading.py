"""Grades a program on a problem's tests. Inputs enter the sandbox, and expected results never do.

A test is "hidden" if the prompt does not show its input. A test that the prompt shows must pass
too, but is never enough, because a program could simply repeat the result from the prompt.
"""

import logging
import os
import tempfile
import threading
import weakref
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from art_unsloth.coding import evalplus
from art_unsloth.coding.problems import Case, CodingProblem, Rule, Statement, Unknown, brief
from art_unsloth.coding.programs import agrees, passes_example, program_in, run_program
from art_unsloth.coding.sandbox import Outcome, Sandbox, values
from art_unsloth.coding.statements import shown_in
from art_unsloth.types import Score

logger = logging.getLogger(__name__)

_NO_PROGRAM = "the reply holds no program"
_REFERENCE_TIME_FACTOR = 3  # the reference solution gets this many times a program's time limit
_REFERENCE_TIMEOUTS = 3  # after this many, its remaining inputs are skipped
_SKIPPED = Outcome("error", error="it was skipped after repeated timeouts")


@dataclass(frozen=True)
class Grade:
    base: bool | None  # passes the base tests; None if none of them is hidden
    plus: bool | None  # passes both the base tests and the plus tests
    reason: str


@dataclass(frozen=True, slots=True)
class _StoredTest:
    """Says where a test's input and expected result are in the grader's temporary file."""

    start: int
    length: int
    rule: Rule
    is_hidden: bool


@dataclass
class _AnswerKey:
    base: list[_StoredTest] = field(default_factory=list)
    plus: list[_StoredTest] | None = None
    faults: list[str] = field(default_factory=list)  # one for each input that has no result
    over_limits: int = 0  # how many of those needed too much time, memory or output

    @property
    def tests(self) -> list[_StoredTest]:
        return self.base + (self.plus or [])

    @property
    def hidden(self) -> list[_StoredTest]:
        return [test for test in self.tests if test.is_hidden]


class Grader:
    """Safe to share between threads. `seconds` is the time limit for each input.

    A problem's expected results are worked out once. They can be large, so they are kept in a
    temporary file, which has no name by which a program could open it.
    """

    def __init__(self, sandbox: Sandbox, seconds: float, use_plus: bool) -> None:
        self._sandbox, self._seconds, self._use_plus = sandbox, seconds, use_plus
        self._file = tempfile.TemporaryFile(prefix="art-answers-")  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._file_lock = threading.Lock()
        self._keys: dict[str, _AnswerKey] = {}
        self._key_locks: dict[str, threading.Lock] = {}

    def grade(self, problem: CodingProblem, program: str | None) -> Grade:
        key, statement = self._answer_key(problem), problem.statement
        has_base, has_plus = any(test.is_hidden for test in key.base), key.plus is not None
        if key.faults and not key.hidden:
            return Grade(None, None, f"the reference solution gives no results: {key.faults[0]}")
        if not key.hidden:
            return Grade(None, None, "the problem has no tests beyond what its prompt shows")
        on_base = self._first_failure(statement, program, key.base, "base test")
        failure = on_base or self._first_failure(statement, program, key.plus or [], "plus test")
        return Grade(
            not on_base if has_base else None,
            not failure if has_plus else None,
            failure or f"passed all {len(key.tests)} tests",
        )

    def share_passed(self, problem: CodingProblem, program: str | None) -> Score | None:
        """Counts the hidden tests, or else the visible ones. Returns None if there are neither."""
        key = self._answer_key(problem)
        if not (tests := key.hidden or key.tests):
            return None
        if program is None:
            return Score(0, _NO_PROGRAM)
        failures = list(self._failures(problem.statement, program, map(self._read, tests)))
        passed, first = failures.count(None), next(filter(None, failures), None)
        counted = f"passed {passed} of {len(tests)} {'hidden' if key.hidden else 'visible'} tests"
        return Score(passed / len(tests), f"{counted}; {first}" if first else counted)

    def verify_reference(self, problem: CodingProblem) -> str | None:
        """Grades the reference solution as a reply. Returns why it fails, or None if it passes."""
        statement = problem.statement
        if problem.reference is None:
            return "the problem has no reference solution"
        program = program_in(f"```python\n{problem.reference}\n```", statement)
        if program is None:
            return f"the reference is not valid Python, or lacks {statement.function or 'any call'}"
        # Results that came from the reference only show that it agrees with itself, so the results
        # that people wrote down are checked first.
        written = problem.read_suites().written
        if wrong := next(filter(None, self._failures(statement, program, written)), ""):
            return f"a written assertion fails: {wrong}"
        if wrong := next(filter(None, self._failures(statement, program, statement.examples)), ""):
            if (statement.id, statement.function) not in evalplus.WRONG_EXAMPLES:
                return f"an example in the prompt fails: {wrong}"
            logger.warning("%s: note: the prompt's example is wrong: %s", statement.id, wrong)
        key = self._answer_key(problem)
        # Inputs that are too heavy for the reference are excused, if a hidden test remains.
        if (count := len(key.faults)) > (key.over_limits if key.hidden else 0):
            return f"the reference gives no result for {count} of the inputs: {key.faults[0]}"
        if not key.tests:
            return "the problem has no tests"
        return self._first_failure(statement, program, key.tests, "test")

    def _first_failure(
        self, statement: Statement, program: str | None, tests: Sequence[_StoredTest], label: str
    ) -> str | None:
        if program is None:
            return _NO_PROGRAM
        failures = self._failures(statement, program, map(self._read, tests))
        for number, failure in enumerate(failures, 1):
            if failure:
                return f"{label} {number} of {len(tests)} fails: {failure}"
        return None

    def _failures(
        self, statement: Statement, program: str, cases: Iterable[Case]
    ) -> Iterator[str | None]:
        """Yields why each case fails, or None if it passes. It ends after the first timeout."""
        running: list[Case] = []  # cases can be large, so only the one that is running is held

        def inputs() -> Iterator[tuple[Any, ...]]:
            for case in cases:
                running.append(case)
                yield case.input

        for outcome in run_program(self._sandbox, statement, program, inputs(), self._seconds):
            yield _failure(statement, running.pop(), outcome)

    def _answer_key(self, problem: CodingProblem) -> _AnswerKey:
        with self._key_locks.setdefault(problem.digest, threading.Lock()):
            if problem.digest not in self._keys:
                suites, key = problem.read_suites(), _AnswerKey()
                key.base = self._store_suite(problem, suites.base, key)
                if self._use_plus and suites.plus is not None:
                    key.plus = self._store_suite(problem, suites.plus, key)
                self._keys[problem.digest] = key
            return self._keys[problem.digest]

    def _store_suite(
        self, problem: CodingProblem, cases: Sequence[Case], key: _AnswerKey
    ) -> list[_StoredTest]:
        """Leaves out the inputs that the reference gives no result for, and notes them in `key`."""
        statement, tests, faults = problem.statement, [], []
        inputs = (case.input for case in cases if case.expected is Unknown.FROM_REFERENCE)
        program, seconds = problem.reference or "", _REFERENCE_TIME_FACTOR * self._seconds
        run = run_program(self._sandbox, statement, program, inputs, seconds, _REFERENCE_TIMEOUTS)
        is_shown = shown_in(statement)
        for case in cases:
            is_known = case.expected is not Unknown.FROM_REFERENCE
            outcome = Outcome("ok", case.expected) if is_known else next(run, _SKIPPED)
            if not is_known and (fault := _reference_fault(statement, case, outcome)):
                faults.append(f"on {brief(list(case.input))}, {fault}")
                is_large = outcome.status == "too much output" or fault.startswith("MemoryError")
                key.over_limits += is_large or outcome.status == "timeout"
                continue
            # A regular expression's match counts as true, but the object itself cannot be stored.
            expected = bool(outcome.value) if case.rule.kind == "truth" else outcome.value
            packed = zlib.compress(values.encode([case.input, expected]), 1)
            with self._file_lock:
                start = self._file.tell()
                self._file.write(packed)
                self._file.flush()
            tests.append(_StoredTest(start, len(packed), case.rule, not is_shown(case.input)))
        run.close()
        if faults:
            note = "%s: note: %d of %d inputs are left out, as the reference gives no result: %s"
            logger.warning(note, statement.id, len(faults), len(cases), faults[0])
        key.faults += faults
        return tests

    def _read(self, test: _StoredTest) -> Case:
        packed = os.pread(self._file.fileno(), test.length, test.start)
        given, expected = values.decode(zlib.decompress(packed))
        return Case(given, expected, test.rule)


def _reference_fault(statement: Statement, case: Case, outcome: Outcome) -> str | None:
    if outcome.status != "ok":
        return outcome.error or "it failed"
    if not agrees(statement, outcome.value, outcome.value, case.rule):
        return f"its result, {brief(outcome.value)}, cannot be compared"
    return None


def _failure(statement: Statement, case: Case, outcome: Outcome) -> str | None:
    if passes_example(statement, case, outcome):
        return None
    if outcome.status != "ok":
        what = outcome.error[:200] or "it failed"
    elif evalplus.is_also_right(statement, case.input, outcome.value):
        return None
    else:
        what = f"it gave {brief(outcome.value)}, not {brief(case.expected)}"
    return f"on {brief(list(case.input))}, {what}"
