"""Running a model's programs, several at once."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import TypeVar

from art_unsloth.coding.problems import Statement
from art_unsloth.coding.programs import run_program
from art_unsloth.coding.sandbox import Outcome, Sandbox
from art_unsloth.config import Config
from art_unsloth.testtime.notation import Input

Item = TypeVar("Item")
Result = TypeVar("Result")


class Executor:
    def __init__(self, config: Config) -> None:
        self._settings = config.adapt
        self.sandbox = Sandbox(config.sandbox)
        self._second_sandbox = Sandbox(config.sandbox, hash_seed=1)

    def map(self, function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        pool = ThreadPoolExecutor(self._settings.max_workers)
        try:
            return list(pool.map(function, items))
        finally:
            pool.shutdown(cancel_futures=True)

    def run(self, statement: Statement, program: str, inputs: Sequence[Input]) -> list[Outcome]:
        return self._run(self.sandbox, statement, program, inputs)

    def run_apart(self, statement: Statement, program: str, given: Input) -> Outcome:
        """Alone and under another hash seed, which shows up kept state and the order of sets."""
        return self._run(self._second_sandbox, statement, program, [given])[0]

    def _run(
        self, sandbox: Sandbox, statement: Statement, program: str, inputs: Sequence[Input]
    ) -> list[Outcome]:
        """A program that runs out of time once is not waited for again."""
        outcomes: list[Outcome] = []
        seconds = self._settings.python_executor_timeout
        with closing(run_program(sandbox, statement, program, inputs, seconds)) as each:
            for outcome in each:
                outcomes.append(outcome)
                if outcome.status == "timeout":
                    break
        return outcomes + outcomes[-1:] * (len(inputs) - len(outcomes))
