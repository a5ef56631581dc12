"""A problem's programs so far, and all that can be known of them without the hidden tests."""

import statistics
from collections import Counter
from collections.abc import Iterable, Sequence

from art_unsloth.coding.problems import Statement
from art_unsloth.coding.programs import passes_example
from art_unsloth.testtime.executing import Executor
from art_unsloth.testtime.notation import Input, write_input, write_output


class Candidates:
    def __init__(self, statement: Statement, executor: Executor) -> None:
        self.statement, self._executor = statement, executor
        self.inputs: dict[str, Input] = {}  # by how they are written
        self.outputs: dict[str, dict[str, str | None]] = {}  # of each program, for each input
        self._sampled: list[str] = []
        self._passed: dict[str, float] = {}
        self.add([], [case.input for case in statement.examples])

    def add(self, programs: Iterable[str | None], inputs: Iterable[Input] = ()) -> None:
        """Every program has then been run on every input."""
        for given in inputs:
            if text := write_input(self.statement, given):
                self.inputs.setdefault(text, given)
        for program in filter(None, programs):
            self._sampled.append(program)
            self.outputs.setdefault(program, {})
        self._executor.map(self._catch_up, self.outputs)

    def passes_examples(self, program: str) -> bool:
        return bool(self.statement.examples) and self._passed[program] == 1

    def merit(self, program: str) -> tuple[float, float]:
        """The share of the examples that it passes, then its agreement with the other samples."""
        counts, own = Counter(self._sampled), self.outputs[program]
        votes = sum(
            counts[other]
            for text, output in own.items()
            for other, theirs in self.outputs.items()
            if output is not None and theirs[text] == output
        )
        return self._passed[program], votes / (len(self._sampled) * len(own) or 1)

    def progress(self, tries: Sequence[str | None]) -> float:
        """From 0 to 1. Agreement stands in where the problem shows no example."""
        measure = 0 if self.statement.examples else 1
        return statistics.fmean(self.merit(each)[measure] if each else 0.0 for each in tries)

    def best(self) -> str | None:
        """The latest, among equals."""
        return max(dict.fromkeys(reversed(self._sampled)), key=self.merit, default=None)

    def _catch_up(self, program: str) -> None:
        statement, known = self.statement, self.outputs[program]
        if program not in self._passed:
            cases = statement.examples
            outcomes = self._executor.run(statement, program, [case.input for case in cases])
            passed = sum(map(passes_example, [statement] * len(cases), cases, outcomes))
            self._passed[program] = passed / max(1, len(cases))
        if new := [text for text in self.inputs if text not in known]:
            outcomes = self._executor.run(statement, program, [self.inputs[text] for text in new])
            for text, outcome in zip(new, outcomes, strict=True):
                is_ok = outcome.status == "ok"
                known[text] = write_output(statement, outcome.value) if is_ok else None
