"""Each test's input and expected result, worked out once and kept on disk."""

import logging
import os
import tempfile
import threading
import weakref
import zlib
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from art_unsloth.coding.comparing import brief
from art_unsloth.coding.examples import shown_in
from art_unsloth.coding.problems import Case, Problem, Rule, Unknown
from art_unsloth.coding.programs import agrees, run_program
from art_unsloth.coding.sandbox import Outcome, Sandbox, values

logger = logging.getLogger(__name__)

_PATIENCE = 3  # the reference gets this many times a candidate's time, and as many timeouts

Span = tuple[int, int]  # where a value begins in the file, and its length


@dataclass(frozen=True, slots=True)
class Entry:
    input: Span
    expected: Span
    rule: Rule
    is_hidden: bool


@dataclass
class Key:
    """One suite's."""

    exists: bool = True
    entries: list[Entry] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)  # why the reference left inputs without result
    beyond_limits: int = 0  # how many of those took too much time, memory or output

    @property
    def hidden(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.is_hidden]


class AnswerKeys:
    """Safe to share between threads. Memory holds one result at a time, however many there are."""

    def __init__(self, sandbox: Sandbox, seconds: float) -> None:
        self._sandbox, self._seconds = sandbox, seconds
        # It has no name, so no program can open it.
        self._file = tempfile.TemporaryFile(prefix="art-answers-")  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._writing = threading.Lock()
        self._keys: dict[tuple[str, bool], Key] = {}
        self._making: dict[str, threading.Lock] = {}

    def of(self, problem: Problem, plus: bool) -> Key:
        with self._making.setdefault(problem.digest, threading.Lock()):
            if (problem.digest, plus) not in self._keys:
                suites = problem.read_suites()
                if suites.plus is None:
                    self._keys[problem.digest, True] = Key(exists=False)
                if (cases := suites.plus if plus else suites.base) is not None:
                    self._keys[problem.digest, plus] = self._make(problem, cases)
            return self._keys[problem.digest, plus]

    def value(self, span: Span) -> Any:
        start, length = span
        return values.decode(zlib.decompress(os.pread(self._file.fileno(), length, start)))

    def _make(self, problem: Problem, cases: Sequence[Case]) -> Key:
        key, is_shown = Key(), shown_in(problem.statement)
        for case, outcome in self._outcomes(problem, cases):
            if fault := _fault(problem, case, outcome):
                key.faults.append(f"on {brief(list(case.input))}, {fault}")
                key.beyond_limits += _is_beyond_limits(outcome)
                continue
            # A regular expression's match is true, but could not be read back.
            expected = bool(outcome.value) if case.rule.kind == "truth" else outcome.value
            spans = self._keep(case.input), self._keep(expected)
            key.entries.append(Entry(*spans, case.rule, not is_shown(case.input)))
        if key.faults:
            note = "%s: note: %d of %d inputs are left out, as the reference gives no result: %s"
            logger.warning(note, problem.statement.id, len(key.faults), len(cases), key.faults[0])
        return key

    def _outcomes(self, problem: Problem, cases: Sequence[Case]) -> Iterator[tuple[Case, Outcome]]:
        unknown = (case.input for case in cases if case.expected is Unknown.FROM_REFERENCE)
        program, seconds, timeouts = problem.reference or "", _PATIENCE * self._seconds, 0
        with closing(
            run_program(self._sandbox, problem.statement, program, unknown, seconds)
        ) as run:
            for case in cases:
                if case.expected is not Unknown.FROM_REFERENCE:
                    yield case, Outcome("ok", case.expected)
                elif timeouts == _PATIENCE:
                    yield case, Outcome("error", error="it was not tried, after its timeouts")
                else:
                    outcome = next(run)
                    timeouts += outcome.status == "timeout"
                    yield case, outcome

    def _keep(self, value: Any) -> Span:
        packed = zlib.compress(values.encode(value), 1)
        with self._writing:
            start = self._file.tell()
            self._file.write(packed)
            self._file.flush()
        return start, len(packed)


def _is_beyond_limits(outcome: Outcome) -> bool:
    is_too_large = outcome.status == "too much output" or outcome.error.startswith("MemoryError")
    return is_too_large or outcome.status == "timeout"


def _fault(problem: Problem, case: Case, outcome: Outcome) -> str:
    if outcome.status != "ok":
        return outcome.error or "it failed"
    if case.expected is Unknown.FROM_REFERENCE and not agrees(
        problem.statement, outcome.value, outcome.value, case.rule
    ):
        return f"its result, {brief(outcome.value)}, cannot be compared"
    return ""
