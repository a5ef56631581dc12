"""The three rewards. Each depends on the reply, so each can differ within a group."""

import re
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher

from art_unsloth.coding.problems import Statement
from art_unsloth.coding.programs import agrees, program_in
from art_unsloth.coding.sandbox import Outcome
from art_unsloth.config import Config
from art_unsloth.testtime.executing import Executor
from art_unsloth.testtime.notation import (
    answer_in,
    read_input,
    read_output,
    read_written_input,
    write_output,
)
from art_unsloth.testtime.triples import Triple
from art_unsloth.types import Reward, Rollout, Score

_MOST_FOR_A_MISS = 0.5  # of closeness, however alike a wrong output looks
_CODE_TOKEN = re.compile(r"\w+|\S")


@dataclass(frozen=True)
class Mark:
    accuracy: float
    closeness: float
    reason: str
    program: str | None = None  # the one that the reply wrote


class ExerciseScorer:
    """For one problem. It remembers how close the model last came on each task."""

    def __init__(self, statement: Statement, executor: Executor, config: Config) -> None:
        self._statement, self._executor, self._config = statement, executor, config
        self._marks: dict[tuple[str, str], Mark] = {}
        self._last_closeness: dict[str, float] = {}

    def rewards(self) -> list[Reward]:
        """Accuracy is logged even when it is switched off, as it is what counts as success."""
        settings = self._config.adapt
        accuracy_weight = settings.accuracy_weight * settings.use_accuracy_reward
        rewards = [self._reward("accuracy", self._accuracy, accuracy_weight)]
        if settings.use_improvement_reward:
            rewards += [self._reward("improvement", self._improvement, settings.improvement_weight)]
        if settings.use_complexity_reward:
            rewards += [self._reward("complexity", self._complexity, settings.complexity_weight)]
        return rewards

    def remember(self, groups: Iterable[Sequence[Rollout]]) -> None:
        for group in groups:
            closeness = statistics.fmean(mark.closeness for mark in self._marks_of(group))
            self._last_closeness[group[0].task.question] = closeness
        self._marks.clear()

    def _reward(self, name: str, score: Callable[[Rollout, Mark], float], weight: float) -> Reward:
        def score_each(group: Sequence[Rollout]) -> list[float]:
            return [*map(score, group, self._marks_of(group))]

        return Reward(name, score_each, weight, is_built_in=True)

    def _accuracy(self, _: Rollout, mark: Mark) -> float:
        return Score(mark.accuracy, mark.reason)

    def _improvement(self, rollout: Rollout, mark: Mark) -> float:
        before = self._last_closeness.get(rollout.task.question, 0.0)
        reason = f"closeness {mark.closeness:.2f}, after {before:.2f}"
        return Score(max(0.0, mark.closeness - before), reason)

    def _complexity(self, rollout: Rollout, mark: Mark) -> float:
        """Only right answers earn it, or saying nothing would."""
        if mark.accuracy < 1:
            return 0.0
        if mark.program is None:
            return max(0, 1 - len(rollout.completion_ids) / self._config.grpo.max_completion_length)
        own, source = (len(_CODE_TOKEN.findall(p)) for p in (mark.program, rollout.task.answer))
        return source / (source + own)

    def _marks_of(self, group: Sequence[Rollout]) -> list[Mark]:
        keys = [(repr((r.task.question, r.task.info)), r.text) for r in group]
        new = {key: r for key, r in zip(keys, group, strict=True) if key not in self._marks}
        self._marks |= zip(new, self._executor.map(self._mark, new.values()), strict=True)
        return [self._marks[key] for key in keys]

    def _mark(self, rollout: Rollout) -> Mark:
        statement, kind = self._statement, rollout.task.info["kind"]
        triples = [Triple(**each) for each in rollout.task.info["triples"]]
        answer = answer_in(rollout.text)
        if kind == "deduction":
            if (value := read_output(statement, answer)) is None:
                return Mark(0, 0, "gives no value")
            return self._compared(triples[0], Outcome("ok", value))
        if kind == "abduction":
            if (given := read_input(statement, answer)) is None:
                return Mark(0, 0, "gives no input")
            [outcome] = self._executor.run(statement, triples[0].program, [given])
            return self._compared(triples[0], outcome)
        if (program := program_in(rollout.text, statement)) is None:
            return Mark(0, 0, "gives no program")
        inputs = [read_written_input(statement, each.input) for each in triples]
        marks = [*map(self._compared, triples, self._executor.run(statement, program, inputs))]
        right = sum(mark.accuracy for mark in marks)
        return Mark(
            right / len(marks),
            statistics.fmean(mark.closeness for mark in marks),
            f"passes {right:.0f} of the {len(marks)} examples that were held back",
            program,
        )

    def _compared(self, triple: Triple, outcome: Outcome) -> Mark:
        statement = self._statement
        if outcome.status != "ok":
            return Mark(0, 0, f"fails: {outcome.error}")
        if agrees(statement, read_output(statement, triple.output), outcome.value):
            return Mark(1, 1, "right")
        got = write_output(statement, outcome.value) or ""
        likeness = SequenceMatcher(None, triple.output, got).ratio()
        return Mark(
            0, _MOST_FOR_A_MISS * likeness, f"{got or 'something else'}, not {triple.output}"
        )
